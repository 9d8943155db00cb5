"""Which trial comes next, and how badly it may do before it is stopped."""

import heapq
import math
import time

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState

from sb3_arena.common.seeding import derive_seed
from sb3_arena.tuning.ledger import identity, new_trial
from sb3_arena.tuning.objective import Objective
from sb3_arena.tuning.options import Options
from sb3_arena.tuning.scoring import Scoring

N_LEADERS = 5
FAILURES_BEFORE_GIVING_UP = 5


def pruning_bars(trials: list[FrozenTrial], scoring: Scoring, pruner: str) -> dict[int, float]:
    """For each step at which trials report, the worst value that carries on.

    Optuna's own pruners judge a trial by its best report so far, so one lucky seed would shield all that follow.
    """
    complete = [trial for trial in trials if trial.state == TrialState.COMPLETE and math.isfinite(trial.values[0])]
    if pruner == "none" or len(complete) < N_LEADERS:
        return {}
    leaders = heapq.nlargest(N_LEADERS, complete, key=lambda trial: scoring.merit(trial.values[0]))
    rivals, share = {"leaders": (leaders, 0.0), "median": (complete, 0.5), "halving": (trials, 0.5)}[pruner]
    bars = {}
    for step in leaders[0].intermediate_values:
        merits = [scoring.merit(t.intermediate_values[step]) for t in rivals if step in t.intermediate_values]
        bars[step] = scoring.merit(float(np.quantile(merits, share, method="lower")))
    return bars


def ranked(trials: list[FrozenTrial], scoring: Scoring) -> list[FrozenTrial]:
    """Best first: complete trials by value and then by how early they did well, and pruned ones by how far they got."""

    def rank(trial: FrozenTrial) -> tuple[bool, int, float, float]:
        value, reports = trial.values[0], trial.intermediate_values
        is_whole = trial.state == TrialState.COMPLETE and math.isfinite(value)
        progress = max(reports, default=0) if math.isfinite(value) else 0
        return is_whole, progress, scoring.merit(value), scoring.merit(sum(reports.values()))

    return sorted((trial for trial in trials if trial.values), key=rank, reverse=True)


class Search:
    """Proposes trials. The sampler works on a copy of the study in memory, so it never waits for the database."""

    def __init__(self, objective: Objective, options: Options) -> None:
        self.objective, self.options, self.space = objective, options, objective.searched_space()
        self.deadline = time.monotonic() + (options.timeout or math.inf)
        self.bars: dict[int, float] = {}
        self.is_exhausted = False
        self._copy = optuna.create_study(direction=objective.direction)
        self._tried: set[str] = set()
        self._copied: set[int] = set()
        self._running: dict[int, optuna.Trial] = {}

    def propose(self, trials: list[FrozenTrial]) -> FrozenTrial | None:
        self._catch_up(trials)
        self.bars = pruning_bars(trials, self.objective.scoring, self.options.pruner)
        is_broken = len(self._copied) >= FAILURES_BEFORE_GIVING_UP and not any(trial.values for trial in trials)
        if is_broken or self.is_exhausted or len(trials) >= self.options.n_trials or time.monotonic() > self.deadline:
            return None
        # A seed for each trial: commands that share a study draw apart, and a resumed study goes on as it would have.
        seed = derive_seed(self.objective.seeds[0], f"trial {len(trials)}")
        params = self.sample(seed) | ({} if trials else self.objective.start_params)
        if identity(self.space.values(params)) in self._tried and not (params := self._untried(seed)):
            self.is_exhausted = True
            return None
        values = self.space.values(params)
        return new_trial(values, self.objective.seeds, params=params, distributions=self.space.distributions)

    def sample(self, seed: int) -> dict:
        if self.options.sampler == "tpe":
            self._copy.sampler = optuna.samplers.TPESampler(n_startup_trials=self.options.n_startup_trials, seed=seed)
        else:
            self._copy.sampler = optuna.samplers.RandomSampler(seed)
        draft = self._copy.ask(self.space.distributions)
        self._copy.tell(draft, state=TrialState.FAIL)
        return draft.params

    def _untried(self, seed: int) -> dict:
        """Random params that no trial has had. With this many draws, finding none means that none are left."""
        sampler, blank = optuna.samplers.RandomSampler(seed), new_trial({}, [])
        for _ in range(50 * len(self._tried)):
            distributions = self.space.distributions.items()
            params = {name: sampler.sample_independent(self._copy, blank, name, each) for name, each in distributions}
            if identity(self.space.values(params)) not in self._tried:
                return params
        return {}

    def _catch_up(self, trials: list[FrozenTrial]) -> None:
        """Copy what has finished. Running trials are shown too, which keeps the sampler away from their params."""
        for stand_in in self._running.values():
            self._copy.tell(stand_in, state=TrialState.FAIL)
        self._running.clear()
        for trial in [trial for trial in trials if trial.number not in self._copied]:
            self._tried.add(identity(trial.user_attrs["values"]))
            if trial.state.is_finished():
                self._copy.add_trial(trial)
                self._copied.add(trial.number)
            else:
                self._copy.enqueue_trial(trial.params)
                self._running[trial.number] = self._copy.ask(trial.distributions)
