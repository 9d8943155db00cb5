"""Perceptrons with their backward pass written out, and Adam.

At these sizes autograd and torch's optimisers spend longer on bookkeeping than on arithmetic. So a network keeps its
weights in one flat tensor and works on views of it: numpy's on the CPU, where each call costs least, and torch's on
other devices. Only operations that the two libraries spell alike are used, with `xp` standing for either.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_arena.common.checks import unknown_name
from sb3_arena.common.compiled import compiled

#: A numpy array or a torch tensor.
Array = Any
#: Weights (copies, inputs, outputs) and biases (copies, 1, outputs).
Layer = tuple[Array, Array]


def library(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else th


@compiled
def _add_and_rectify(values: np.ndarray, biases: np.ndarray) -> None:
    for copy in range(values.shape[0]):
        for row in range(values.shape[1]):
            for i in range(values.shape[2]):
                value = values[copy, row, i] + biases[copy, 0, i]
                values[copy, row, i] = np.float32(0) if value < 0 else value


@compiled
def _zero_where_inactive(gradient: np.ndarray, outputs: np.ndarray) -> None:
    for copy in range(gradient.shape[0]):
        source = min(copy, len(outputs) - 1)
        for row in range(gradient.shape[1]):
            for i in range(gradient.shape[2]):
                gradient[copy, row, i] *= np.float32(outputs[source, row, i] > 0)


#: Each activation, and its slope as a function of its output.
ACTIVATIONS: dict[type[nn.Module], tuple[Callable[[Array], Array], Callable[[Array], Array]]] = {
    nn.ReLU: (lambda x: x.clip(min=0), lambda y: y > 0),
    nn.Tanh: (lambda x: library(x).tanh(x), lambda y: 1 - y * y),
    nn.LeakyReLU: (lambda x: library(x).maximum(x, 0.01 * x), lambda y: library(y).sign(y).clip(min=0.01)),
    nn.ELU: (lambda x: x.clip(min=0) + library(x).exp(x.clip(max=0)) - 1, lambda y: 1 + y.clip(max=0)),
}


class Network(nn.Module):
    """`copies` independent perceptrons of one shape, run side by side on arrays of (copies or 1, rows, values).

    :param sizes: the input, each hidden layer and the output.
    :param n_joining: how many further inputs join those of layer `joining_layer`.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation_fn: type[nn.Module],
        copies: int,
        n_joining: int = 0,
        joining_layer: int | None = None,
    ) -> None:
        super().__init__()
        if activation_fn not in ACTIVATIONS:
            name = getattr(activation_fn, "__name__", activation_fn)
            error = unknown_name("activation_fn", name, [f"nn.{kind.__name__}" for kind in ACTIVATIONS])
            raise ValueError(f"{error} MADDPG takes the classes ReLU, Tanh, LeakyReLU and ELU of torch.nn.")
        self.sizes, self.activation_fn, self.copies, self.joining_layer = sizes, activation_fn, copies, joining_layer
        self.shapes = [
            (n + n_joining * (depth == joining_layer), sizes[depth + 1]) for depth, n in enumerate(sizes[:-1])
        ]
        self.n_weights = sum(copies * (n_in + 1) * n_out for n_in, n_out in self.shapes)
        self.weights = nn.Parameter(th.empty(self.n_weights))
        for depth, layer in enumerate(self.split(self.weights.data), 1):
            # As in the DDPG paper: the last layer starts small, so that first actions and values are near zero.
            bound = 3e-3 if depth == len(self.shapes) else layer[0].shape[1] ** -0.5
            for part in layer:
                part.uniform_(-bound, bound)
            if depth - 1 == joining_layer:
                # Scaled by their own number, or a few joining inputs would be lost among the many others.
                layer[0][:, -n_joining:].uniform_(-(n_joining**-0.5), n_joining**-0.5)
        self._views: tuple[int, list[Layer]] = 0, []

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_views": (0, [])}  # In a copy they would be views no longer.

    def split(self, flat: Array) -> list[Layer]:
        """View a vector laid out like `weights` as layers."""
        layers, start = [], 0
        for n_in, n_out in self.shapes:
            middle, end = start + self.copies * n_in * n_out, start + self.copies * (n_in + 1) * n_out
            layers.append((flat[start:middle].reshape(-1, n_in, n_out), flat[middle:end].reshape(-1, 1, n_out)))
            start = end
        return layers

    def layers(self, like: Array) -> list[Layer]:
        """Views of the weights, in the library of `like`."""
        if not isinstance(like, np.ndarray):
            return self.split(self.weights)
        weights: Any = self._parameters["weights"]  # Quicker than a module's attribute lookup.
        if self._views[0] != weights.data_ptr():
            self._views = weights.data_ptr(), self.split(weights.detach().numpy())
        return self._views[1]

    def _is_compiled(self, values: Array) -> bool:
        """The usual case, ReLU on the CPU, takes one pass over a layer where numpy would take two slower ones."""
        return self.activation_fn is nn.ReLU and isinstance(values, np.ndarray)

    def trace(self, values: Array, joining: Array = None) -> list[Array]:
        """Run the network. Returns the input of each layer, which a backward pass needs, and then the output."""
        xp, activate, trace = library(values), ACTIVATIONS[self.activation_fn][0], []
        for depth, (weights, biases) in enumerate(self.layers(values)):
            if depth == self.joining_layer:
                joining = joining if len(joining) == len(values) else xp.tile(joining, (len(values), 1, 1))
                values = xp.concatenate([values, joining], -1)
            trace.append(values)
            values = values @ weights
            if depth == len(self.shapes) - 1:
                values += biases
            elif self._is_compiled(values):
                _add_and_rectify(values, biases)
            else:
                values = activate(values + biases)
        return [*trace, values]

    def forward(self, values: Array, joining: Array = None) -> Array:
        return self.trace(values, joining)[-1]

    def _back_one_layer(self, depth: int, trace: list[Array], gradient: Array) -> Array:
        """From the gradient at this layer's output to that at the output of the layer before."""
        size = self.sizes[depth]
        transposed = self.layers(gradient)[depth][0][:, :size].mT
        # numpy's matmul is slow at outer products.
        gradient = gradient * transposed if gradient.shape[-1] == 1 else gradient @ transposed
        if self._is_compiled(gradient):
            _zero_where_inactive(gradient, trace[depth])
        else:
            gradient *= ACTIVATIONS[self.activation_fn][1](trace[depth][..., :size])
        return gradient

    def weight_gradient(self, trace: list[Array], gradient: Array) -> Array:
        """A loss's gradient at the output -> its gradient with respect to `weights`."""
        xp, kind = library(gradient), {"dtype": gradient.dtype, "device": gradient.device}
        flat, ones = xp.empty(self.n_weights, **kind), xp.ones((1, 1, gradient.shape[1]), **kind)
        for depth, (for_weights, for_biases) in reversed(list(enumerate(self.split(flat)))):
            xp.matmul(trace[depth].mT, gradient, out=for_weights)
            xp.matmul(ones, gradient, out=for_biases)
            if depth:
                gradient = self._back_one_layer(depth, trace, gradient)
        return flat

    def joining_gradient(self, trace: list[Array], gradient: Array) -> Array:
        """A loss's gradient at the output -> its gradient with respect to the joining inputs."""
        assert self.joining_layer is not None
        for depth in range(len(self.shapes) - 1, self.joining_layer, -1):
            gradient = self._back_one_layer(depth, trace, gradient)
        return gradient @ self.layers(gradient)[self.joining_layer][0][:, self.sizes[self.joining_layer] :].mT

    def follow(self, leader: "Network", tau: float) -> None:
        """Move a share `tau` of the way to the leader's weights."""
        self.weights.data.lerp_(leader.weights.data, tau)


class Adam(nn.Module):
    """`torch.optim.Adam` at its default settings, for one flat tensor."""

    mean: th.Tensor
    mean_square: th.Tensor

    def __init__(self, weights: th.Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", th.zeros_like(weights))
        self.register_buffer("mean_square", th.zeros_like(weights))
        self.n_steps = 0

    def step(self, weights: th.Tensor, gradient: Array, learning_rate: float) -> None:
        self.n_steps += 1
        # The averages of a dead unit's zero gradient would decay into subnormal numbers, on which many CPUs crawl.
        gradient += 1e-15
        gradient = th.from_numpy(gradient) if isinstance(gradient, np.ndarray) else gradient
        self.mean.lerp_(gradient, 0.1)
        self.mean_square.lerp_(gradient.square_(), 0.001)
        correction = math.sqrt(1 - 0.999**self.n_steps)
        spread = th.sqrt(self.mean_square, out=gradient).add_(1e-8 * correction)
        weights.data.addcdiv_(self.mean, spread, value=-learning_rate * correction / (1 - 0.9**self.n_steps))

    def get_extra_state(self) -> th.Tensor:
        return th.tensor(self.n_steps)

    def set_extra_state(self, state: th.Tensor) -> None:
        self.n_steps = int(state)
