"""A multilayer perceptron that trains in torch and plays in numpy, which is some 20 times quicker on one row."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np
import torch as th
from torch import nn

Activation = Callable[[np.ndarray], np.ndarray]
#: Weights (..., inputs, outputs) and biases (..., 1, outputs). A leading axis makes it one layer for each slot.
Layer = tuple[np.ndarray, np.ndarray]

PIECE_SIZE = 1024

# They may overwrite their argument: on a large batch, fresh memory takes longer than the arithmetic.
_NUMPY_ACTIVATIONS: dict[type[nn.Module], Activation] = {
    nn.Tanh: lambda values: np.tanh(values, values),
    nn.ReLU: lambda values: np.maximum(values, 0, out=values),
    nn.Sigmoid: lambda values: np.tanh(values / 2) / 2 + 0.5,
}


def make_mlp(sizes: Sequence[int], activation_fn: type[nn.Module]) -> nn.Sequential:
    """Linear layers from `sizes[0]` inputs to `sizes[-1]` outputs, with an activation between each two."""
    modules = [module for pair in pairwise(sizes) for module in (nn.Linear(*pair), activation_fn())]
    return nn.Sequential(*modules[:-1])


def numpy_activation(activation_fn: type[nn.Module]) -> Activation:
    if activation_fn in _NUMPY_ACTIVATIONS:
        return _NUMPY_ACTIVATIONS[activation_fn]
    if not (isinstance(activation_fn, type) and issubclass(activation_fn, nn.Module)):
        raise ValueError(f"activation_fn must be a class such as torch.nn.ReLU, not {activation_fn!r}.")
    module = activation_fn().eval()
    if list(module.parameters()):
        raise ValueError(f"activation_fn {activation_fn.__name__} has weights of its own. Use one without.")
    return lambda values: module(th.from_numpy(values)).numpy()


def host_array(parameter: th.Tensor) -> np.ndarray:
    """A view of the parameter if it is on the CPU, else a copy."""
    return parameter.numpy(force=True)


def as_layers(arrays: Sequence[np.ndarray]) -> list[Layer]:
    """View weights and biases, in torch's order and layout, as layers."""
    return [(w.swapaxes(-1, -2), b[..., None, :]) for w, b in zip(arrays[::2], arrays[1::2], strict=True)]


def run_layers(values: np.ndarray, layers: Sequence[Layer], activation: Activation) -> np.ndarray:
    for depth, (weights, biases) in enumerate(layers):
        values = (activation(values) if depth else values) @ weights
        values += biases
    return values


def in_pieces(network: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray:
    """`network(rows)`. A long batch takes half as long in pieces, whose hidden layers need no fresh memory."""
    if len(rows) <= PIECE_SIZE:
        return network(rows)
    return np.concatenate([network(rows[begin : begin + PIECE_SIZE]) for begin in range(0, len(rows), PIECE_SIZE)])
