"""CEM's networks. A candidate is one of them with its weights laid out in a row."""

import copy
import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN
from torch import nn

from sb3_arena.common.checks import check_number, hidden_layers
from sb3_arena.common.compiled import compiled
from sb3_arena.common.encoding import saved_as
from sb3_arena.common.features import count_one_hots
from sb3_arena.networks.layers import Function, has_hooks, in_numpy
from sb3_arena.networks.mlp import Mlp, NetArch
from sb3_arena.networks.policies import DensePolicy


@partial(compiled, reorder_sums=True)
def run_layer(inputs: np.ndarray, candidates: np.ndarray, weights_at: int, biases_at: int, size: int) -> np.ndarray:
    """inputs (n, inputs) -> (n, size), through the layer that each of n candidates holds from the given columns on."""
    n_rows, n_inputs = inputs.shape
    outputs = np.empty((n_rows, size), np.float32)
    for row in range(n_rows):
        for unit in range(size):
            weights, total = candidates[row, weights_at + unit * n_inputs :], candidates[row, biases_at + unit]
            for i in range(n_inputs):
                total += weights[i] * inputs[row, i]
            outputs[row, unit] = total
    return outputs


class Layout(NamedTuple):
    """Where the parts of a plain perceptron lie in a candidate."""

    #: For each layer, the column of its first weight, that of its first bias, and the number of its outputs.
    layers: np.ndarray
    log_stds: slice | None
    activation: nn.Module


@saved_as("CEM MlpPolicy")
class MlpPolicy(DensePolicy):
    """One hidden layer by default.

    CEM measures the spread of a layer's weights in units of 1 / sqrt(its inputs), so that one setting suits any width.
    The scales below multiply that unit. Other arguments are those of `DensePolicy`.

    :param net_arch: the size of each hidden layer. By default there is one of 16.
    :param log_std_init: for Box actions, the log of the first standard deviation, where the bounds are -1 and 1.
    :param later_layer_scale: for the weights of the layers after the first.
    :param bias_scale: for biases. Inputs are centred, so a large bias mostly makes a candidate that ignores them.
    :param logit_scale: for a layer that gives logits. With more, a sampled action says more about the weights behind
        it, but a candidate seldom stumbles on a rare reward.
    :param offset_scale: the unit of the last biases for Box actions, which may need a steady offset such as a thrust.
    :param log_std_scale: the unit of the log standard deviations of Box actions.
    :param pass_through_gain: with `zero_policy`, the layers after the first start as rotations times this. The first
        candidates are then nearly linear policies. With 0, all layers start at zero.
    :param table_scale: with discrete observations, for the first layer's weights, each of which serves one state.
    :param shared_scale: with discrete observations, for the network's other weights, which all states share.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        net_arch: NetArch = (16,),
        activation_fn: type[nn.Module] = nn.Tanh,
        normalize_observations: bool | None = None,
        log_std_init: float = -1.5,
        later_layer_scale: float = 0.6,
        bias_scale: float = 0.15,
        logit_scale: float = 24.0,
        offset_scale: float = 0.15,
        log_std_scale: float = 0.1,
        pass_through_gain: float = 1.0,
        table_scale: float = 0.22,
        shared_scale: float = 0.02,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            observation_space, action_space, net_arch, activation_fn, normalize_observations, log_std_init, **kwargs
        )
        self.later_layer_scale, self.bias_scale, self.logit_scale = later_layer_scale, bias_scale, logit_scale
        self.offset_scale, self.log_std_scale, self.pass_through_gain = offset_scale, log_std_scale, pass_through_gain
        self.table_scale, self.shared_scale = table_scale, shared_scale
        for name in "later_layer", "bias", "logit", "offset", "log_std", "table", "shared":
            check_number(f"{name}_scale", getattr(self, f"{name}_scale"), least=0)
        check_number("pass_through_gain", pass_through_gain, least=0)

    def _layers(self) -> list[nn.Linear]:
        return [layer for layer in self.net.modules() if isinstance(layer, nn.Linear)]

    @property
    def reads_one_hots(self) -> bool:
        """Whether the network gets discrete observations as they are, with a 1 for each present value."""
        return (
            self.features_extractor is None and self.normalizer is None and bool(count_one_hots(self.observation_space))
        )

    @property
    def n_direct_inputs(self) -> int:
        """How many values of the observation the first layer reads. It is 0 behind a features extractor."""
        return self.n_inputs if self.is_stock else 0

    def _gain(self, layer: nn.Module) -> float:
        return self.logit_scale if self.log_std is None and [layer] == self._layers()[-1:] else 1.0

    @th.no_grad()
    def start_at_zero(self) -> None:
        """Make the outputs 0 whatever the observation. A features extractor and frozen layers stay as they are."""
        for depth, layer in enumerate(self._layers()):
            if layer.weight.requires_grad:
                for parameter in layer.parameters():
                    parameter.zero_()
                if depth:
                    nn.init.orthogonal_(layer.weight, self.pass_through_gain * self._gain(layer))

    def search_scales(self) -> np.ndarray:
        """The unit in which each weight's spread is measured. It is 0 for a weight that is frozen."""
        layers, units = self._layers(), dict[th.Tensor, float]()
        for module in self.modules():
            own = list(module.parameters(recurse=False))
            n_inputs = max((math.prod(parameter.shape[1:]) for parameter in own), default=1)
            if self.reads_one_hots and module in layers[:1]:
                n_inputs = count_one_hots(self.observation_space)  # The other inputs are 0.
            unit = self._gain(module) / math.sqrt(n_inputs) * (self.later_layer_scale if module in layers[1:] else 1)
            units.update((parameter, unit if parameter.ndim > 1 else unit * self.bias_scale) for parameter in own)
        if self.reads_one_hots and layers:
            for parameter in self.net.parameters():
                units[parameter] *= self.table_scale if parameter is layers[0].weight else self.shared_scale
        if self.log_std is not None:
            units[self.log_std] = self.log_std_scale
            units.update((layer.bias, self.offset_scale) for layer in layers[-1:])
        scales = [np.full(each.numel(), units[each] * each.requires_grad, np.float32) for each in self.parameters()]
        return np.concatenate(scales)

    def first_layer(self) -> np.ndarray:
        """The columns of a candidate that hold the first layer's weights, as (outputs, inputs)."""
        weights = next((layer.weight for layer in self._layers()), None)
        if weights is None:
            return np.empty((0, 0), int)
        columns = self._columns()[weights]
        return np.arange(columns.start, columns.stop).reshape(weights.shape)

    def _columns(self) -> dict[th.Tensor | None, slice]:
        columns, n_weights = dict[th.Tensor | None, slice](), 0
        for parameter in self.parameters():
            columns[parameter] = slice(n_weights, n_weights := n_weights + parameter.numel())
        return columns

    def layout(self) -> Layout | None:
        """None if the network has been changed, so that only torch can run it."""
        net = self.net
        parts = net.plain_parts() if self.is_stock and type(net) is Mlp and not has_hooks(net) else None
        if parts is None:
            return None
        columns, weights, biases = self._columns(), parts[0][::2], parts[0][1::2]
        layers = [(columns[w].start, columns[b].start, len(b)) for w, b in zip(weights, biases, strict=True)]
        return Layout(np.array(layers), columns.get(self.log_std), parts[1])

    def population_actor(self, candidates: np.ndarray) -> Function:
        """Rows -> the head's outputs, with row i run through the network whose weights are row i of `candidates`."""
        if (layout := self.layout()) is None:
            actors = [self._with_weights(weights).actor() for weights in candidates]
            return lambda rows: np.concatenate([actor(row[None]) for actor, row in zip(actors, rows, strict=True)])
        layers, features, activation = layout.layers.tolist(), self.features, in_numpy(layout.activation)
        log_stds = None if layout.log_stds is None else candidates[:, layout.log_stds]

        def act(rows: np.ndarray) -> np.ndarray:
            values = features(rows)
            for depth, layer in enumerate(layers):
                values = run_layer(activation(values) if depth else values, candidates, *layer)
            return values if log_stds is None else np.concatenate([values, log_stds], 1)

        return act

    def _with_weights(self, weights: np.ndarray) -> "MlpPolicy":
        shared = self.normalizer, self.head, self.observation_space, self.action_space, self.rng
        candidate = copy.deepcopy(self, {id(part): part for part in shared})
        candidate.load_from_vector(weights.copy())
        return candidate


@saved_as("CEM LinearPolicy")
class LinearPolicy(MlpPolicy):
    """No hidden layer. The arguments are those of `MlpPolicy`."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        net_arch: NetArch = (),
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if any(hidden_layers(net_arch).values()):
            raise ValueError("LinearPolicy has no hidden layers. Use MlpPolicy, or leave net_arch out.")
        super().__init__(observation_space, action_space, net_arch, *args, **kwargs)


@saved_as("CEM CnnPolicy")
class CnnPolicy(MlpPolicy):
    """SB3's convolutional network in front of the hidden layer. The arguments are those of `MlpPolicy`."""

    def __init__(
        self, *args: Any, features_extractor_class: type[BaseFeaturesExtractor] = NatureCNN, **kwargs: Any
    ) -> None:
        super().__init__(*args, features_extractor_class=features_extractor_class, **kwargs)


#: Dict observations are flattened side by side, so the same network serves.
MultiInputPolicy = MlpPolicy
