"""Train any model until fresh episodes average a score, with evaluation off the clock."""

import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

# How much the count of steps grows between evaluations, before and after a score has come near.
FAR_SPACING, NEAR_SPACING = 1.25, 1.04
MOST_SIDE_BY_SIDE = 100
# Some envs, such as CliffWalking, have no time limit of their own.
MOST_STEPS = 5000


@dataclass(frozen=True)
class Task:
    """An env and the score to reach on it.

    :param near: a score from which on the model is evaluated often.
    :param deviation: a generous standard deviation of the episodes of a policy that just reaches the score.
    :param cap: the seconds after which a run is stopped.
    :param n_episodes: how many episodes must average the score.
    """

    env_id: str
    score: float
    near: float
    deviation: float
    cap: float
    n_episodes: int = 20


@dataclass
class Run:
    """Where a run reached the score, or else where it was stopped.

    :param score: the last evaluation's mean.
    :param later_score: the final model's mean after twice the steps, if the run was carried on.
    """

    reached: bool = False
    steps: int = 0
    episodes: int = 0
    seconds: float = 0.0
    score: float = np.nan
    later_score: float | None = None


class Judge:
    """Plays fresh episodes with a model's deterministic actions, on envs of its own."""

    def __init__(self, task: Task, make_env: Callable[[], gym.Env], seed: int) -> None:
        self.task, self.make_env = task, make_env
        self.rng = np.random.default_rng(seed)
        self.envs: list[gym.Env] = []

    def mean_score(self, model: BaseAlgorithm, give_up: bool = True) -> float:
        """Plays in waves that double, and gives up once the mean is two standard errors short."""
        task, scores = self.task, []
        while len(scores) < task.n_episodes:
            scores += self._play(model, min(len(scores) or 1, task.n_episodes - len(scores), MOST_SIDE_BY_SIDE))
            if give_up and np.mean(scores) < task.score - 2 * task.deviation / np.sqrt(len(scores)):
                break
        return float(np.mean(scores))

    def _play(self, model: BaseAlgorithm, n_episodes: int) -> list[float]:
        while len(self.envs) < n_episodes:
            self.envs.append(gym.wrappers.TimeLimit(self.make_env(), MOST_STEPS))
            self.envs[-1].reset(seed=int(self.rng.integers(2**31)))
        observations = [env.reset()[0] for env in self.envs[:n_episodes]]
        scores, playing = [0.0] * n_episodes, set(range(n_episodes))
        while playing:
            actions = act(model, observations)
            for i in list(playing):
                action = actions[i] if actions[i].ndim else actions[i].item()
                observations[i], reward, terminated, truncated, _ = self.envs[i].step(action)
                scores[i] += float(reward)
                if terminated or truncated:
                    playing.remove(i)
        return scores


def act(model: BaseAlgorithm, observations: list) -> np.ndarray:
    batch = np.array(observations)
    if isinstance(observations[0], tuple):
        batch = {str(i): column for i, column in enumerate(batch.T)}
    if normalizer := model.get_vec_normalize_env():
        batch = normalizer.normalize_obs(batch)
    with warnings.catch_warnings(action="ignore"):  # Taxi is played without its masks, which ours warn of.
        return model.predict(batch, deterministic=True)[0]


class Finished(Exception):
    """ARS ignores a callback's request to stop."""


def _episodes_played(model: BaseAlgorithm) -> int:
    if model._episode_num or not model.env.has_attr("get_episode_lengths"):
        return model._episode_num
    return sum(map(len, model.env.env_method("get_episode_lengths")))  # PPO and ARS leave it to their monitors.


class _Referee(BaseCallback):
    def __init__(self, judge: Judge, cap: float, clock: Callable[[], float], carry_on: bool) -> None:
        super().__init__()
        self.judge, self.cap, self.clock, self.carry_on = judge, cap, clock, carry_on
        self.run, self.is_near, self.start = Run(), False, clock()

    def _on_step(self) -> bool:
        if self.n_calls % 1000 == 0 and not self.run.reached and self.clock() - self.start > 2 * self.cap + 1:
            self._on_rollout_start()  # No update may ever come.
        return True

    def _on_rollout_start(self) -> None:
        run, task, steps = self.run, self.judge.task, self.model.num_timesteps
        if run.reached:
            if steps >= 2 * run.steps:
                run.later_score = self.judge.mean_score(self.model, give_up=False)
                raise Finished
            return
        seconds = self.clock() - self.start
        episodes = self.model.ep_info_buffer
        self.is_near = self.is_near or bool(episodes and episodes[-1]["r"] >= task.near)
        if steps > run.steps * (NEAR_SPACING if self.is_near else FAR_SPACING) or seconds >= self.cap:
            run.steps, run.seconds, run.score = steps, seconds, self.judge.mean_score(self.model)
            run.reached, run.episodes = run.score >= task.score, _episodes_played(self.model)
            self.is_near = self.is_near or run.score >= task.near
            if not self.carry_on if run.reached else seconds >= self.cap:
                raise Finished
            self.start = self.clock() - seconds


def race(
    build: Callable[[], BaseAlgorithm],
    budget: int,
    judge: Judge,
    cap: float,
    clock: Callable[[], float] = time.perf_counter,
    carry_on: bool = False,
) -> Run:
    """Build a model and train it until it reaches the judge's score, or for `cap` seconds of `clock`.

    :param budget: the steps that `learn` is asked for, which schedules depend on.
    :param carry_on: go on to twice the steps, and score the model there.
    """
    referee = _Referee(judge, cap, clock, carry_on)
    model = build()
    with suppress(Finished):
        model.learn(budget, referee)
    model.env.close()
    return referee.run
