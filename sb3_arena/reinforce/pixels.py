"""A linear layer for pictures in which few pixels are lit.

Multiplying by a picture of zeros and ones is adding up the weight rows of its lit pixels: some 25 of 3,200 in Pong.
Pictures are held as bits, 64 to a word.
"""

from typing import Any

import numpy as np
import torch as th
from numba.cpython.unsafe.numbers import trailing_zeros

from sb3_arena.common.compiled import compiled


def pack(pictures: np.ndarray) -> np.ndarray:
    """(n, ...) with a multiple of 64 pixels -> (n, pixels / 8) bytes, with a bit set where a pixel is not 0."""
    return np.packbits(pictures.reshape(-1), bitorder="little").reshape(len(pictures), -1)


@compiled
def _list_lit(words: np.ndarray, lit: np.ndarray) -> int:
    """Write the numbers of the set bits into `lit`, and return how many there are."""
    n_lit = 0
    for index in range(len(words)):
        word = words[index]
        while word:
            lit[n_lit] = 64 * index + np.int64(trailing_zeros(word))  # type: ignore[call-arg]
            n_lit += 1
            word &= word - np.uint64(1)
    return n_lit


@compiled
def sum_lit_rows(packed: np.ndarray, weights: np.ndarray) -> np.ndarray:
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
    pixels = np.unpackbits(anywhere, bitorder="little").view(bool).nonzero()[0]
    row_of = np.empty(8 * len(anywhere), np.uint32)
    row_of[pixels] = np.arange(len(pixels))
    gradients = np.zeros((len(pixels), upstream.shape[1]), np.float32)
    _add_to_lit_rows(packed, upstream, row_of, gradients)
    return pixels, gradients


@compiled
def count_lit(packed: np.ndarray, counts: np.ndarray) -> None:
    pictures, lit = packed.view(np.uint64), np.empty(len(counts), np.uint32)
    for picture in range(len(pictures)):
        for k in range(_list_lit(pictures[picture], lit)):
            counts[lit[k]] += 1


class SumLitRows(th.autograd.Function):
    """`sum_lit_rows` with a sparse gradient for the weights."""

    @staticmethod
    def forward(context: Any, packed: np.ndarray, weights: th.Tensor) -> th.Tensor:
        context.packed, context.shape = packed, weights.shape
        return th.from_numpy(sum_lit_rows(packed, weights.detach().numpy()))

    @staticmethod
    def backward(context: Any, *upstream: th.Tensor) -> tuple[None, th.Tensor]:
        pixels, rows = map(th.from_numpy, _row_gradients(context.packed, upstream[0].contiguous().numpy()))
        return None, th.sparse_coo_tensor(pixels[None], rows, context.shape, check_invariants=False)
