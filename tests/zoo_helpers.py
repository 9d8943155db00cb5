"""What the tests of the commands share. PYTEST_DONT_REWRITE"""

import os
import signal
import time

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_arena.cli import main
from sb3_arena.common.signals import stop_was_requested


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


class FailsOnSeed(BaseCallback):
    """Raises an error, or with `dies` ends its process, in the run that has this seed."""

    def __init__(self, seed: int, dies: bool = False):
        super().__init__()
        self.seed, self.dies = seed, dies

    def _on_step(self):
        if self.model.seed == self.seed and self.n_calls == 20:
            if self.dies:
                os._exit(9)
            raise OSError("The robot is unplugged.")
        return True


class CtrlC(BaseCallback):
    """Once seed 0 passes `step`, presses Ctrl-C for its parent and itself. All seeds wait there until stopped."""

    def __init__(self, step: int):
        super().__init__()
        self.step = step

    def _on_step(self):
        if self.num_timesteps >= self.step and not os.path.exists("no more"):
            if self.model.seed == 0:
                os.kill(os.getppid(), signal.SIGINT)
                signal.raise_signal(signal.SIGINT)
            while not stop_was_requested():
                time.sleep(0.01)
            time.sleep(0.8)  # A request that reaches a worker twice is still one request.
        return True


class SignalAt(BaseCallback):
    """Sends this process a signal as training passes `step`, unless it began beyond it."""

    def __init__(self, step: int, number: int):
        super().__init__()
        self.step, self.number = step, number

    def _on_step(self):
        if self.num_timesteps - self.model.n_envs < self.step <= self.num_timesteps:
            signal.raise_signal(self.number)
        return True
