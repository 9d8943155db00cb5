"""What a config is worth: several seeded runs, each trained and evaluated exactly as `train` would."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal, TypedDict

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import unwrap_vec_wrapper

from sb3_arena.common.checks import check_choice, check_count, check_number
from sb3_arena.common.monitor import EpisodeMonitor
from sb3_arena.tuning.options import OBJECTIVES
from sb3_arena.zoo.configs.config import Config
from sb3_arena.zoo.runs.experiment import Experiment


@dataclass(frozen=True)
class Scoring:
    """The objective is the final score, or the steps or episodes that it takes to reach `target_score`."""

    objective: str
    target_score: float | None
    eval_episodes: int
    n_evaluations: int

    def __post_init__(self) -> None:
        check_choice("objective", self.objective, OBJECTIVES)
        check_count("--eval-episodes", self.eval_episodes)
        check_count("--n-evaluations", self.n_evaluations)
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


@dataclass
class Outcome:
    """`value` is the mean over the runs. `reports` holds it as it stood after so many steps of the trial's budget."""

    value: float = math.nan
    pruned: bool = False
    runs: list[Run] = field(default_factory=list)
    reports: dict[int, float] = field(default_factory=dict)
    error: str | None = None


class _Checkpoints(BaseCallback):
    """Calls `look` every `frequency` steps short of the budget, and stops training when that returns True."""

    def __init__(self, experiment: Experiment, frequency: int, look: Callable[[int], bool], count: bool) -> None:
        super().__init__()
        self.frequency, self.due, self.look, self.budget = frequency, frequency, look, experiment.config.n_timesteps
        # Our algorithms count their episodes. Not all of SB3's do, so for those we watch the monitor.
        watches = count and not experiment.is_own
        self.monitor: Any = unwrap_vec_wrapper(experiment.training_env(), EpisodeMonitor) if watches else None
        self._n_seen, self.stopped = 0, False

    @property
    def n_episodes(self) -> int:
        return self.model._episode_num if self.monitor is None else self._n_seen

    def _on_step(self) -> bool:
        if self.monitor is not None:
            self._n_seen += int(np.count_nonzero(self.monitor.episode_starts == self.monitor.n_steps))
        if self.due <= self.num_timesteps < self.budget:
            checkpoint = self.num_timesteps // self.frequency * self.frequency
            self.due, self.stopped = checkpoint + self.frequency, self.look(checkpoint)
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
        self.outcome, self.values = Outcome(), list[float]()
        for seed in seeds:
            with Experiment(self.config, seed, device=self.device) as experiment:
                experiment.build()
                run, value = self._train(experiment)
            self.outcome.runs.append(run)
            if self.outcome.pruned:
                break
            self.values.append(value)
            self.outcome.value = mean = fmean(self.values)
            is_hopeless = self._note(len(self.values) * self.config.n_timesteps, mean)
            if math.isinf(mean):
                break
            if is_hopeless and len(self.values) < len(seeds):
                self.outcome.pruned = True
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
        score = -math.inf

        def evaluate(final: bool) -> float:
            return experiment.evaluate(scoring.eval_episodes, experiment.evaluation_seed(final)).mean

        def cost() -> int:
            return checkpoints.n_episodes if scoring.objective == "episodes" else experiment.model.num_timesteps

        def look(checkpoint: int) -> bool:
            nonlocal score
            if target is None:
                # Later seeds are judged when they end, together with those before them.
                if self.bars is not None and not self.values:
                    self.outcome.pruned = self._note(checkpoint, evaluate(final=False))
                return self.outcome.pruned
            if (score := evaluate(final=False)) >= target:
                return True
            step, at_best = (len(self.values) + 1) * budget, fmean([*self.values, cost()])
            self.outcome.pruned = self._is_below_bar(step, at_best) and self._note(step, at_best)
            return self.outcome.pruned

        def ended(end: Any, score: float | None = None) -> Run:
            return Run(seed=experiment.seed, end=end, score=score, steps=int(experiment.model.num_timesteps))

        checkpoints = _Checkpoints(experiment, scoring.eval_freq(self.config), look, scoring.objective == "episodes")
        try:
            experiment.learn(checkpoints)
            if not checkpoints.stopped:
                score = evaluate(final=True)
        except FloatingPointError:
            return ended("diverged"), -math.inf if target is None else scoring.miss(-math.inf, budget)
        if self.outcome.pruned:
            return ended("pruned"), math.nan
        if target is None:
            return ended("finished", score), score
        if score >= target:
            return ended("reached", score), cost()
        return ended("missed", score), scoring.miss(score, budget)
