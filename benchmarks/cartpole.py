"""Training until CartPole-v1 is solved, for our algorithms and for peers with their tuned settings."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files

import numpy as np
import yaml
from sb3_contrib import ARS
from stable_baselines3 import PPO
from stable_baselines3.common import env_util
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import LinearSchedule

from sb3_arena import make_vec_env

ENV_ID = "CartPole-v1"
SOLVED = 475
METHOD = (
    f"Solved means that the deterministic policy averages {SOLVED} over 100 fresh episodes. That is checked after every "
    "update, off the clock. Times are for building the model and training it, after a warm-up run that pays for "
    "imports and compilation, with one torch thread, which is the quickest for all of them. A run that never solves "
    "counts with its whole budget. ARS and PPO have rl_zoo3's tuned settings."
)


def mean_score(act: Callable[[np.ndarray], np.ndarray], env_id: str, seed: int, n_episodes: int = 100) -> float:
    """One episode in each slot of a fresh env, so that short episodes are not favoured."""
    env = make_vec_env(env_id, n_episodes, seed=seed + 10**6)
    observations, scores = env.reset(), {}
    while len(scores) < n_episodes:
        observations, _, dones, infos = env.step(act(observations))
        for slot in dones.nonzero()[0]:
            scores.setdefault(slot, infos[slot]["episode"]["r"])
    env.close()
    return float(np.mean(list(scores.values())))


def score_of(model: BaseAlgorithm, env_id: str, seed: int, n_episodes: int = 100) -> float:
    return mean_score(lambda batch: model.predict(batch, deterministic=True)[0], env_id, seed, n_episodes)


@dataclass
class Effort:
    seconds: float = 0.0
    episodes: int = 0
    steps: int = 0
    solved: bool = False


class _SolvedError(Exception):
    """ARS ignores a callback's request to stop."""


class _UntilSolved(BaseCallback):
    def __init__(self, seed: int) -> None:
        super().__init__()
        self.seed, self.effort, self.seconds_off_clock = seed, Effort(), 0.0

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps:
            start = time.perf_counter()
            self.effort.solved = score_of(self.model, ENV_ID, self.seed) >= SOLVED
            self.seconds_off_clock += time.perf_counter() - start
            if self.effort.solved:
                raise _SolvedError


def effort_to_solve(build: Callable[[int], BaseAlgorithm], budget: int, seed: int) -> Effort:
    callback, start = _UntilSolved(seed), time.perf_counter()
    model = build(seed)
    try:
        model.learn(budget, callback)
    except _SolvedError:
        callback.effort.solved = True
    effort = callback.effort
    effort.seconds = time.perf_counter() - start - callback.seconds_off_clock
    effort.steps, effort.episodes = model.num_timesteps, model._episode_num
    if not effort.episodes:  # The peers leave the counting to their monitors.
        effort.episodes = sum(map(len, model.env.env_method("get_episode_lengths")))
    return effort


def tuned_peer(name: str) -> tuple[Callable[[int], BaseAlgorithm], int]:
    """Return a builder of "ars" or "ppo" as rl_zoo3 configures it for CartPole, and its step budget."""
    settings = yaml.safe_load(files("rl_zoo3").joinpath(f"hyperparams/{name}.yml").read_text())[ENV_ID]
    budget, n_envs, policy = (settings.pop(key) for key in ("n_timesteps", "n_envs", "policy"))
    for key, value in settings.items():
        if isinstance(value, str):
            settings[key] = LinearSchedule(float(value.removeprefix("lin_")), 0, 1)

    def build(seed: int) -> BaseAlgorithm:
        env = env_util.make_vec_env(ENV_ID, n_envs)
        return {"ars": ARS, "ppo": PPO}[name](policy, env, seed=seed, device="cpu", **settings)

    return build, int(budget)


def efforts(build: Callable[[int], BaseAlgorithm], budget: int, seeds: range) -> list[Effort]:
    build(0).learn(2000)
    return [effort_to_solve(build, budget, seed) for seed in seeds]


def median(runs: list[Effort], what: str) -> float:
    return float(np.median([getattr(run, what) for run in runs]))


EFFORT_HEADER = ("", "Solved", "Seconds", "Episodes", "Steps")


def effort_row(name: str, runs: list[Effort]) -> list[str]:
    figures = f"{median(runs, 'seconds'):.3f}", f"{median(runs, 'episodes'):,.0f}", f"{median(runs, 'steps'):,.0f}"
    return [name, f"{sum(run.solved for run in runs)} of {len(runs)}", *figures]
