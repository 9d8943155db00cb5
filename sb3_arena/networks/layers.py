"""Layers in numpy. On a small batch torch spends far longer on each call than on its arithmetic."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th
from torch import nn

from sb3_arena.common.compiled import compiled

Function = Callable[..., np.ndarray]
#: Weights (..., inputs, outputs) and biases (..., 1, outputs). A leading axis runs several layers side by side.
Layer = tuple[np.ndarray, np.ndarray]


class Activation(NamedTuple):
    """Both functions may overwrite their first argument: fresh memory takes longer than the arithmetic."""

    apply: Function
    #: Multiplies a gradient by the slope at the given outputs, in place. Both are flat.
    chain: Callable[[np.ndarray, np.ndarray], None] | None = None


@compiled
def _relu(values: np.ndarray) -> np.ndarray:
    flat = values.reshape(-1)
    for i in range(len(flat)):
        flat[i] = np.float32(0) if flat[i] < 0 else flat[i]
    return values


@compiled
def _chain_relu(gradient: np.ndarray, outputs: np.ndarray) -> None:
    for i in range(len(gradient)):
        gradient[i] *= np.float32(outputs[i] > 0)


@compiled
def _chain_tanh(gradient: np.ndarray, outputs: np.ndarray) -> None:
    for i in range(len(gradient)):
        gradient[i] *= np.float32(1) - outputs[i] * outputs[i]


ACTIVATIONS: dict[type[nn.Module], Activation] = {
    nn.ReLU: Activation(_relu, _chain_relu),
    nn.Tanh: Activation(lambda values: np.tanh(values, values), _chain_tanh),
    nn.Sigmoid: Activation(lambda values: np.tanh(values / 2) / 2 + 0.5),
}


def as_layers(arrays: Sequence[np.ndarray]) -> list[Layer]:
    """View weights and biases, in torch's order and layout, as layers."""
    return [(arrays[i].mT, arrays[i + 1][..., None, :]) for i in range(0, len(arrays), 2)]


def run_layers(values: np.ndarray, layers: Sequence[Layer], activation: Function) -> np.ndarray:
    """The forward pass, with an activation between each two layers."""
    for depth, (weights, biases) in enumerate(layers):
        values = (activation(values) if depth else values) @ weights
        values += biases
    return values


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """Where torch notes a module's hooks. It has no public way to ask for them."""
    return module._forward_hooks, module._forward_pre_hooks, module._backward_hooks


def has_hooks(module: nn.Module) -> bool:
    return any(hook_tables(module))


def in_numpy(module: nn.Module) -> Function:
    """The module as a function of float32 arrays, with no gradient. Ask again after the weights change.

    A module that has an `in_numpy` method can offer a quick form. Anything else runs in torch.
    """
    if not has_hooks(module):
        if type(module) in ACTIVATIONS:
            return ACTIVATIONS[type(module)].apply
        if type(module) is nn.Linear and module.bias is not None:
            weight, bias = module.weight.numpy(force=True).T, module.bias.numpy(force=True)
            return lambda values: values @ weight + bias
        if "in_numpy" in vars(type(module)) and (function := module.in_numpy()):  # type: ignore[operator]
            return function
    device = next((parameter.device for parameter in module.parameters()), "cpu")
    return th.no_grad()(lambda *arrays: module(*(th.as_tensor(x, device=device) for x in arrays)).numpy(force=True))


def in_pieces(function: Function, rows: np.ndarray) -> np.ndarray:
    """`function(rows)`, in pieces that stay in the cache. Memory then does not grow with the batch."""
    if len(rows) <= 64 or len(rows) <= (size := min(max(2**23 // math.prod(rows.shape[1:]), 64), 1024)):
        return function(rows)
    return np.concatenate([function(rows[begin : begin + size]) for begin in range(0, len(rows), size)])
