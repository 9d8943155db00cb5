"""A network's weights as a whole: moving them towards another's, and holding them still."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.utils import polyak_update
from torch import nn

from sb3_arena.common.compiled import compiled


@compiled
def _move_towards(own: np.ndarray, leading: np.ndarray, share: float) -> None:
    for i in range(min(len(own), len(leading))):
        own[i] += np.float32(share) * (leading[i] - own[i])


class Views:
    """Flat arrays over the memory of tensors, which compiled code changes quicker than torch can be asked to."""

    def __init__(self) -> None:
        self._addresses: list[int] = []
        self._arrays: list[np.ndarray] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Views, ()  # In a copy they would be views no longer.

    def of(self, tensors: Sequence[th.Tensor]) -> list[np.ndarray] | None:
        """None unless all are contiguous float32 on the CPU. The arrays are kept while the tensors stay put."""
        addresses = list(map(th.Tensor.data_ptr, tensors))
        if addresses != self._addresses:
            is_plain = all(each.is_cpu and each.dtype is th.float32 and each.is_contiguous() for each in tensors)
            self._arrays = [tensor.detach().numpy().reshape(-1) for tensor in tensors] if is_plain else None
            self._addresses = addresses
        return self._arrays


class Weights:
    """The tensors of a network, listed once: torch takes longer to find them than to average them."""

    def __init__(self, network: nn.Module) -> None:
        self.parameters, self.buffers = list(network.parameters()), list(network.buffers())
        self.count = sum(parameter.numel() for parameter in self.parameters)
        self.views = Views()

    def follow(self, leader: "Weights", share: float) -> None:
        """Move `share` of the way to the leader's parameters. Buffers, such as batch norm's statistics, are copied."""
        arrays, leading_arrays = self.views.of(self.parameters), leader.views.of(leader.parameters)
        if arrays and leading_arrays:
            for own, leading in zip(arrays, leading_arrays, strict=True):
                _move_towards(own, leading, share)
        else:
            polyak_update(leader.parameters, self.parameters, share)
        for own_buffer, leading_buffer in zip(self.buffers, leader.buffers, strict=True):
            own_buffer.copy_(leading_buffer)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Gradients pass through the network, but none is worked out for its parameters."""
        trained = [parameter for parameter in self.parameters if parameter.requires_grad]
        for parameter in trained:
            parameter.requires_grad = False
        try:
            yield
        finally:
            for parameter in trained:
                parameter.requires_grad = True
