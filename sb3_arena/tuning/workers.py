"""The processes that run trials. They never see the database, so one may die at any moment and harm nothing."""

import traceback
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from optuna.trial import FrozenTrial

from sb3_arena.common.errors import is_refusal
from sb3_arena.tuning.objective import Objective
from sb3_arena.tuning.scoring import Outcome, Scoring, TrialRunner
from sb3_arena.zoo.configs.classes import import_packages
from sb3_arena.zoo.configs.config import Config
from sb3_arena.zoo.runs.workers import Workers


def _run(
    packages: list[str],
    start: tuple,
    scoring: Scoring,
    device: str,
    trial: dict[str, Any],
    thresholds: dict[int, float] | None,
    _report: object,
) -> Outcome:
    try:
        import_packages(packages)
        return TrialRunner(Config(*start).overlay(trial["values"]), scoring, device, thresholds).run(trial["seeds"])
    except Exception as error:
        return Outcome(error=str(error) if is_refusal(error) else traceback.format_exc())


class TrialWorkers(Workers):
    """Up to `size` processes of one thread each, which import `packages` and run trials of the objective."""

    def __init__(self, size: int, objective: Objective, packages: Sequence[str]) -> None:
        config = objective.config
        super().__init__(size, env_ids=[config.env_id])
        start = config.algo, config.env_id, config.values
        self._run = partial(_run, list(packages), start, objective.scoring, objective.device)

    def start(self, trial: FrozenTrial, thresholds: dict[int, float] | None) -> None:
        self.give(trial, partial(self._run, trial.user_attrs, thresholds))

    def outcomes(self, seconds: float) -> Iterator[tuple[FrozenTrial, Outcome]]:
        """The trials that end within `seconds`, each with its outcome."""
        for trial, value, _ in self.events(seconds):
            died = isinstance(value, ChildProcessError)
            yield trial, value if isinstance(value, Outcome) else Outcome(error=str(value), died=died)
