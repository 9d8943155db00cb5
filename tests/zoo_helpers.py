"""What the tests of the commands share. PYTEST_DONT_REWRITE"""

import signal

import pytest
import torch as th
from stable_baselines3.common.callbacks import BaseCallback

from sb3_arena.cli import main


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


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


class SignalAt(BaseCallback):
    """Sends this process a signal as training passes `step`, unless it began beyond it."""

    def __init__(self, step: int, number: int):
        super().__init__()
        self.step, self.number = step, number

    def _on_step(self):
        if self.num_timesteps - self.model.n_envs < self.step <= self.num_timesteps:
            signal.raise_signal(self.number)
        return True
