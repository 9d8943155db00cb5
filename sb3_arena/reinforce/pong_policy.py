"""The classic teaching network: N inputs, one hidden layer of M units, and the probability of moving up."""

from typing import Any, ClassVar, Self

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
from sb3_arena.common.normalizer import Normalizer
from sb3_arena.networks.adam import Adam
from sb3_arena.networks.layers import Function, in_numpy
from sb3_arena.networks.pixels import PixelLayer, count_lit, pack, unpack
from sb3_arena.reinforce.policies import TEXTBOOK, ReinforcePolicy

_ACTIVATIONS: dict[str, type[nn.Module]] = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid}


@saved_as("PongPolicy")
class PongPolicy(ReinforcePolicy):
    """`P(up) = sigmoid(activation(x @ hidden_weights + hidden_biases) @ output.weight + output.bias)`.

    A picture's pixels are read as 1 if lit and 0 if not; other inputs are standardised. A second readout of the hidden
    layer estimates the value for REINFORCE's baseline, and plays no part in choosing a move.

    :param hidden_units: M.
    :param activation: "relu" or "sigmoid".
    :param init: "scaled" starts with small weights around 0; "uniform" draws every weight from [0, 1].
    :param hidden_lr_scale: multiplies the learning rate of the pixels' weights, on top of each pixel's own step size.
    :param pixel_init_std: of the pixels' first weights. Few are lit at once, so it does not shrink with their number.
    :param least_lit_count: a pixel counts as lit at least this many times, which caps its step size.
    :param warm_up_pictures: until this many are seen, counts are scaled up to what they would then be.
    """

    lit_counts: th.Tensor
    n_pictures: th.Tensor
    defaults: ClassVar[dict[str, Any]] = {
        **TEXTBOOK,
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
        pixel_init_std: float = 0.18,
        least_lit_count: int = 18,
        warm_up_pictures: int = 60_000,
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
        check_number("pixel_init_std", pixel_init_std, least=0)
        check_count("least_lit_count", least_lit_count)
        check_count("warm_up_pictures", warm_up_pictures)
        super().__init__(observation_space, action_space)
        self.hidden_units, self.activation, self.init = hidden_units, activation, init
        self.hidden_lr_scale, self.pixel_init_std = hidden_lr_scale, pixel_init_std
        self.least_lit_count, self.warm_up_pictures = least_lit_count, warm_up_pictures
        n_inputs = spaces.flatdim(observation_space)
        self.sees_pixels = is_image_space(observation_space) and n_inputs % 64 == 0
        self.normalizer = None if self.sees_pixels else Normalizer(n_inputs)
        self.head = Bernoulli(())
        self.work_per_row = hidden_units * (2 if self.sees_pixels else n_inputs + 2)

        self.hidden = PixelLayer(n_inputs, hidden_units, pixel_init_std if self.sees_pixels else n_inputs**-0.5)
        self.hidden_activation = _ACTIVATIONS[activation]()
        self.output = nn.Linear(hidden_units, 1)
        self.value_output = nn.Linear(hidden_units, 1)
        for parameter in (*self.output.parameters(), *self.value_output.parameters()):
            nn.init.zeros_(parameter)
        if init == "uniform":
            nn.init.uniform_(self.hidden.weight, 0, 1)
            nn.init.uniform_(self.output.weight, 0, 1)
        self.register_buffer("lit_counts", th.zeros(n_inputs))
        self.register_buffer("n_pictures", th.zeros(()))

    @property
    def hidden_weights(self) -> th.Tensor:
        """The N by M matrix."""
        return self.hidden.weight

    @property
    def hidden_biases(self) -> th.Tensor:
        return self.hidden.bias

    @property
    def device(self) -> th.device:
        return self.output.weight.device

    def to(self, *args: Any, **kwargs: Any) -> Self:
        super().to(*args, **kwargs)
        self.hidden.cpu()
        return self

    def make_optimizer(self, learning_rate: float) -> th.optim.Optimizer:
        others = [parameter for parameter in self.parameters() if parameter is not self.hidden_weights]
        lr_scale = self.hidden_lr_scale if self.sees_pixels else 1.0
        return Adam([{"params": [self.hidden_weights], "lr_scale": lr_scale}, {"params": others}], learning_rate)

    def extract_features(self, observations: PyTorchObs) -> th.Tensor:  # type: ignore[override]
        """The hidden layer's units."""
        rows = flatten(observations, self.observation_space, th)
        inputs = (rows != 0).float() if self.normalizer is None else self.normalizer(rows)
        return self.hidden_activation(self.hidden(inputs))

    def outputs_from(self, features: th.Tensor) -> th.Tensor:
        return self.output(features)

    def values_from(self, features: th.Tensor) -> th.Tensor:
        return self.value_output(features)

    def rows(self, observations: Any) -> np.ndarray:
        return pack(observations) if self.sees_pixels else super().rows(observations)

    def observations(self, rows: np.ndarray) -> PyTorchObs:
        return super().observations(255 * unpack(rows) if self.sees_pixels else rows)

    def _inputs(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.normalizer is None else self.normalizer.standardize(rows)

    def _stock_features(self, rows: np.ndarray) -> th.Tensor:
        return self.hidden_activation(self.hidden(th.as_tensor(self._inputs(rows), device=self.device)))

    def _stock_actor(self) -> Function:
        hidden, activation, output = map(in_numpy, (self.hidden, self.hidden_activation, self.output))
        return lambda rows: output(activation(hidden(self._inputs(rows))))

    def observe(self, rows: np.ndarray) -> None:
        """For pictures, give each pixel a step size of its own.

        A paddle's pixels are lit in one picture in ten, and any one of the ball's in one in 1,000. At one step size the
        paddles' rows thrash before the ball's have moved. So each row's step is divided by the square root of how many
        times its pixel has been lit, as the error of an average is. Trodden paths settle, and new ones learn quickly.
        """
        if not self.sees_pixels:
            return super().observe(rows)
        new_counts = np.zeros(len(self.lit_counts), np.float32)
        count_lit(rows, new_counts)
        counts = self.lit_counts.add_(th.as_tensor(new_counts, device=self.lit_counts.device)).cpu()
        n_pictures = self.n_pictures.add_(len(rows)).item()
        warmed_up = (counts * max(self.warm_up_pictures / n_pictures, 1)).clamp(min=self.least_lit_count)
        # The more pixels are lit at once, the more rows push each hidden unit together.
        n_lit = max(counts.sum().item() / n_pictures, 1)
        self.optimizer.state[self.hidden_weights]["row_scales"] = (warmed_up / self.warm_up_pictures * n_lit).rsqrt()
