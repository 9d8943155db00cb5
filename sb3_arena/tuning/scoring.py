"""What a config is worth: several seeded runs, each trained and evaluated exactly as `train` would."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal, NotRequired, TypedDict

from stable_baselines3.common.callbacks import BaseCallback

from sb3_arena.common.checks import check_choice, check_count, check_number
from sb3_arena.tuning.options import OBJECTIVES
from sb3_arena.zoo.configs.config import Config
from sb3_arena.zoo.runs.evaluation import Evaluation
from sb3_arena.zoo.runs.experiment import Experiment
from sb3_arena.zoo.runs.options import MAX_EPISODES

MAX_EVALUATIONS = 10_000


@dataclass(frozen=True)
class Scoring:
    """The objective is the final score, or the steps or episodes that it takes to reach `target_score`."""

    objective: str
    target_score: float | None
    eval_episodes: int | None
    n_evaluations: int

    def __post_init__(self) -> None:
        check_choice("objective", self.objective, OBJECTIVES)
        if self.eval_episodes is not None:
            check_count("--eval-episodes", self.eval_episodes, most=MAX_EPISODES)
        check_count("--n-evaluations", self.n_evaluations, most=MAX_EVALUATIONS)
        if self.objective != "score":
            check_number(f"--target-score, which the objective {self.objective} needs,", self.target_score)
        elif self.target_score is not None:
            raise ValueError("--target-score goes with --objective steps or episodes, not with score.")

    @property
    def direction(self) -> Literal["maximize", "minimize"]:
        return "maximize" if self.objective == "score" else "minimize"

    def merit(self, value: float) -> float:
        """The value with the sign that makes more better."""
        return value if self.objective == "score" else -value

    def eval_freq(self, config: Config) -> int:
        return math.ceil(config.n_timesteps / self.n_evaluations)

    def miss(self, score: float, budget: int) -> float:
        """What a run counts as if it never reaches the target: twice the budget, and up to three times if far off."""
        assert self.target_score is not None
        size = abs(self.target_score) or 1
        return budget * (3 - size / (size + self.target_score - score))


class Run(TypedDict):
    """One seed, as a study stores it. `score` is None unless the run came to a proper end."""

    seed: int
    end: Literal["finished", "reached", "missed", "diverged", "pruned"]
    score: float | None
    steps: int
    #: What the score rests on, and half the width of its 95% interval.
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

    :param bars: for each step of `Outcome.reports`, the worst value that carries on. None never looks.
    :param report: is told each such step and value, and returns True to give up.
    """

    config: Config
    scoring: Scoring
    device: str = "auto"
    bars: Mapping[int, float] | None = None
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
        self.outcome.reports[step] = self.outcome.value = value
        return self.report(step, value) or self._is_below_bar(step, value)

    def _is_below_bar(self, step: int, value: float) -> bool:
        bar = (self.bars or {}).get(step)
        return bar is not None and self.scoring.merit(value) < self.scoring.merit(bar)

    def _train(self, experiment: Experiment) -> tuple[Run, float]:
        scoring, budget, target = self.scoring, self.config.n_timesteps, self.scoring.target_score
        model, eval_freq = experiment.model, scoring.eval_freq(self.config)
        evaluations: list[Evaluation] = []

        def cost() -> int:
            return experiment.monitor.n_episodes if scoring.objective == "episodes" else model.num_timesteps

        def look(step: int) -> bool:
            # Without a target, later seeds are judged when they end, together with those before them.
            if model.num_timesteps >= budget or (target is None and (self.bars is None or self.values)):
                return False
            evaluations.append(experiment.periodic_evaluation(eval_freq, scoring.eval_episodes))
            if target is None:
                self.outcome.pruned = self._note(step, evaluations[-1].mean)
            elif evaluations[-1].mean >= target:
                return True
            else:
                end, at_best = (len(self.values) + 1) * budget, fmean([*self.values, cost()])
                self.outcome.pruned = self._is_below_bar(end, at_best) and self._note(end, at_best)
            return self.outcome.pruned

        def ended(end: Any) -> Run:
            return Run(seed=experiment.seed, end=end, score=None, steps=int(model.num_timesteps))

        try:
            experiment.learn(checkpoints := Checkpoints(eval_freq, look))
            last = evaluations[-1] if checkpoints.stopped else experiment.final_evaluation(scoring.eval_episodes)
        except FloatingPointError:
            return ended("diverged"), -math.inf if target is None else scoring.miss(-math.inf, budget)
        if self.outcome.pruned:
            return ended("pruned"), math.nan
        if target is None:
            end, value = "finished", last.mean
        else:
            end, value = ("reached", cost()) if last.mean >= target else ("missed", scoring.miss(last.mean, budget))
        margin = last.margin if math.isfinite(last.margin) else None
        return {**ended(end), "score": last.mean, "episodes": len(last.scores), "margin": margin}, value
