"""Which trial comes next, and how badly it may do before it is stopped."""

import heapq
import math
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import optuna
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from sb3_arena.common.seeding import derive_seed
from sb3_arena.tuning.ledger import new_trial
from sb3_arena.tuning.objective import Objective
from sb3_arena.tuning.options import Options
from sb3_arena.tuning.scoring import Scoring

N_LEADERS = 5
FAILURES_BEFORE_GIVING_UP = 5


def is_whole(trial: FrozenTrial) -> bool:
    """Whether it ran all its seeds, and none diverged to an infinite value."""
    return trial.state == TrialState.COMPLETE and math.isfinite(trial.values[0])


def pruning_thresholds(trials: list[FrozenTrial], scoring: Scoring, pruner: str) -> dict[int, float]:
    """For each step at which trials report, the worst value that carries on.

    Optuna's own pruners judge a trial by its best report so far, so one lucky seed would shield all that follow.
    """
    complete = list(filter(is_whole, trials))
    if pruner == "none" or len(complete) < N_LEADERS:
        return {}
    leaders = heapq.nlargest(N_LEADERS, complete, key=lambda trial: scoring.signed(trial.values[0]))
    rivals, share = {"leaders": (leaders, 0.0), "median": (complete, 0.5), "halving": (trials, 0.5)}[pruner]
    thresholds = {}
    for step in leaders[0].intermediate_values:
        values = [scoring.signed(t.intermediate_values[step]) for t in rivals if step in t.intermediate_values]
        thresholds[step] = scoring.signed(float(np.quantile(values, share, method="lower")))
    return thresholds


def ranked(trials: list[FrozenTrial], scoring: Scoring) -> list[FrozenTrial]:
    """Best first: complete trials by value and then by how early they did well, and pruned ones by how far they got."""

    def rank(trial: FrozenTrial) -> tuple[bool, int, float, float]:
        value, reports = trial.values[0], trial.intermediate_values
        progress = max(reports, default=0) if math.isfinite(value) else 0
        return is_whole(trial), progress, scoring.signed(value), scoring.signed(sum(reports.values()))

    return sorted((trial for trial in trials if trial.values), key=rank, reverse=True)


class Search:
    """Proposes trials. The sampler works on a copy of the study in memory, so it never waits for the database."""

    def __init__(self, objective: Objective, options: Options) -> None:
        self.objective, self.options, self.space = objective, options, objective.searched_space()
        self.deadline = time.monotonic() + (options.timeout or math.inf)
        self.thresholds: dict[int, float] = {}
        self.is_exhausted = False
        self._copy = optuna.create_study(direction=objective.direction)
        self._copied: set[int] = set()

    def propose(self, trials: list[FrozenTrial]) -> FrozenTrial | None:
        self.thresholds = pruning_thresholds(trials, self.objective.scoring, self.options.pruner)
        n_failed = sum(trial.state == TrialState.FAIL for trial in trials)
        is_broken = n_failed >= FAILURES_BEFORE_GIVING_UP and not any(trial.values for trial in trials)
        if is_broken or self.is_exhausted or len(trials) >= self.options.n_trials or time.monotonic() > self.deadline:
            return None
        tried = [trial.user_attrs["values"] for trial in trials]
        for params in self._candidates(trials):
            if (values := self.space.values(params)) not in tried:
                return new_trial(values, self.objective.seeds, params=params, distributions=self.space.distributions)
        self.is_exhausted = True
        return None

    def _candidates(self, trials: list[FrozenTrial]) -> Iterator[dict]:
        """The sampler's params and then random ones: so many that, if all have been tried, none are left."""
        # A seed for each trial: commands that share a study draw apart, and a resumed study goes on as it would have.
        seed = derive_seed(self.objective.seeds[0], f"trial {len(trials)}")
        yield self.sample(trials, seed) | ({} if trials else self.objective.start_params)
        draw = partial(RandomSampler(seed).sample_independent, self._copy, new_trial({}, []))
        for _ in range(50 * len(trials)):
            yield {name: draw(name, each) for name, each in self.space.distributions.items()}

    def sample(self, trials: list[FrozenTrial], seed: int) -> dict:
        tpe = partial(TPESampler, n_startup_trials=self.options.n_startup_trials)
        self._copy.sampler = tpe(seed=seed) if self.options.sampler == "tpe" else RandomSampler(seed)
        running = []
        for trial in trials:
            if not trial.state.is_finished():  # A stand-in keeps the sampler away from its params.
                self._copy.enqueue_trial(trial.params)
                running.append(self._copy.ask(trial.distributions))
            elif trial.number not in self._copied:
                self._copy.add_trial(trial)
                self._copied.add(trial.number)
        draft = self._copy.ask(self.space.distributions)
        for stand_in in *running, draft:
            self._copy.tell(stand_in, state=TrialState.FAIL)
        return draft.params
