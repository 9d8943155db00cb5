"""CEM's networks. A candidate is one of them with its weights laid out in a row."""

import math
from collections.abc import Sequence

import numpy as np
from gymnasium import spaces
from torch import nn

from sb3_arena.common.encoding import saved_as
from sb3_arena.networks.layers import Function, as_layers, in_numpy, run_layers
from sb3_arena.networks.policies import DensePolicy

# Logits must differ by several units before a sampled action says much about the weights behind it.
OUTPUT_GAIN = 32.0
# Inputs are centred, so a large bias mostly makes a candidate that ignores them.
BIAS_SCALE = 0.1
LOG_STD_SCALE = 0.1
# A Box action may need a steady offset, such as the thrust to hover, which only the last biases can give.
OFFSET_SCALE = 0.2


@saved_as("CEM MlpPolicy")
class MlpPolicy(DensePolicy):
    """One hidden layer by default. The arguments are those of `DensePolicy`."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        net_arch: Sequence[int] = (16,),
        activation_fn: type[nn.Module] = nn.Tanh,
        normalize_observations: bool = True,
        log_std_init: float = -2.0,
    ) -> None:
        super().__init__(observation_space, action_space, net_arch, activation_fn, normalize_observations, log_std_init)
        self.requires_grad_(False)

    def population_actor(self, weights: np.ndarray) -> Function:
        """Run row i of the features through the candidate in row i of `weights`, all in one batched pass.

        The actor reads `weights` in place, so it follows when a row is replaced.
        """
        shapes = [parameter.shape for parameter in self.parameters()]
        blocks = np.split(weights, np.cumsum([math.prod(shape) for shape in shapes[:-1]]), axis=1)
        arrays = [block.reshape(-1, *shape) for block, shape in zip(blocks, shapes, strict=True)]
        log_stds = [] if self.log_std is None else [arrays.pop(0)]
        layers, activation = as_layers(arrays), in_numpy(self.activation_fn())

        def act(features: np.ndarray) -> np.ndarray:
            outputs = run_layers(features[:, None], layers, activation)[:, 0]
            return np.concatenate([outputs, *log_stds], 1) if log_stds else outputs

        return act

    def search_scales(self) -> np.ndarray:
        """The unit in which each weight's spread is measured, so that one setting suits layers of any width."""
        scales = [] if self.log_std is None else [np.full(self.log_std.numel(), LOG_STD_SCALE)]
        layers = [layer for layer in self.net if isinstance(layer, nn.Linear)]
        for layer in layers:
            scale = (OUTPUT_GAIN if layer is layers[-1] and self.log_std is None else 1) / math.sqrt(layer.in_features)
            scales += [np.full(layer.weight.numel(), scale), np.full(layer.out_features, scale * BIAS_SCALE)]
        if self.log_std is not None:
            scales[-1][:] = OFFSET_SCALE
        return np.concatenate(scales, dtype=np.float32)


@saved_as("CEM LinearPolicy")
class LinearPolicy(MlpPolicy):
    """No hidden layer."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        net_arch: Sequence[int] = (),
        activation_fn: type[nn.Module] = nn.Tanh,
        normalize_observations: bool = True,
        log_std_init: float = -2.0,
    ) -> None:
        if net_arch:
            raise ValueError("LinearPolicy has no hidden layers. Use MlpPolicy, or leave net_arch out.")
        super().__init__(observation_space, action_space, (), activation_fn, normalize_observations, log_std_init)


#: Dict observations are flattened side by side, so the same network serves.
MultiInputPolicy = MlpPolicy
