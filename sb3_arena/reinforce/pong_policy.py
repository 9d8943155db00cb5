"""The classic teaching network: N inputs, one hidden layer of M units, and the probability of moving up."""

import math
from typing import Any, ClassVar

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.common.utils import LinearSchedule
from torch import nn

from sb3_arena.common.checks import check_choice, check_count, check_number
from sb3_arena.common.encoding import saved_as
from sb3_arena.common.features import flatten
from sb3_arena.common.heads import Bernoulli
from sb3_arena.common.networks import host_array, numpy_activation
from sb3_arena.common.normalizer import Normalizer
from sb3_arena.common.policies import Actor
from sb3_arena.reinforce.pixel_adam import PixelAdam
from sb3_arena.reinforce.pixels import SumLitRows, pack, sum_lit_rows
from sb3_arena.reinforce.policies import ReinforcePolicy

_ACTIVATIONS: dict[str, type[nn.Module]] = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid}
# Only the few lit pixels add to a hidden unit, so their weights need not shrink with the size of the picture.
_PIXEL_WEIGHT_SPREAD = 0.18


@saved_as("PongPolicy")
class PongPolicy(ReinforcePolicy):
    """`P(up) = sigmoid(activation(x @ hidden_weights + hidden_biases) @ output.weight + output.bias)`.

    A picture's pixels are read as 1 if lit and 0 if not; other inputs are standardised. A second readout of the hidden
    layer estimates the value for REINFORCE's baseline, and plays no part in choosing a move.

    :param hidden_units: M.
    :param activation: "relu" or "sigmoid".
    :param init: "scaled" starts with small weights around 0; "uniform" draws every weight from [0, 1].
    :param hidden_lr_scale: multiplies the learning rate of the pixels' weights, on top of `PixelAdam`'s scaling.
    """

    optimizer: PixelAdam
    defaults: ClassVar[dict[str, Any]] = {
        "learning_rate": LinearSchedule(2.4e-3, 0.0, 1.0),
        "gamma": 0.994,
        "n_episodes": 24,
        "episode_decay": 0.86,
        "min_weight": 0.03,
        # Larger steps learn no sooner, and keep unlearning the replies to serves that seldom come.
        "clip_range": 0.3,
        "gae_lambda": 0.94,
        "ent_coef": 0.004,
        # The value shares the hidden layer, and with more weight its noise drowns the policy's signal.
        "vf_coef": 0.12,
        "batch_size": 1024,
        "split_at_rewards": True,
    }

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        hidden_units: int = 128,
        activation: str = "relu",
        init: str = "scaled",
        hidden_lr_scale: float = 10.0,
    ) -> None:
        if action_space != spaces.Discrete(2) or not isinstance(observation_space, spaces.Box):
            raise ValueError(
                f"PongPolicy chooses between down and up from a Box, but this env has the actions {action_space}. "
                "Use the env sb3_arena/Pong-v0, which is ALE's Pong with those two actions and 4 frames a step."
            )
        check_count("hidden_units", hidden_units)
        check_choice("activation", activation, _ACTIVATIONS)
        check_choice("init", init, ("scaled", "uniform"))
        check_number("hidden_lr_scale", hidden_lr_scale, least=0)
        super().__init__(observation_space, action_space)
        self._settings = {"hidden_units": hidden_units, "activation": activation}
        n_inputs = spaces.flatdim(observation_space)
        self.sees_pixels = is_image_space(observation_space) and n_inputs % 64 == 0
        self.normalizer = None if self.sees_pixels else Normalizer(n_inputs)
        self.return_normalizer = Normalizer(1)
        self.head = Bernoulli(())
        self.work_per_row = hidden_units * (2 if self.sees_pixels else n_inputs + 2)

        spread = _PIXEL_WEIGHT_SPREAD if self.sees_pixels else 1 / math.sqrt(n_inputs)
        self.hidden_weights = nn.Parameter(spread * th.randn(n_inputs, hidden_units))
        self.hidden_biases = nn.Parameter(th.zeros(hidden_units))
        self.activation = _ACTIVATIONS[activation]()
        self.output = nn.Linear(hidden_units, 1)
        self.value_output = nn.Linear(hidden_units, 1)
        for parameter in (*self.output.parameters(), *self.value_output.parameters()):
            nn.init.zeros_(parameter)
        if init == "uniform":
            nn.init.uniform_(self.hidden_weights, 0, 1)
            nn.init.uniform_(self.output.weight, 0, 1)

        others = [parameter for parameter in self.parameters() if parameter is not self.hidden_weights]
        lr_scale = hidden_lr_scale if self.sees_pixels else 1.0
        groups: list[Any] = [{"params": [self.hidden_weights], "lr_scale": lr_scale}, {"params": others}]
        self.optimizer = PixelAdam(groups, lr_schedule(1), fused=True)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        spaces_ = {"observation_space": self.observation_space, "action_space": self.action_space}
        return {**spaces_, "lr_schedule": self._dummy_schedule, **self._settings}

    def rows(self, observations: Any) -> np.ndarray:
        return pack(observations) if self.sees_pixels else super().rows(observations)

    def observe(self, rows: np.ndarray) -> None:
        if self.sees_pixels:
            self.optimizer.count_pictures(self.hidden_weights, rows)
        else:
            super().observe(rows)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """The pixel layer is compiled for the CPU, and stays there whatever the device."""
        return super()._apply(
            lambda each: each if self.sees_pixels and each is self.hidden_weights else fn(each), recurse
        )

    @property
    def device(self) -> th.device:
        return self.hidden_biases.device

    def actor(self) -> Actor:
        parameters = self.hidden_weights, self.hidden_biases, self.output.weight.T, self.output.bias
        hidden_weights, hidden_biases, output_weights, output_bias = map(host_array, parameters)
        activation = numpy_activation(type(self.activation))

        def act(features: np.ndarray) -> np.ndarray:
            sums = sum_lit_rows(features, hidden_weights) if self.sees_pixels else features @ hidden_weights
            return activation(sums + hidden_biases) @ output_weights + output_bias

        return act

    def evaluate(self, features: np.ndarray) -> tuple[th.Tensor, th.Tensor]:
        if self.sees_pixels:
            sums = SumLitRows.apply(features, self.hidden_weights).to(self.device)
        else:
            sums = th.from_numpy(features).to(self.device) @ self.hidden_weights
        hidden = self.activation(sums + self.hidden_biases)
        return self.output(hidden), self.value_output(hidden).squeeze(1)

    def outputs(self, observations: PyTorchObs) -> th.Tensor:
        rows = flatten(observations, self.observation_space, th)
        inputs = (rows != 0).float() if self.normalizer is None else self.normalizer(rows)
        return self.output(self.activation(inputs @ self.hidden_weights.to(self.device) + self.hidden_biases))
