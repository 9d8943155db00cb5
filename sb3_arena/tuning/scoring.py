"""What a config is worth: several seeded runs, each trained and evaluated exactly as `train` would."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NotRequired, Self, TypedDict

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from sb3_arena.common.checks import check_choice, check_count, check_number, unknown_name
from sb3_arena.tuning.options import COSTS, DIRECTIONS
from sb3_arena.zoo.configs.classes import import_module
from sb3_arena.zoo.configs.config import Config
from sb3_arena.zoo.runs.evaluation import Evaluation
from sb3_arena.zoo.runs.experiment import Experiment
from sb3_arena.zoo.runs.options import MAX_EPISODES

MAX_EVALUATIONS = 10_000

#: A user's objective: from a trained model and its final evaluation to a number.
ObjectiveFunction = Callable[[BaseAlgorithm, Evaluation], float]


@dataclass(frozen=True)
class Scoring:
    """What a run's value is.

    :param objective: "score", one of the `COSTS` of reaching `target_score`, a metric, or the name of `function`.
    :param target_score: for a cost.
    :param eval_episodes: None plays as many as the noise needs.
    :param n_evaluations: in a run.
    :param direction: "maximize" or "minimize".
    :param function: a user's objective.
    """

    objective: str
    target_score: float | None
    eval_episodes: int | None
    n_evaluations: int
    direction: str = "maximize"
    function: ObjectiveFunction | None = None

    @classmethod
    def of(
        cls,
        objective: str | ObjectiveFunction | None,
        target_score: float | None = None,
        eval_episodes: int | None = None,
        n_evaluations: int | None = None,
        direction: str | None = None,
    ) -> Self:
        """Check the settings of `Objective`, and fill in their defaults."""
        if n_evaluations is None:
            n_evaluations = 4 if target_score is None else 50
        check_count("--n-evaluations", n_evaluations, most=MAX_EVALUATIONS)
        if eval_episodes is not None:
            check_count("--eval-episodes", eval_episodes, most=MAX_EPISODES)
        name, function = _named(objective or ("score" if target_score is None else "steps"))
        if function:
            _check_arguments(name, function)
        if name in COSTS:
            check_number(f"--target-score, which the objective {name} needs,", target_score)
        elif target_score is not None:
            raise ValueError(f"--target-score goes with --objective steps or episodes, not with {name}.")
        usual = "minimize" if name in COSTS else "maximize"
        check_choice("direction", direction or usual, DIRECTIONS)
        if name in ("score", *COSTS) and direction not in (None, usual):
            raise ValueError(f"A study can only {usual} {name}. Leave out --direction.")
        return cls(name, target_score, eval_episodes, n_evaluations, direction or usual, function)

    @property
    def metrics(self) -> list[str]:
        """Those that an evaluation must report."""
        return [] if self.function or self.objective in ("score", *COSTS) else [self.objective]

    @property
    def title(self) -> str:
        if self.target_score is not None:
            return f"{self.objective} to reach {self.target_score:g}"
        return self.objective if self.function else f"final {self.objective}"

    def signed(self, value: float) -> float:
        """The value with the sign that makes higher better. Applied twice, it gives the value again."""
        return value if self.direction == "maximize" else -value

    def by_objective(self, evaluation: Evaluation) -> Evaluation:
        """The evaluation, with the objective's metric for its score if it has one."""
        return evaluation.scored_by(self.objective) if self.metrics else evaluation

    def value(self, model: BaseAlgorithm, evaluation: Evaluation) -> float:
        """That of a run with no target. A NaN or an infinity from a user's function is the worst."""
        value = self.function(model, evaluation) if self.function else self.by_objective(evaluation).mean
        if isinstance(value, np.ndarray | th.Tensor) and math.prod(value.shape) == 1:
            value = value.item()
        if not isinstance(value, Real):
            raise ValueError(f"The objective {self.objective} must return a number, not {value!r:.60}.")
        return float(value) if math.isfinite(value) else self.signed(-math.inf)

    def eval_freq(self, config: Config) -> int:
        return math.ceil(config.n_timesteps / self.n_evaluations)

    def miss(self, score: float, budget: int) -> float:
        """What a run counts as if it never reaches the target: twice the budget, and up to three times if far off."""
        assert self.target_score is not None
        size = abs(self.target_score) or 1
        return budget * (3 - size / (size + self.target_score - score))


def _named(objective: str | ObjectiveFunction) -> tuple[str, ObjectiveFunction | None]:
    """The name under which a study stores the objective, and its function if it has one."""
    if callable(objective):
        named = getattr(objective, "func", objective)  # A `partial` has no name of its own.
        return f"{named.__module__}:{getattr(named, '__qualname__', type(named).__qualname__)}", objective
    if not isinstance(objective, str):
        raise ValueError(f"The objective must be a name or a function, not {objective!r:.60}.")
    module, colon, name = objective.partition(":")
    if module.endswith(".py"):
        raise ValueError(f"--objective names a module and not a file, as in {Path(module).stem}:{name or 'FUNCTION'}.")
    if not colon or "/" in module:
        return objective, None
    functions = {key: each for key, each in vars(import_module(module, "--objective")).items() if callable(each)}
    if name not in functions:
        raise unknown_name(f"function of {module}", name, functions)
    return objective, functions[name]


def _check_arguments(name: str, function: ObjectiveFunction) -> None:
    try:
        inspect.signature(function).bind("model", "evaluation")
    except TypeError as error:
        raise ValueError(f"The objective {name} must take two arguments: the model and its evaluation.") from error


class Run(TypedDict):
    """One seed, as a study stores it. `score` is None unless the run came to a proper end."""

    seed: int
    end: Literal["finished", "reached", "missed", "diverged", "pruned"]
    score: float | None
    steps: int
    #: The objective's value, where that is not the score or a cost.
    value: NotRequired[float]
    #: What the score rests on, and half the width of the 95% interval of the score or the objective's metric.
    episodes: NotRequired[int]
    margin: NotRequired[float | None]


@dataclass
class Outcome:
    """`value` is the mean over the runs. `reports` holds it as it stood after so many steps of the trial's budget."""

    value: float = math.nan
    pruned: bool = False
    runs: list[Run] = field(default_factory=list)
    reports: dict[int, float] = field(default_factory=dict)
    error: str | None = None
    died: bool = False


def check_tunable(config: Config) -> None:
    if config.evaluation_callbacks:
        raise ValueError(
            f"{config.evaluation_callbacks[0].func.__name__} would stop runs by a rule of its own, and trials must "
            "share one. Take it out of the config, and use --target-score to stop at a score."
        )


class Checkpoints(BaseCallback):
    """Calls `look` with each multiple of `frequency` that training passes, and stops when that returns True."""

    def __init__(self, frequency: int, look: Callable[[int], bool]) -> None:
        super().__init__()
        self.frequency, self.due, self.look, self.stopped = frequency, frequency, look, False

    def _on_step(self) -> bool:
        if self.num_timesteps >= self.due:
            step = self.num_timesteps // self.frequency * self.frequency  # Trials are compared at equal steps.
            self.due, self.stopped = step + self.frequency, self.look(step)
        return not self.stopped


@dataclass
class TrialRunner:
    """Plays a config's seeds one after another, and gives up as soon as the trial is hopeless.

    :param thresholds: for each step of `Outcome.reports`, the worst value that carries on. None never looks.
    :param report: is told each such step and value, and returns True to give up.
    """

    config: Config
    scoring: Scoring
    device: str = "auto"
    thresholds: Mapping[int, float] | None = None
    report: Callable[[int, float], bool] = lambda step, value: False

    def run(self, seeds: Sequence[int]) -> Outcome:
        check_tunable(self.config)
        self.outcome, self.values = Outcome(), list[float]()
        for seed in seeds:
            with Experiment(self.config, seed, device=self.device) as experiment:
                experiment.build()
                run, value = self._train(experiment)
            self.outcome.runs.append(run)
            if self.outcome.pruned:
                break
            self.values.append(value)
            mean = fmean(self.values)
            is_hopeless = self._note(len(self.values) * self.config.n_timesteps, mean)
            self.outcome.pruned = is_hopeless and math.isfinite(mean) and len(self.values) < len(seeds)
            if self.outcome.pruned or math.isinf(mean):
                break
        return self.outcome

    def _note(self, step: int, value: float) -> bool:
        self.outcome.value = value
        if self.thresholds is not None:  # Only the pruner reads them, and each costs a write to the database.
            self.outcome.reports[step] = value
        return self.report(step, value) or self._is_below_threshold(step, value)

    def _is_below_threshold(self, step: int, value: float) -> bool:
        threshold = (self.thresholds or {}).get(step)
        return threshold is not None and self.scoring.signed(value) < self.scoring.signed(threshold)

    def _train(self, experiment: Experiment) -> tuple[Run, float]:
        scoring, budget, target = self.scoring, self.config.n_timesteps, self.scoring.target_score
        model, eval_freq = experiment.model, scoring.eval_freq(self.config)
        evaluations: list[Evaluation] = []

        def cost() -> int:
            return experiment.monitor.n_episodes if scoring.objective == "episodes" else model.num_timesteps

        def look(step: int) -> bool:
            # Without a target, later seeds are judged when they end, together with those before them. So is the first
            # under a user's function, which may be slow or need a trained model.
            waits_for_end = self.thresholds is None or self.values or scoring.function
            if model.num_timesteps >= budget or (target is None and waits_for_end):
                return False
            evaluations.append(experiment.periodic_evaluation(eval_freq, scoring.eval_episodes, scoring.metrics))
            if target is None:
                self.outcome.pruned = self._note(step, scoring.value(model, evaluations[-1]))
            elif evaluations[-1].mean >= target:
                return True
            else:
                end, at_best = (len(self.values) + 1) * budget, fmean([*self.values, cost()])
                self.outcome.pruned = self._is_below_threshold(end, at_best) and self._note(end, at_best)
            return self.outcome.pruned

        def ended(end: Any) -> Run:
            return Run(seed=experiment.seed, end=end, score=None, steps=int(model.num_timesteps))

        try:
            experiment.learn(checkpoints := Checkpoints(eval_freq, look))
            if not checkpoints.stopped:
                evaluations.append(experiment.final_evaluation(scoring.eval_episodes, scoring.metrics))
        except FloatingPointError:
            return ended("diverged"), scoring.signed(-math.inf) if target is None else scoring.miss(-math.inf, budget)
        if self.outcome.pruned:
            return ended("pruned"), math.nan
        last = evaluations[-1]
        if target is not None:
            end, value = ("reached", cost()) if last.mean >= target else ("missed", scoring.miss(last.mean, budget))
        elif math.isfinite(value := scoring.value(model, last)):
            end = "finished"
        else:
            return ended("diverged"), value
        margin = math.inf if scoring.function else scoring.by_objective(last).margin
        run: Run = {**ended(end), "score": last.mean, "episodes": len(last.scores)}
        run["margin"] = margin if math.isfinite(margin) else None
        if scoring.function or scoring.metrics:
            run["value"] = value
        return run, value
