"""Single training runs on Tennis, timed in CPU seconds."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch as th
from stable_baselines3 import DDPG
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.cartpole import score_of
from sb3_arena import MADDPG, make_vec_env
from sb3_arena.maddpg.noise import decayed
from sb3_arena.zoo import Experiment, load_config

ENV_ID = "sb3_arena/Tennis-v0"
SOLVED, WINDOW = 0.5, 100
MAX_EPISODES = 3000
PEER_SECONDS = 100
NEAR_PERFECT, INTERVAL, MAX_STEPS = 2.5, 10_000, 100_000


@dataclass
class Run:
    """Every training episode's score and the effort, up to solving or giving up."""

    scores: list[float] = field(default_factory=list)
    solved: bool = False
    steps: int = 0
    seconds: float = 0.0

    @property
    def episodes(self) -> int:
        return len(self.scores)


class UntilSolved(BaseCallback):
    def __init__(self, max_seconds: float = math.inf) -> None:
        super().__init__()
        self.run, self.max_seconds, self.start = Run(), max_seconds, time.process_time()

    def _on_step(self) -> bool:
        run = self.run
        run.steps, run.seconds = self.num_timesteps, time.process_time() - self.start
        for env in self.locals["dones"].nonzero()[0]:
            run.scores.append(self.locals["infos"][env]["episode"]["r"])
            run.solved = run.episodes >= WINDOW and np.mean(run.scores[-WINDOW:]) >= SOLVED
            if run.solved or run.episodes == MAX_EPISODES:
                return False
        return run.seconds < self.max_seconds


def default_maddpg(seed: int, settings: dict[str, Any]) -> Run:
    MADDPG("MlpPolicy", ENV_ID).learn(1100)  # Loads the compiled code.
    watcher = UntilSolved()
    MADDPG("MlpPolicy", ENV_ID, seed=seed, **settings).learn(10**9, watcher)
    return watcher.run


def configured_maddpg(seed: int, config_name: str) -> Run:
    MADDPG("MlpPolicy", ENV_ID).learn(1100)
    watcher = UntilSolved()
    with Experiment(load_config("maddpg", ENV_ID, config_name).overlay({"n_timesteps": 10**9}), seed) as run:
        run.learn(watcher)
    return watcher.run


def held(seed: int, settings: dict[str, Any]) -> tuple[int | None, float]:
    """The steps after which the config first scores `NEAR_PERFECT`, and its score after twice as many.

    A run that never gets there has None, and its last score.
    """
    config = load_config("maddpg", ENV_ID).overlay({"n_timesteps": INTERVAL, **settings})
    with Experiment(config, seed) as experiment:
        model = experiment.learn()

        def score() -> float:
            return score_of(model, ENV_ID, seed * 10**6 + model.num_timesteps)

        while (last := score()) < NEAR_PERFECT:
            if model.num_timesteps >= MAX_STEPS:
                return None, last
            model.learn(INTERVAL, reset_num_timesteps=False)
        steps = model.num_timesteps
        model.learn(steps, reset_num_timesteps=False)
        return steps, score()


class DecayingNoise(NormalActionNoise):
    """MADDPG's noise schedule for an SB3 algorithm. SB3 gives each of the `n_envs` parallel envs a copy."""

    def __init__(self, shape: tuple[int, ...], std: float, floor: float, half_life: float, n_envs: int) -> None:
        super().__init__(np.zeros(shape), np.ones(shape))
        self.schedule, self.n_envs, self.n_steps = (std, floor, half_life), n_envs, 0

    def __call__(self) -> np.ndarray:
        self.n_steps += self.n_envs
        return super().__call__() * decayed(*self.schedule, self.n_steps)


def stock_ddpg(seed: int) -> BaseAlgorithm:
    """With what of our recipe SB3 can do: n-step returns, scaled inputs and rewards, decaying noise, few updates."""
    return DDPG(
        "MlpPolicy",
        VecNormalize(make_vec_env(ENV_ID, 4), gamma=0.98),
        learning_rate=1e-3,
        learning_starts=1000,
        batch_size=128,
        tau=0.05,
        gamma=0.98,
        n_steps=4,
        action_noise=DecayingNoise((2, 2), 0.6, 0.05, 2000, n_envs=4),
        policy_kwargs={"net_arch": [128, 128]},
        seed=seed,
    )


def solve_with_stock_ddpg(seed: int) -> Run:
    th.set_num_threads(1)
    stock_ddpg(0).learn(1100)  # Pays for torch's late imports.
    watcher = UntilSolved(PEER_SECONDS)
    stock_ddpg(seed).learn(10**9, watcher)
    return watcher.run
