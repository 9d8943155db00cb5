"""How a study is run. Unlike its config, space and objective, these may change when it is resumed."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from sb3_arena.common.checks import check_choice, check_count, check_number

#: The objectives that count what it takes to reach a target score.
COSTS = ("steps", "episodes")
DIRECTIONS = ("maximize", "minimize")
SAMPLERS = ("tpe", "random")
PRUNERS = ("leaders", "median", "halving", "none")
#: The search, the choice among its best and the winner's measurement each have this many seeds to themselves.
SEEDS_PER_STAGE = 500


@dataclass(frozen=True)
class Options:
    """One field for each of those flags. `tune` documents them."""

    n_trials: int = 50
    timeout: float | None = None
    n_jobs: int = 1
    sampler: str = "tpe"
    pruner: str = "leaders"
    n_startup_trials: int = 10
    n_finalists: int = 3
    n_final_seeds: int = 10
    log_folder: str | Path = "logs"
    study_name: str | None = None
    storage: str | Path | None = field(default=None, repr=False)
    lost_after: int = 20
    gym_packages: list[str] = field(default_factory=list)
    verbose: int = 1

    def __post_init__(self) -> None:
        check_count("--n-trials", self.n_trials)
        check_count("--n-startup-trials", self.n_startup_trials, least=0)
        check_count("--n-finalists", self.n_finalists)
        check_count("--n-final-seeds", self.n_final_seeds, least=2, most=SEEDS_PER_STAGE)
        check_count("--lost-after", self.lost_after, least=3, most=1_000_000)
        if self.n_jobs != -1:
            check_count("--n-jobs, unless it is -1 for all cores,", self.n_jobs)
        if self.timeout is not None:
            check_number("--timeout", self.timeout, above=0)
        check_choice("sampler", self.sampler, SAMPLERS)
        check_choice("pruner", self.pruner, PRUNERS)
        if self.study_name is not None and not re.fullmatch(r"\w[\w.+-]{0,99}", self.study_name):
            raise ValueError("--study-name names a folder too, so use up to 100 letters, digits, dots and dashes.")
