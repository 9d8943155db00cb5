"""Adam for the pixel layer: it touches only the rows of lit pixels, and moves seldom-lit ones further.

A paddle's pixels are lit in one picture in ten, and any one of the ball's in one in 1,000. At one step size the
paddles' rows thrash before the ball's have moved. So each row's step is divided by the square root of how many times
its pixel has been lit, as the error of an average is. Well-trodden paths settle, and new ones stay quick to learn.
"""

from typing import Any

import numpy as np
import torch as th

from sb3_arena.common.compiled import compiled
from sb3_arena.reinforce.adam import Adam
from sb3_arena.reinforce.pixels import count_lit

# A pixel counts as lit at least this many times, which caps its step.
LEAST_COUNT = 18
# For this many pictures, counts are scaled up to what they would then be, so that the first steps are not huge.
WARM_UP_PICTURES = 60_000


@compiled
def _adam_on_rows(
    weights: np.ndarray,
    means: np.ndarray,
    squares: np.ndarray,
    rows: np.ndarray,
    gradients: np.ndarray,
    step_sizes: np.ndarray,
    settings: np.ndarray,
) -> None:
    mean_rate, square_rate, epsilon = settings[0], settings[1], settings[2]
    # A silent unit's mean would decay into the denormal numbers, on which some processors crawl.
    tiny = np.float32(1e-30)
    for k in range(len(rows)):
        row, step_size = np.uint64(rows[k]), step_sizes[k]
        for unit in range(gradients.shape[1]):
            gradient = gradients[k, unit]
            mean = means[row, unit] + mean_rate * (gradient - means[row, unit])
            square = squares[row, unit] + square_rate * (gradient * gradient - squares[row, unit])
            means[row, unit], squares[row, unit] = mean if abs(mean) > tiny else np.float32(0), square
            weights[row, unit] -= step_size * mean / (np.sqrt(square) + epsilon)


class PixelAdam(Adam):
    """Adam that follows the rule of `torch.optim.SparseAdam` for a sparse gradient, with a step size for each row."""

    def _pixel_state(self, weights: th.Tensor) -> dict[str, th.Tensor]:
        state = self.state[weights]
        if not state:
            state.update(step=th.zeros(()), exp_avg=th.zeros_like(weights), exp_avg_sq=th.zeros_like(weights))
            state.update(n_pictures=th.zeros(()), lit_counts=th.zeros(len(weights)), row_scales=th.ones(len(weights)))
        return state

    def count_pictures(self, weights: th.Tensor, packed: np.ndarray) -> None:
        """Set the step sizes of the rows of `weights` by these pictures and all earlier ones."""
        state, new_counts = self._pixel_state(weights), np.zeros(len(weights), np.float32)
        count_lit(packed, new_counts)
        counts = state["lit_counts"].add_(th.from_numpy(new_counts))
        n_pictures = state["n_pictures"].add_(len(packed)).item()
        shares = (counts * max(WARM_UP_PICTURES / n_pictures, 1)).clamp(min=LEAST_COUNT) / WARM_UP_PICTURES
        # The more pixels are lit at once, the more rows push each hidden unit together.
        state["row_scales"] = (shares * max(counts.sum().item() / n_pictures, 1)).rsqrt()

    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None and parameter.grad.is_sparse:
                    self._step_rows(parameter, parameter.grad, group)
                    parameter.grad = None
        return self._bare_step(closure)

    def _step_rows(self, weights: th.Tensor, gradient: th.Tensor, group: dict[str, Any]) -> None:
        state, (beta1, beta2) = self._pixel_state(weights), group["betas"]
        n_steps = state["step"].add_(1).item()
        if (np.diff(gradient._indices().numpy()[0]) <= 0).any():  # A sum of sparse gradients may repeat a row.
            gradient = gradient.coalesce()
        rows = gradient._indices().numpy()[0]
        step_size = group["lr"] * (1 - beta2**n_steps) ** 0.5 / (1 - beta1**n_steps)
        _adam_on_rows(
            weights.detach().numpy(),
            state["exp_avg"].numpy(),
            state["exp_avg_sq"].numpy(),
            rows,
            gradient._values().numpy(),
            step_size * state["row_scales"].numpy()[rows],
            np.array([1 - beta1, 1 - beta2, group["eps"]], np.float32),
        )
