"""sb3-contrib's ARS, mended so that it can be stopped, saved and resumed like the other algorithms."""

from typing import Any, Self

import sb3_contrib
import torch
from stable_baselines3.common.callbacks import BaseCallback


class _Stopped(Exception):
    pass


class ARS(sb3_contrib.ARS):
    """Learns exactly as the original does, and its files open in the original."""

    weights: Any

    def learn(self, *args: Any, **kwargs: Any) -> Self:
        try:
            super().learn(*args, **kwargs)
        except _Stopped as stopped:
            stopped.args[0].on_training_end()
        return self

    def _trigger_callback(self, _locals: dict, _globals: dict, callback: BaseCallback, n_envs: int) -> None:
        # This runs once for each env, and the original counts all envs each time and ignores a stop.
        self.num_timesteps += 1
        if not callback.on_step():
            raise _Stopped(callback)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # On continuing, the original passes only the steps that are left, which turns schedules negative.
        super()._update_current_progress_remaining(num_timesteps, self._total_timesteps)

    def set_parameters(self, *args: Any, **kwargs: Any) -> None:
        super().set_parameters(*args, **kwargs)
        # The original would go on searching from where a new policy starts.
        self.weights = torch.nn.utils.parameters_to_vector(self.policy.parameters()).detach()
