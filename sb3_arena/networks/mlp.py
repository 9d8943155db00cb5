"""The multilayer perceptron of all our algorithms: torch layers that train as one autograd node and act in numpy."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_arena.common.checks import check_choice, check_layers, hidden_layers
from sb3_arena.common.threads import blas_threads, threads_for
from sb3_arena.networks.layers import (
    ACTIVATIONS,
    Activation,
    Function,
    Layer,
    as_layers,
    hook_tables,
    in_numpy,
    run_layers,
)
from sb3_arena.networks.passes import Pass, join

#: The sizes of the hidden layers, or those of each network by SB3's name for it.
NetArch = Sequence[int] | Mapping[str, Sequence[int]] | Sequence[Mapping[str, Sequence[int]]]


def hidden_sizes(net_arch: NetArch, *networks: str, default: Sequence[int] = ()) -> list[list[int]]:
    """Read any of SB3's forms of `net_arch`. A network that a mapping leaves out gets `default`."""
    sizes = hidden_layers(net_arch)
    for name in sizes.keys() - {""}:
        check_choice("net_arch entry", name, networks)
    return [sizes.get(name, sizes.get("", list(default))) for name in networks]


class StackedLinear(nn.Module):
    """`copies` independent linear layers: (copies, rows, inputs), or shared rows, -> (copies, rows, outputs)."""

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
    :param copies: run this many independent networks side by side, on (copies, rows, inputs) or on shared rows.
    :param layer_norm: standardise a layer's outputs before each activation.
    :param joining: a layer, counted from 0, and the size of a second input that is appended to that layer's own.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation_fn: type[nn.Module],
        copies: int | None = None,
        layer_norm: bool = False,
        joining: tuple[int, int] | None = None,
    ) -> None:
        if not (isinstance(activation_fn, type) and issubclass(activation_fn, nn.Module)):
            raise ValueError(f"activation_fn must be a class such as torch.nn.ReLU, not {activation_fn!r}.")
        check_layers(sizes, copies or 1)
        linear = nn.Linear if copies is None else partial(StackedLinear, copies=copies)
        joining_layer, n_joining = joining or (None, 0)
        modules: list[nn.Module] = []
        for depth, (n_inputs, n_outputs) in enumerate(pairwise(sizes)):
            if depth and layer_norm:
                modules.append(nn.LayerNorm(n_inputs, elementwise_affine=False))
            if depth:
                modules.append(activation_fn())
            modules.append(linear(n_inputs + n_joining * (depth == joining_layer), n_outputs))
        super().__init__(*modules)
        self.layer_norm, self.joining_layer = layer_norm, joining_layer
        self._as_made, self._period = modules, 3 if layer_norm else 2
        self._hooks = [table for module in modules for table in hook_tables(module)]
        self._views: tuple[list[int], list[Layer]] = [], []

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_views": ([], [])}  # In a copy they would be views no longer.

    def __getitem__(self, index: Any) -> Any:
        """A slice is a plain `nn.Sequential`, since it need not be a perceptron."""
        return nn.Sequential(*list(self)[index]) if isinstance(index, slice) else super().__getitem__(index)

    def linear_layers(self) -> list[Any]:
        """The layers that have weights, from first to last."""
        return [module for module in self if isinstance(module, nn.Linear | StackedLinear)]

    def _parts(self) -> tuple[list[th.Tensor], nn.Module] | None:
        """Each layer's weights and biases, and the activation; or None if the network is not as it was made."""
        modules = self._as_made
        if list(self) != modules or any(self._hooks):
            return None
        activation = modules[self._period - 1] if len(modules) > 1 else _NO_ACTIVATION
        if type(activation) not in ACTIVATIONS and activation.state_dict():
            return None
        # torch takes as long to look up `layer.weight` as numpy takes to multiply a row by it.
        tables = [layer._parameters for layer in modules[:: self._period]]
        parameters: list[Any] = [table[name] for table in tables for name in _NAMES if table.get(name) is not None]
        return (parameters, activation) if len(parameters) == 2 * len(tables) else None

    def plain_parts(self) -> tuple[list[th.Tensor], nn.Module] | None:
        """Each layer's weights and biases, and the activation; or None if these do not tell what the network does."""
        return None if self.layer_norm or self.joining_layer is not None else self._parts()

    def _layers(self, parameters: Sequence[th.Tensor]) -> list[Layer]:
        """The parameters as arrays. Views are kept, since making them takes longer than running one row."""
        addresses = list(map(th.Tensor.data_ptr, parameters))
        if addresses != self._views[0] or not parameters[0].is_cpu:
            self._views = addresses, as_layers([parameter.numpy(force=True) for parameter in parameters])
        return self._views[1]

    def in_numpy(self) -> Function | None:
        if (parts := self._parts()) is None:
            return None
        layers, activation = self._layers(parts[0]), in_numpy(parts[1])
        if self.layer_norm or self.joining_layer is not None:
            return lambda *inputs: Pass(layers, Activation(activation), self.layer_norm, self.joining_layer).forward(
                *inputs
            )

        def run(values: np.ndarray) -> np.ndarray:
            if len(values) <= 32:
                return run_layers(values, layers, activation)
            # numpy would share even small products, and on a busy machine wait milliseconds for its other thread.
            with blas_threads(threads_for(len(values) * sum(weights.size for weights, _ in layers))):
                return run_layers(values, layers, activation)

        return run

    def forward(self, inputs: th.Tensor, joining: th.Tensor | None = None) -> th.Tensor:
        if inputs.is_cpu and inputs.dtype is th.float32 and _is_eager(inputs) and (parts := self._parts()):
            parameters, activation = parts[0], ACTIVATIONS.get(type(parts[1]))
            if activation and activation.chain and 2 <= inputs.ndim <= parameters[0].ndim and _is_eager(parameters[0]):
                run = Pass(self._layers(parameters), activation, self.layer_norm, self.joining_layer)
                return _WholePass.apply(run, inputs, joining, *parameters)
        joins = None if self.joining_layer is None else self.linear_layers()[self.joining_layer]
        for module in self:
            inputs = module(join(inputs, joining, th) if module is joins else inputs)
        return inputs


_NAMES = "weight", "bias"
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
    """A `Pass` as one node, which costs autograd a fraction of what one for each layer does."""

    @staticmethod
    def forward(context: Any, run: Pass, inputs: th.Tensor, joining: Any, *parameters: th.Tensor) -> th.Tensor:
        context.run = run
        return th.from_numpy(
            run.forward(inputs.numpy(force=True), None if joining is None else joining.numpy(force=True))
        )

    @staticmethod
    def backward(context: Any, *upstream: th.Tensor) -> tuple[th.Tensor | None, ...]:
        if th.is_grad_enabled():
            raise RuntimeError("Mlp has no second derivative. Use its layers as a plain network: mlp[:](inputs).")
        gradients = context.run.backward(upstream[0].numpy(), *context.needs_input_grad[1:])
        return None, *[None if gradient is None else th.from_numpy(gradient) for gradient in gradients]
