"""A linear layer for pictures in which few pixels are lit, and an Adam that touches only their weights.

Multiplying by a picture of zeros and ones is adding up the weight rows of its lit pixels: 70 rows of 12,800 in Pong.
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


def unpack(packed: np.ndarray) -> np.ndarray:
    return np.unpackbits(packed, axis=1, bitorder="little").astype(np.float32)


@compiled
def _list_lit(words: np.ndarray, lit: np.ndarray) -> int:
    """Write the numbers of the set bits into `lit`, and return how many there are."""
    n_lit = 0
    for index in range(len(words)):
        word = words[index]
        while word:
            lit[n_lit] = 64 * index + np.int64(trailing_zeros(word))
            n_lit += 1
            word &= word - np.uint64(1)
    return n_lit


@compiled
def sum_lit_rows(packed: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """`unpack(packed) @ weights`: (n, pixels / 8), (pixels, m) -> (n, m)."""
    pictures, lit = packed.view(np.uint64), np.empty(len(weights), np.uint32)
    sums = np.zeros((len(packed), weights.shape[1]), np.float32)
    for picture in range(len(pictures)):
        for k in range(_list_lit(pictures[picture], lit)):
            pixel = lit[k]
            for unit in range(weights.shape[1]):
                sums[picture, unit] += weights[pixel, unit]
    return sums


@compiled
def _row_gradients(packed: np.ndarray, upstream: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`unpack(packed).T @ upstream`, as the pixels that are lit in any picture and their rows."""
    pictures, lit = packed.view(np.uint64), np.empty(8 * packed.shape[1], np.uint32)
    anywhere = np.zeros(pictures.shape[1], np.uint64)
    for picture in range(len(pictures)):
        for index in range(len(anywhere)):
            anywhere[index] |= pictures[picture, index]
    pixels = lit[: _list_lit(anywhere, lit)].astype(np.int64)
    row_of = np.empty(len(lit), np.uint32)
    row_of[pixels] = np.arange(len(pixels))
    gradients = np.zeros((len(pixels), upstream.shape[1]), np.float32)
    for picture in range(len(pictures)):
        for k in range(_list_lit(pictures[picture], lit)):
            row = row_of[lit[k]]
            for unit in range(upstream.shape[1]):
                gradients[row, unit] += upstream[picture, unit]
    return pixels, gradients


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


@compiled
def _adam_on_rows(
    weights: np.ndarray, means: np.ndarray, squares: np.ndarray, rows: np.ndarray, gradients: np.ndarray, settings: Any
) -> None:
    step_size, mean_rate, square_rate, epsilon = settings[0], settings[1], settings[2], settings[3]
    for k in range(len(rows)):
        weight, mean, square, gradient = weights[rows[k]], means[rows[k]], squares[rows[k]], gradients[k]
        for unit in range(len(gradient)):
            new_mean = mean[unit] + mean_rate * (gradient[unit] - mean[unit])
            # A silent unit's mean would decay into the denormal numbers, on which some processors crawl.
            new_mean = new_mean if abs(new_mean) > np.float32(1e-30) else np.float32(0)
            new_square = square[unit] + square_rate * (gradient[unit] * gradient[unit] - square[unit])
            mean[unit], square[unit] = new_mean, new_square
            weight[unit] -= step_size * new_mean / (np.sqrt(new_square) + epsilon)


class RowAdam(th.optim.Adam):
    """Adam that, given a sparse gradient, updates only its rows, by the rule of `torch.optim.SparseAdam`."""

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    self._step_rows(parameter, group)
                    parameter.grad = None
        return super().step(closure)

    def _step_rows(self, parameter: th.Tensor, group: dict[str, Any]) -> None:
        state, gradient, (beta1, beta2) = self.state[parameter], parameter.grad, group["betas"]
        assert gradient is not None
        if not state:
            state.update(step=th.zeros(()), exp_avg=th.zeros_like(parameter), exp_avg_sq=th.zeros_like(parameter))
        n_steps = state["step"].add_(1).item()
        step_size = group["lr"] * (1 - beta2**n_steps) ** 0.5 / (1 - beta1**n_steps)
        tensors = parameter.detach(), state["exp_avg"], state["exp_avg_sq"], gradient._indices()[0], gradient._values()
        settings = np.array([step_size, 1 - beta1, 1 - beta2, group["eps"]], np.float32)
        _adam_on_rows(*(tensor.numpy() for tensor in tensors), settings)
