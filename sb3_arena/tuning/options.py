"""How a study is run. Unlike its config, space and objective, these may change when it is resumed."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from sb3_arena.common.checks import check_choice, check_count, check_number

OBJECTIVES = ("score", "steps", "episodes")
SAMPLERS = ("tpe", "random")
PRUNERS = ("leaders", "median", "halving", "none")


@dataclass(frozen=True)
class Options:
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
        least = {"n_trials": 1, "n_startup_trials": 0, "n_finalists": 1, "n_final_seeds": 2, "lost_after": 3}
        for name, count in least.items():
            check_count(f"--{name.replace('_', '-')}", getattr(self, name), count)
        if self.n_jobs != -1:
            check_count("--n-jobs, unless it is -1 for all cores,", self.n_jobs)
        if self.timeout is not None:
            check_number("--timeout", self.timeout, above=0)
        check_choice("sampler", self.sampler, SAMPLERS)
        check_choice("pruner", self.pruner, PRUNERS)
        if self.study_name is not None and not re.fullmatch(r"\w[\w.+-]{0,99}", self.study_name):
            raise ValueError("--study-name names a folder too, so use up to 100 letters, digits, dots and dashes.")
