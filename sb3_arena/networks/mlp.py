"""The multilayer perceptron of all our algorithms: torch layers that train as one autograd node and act in numpy."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_arena.common.checks import check_choice, check_layers, hidden_layers
from sb3_arena.networks.layers import ACTIVATIONS, Activation, Function, as_layers, has_hooks, in_numpy, run_layers

#: The sizes of the hidden layers, or those of each network by SB3's name for it.
NetArch = Sequence[int] | Mapping[str, Sequence[int]] | Sequence[Mapping[str, Sequence[int]]]


def hidden_sizes(net_arch: NetArch, *networks: str) -> list[list[int]]:
    """Read any of SB3's forms of `net_arch`. As there, a network that a mapping leaves out has no hidden layer."""
    sizes = hidden_layers(net_arch)
    for name in sizes.keys() - {""}:
        check_choice("net_arch entry", name, networks)
    return [sizes.get(name, sizes.get("", [])) for name in networks]


class StackedLinear(nn.Module):
    """`copies` independent linear layers: (copies or 1, rows, inputs) -> (copies, rows, outputs)."""

    def __init__(self, in_features: int, out_features: int, copies: int) -> None:
        super().__init__()
        self.in_features, self.out_features, self.copies = in_features, out_features, copies
        bound = in_features**-0.5  # As `nn.Linear` starts.
        self.weight = nn.Parameter(th.empty(copies, out_features, in_features).uniform_(-bound, bound))
        self.bias = nn.Parameter(th.empty(copies, out_features).uniform_(-bound, bound))

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        return inputs @ self.weight.mT + self.bias[:, None]

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, copies={self.copies}"


class Mlp(nn.Sequential):
    """Linear layers with an activation between each two.

    It is an ordinary `nn.Sequential`. While its layers are the ones it was made with, and its activation is ReLU or
    tanh, it computes on the CPU by quicker means. Change it in any way, and it runs layer by layer in torch.

    :param sizes: of the input, each hidden layer and the output.
    :param activation_fn: the class of the activation.
    :param copies: run this many independent networks side by side, on (copies or 1, rows, inputs).
    """

    def __init__(self, sizes: Sequence[int], activation_fn: type[nn.Module], copies: int | None = None) -> None:
        if not (isinstance(activation_fn, type) and issubclass(activation_fn, nn.Module)):
            raise ValueError(f"activation_fn must be a class such as torch.nn.ReLU, not {activation_fn!r}.")
        check_layers(sizes, copies or 1)
        linear = nn.Linear if copies is None else partial(StackedLinear, copies=copies)
        super().__init__(*[module for pair in pairwise(sizes) for module in (linear(*pair), activation_fn())][:-1])
        self._as_made = list(self)

    def __getitem__(self, index: Any) -> Any:
        """A slice is a plain `nn.Sequential`, since it need not be a perceptron."""
        return nn.Sequential(*list(self)[index]) if isinstance(index, slice) else super().__getitem__(index)

    def plain_parts(self) -> tuple[list[th.Tensor], nn.Module] | None:
        """Each layer's weights and biases, and the activation; or None if these do not tell what the network does."""
        modules = list(self)
        if modules != self._as_made or any(map(has_hooks, modules)):
            return None
        activation = modules[1] if len(modules) > 1 else _NO_ACTIVATION
        if type(activation) not in ACTIVATIONS and activation.state_dict():
            return None
        return [parameter for layer in modules[::2] for parameter in (layer.weight, layer.bias)], activation

    def in_numpy(self) -> Function | None:
        if (parts := self.plain_parts()) is None:
            return None
        layers, activation = as_layers([parameter.numpy(force=True) for parameter in parts[0]]), in_numpy(parts[1])
        return lambda values: run_layers(values, layers, activation)

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        if inputs.is_cpu and inputs.dtype is th.float32 and _is_eager(inputs) and (parts := self.plain_parts()):
            parameters, activation = parts[0], ACTIVATIONS.get(type(parts[1]))
            if activation and activation.chain and inputs.ndim == parameters[0].ndim and _is_eager(parameters[0]):
                return _WholePass.apply(activation, inputs, *parameters)
        return super().forward(inputs)


_NO_ACTIVATION = nn.ReLU()


def _is_eager(tensor: th.Tensor) -> bool:
    """Whether the tensor holds numbers. Under export, tracing or `torch.func` it only records what is done to it."""
    if th.compiler.is_compiling() or th.jit.is_tracing():
        return False
    try:
        return tensor.data_ptr() != 0
    except RuntimeError:
        return False


class _WholePass(th.autograd.Function):
    """The forward and backward pass of all layers. One node costs autograd a fraction of what one for each does."""

    @staticmethod
    def forward(context: Any, activation: Activation, inputs: th.Tensor, *parameters: th.Tensor) -> th.Tensor:
        context.activation, context.inputs = activation, []
        context.layers = as_layers([parameter.numpy(force=True) for parameter in parameters])
        outputs = run_layers(inputs.numpy(force=True), context.layers, activation.apply, context.inputs)
        return th.from_numpy(outputs)

    @staticmethod
    def backward(context: Any, *upstream: th.Tensor) -> tuple[th.Tensor | None, ...]:
        if th.is_grad_enabled():
            raise RuntimeError("Mlp has no second derivative. Use its layers as a plain network: mlp[:](inputs).")
        _, for_inputs, *for_parameters = context.needs_input_grad
        gradient = np.ascontiguousarray(upstream[0].numpy())
        ones, results = np.ones(gradient.shape[-2], np.float32), list[Any]([None] * len(for_parameters))
        for depth in reversed(range(len(context.layers))):
            inputs, weights = context.inputs[depth], context.layers[depth][0].mT
            if for_parameters[2 * depth]:
                results[2 * depth] = th.from_numpy(gradient.mT @ inputs)
            if for_parameters[2 * depth + 1]:
                results[2 * depth + 1] = th.from_numpy(ones @ gradient)
            if depth or for_inputs:
                # numpy's matmul is slow at outer products.
                gradient = gradient * weights if gradient.shape[-1] == 1 else gradient @ weights
            if depth:
                context.activation.chain(gradient.reshape(-1), inputs.reshape(-1))
        # Autograd itself sums over copies that shared one input.
        return None, th.from_numpy(gradient) if for_inputs else None, *results
