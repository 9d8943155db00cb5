"""A linear layer for pictures in which few pixels are lit.

Multiplying by a picture of zeros and ones is adding up the weight rows of its lit pixels: some 25 of 3,200 in Pong.
Pictures are held as bits, 64 to a word.
"""

from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_arena.common.checks import check_layers
from sb3_arena.common.compiled import compiled
from sb3_arena.networks.layers import Function


def pack(pictures: np.ndarray) -> np.ndarray:
    """(n, ...) with a multiple of 64 pixels -> (n, pixels / 8) bytes, with a bit set where a pixel is not 0."""
    return np.packbits(pictures.reshape(-1), bitorder="little").reshape(len(pictures), -1)


def unpack(packed: np.ndarray) -> np.ndarray:
    """Undo `pack`, into (n, pixels) of zeros and ones."""
    return np.unpackbits(packed, axis=1, bitorder="little")


@compiled
def _list_lit(words: np.ndarray, lit: np.ndarray) -> int:
    """Write the numbers of the set bits into `lit`, and return how many there are."""
    n_lit = 0
    for index in range(len(words)):
        word = words[index]
        while word:
            without_lowest = word & (word - np.uint64(1))
            lit[n_lit] = 64 * index + int(np.log2(np.float32(word - without_lowest)))
            n_lit, word = n_lit + 1, without_lowest
    return n_lit


@compiled
def _sum_lit_rows(packed: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`pictures @ weights`: (n, pixels / 8), (pixels, m) -> (n, m)."""
    pictures, lit = packed.view(np.uint64), np.empty(len(weights), np.uint32)
    sums = np.zeros((len(packed), weights.shape[1]), np.float32)
    for picture in range(len(pictures)):
        n_lit = _list_lit(pictures[picture], lit)
        for k in range(0, n_lit - 3, 4):  # Four rows at a time take two thirds as long.
            a, b, c, d = lit[k], lit[k + 1], lit[k + 2], lit[k + 3]
            for unit in range(weights.shape[1]):
                sums[picture, unit] += (weights[a, unit] + weights[b, unit]) + (weights[c, unit] + weights[d, unit])
        for k in range(n_lit - n_lit % 4, n_lit):
            pixel = lit[k]
            for unit in range(weights.shape[1]):
                sums[picture, unit] += weights[pixel, unit]
    return sums


@compiled
def _add_to_lit_rows(packed: np.ndarray, upstream: np.ndarray, row_of: np.ndarray, gradients: np.ndarray) -> None:
    pictures, lit = packed.view(np.uint64), np.empty(len(row_of), np.uint32)
    for picture in range(len(pictures)):
        for k in range(_list_lit(pictures[picture], lit)):
            row = row_of[lit[k]]
            for unit in range(upstream.shape[1]):
                gradients[row, unit] += upstream[picture, unit]


def _row_gradients(packed: np.ndarray, upstream: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`pictures.T @ upstream`, as the pixels that are lit in any picture and their rows."""
    anywhere = np.bitwise_or.reduce(packed.view(np.uint64)).view(np.uint8)
    pixels = unpack(anywhere[None])[0].view(bool).nonzero()[0]
    row_of = np.empty(8 * len(anywhere), np.uint32)
    row_of[pixels] = np.arange(len(pixels))
    gradients = np.zeros((len(pixels), upstream.shape[1]), np.float32)
    _add_to_lit_rows(packed, upstream, row_of, gradients)
    return pixels, gradients


@compiled
def count_lit(packed: np.ndarray, counts: np.ndarray) -> None:
    """Add to each pixel's count the pictures in which it is lit."""
    pictures, lit = packed.view(np.uint64), np.empty(len(counts), np.uint32)
    for picture in range(len(pictures)):
        for k in range(_list_lit(pictures[picture], lit)):
            counts[lit[k]] += 1


class _SumLitRows(th.autograd.Function):
    """`_sum_lit_rows` with a sparse gradient for the weights."""

    @staticmethod
    def forward(context: Any, packed: np.ndarray, weights: th.Tensor) -> th.Tensor:
        context.packed, context.shape = packed, weights.shape
        return th.from_numpy(_sum_lit_rows(packed, weights.detach().numpy()))

    @staticmethod
    def backward(context: Any, *upstream: th.Tensor) -> tuple[None, th.Tensor]:
        pixels, rows = map(th.from_numpy, _row_gradients(context.packed, upstream[0].contiguous().numpy()))
        return None, th.sparse_coo_tensor(pixels[None], rows, context.shape, check_invariants=False, is_coalesced=True)


class PixelLayer(nn.Module):
    """`inputs @ matrix() + bias`, with one row of the matrix for each input. It always lives on the CPU.

    The matrix is `shapes @ shape_weights + weight`. A shape is a fixed pattern over the inputs, so one learned number
    moves the weights of many neighbours together; `weight` is what each input has of its own. Either may be left out.

    Inputs are a float tensor; or the bytes that `pack` gives, for which only the rows of lit pixels are touched; or,
    in a layer without `weight`, what `sum_shapes` gives.

    :param in_features: how many inputs there are.
    :param out_features: how many outputs there are.
    :param init_std: the standard deviation of `weight` at first. None leaves `weight` out.
    :param shapes: float32 (in_features, k), where k is any other number. Their weights start at 0.
    """

    shapes: th.Tensor | None

    def __init__(
        self, in_features: int, out_features: int, init_std: float | None, shapes: np.ndarray | None = None
    ) -> None:
        super().__init__()
        check_layers([in_features, out_features])
        self.in_features, self.out_features = in_features, out_features
        self.weight: Any = None if init_std is None else nn.Parameter(init_std * th.randn(in_features, out_features))
        self.bias = nn.Parameter(th.zeros(out_features))
        self.register_buffer("shapes", None if shapes is None else th.from_numpy(shapes), persistent=False)
        self.shape_weights: Any = None
        if shapes is not None:
            self.shape_weights = nn.Parameter(th.zeros(shapes.shape[1], out_features))
            self._in_a_shape = pack(np.count_nonzero(shapes, axis=1)[None])

    def matrix(self) -> th.Tensor:
        """(in_features, out_features). With shapes it is computed anew, so writing into it changes nothing."""
        if self.shapes is None:
            return self.weight
        return self.shapes @ self.shape_weights + (0 if self.weight is None else self.weight)

    def sum_shapes(self, rows: np.ndarray) -> np.ndarray:
        """Inputs in any of their forms -> `inputs @ shapes`, (n, k)."""
        assert self.shapes is not None
        if rows.dtype == np.uint8:
            return _sum_lit_rows(rows & self._in_a_shape, self.shapes.numpy())
        return rows @ self.shapes.numpy() if rows.shape[-1] == self.in_features else rows

    def forward(self, inputs: th.Tensor) -> th.Tensor:
        rows = inputs.cpu()
        sums: th.Tensor = self.bias
        is_packed = rows.dtype is th.uint8
        if self.weight is not None:
            sums = sums + (_SumLitRows.apply(rows.numpy(), self.weight) if is_packed else rows @ self.weight)
        if self.shapes is not None:
            if is_packed:
                rows = th.from_numpy(self.sum_shapes(rows.numpy()))
            elif rows.shape[-1] == self.in_features:
                rows = rows @ self.shapes
            sums = nn.functional.linear(rows, self.shape_weights.T, sums)
        return sums.to(inputs.device)

    def in_numpy(self) -> Function:
        weight, bias, shape_weights = (
            each if each is None else each.numpy(force=True) for each in (self.weight, self.bias, self.shape_weights)
        )

        def forward(rows: np.ndarray) -> np.ndarray:
            sums: Any = bias
            if weight is not None:
                sums = sums + (_sum_lit_rows(rows, weight) if rows.dtype == np.uint8 else rows @ weight)
            return sums if shape_weights is None else self.sum_shapes(rows) @ shape_weights + sums

        return forward

    def extra_repr(self) -> str:
        n_shapes = 0 if self.shapes is None else self.shapes.shape[1]
        return f"in_features={self.in_features}, out_features={self.out_features}, shapes={n_shapes}"
