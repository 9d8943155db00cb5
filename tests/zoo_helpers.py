"""What the tests of the commands share. PYTEST_DONT_REWRITE"""

import signal

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_arena.cli import main


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sb3_arena.zoo.runs.training.usable_cores", lambda: 1)  # As the other cores run other tests.


@pytest.fixture
def cli(capsys, in_empty_folder):
    def run(command, status=0):
        capsys.readouterr()
        try:
            found = main(command.split())
        except SystemExit as stop:
            found = stop.code
        output = capsys.readouterr()
        assert found == status, output.err
        return output

    return run


def weights(model):
    return th.nn.utils.parameters_to_vector(model.policy.parameters())


class Counter(gym.Env):
    """Pays `reward` on each of `length` steps."""

    observation_space = gym.spaces.Box(0, np.inf, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length: int = 5, reward: float = 1.0):
        self.length, self.reward = length, reward

    def reset(self, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.full(1, self.steps, np.float32), self.reward, self.steps == self.length, False, {}


class Doubled(gym.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class Idle:
    policy = None

    def predict(self, observations, *_):
        return np.zeros(len(observations), int), None


gym.register("Counter-v0", Counter, disable_env_checker=True)
gym.register("Bits-v0", "stable_baselines3.common.envs:BitFlippingEnv", kwargs={"n_bits": 2}, disable_env_checker=True)


class SignalAt(BaseCallback):
    """Sends this process a signal as training passes `step`, unless it began beyond it."""

    def __init__(self, step: int, number: int):
        super().__init__()
        self.step, self.number = step, number

    def _on_step(self):
        if self.num_timesteps - self.model.n_envs < self.step <= self.num_timesteps:
            signal.raise_signal(self.number)
        return True
