"""Running standardisation of observations. It lives in the policy, so weights and statistics are never parted."""

import numpy as np
import torch as th
from torch import nn

from sb3_arena.common.checks import check_finite
from sb3_arena.common.compiled import compiled

CLIP = 10.0
COUNT, MEAN, SQUARES, SCALE = range(4)


@compiled
def _absorb(statistics: np.ndarray, rows: np.ndarray) -> bool:
    """Welford's update. Returns False, with nothing changed, if a value is not finite."""
    n_rows, size = rows.shape
    for row in range(n_rows):
        for i in range(size):
            if not np.isfinite(rows[row, i]):
                return False
    for row in range(n_rows):
        share = 1 / (statistics[COUNT, 0] + row + 1)
        for i in range(size):
            gap = rows[row, i] - statistics[MEAN, i]
            statistics[MEAN, i] += gap * share
            statistics[SQUARES, i] += gap * (rows[row, i] - statistics[MEAN, i])
    for i in range(size):
        statistics[COUNT, i] += n_rows
        # No epsilon: it would mute values that are merely tiny. A value that has never varied reads as 0.
        squares = statistics[SQUARES, i]
        statistics[SCALE, i] = np.sqrt(statistics[COUNT, i] / squares) if squares > 0 else 0.0
    return True


@compiled
def _standardize(statistics: np.ndarray, rows: np.ndarray) -> np.ndarray:
    result = np.empty(rows.shape, np.float32)
    for row in range(rows.shape[0]):
        for i in range(rows.shape[1]):
            value = (rows[row, i] - statistics[MEAN, i]) * statistics[SCALE, i]
            result[row, i] = CLIP if value > CLIP else -CLIP if value < -CLIP else value
    return result


class Normalizer(nn.Module):
    """Maps rows of `size` values to mean 0 and deviation 1, clipped at 10. Statistics are float64, on the host."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.statistics = np.zeros((4, size))
        self.statistics[SCALE] = 1

    @property
    def n_rows(self) -> int:
        return int(self.statistics[COUNT, 0])

    def update(self, rows: np.ndarray) -> None:
        if not _absorb(self.statistics, rows):
            check_finite("the env's observations", rows)

    def update_as(self, before: np.ndarray, after: np.ndarray) -> None:
        """Take in the rows that took another normaliser's statistics from `before` to `after`."""
        own, n_new = self.statistics, after[COUNT] - before[COUNT]
        # Chan's rule for joining two sets of rows, first backwards to find the new ones, and then forwards.
        mean = after[MEAN] + (after[MEAN] - before[MEAN]) * (before[COUNT] / n_new)
        squares = after[SQUARES] - before[SQUARES] - (mean - before[MEAN]) ** 2 * before[COUNT] * n_new / after[COUNT]
        gap, share = mean - own[MEAN], n_new / (own[COUNT] + n_new)
        own[SQUARES] += squares.clip(0) + gap**2 * own[COUNT] * share
        own[MEAN] += gap * share
        own[COUNT] += n_new
        own[SCALE] = np.sqrt(own[COUNT] / np.where(own[SQUARES] > 0, own[SQUARES], np.inf))

    def standardize(self, rows: np.ndarray) -> np.ndarray:
        """(n, size) of any real type -> (n, size) float32."""
        return _standardize(self.statistics, rows)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the deviation, which is given as 1 for a value that has never varied."""
        scale = self.statistics[SCALE]
        return self.statistics[MEAN], 1 / np.where(scale > 0, scale, 1)

    def forward(self, rows: th.Tensor) -> th.Tensor:
        """`standardize` for tensors, which export can trace."""
        mean, scale = (th.tensor(self.statistics[row], device=rows.device) for row in (MEAN, SCALE))
        return ((rows.double() - mean) * scale).float().clamp(-CLIP, CLIP)

    def get_extra_state(self) -> th.Tensor:
        return th.from_numpy(self.statistics)

    def set_extra_state(self, state: th.Tensor) -> None:
        if state.shape != self.statistics.shape:
            raise ValueError(f"These weights are for {state.shape[-1]} inputs, not {self.statistics.shape[-1]}.")
        self.statistics[:] = state.cpu().numpy()
