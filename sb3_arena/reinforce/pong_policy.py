"""The classic teaching network: N inputs, one hidden layer of M units, and the probability of each move."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from stable_baselines3.common.utils import LinearSchedule
from torch import nn

from sb3_arena.common.checks import check_choice, check_count, check_flag, check_number
from sb3_arena.common.encoding import saved_as
from sb3_arena.common.features import flatten
from sb3_arena.common.heads import Bernoulli, Categorical
from sb3_arena.common.normalizer import MEAN, SCALE, Normalizer
from sb3_arena.envs.pong.inputs import kind_of
from sb3_arena.envs.pong.wrapper import PongInput
from sb3_arena.networks.adam import Adam
from sb3_arena.networks.layers import Function, in_numpy
from sb3_arena.networks.mlp import Mlp
from sb3_arena.networks.pixels import PixelLayer, count_lit, pack, unpack
from sb3_arena.reinforce.policies import TEXTBOOK, ReinforcePolicy
from sb3_arena.reinforce.pong_shapes import POSITION_MEANS, POSITION_SCALES, shapes_for

_ACTIVATIONS: dict[str, type[nn.Module]] = {"relu": nn.ReLU, "sigmoid": nn.Sigmoid}


@saved_as("PongPolicy")
class PongPolicy(ReinforcePolicy):
    """`logits = activation(x @ hidden_weights + hidden_biases) @ output.weight.T + output.bias`.

    With two actions there is one logit, and its sigmoid is P(up). With three, their softmax gives each move's
    probability. A picture's pixels are read as 1 if lit and 0 if not; other inputs are standardised. The value that
    serves as REINFORCE's baseline plays no part in choosing a move. The network is that of Karpathy's "Deep
    Reinforcement Learning: Pong from Pixels" (2016).

    A setting left as None is picked to suit the input and the activation.

    :param observation_space: one of Pong's or, with two actions, any `Box`.
    :param action_space: `Discrete(2)` or, for Pong's observations, `Discrete(3)`.
    :param lr_schedule: SB3's argument. REINFORCE sets the learning rate itself.
    :param hidden_units: M (128).
    :param activation: "relu" (the default) or "sigmoid".
    :param init: "scaled" (the default) starts with small weights around 0; "uniform" draws every weight from [0, 1].
    :param hidden_lr_scale: multiplies the learning rate of the weights that each pixel has of its own, on top of that
        pixel's step size. None is 10 without shapes, and with them 0, at which only the shapes learn.
    :param pixel_init_std: without shapes, the standard deviation of the pixels' first weights (0.18). Few pixels are
        lit at once, so it does not shrink with their number.
    :param least_lit_count: a pixel counts as lit at least this many times (18), which caps its step size.
    :param warm_up_pictures: until this many are seen (60,000), counts are scaled up to what they would then be.
    :param smooth: learn the matrix as a mix of smooth shapes (True), if the observations are Pong's. Otherwise each
        input learns alone, and the value is a second readout of the hidden layer.
    :param centre_sums: with `init="uniform"`, centre and shrink each layer's sums once the first rallies are in
        (True). Without this, the policy starts out certain of one move, and does not learn.
    :param gain: with shapes, multiplies the hidden layer's first weights and its learning rate, and so makes units
        sharper. None is 1 for pictures and 2 for positions, and four times that with the sigmoid.
    :param shape_init_std: the standard deviation of the shapes' first weights, before the gain. None is 0.12 for
        pictures and 0.25 for positions.
    :param output_lr_scale: with shapes, multiplies the output layer's learning rate. None is 1, or 2 with the sigmoid.
    :param value_arch: the hidden layers of the value network, which reads the input's sums over the shapes (64, 64).
    :param value_lr_scale: multiplies that network's learning rate (0.5).
    """

    lit_counts: th.Tensor
    n_pictures: th.Tensor
    atari_wrapper = PongInput
    defaults: ClassVar[dict[str, Any]] = {
        **TEXTBOOK,
        "learning_rate": LinearSchedule(4e-3, 0.0, 1.0),
        "gamma": 0.985,
        "n_episodes": 8,
        "episode_decay": 0.9,
        "min_weight": 0.05,
        "clip_range": 0.3,
        "gae_lambda": 0.85,
        "ent_coef": 0.007,
        "vf_coef": 0.5,
        "batch_size": 512,
        "split_at_rewards": True,
        "normalize_advantage": True,
    }

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        hidden_units: int = 128,
        activation: str = "relu",
        init: str = "scaled",
        hidden_lr_scale: float | None = None,
        pixel_init_std: float = 0.18,
        least_lit_count: int = 18,
        warm_up_pictures: int = 60_000,
        smooth: bool = True,
        centre_sums: bool = True,
        gain: float | None = None,
        shape_init_std: float | None = None,
        output_lr_scale: float | None = None,
        value_arch: Sequence[int] = (64, 64),
        value_lr_scale: float = 0.5,
    ) -> None:
        _check_spaces(observation_space, action_space)
        check_count("hidden_units", hidden_units)
        check_choice("activation", activation, _ACTIVATIONS)
        check_choice("init", init, ("scaled", "uniform"))
        check_count("least_lit_count", least_lit_count)
        check_count("warm_up_pictures", warm_up_pictures)
        check_flag("smooth", smooth)
        check_flag("centre_sums", centre_sums)
        super().__init__(observation_space, action_space)
        kind = kind_of(observation_space) if smooth else None
        self.hidden_units, self.activation, self.init = hidden_units, activation, init
        self.least_lit_count, self.warm_up_pictures = least_lit_count, warm_up_pictures
        self.smooth, self.centre_sums, self.value_arch = smooth, centre_sums, value_arch
        self.pixel_init_std, self.value_lr_scale = pixel_init_std, value_lr_scale
        # The sigmoid's slope is at most a quarter of ReLU's. Eight numbers need sharper units than a picture does.
        is_sigmoid, is_positions = activation == "sigmoid", kind == "positions"
        self.hidden_lr_scale = _given_or(hidden_lr_scale, 0 if kind else 10)
        self.gain = _given_or(gain, (2 if is_positions else 1) * (4 if is_sigmoid and kind else 1))
        self.shape_init_std = _given_or(shape_init_std, 0.25 if is_positions else 0.12)
        self.output_lr_scale = _given_or(output_lr_scale, 2 if is_sigmoid else 1)
        for name in "hidden_lr_scale", "pixel_init_std", "shape_init_std", "output_lr_scale", "value_lr_scale":
            check_number(name, getattr(self, name), least=0)
        check_number("gain", self.gain, above=0)

        n_inputs = spaces.flatdim(observation_space)
        self.sees_pixels = is_image_space(observation_space) and n_inputs % 64 == 0
        self.normalizer = None if self.sees_pixels else Normalizer(n_inputs)
        if self.normalizer is not None and is_positions:
            self.normalizer.statistics[[MEAN, SCALE]] = POSITION_MEANS, POSITION_SCALES
        self.head = Bernoulli(()) if action_space == spaces.Discrete(2) else Categorical(3)
        self.work_per_row = hidden_units * (2 if self.sees_pixels else n_inputs + 2)

        shapes = shapes_for(kind) if kind else None
        own_std: float | None = pixel_init_std if self.sees_pixels else n_inputs**-0.5
        if kind:
            own_std = 0 if self.hidden_lr_scale or init == "uniform" else None
        self.hidden = PixelLayer(n_inputs, hidden_units, own_std, shapes)
        self.hidden_activation = _ACTIVATIONS[activation]()
        self.output = nn.Linear(hidden_units, self.head.n_outputs)
        self.value_output: Any = (
            nn.Linear(hidden_units, 1) if shapes is None else Mlp([shapes.shape[1], *value_arch, 1], nn.ReLU)
        )
        self._draw_first_weights()
        if self.sees_pixels and self.has_shapes and self.hidden.weight is not None:
            self.hidden.weight.requires_grad_(self.hidden_lr_scale > 0)
        self.register_buffer("lit_counts", th.zeros(n_inputs))
        self.register_buffer("n_pictures", th.zeros(()))

    def _draw_first_weights(self) -> None:
        last_of_value = self.value_output[-1] if self.has_shapes else self.value_output
        for parameter in (*self.output.parameters(), *last_of_value.parameters()):
            nn.init.zeros_(parameter)
        if self.init == "uniform":
            nn.init.uniform_(self.hidden.weight, 0, 1)
            nn.init.uniform_(self.output.weight, 0, 1)
        elif self.has_shapes:
            nn.init.normal_(self.hidden.shape_weights, 0, self.gain * self.shape_init_std)
            if not self.sees_pixels:  # Or all units would bend at the one point where every input is 0.
                nn.init.normal_(self.hidden.bias, 0, 2 * self.gain * self.shape_init_std)

    @property
    def has_shapes(self) -> bool:
        """Whether the matrix is learned as a mix of smooth shapes."""
        return self.hidden.shapes is not None

    @property
    def hidden_weights(self) -> th.Tensor:
        """The N by M matrix."""
        return self.hidden.matrix()

    @property
    def hidden_biases(self) -> th.Tensor:
        """The M biases."""
        return self.hidden.bias

    @property
    def device(self) -> th.device:
        return self.output.weight.device

    def to(self, *args: Any, **kwargs: Any) -> Self:
        super().to(*args, **kwargs)
        self.hidden.cpu()
        return self

    def make_optimizer(self, learning_rate: float) -> th.optim.Optimizer:
        scales = {self.hidden.weight: self.hidden_lr_scale if self.sees_pixels else 1.0}
        if self.has_shapes:
            scales |= dict.fromkeys([self.hidden.shape_weights, self.hidden.bias], self.gain)
            scales |= dict.fromkeys(self.output.parameters(), self.output_lr_scale)
            scales |= dict.fromkeys(self.value_output.parameters(), self.value_lr_scale)
        groups = [{"params": [each], "lr_scale": scale} for each, scale in scales.items() if each is not None]
        others = [parameter for parameter in self.parameters() if parameter not in scales]
        return Adam([*groups, {"params": others}], learning_rate, (0.7 if self.has_shapes else 0.9, 0.999))

    def _torch_inputs(self, observations: PyTorchObs) -> th.Tensor:
        rows = flatten(observations, self.observation_space, th)
        return (rows != 0).float() if self.normalizer is None else self.normalizer(rows)

    def extract_features(self, observations: PyTorchObs) -> th.Tensor:  # type: ignore[override]
        """The hidden layer's units."""
        return self.hidden_activation(self.hidden(self._torch_inputs(observations)))

    def outputs_from(self, features: th.Tensor) -> th.Tensor:
        return self.output(features)

    def values_from(self, features: th.Tensor) -> th.Tensor:
        return self.value_output(features)

    def _value_features(self, observations: PyTorchObs) -> th.Tensor:
        if self.hidden.shapes is None:
            return super()._value_features(observations)
        return (self._torch_inputs(observations).cpu() @ self.hidden.shapes).to(self.device)

    def _value_features_of_rows(self, rows: np.ndarray, features: th.Tensor | None = None) -> th.Tensor:
        if not self.has_shapes:
            return super()._value_features_of_rows(rows, features)
        return th.as_tensor(self.hidden.sum_shapes(self._inputs(rows)), device=self.device)

    def rows(self, observations: Any) -> np.ndarray:
        """A picture is stored as bits or, where nothing reads more of it, as its far fewer sums over the shapes."""
        if not self.sees_pixels:
            return super().rows(observations)
        needs_pixels = self.hidden.weight is not None or not self.is_stock or self.overrides("predict_values")
        return pack(observations) if needs_pixels else self.hidden.sum_shapes(pack(observations))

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
        is_first = not self.n_pictures.item()
        self.n_pictures.add_(len(rows))
        if self.sees_pixels and self.hidden_lr_scale:
            self._set_step_sizes(rows)
        elif not (self.sees_pixels or self.has_shapes):
            super().observe(rows)
        if is_first and self.init == "uniform" and self.centre_sums:
            self._centre(rows)

    @th.no_grad()
    def _centre(self, rows: np.ndarray) -> None:
        """Shift and shrink each layer, so that over these rows its sums have a mean of 0 and a small spread."""
        inputs = th.as_tensor(self._inputs(rows), device=self.device)
        for layer, spread in (self.hidden, 0.4 * self.gain), (self.output, 0.1):
            layer.weight.sub_(0.5)  # Or all sums would rise and fall together, with the number of lit pixels.
            sums = (layer(inputs) if layer is self.hidden else layer(self._stock_features(rows))).to(layer.bias)
            factor = (spread / sums.var(0, correction=0).mean().sqrt()).clamp(max=1)
            layer.weight.mul_(factor)
            layer.bias.copy_(-factor * sums.mean(0))

    def _set_step_sizes(self, rows: np.ndarray) -> None:
        """Give each pixel's own weights a step size of their own.

        A paddle's pixels are lit in one picture in ten, and any one of the ball's in one in 1,000. At one step size the
        paddles' rows thrash before the ball's have moved. So each row's step is divided by the square root of how many
        times its pixel has been lit, as the error of an average is. Trodden paths settle, and new ones learn quickly.
        """
        new_counts = np.zeros(len(self.lit_counts), np.float32)
        count_lit(rows, new_counts)
        counts = self.lit_counts.add_(th.as_tensor(new_counts, device=self.lit_counts.device)).cpu()
        n_pictures = self.n_pictures.item()
        warmed_up = (counts * max(self.warm_up_pictures / n_pictures, 1)).clamp(min=self.least_lit_count)
        # The more pixels are lit at once, the more rows push each hidden unit together.
        n_lit = max(counts.sum().item() / n_pictures, 1)
        self.optimizer.state[self.hidden.weight]["row_scales"] = (warmed_up / self.warm_up_pictures * n_lit).rsqrt()


def _given_or(value: float | None, default: float) -> float:
    return default if value is None else value


def _check_spaces(observation_space: spaces.Space, action_space: spaces.Space) -> None:
    is_up_or_down = action_space == spaces.Discrete(2) and isinstance(observation_space, spaces.Box)
    if not (is_up_or_down or (action_space == spaces.Discrete(3) and kind_of(observation_space))):
        raise ValueError(
            f"Only Pong is supported by PongPolicy, and this env has the actions {action_space} and observations of "
            f"shape {observation_space.shape}. Use ALE/Pong-v5, PongNoFrameskip-v4 or sb3_arena/Pong-v0; if you make "
            "ALE's envs yourself, wrap each in sb3_arena.envs.PongInput. For another game, use MlpPolicy or CnnPolicy."
        )
