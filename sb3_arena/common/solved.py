"""When a task counts as solved: the mean score of 100 training episodes in a row reaches the env's threshold."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_wrapper

from sb3_arena.common.checks import check_count, check_number
from sb3_arena.common.monitor import EpisodeMonitor, has_monitor

WINDOW = 100
# A mean that is exactly the threshold on paper may fall short of it, as rewards are float32.
_ROUNDING = 1e-6


def _declared(env: VecEnv, name: str) -> Any:
    return env.get_attr(name, 0)[0] if env.has_attr(name) else None


def reward_threshold(env: VecEnv) -> float | None:
    """The env's own attribute of that name, or else that of its Gymnasium spec."""
    own = _declared(env, "reward_threshold")
    return getattr(_declared(env, "spec"), "reward_threshold", None) if own is None else own


class JointEpisodes(NamedTuple):
    """How many parallel envs play one episode together, and whether it scores their "mean" or their "max"."""

    n_envs: int = 1
    rule: str = "mean"

    @classmethod
    def of(cls, env: VecEnv) -> Self:
        return cls(_declared(env, "envs_per_episode") or 1, _declared(env, "episode_rule") or "mean")

    def scores(self, totals: Sequence[float] | np.ndarray) -> np.ndarray:
        """One for each `n_envs` totals in turn. A rest that fills no episode is left out."""
        rows = np.reshape(totals[: len(totals) - len(totals) % self.n_envs], (-1, self.n_envs))
        return rows.max(1) if self.rule == "max" else rows.mean(1)


def window_means(scores: Sequence[float] | np.ndarray, window: int = WINDOW) -> np.ndarray:
    """The mean of each `window` scores in a row. The first belongs to episode number `window`."""
    if len(scores) < window:
        return np.empty(0)
    return np.lib.stride_tricks.sliding_window_view(np.asarray(scores, float), window).mean(1)


def solving_episode(scores: Sequence[float] | np.ndarray, threshold: float, window: int = WINDOW) -> int | None:
    """The number, from 1, of the first episode that ends a window whose mean reaches `threshold`."""
    (reached,) = np.nonzero(window_means(scores, window) >= threshold - _ROUNDING)
    return int(reached[0]) + window if len(reached) else None


def verdict(scores: Sequence[float] | np.ndarray, threshold: float, window: int = WINDOW) -> str:
    """A sentence on whether these episodes solve the task, and when."""
    means, rule = window_means(scores, window), f"The threshold is {threshold:g}."
    if not len(means):
        return f"Not solved: that takes {window} episodes, and {len(scores)} have ended. {rule}"
    solved = solving_episode(scores, threshold, window)
    last = solved or int(means.argmax()) + window
    stretch = f"episodes {last - window + 1:,} to {last:,} averaged {means[last - window]:.4g}"
    if solved:
        return f"Solved at episode {solved:,}: {stretch}. {rule}"
    return f"Not solved in {len(scores):,} episodes: at best, {stretch}. {rule}"


class StopWhenSolved(BaseCallback):
    """Stops training once the mean score of the last 100 training episodes reaches a threshold.

    That is the rule of Udacity's deep reinforcement learning course, and of Gymnasium's `reward_threshold`. Episodes of
    parallel envs count in the order in which they end, and a match counts once. The count goes on over several calls
    of `learn`. Afterwards `solved_at` is the episode's number, from 1, or None; and `scores` has every episode's score.

    :param threshold: None is the env's `reward_threshold`.
    :param window: the number of episodes in the mean. Nothing is solved before that many have ended.
    :param earlier_scores: those of the episodes that a loaded model has behind it, as its monitor file lists them.
    :param verbose: 1 prints the episode at which the task is solved.
    """

    def __init__(
        self,
        threshold: float | None = None,
        window: int = WINDOW,
        earlier_scores: Iterable[float] = (),
        verbose: int = 1,
    ) -> None:
        super().__init__(verbose)
        if threshold is not None:
            check_number("The threshold for solving", threshold)
        check_count("window", window)
        self.threshold, self.window = threshold, window
        self.scores: list[float] = []
        self.solved_at: int | None = None
        self._uncounted = list(map(float, earlier_scores))

    def _init_callback(self) -> None:
        env = self.training_env
        if self.threshold is None:
            self.threshold = reward_threshold(env)
        if self.threshold is None:
            raise ValueError(
                "This env has no reward_threshold. Give the score that solves it, as in --until-solved 200, "
                "or StopWhenSolved(200) in Python."
            )
        if not has_monitor(env):
            raise ValueError(
                "StopWhenSolved reads scores from a monitor, and this env has none. Wrap it in VecMonitor."
            )
        self._monitor: Any = unwrap_vec_wrapper(env, EpisodeMonitor)
        self._n_read = len(self._monitor.scores) if self._monitor else 0
        self._joint = JointEpisodes.of(env)
        self._count([])

    def _on_step(self) -> bool:
        if new_scores := self._new_scores():
            self._count(new_scores)
        return self.solved_at is None

    def _new_scores(self) -> Sequence[float]:
        if self._monitor is None:
            return [info["episode"]["r"] for info in self.locals["infos"] if "episode" in info]
        # Unlike the step's infos, our monitor has the episodes of CEM's workers, and a match only once.
        scores = self._monitor.scores[self._n_read :]
        self._n_read += len(scores)
        return scores

    def _count(self, new_scores: Sequence[float]) -> None:
        assert self.threshold is not None
        self._uncounted += new_scores
        first = max(len(self.scores) - self.window + 1, 0)  # Of the first window that has not been judged.
        episodes = self._joint.scores(self._uncounted).tolist()
        del self._uncounted[: len(episodes) * self._joint.n_envs]
        self.scores += episodes
        if self.solved_at is None and (episode := solving_episode(self.scores[first:], self.threshold, self.window)):
            self.solved_at = first + episode
            if self.verbose:
                print(self.verdict())

    def verdict(self) -> str:
        """A sentence on whether the task is solved so far, and at which episode."""
        assert self.threshold is not None
        return verdict(self.scores, self.threshold, self.window)
