"""Envs for the tests of tuning and Ray, whose best settings and whose faults are known."""

import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch as th
from threadpoolctl import threadpool_info

DIAL = "tests.tuning_envs:Dial-v0"
HANG_FILE = "DIAL_HANG_FILE"


class Dial(gym.Env):
    """Episodes of two steps that score `level`, plus `luck` times a number that the first seed decides.

    `fault` strikes at the first step: "nan", "bug", "die", or "die once", which leaves `marker` behind.
    `noise` is the standard deviation of an episode's score.
    """

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, level: float = 0.0, luck: float = 0.0, fault: str = "", marker: str = "", noise: float = 0.0):
        self.level, self.luck, self.fault, self.marker, self.noise = level, luck, fault, marker, noise

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.bonus = self.luck * np.random.default_rng([seed, int(abs(self.level) * 1e6)]).normal()
        self.steps, self.score = 0, self.level + self.bonus + self.noise * self.np_random.normal()
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if path := os.environ.get(HANG_FILE):
            signal.signal(signal.SIGTERM, signal.SIG_IGN if self.fault == "deaf" else signal.getsignal(signal.SIGTERM))
            Path(path).write_text(str(os.getpid()))
            time.sleep(600)
        if self.fault == "bug":
            raise KeyError("a bug in the env")
        if self.fault == "die" or (self.fault == "die once" and _is_first(self.marker)):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.fault == "tell threads":
            threads = {th.get_num_threads(), *(pool["num_threads"] for pool in threadpool_info())}
            Path(self.marker, str(os.getpid())).write_text(str(max(threads)))
        self.steps += 1
        reward = np.nan if self.fault == "nan" else self.score / 2
        return np.zeros(1, np.float32), reward, self.steps == 2, False, {"fuel": abs(self.level - 4)}


def thrift(model, evaluation):
    """An objective that is highest at a score of 3, and undefined above 10."""
    return -abs(evaluation.mean - 3) if evaluation.mean < 10 else np.nan


class DiesOnce(gym.Wrapper):
    """Kills its process in the middle of an episode, the first time that `marker` is missing."""

    def __init__(self, env, marker):
        super().__init__(env)
        self.marker, self.steps = marker, 0

    def step(self, action):
        self.steps += 1
        if self.steps % 50 == 5 and _is_first(self.marker):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)

    def close(self):
        Path(f"{self.marker}, closed by {os.getpid()}").touch()


def _is_first(marker):
    try:
        Path(marker).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


gym.register("Dial-v0", Dial)
