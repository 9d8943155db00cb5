"""A batch's way through an `Mlp` in numpy, and its gradient's way back."""

from functools import partial
from typing import Any

import numpy as np

from sb3_arena.common.compiled import compiled
from sb3_arena.networks.layers import Activation, Layer


@partial(compiled, reorder_sums=True)
def _standardize_rows(rows: np.ndarray) -> np.ndarray:
    """`nn.LayerNorm` without weights, in place. Returns what each row was multiplied by."""
    scales, size = np.empty(len(rows), np.float32), np.float32(rows.shape[1])
    for row in range(len(rows)):
        total = squares = np.float32(0)
        for i in range(rows.shape[1]):
            total += rows[row, i]
        mean = total / size
        for i in range(rows.shape[1]):
            rows[row, i] -= mean
            squares += rows[row, i] * rows[row, i]
        scales[row] = scale = np.float32(1) / np.sqrt(squares / size + np.float32(1e-5))
        for i in range(rows.shape[1]):
            rows[row, i] *= scale
    return scales


@partial(compiled, reorder_sums=True)
def _chain_standardize(gradient: np.ndarray, outputs: np.ndarray, scales: np.ndarray) -> None:
    """From the gradient at the outputs of `_standardize_rows` to that at its inputs, in place."""
    size = np.float32(gradient.shape[1])
    for row in range(len(gradient)):
        total = along_outputs = np.float32(0)
        for i in range(gradient.shape[1]):
            total += gradient[row, i]
            along_outputs += gradient[row, i] * outputs[row, i]
        mean, slope, scale = total / size, along_outputs / size, scales[row]
        for i in range(gradient.shape[1]):
            gradient[row, i] = (gradient[row, i] - mean - slope * outputs[row, i]) * scale


def join(values: Any, joining: Any, xp: Any = np) -> Any:
    """Append `joining` to each row. If only one of the two has an axis of copies, the other serves every copy."""
    if values.ndim < joining.ndim:
        values = xp.tile(values, (len(joining), 1, 1))
    if joining.ndim < values.ndim:
        joining = xp.tile(joining, (len(values), 1, 1))
    return xp.concatenate([values, joining], -1)


class Pass:
    """Keeps from the way forward what the way back needs. The arguments are as in `Mlp`."""

    def __init__(
        self, layers: list[Layer], activation: Activation, layer_norm: bool, joining_layer: int | None
    ) -> None:
        self.layers, self.activation = layers, activation
        self.layer_norm, self.joining_layer = layer_norm, joining_layer
        #: By layer: what it read, that before anything joined it, and what its layer norm gave with each row's scale.
        self.inputs: list[np.ndarray] = []
        self.activated: list[np.ndarray] = []
        self.standardized: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def forward(self, values: np.ndarray, joining: np.ndarray | None = None) -> np.ndarray:
        for depth, (weights, biases) in enumerate(self.layers):
            if depth and self.layer_norm:
                rows = values.reshape(-1, values.shape[-1])
                self.standardized[depth] = rows, _standardize_rows(rows)
                values = rows.reshape(values.shape).copy()
            if depth:
                values = self.activation.apply(values)
            self.activated.append(values)
            if depth == self.joining_layer:
                values = join(values, joining)
            self.inputs.append(values)
            values = values @ weights
            values += biases
        return values

    def backward(self, gradient: np.ndarray, *wanted: bool) -> list[np.ndarray | None]:
        """The gradients of the input, the joining input, and each layer's weights and biases, as far as `wanted`.

        Autograd itself sums over copies that shared one input.
        """
        assert self.activation.chain is not None
        results: list[np.ndarray | None] = [None] * len(wanted)
        gradient, ones = np.ascontiguousarray(gradient), np.ones(gradient.shape[-2], np.float32)
        for depth in reversed(range(len(self.layers))):
            weights, activated, place = self.layers[depth][0].mT, self.activated[depth], 2 * depth + 2
            if wanted[place]:
                results[place] = gradient.mT @ self.inputs[depth]
            if wanted[place + 1]:
                results[place + 1] = ones @ gradient
            if depth == self.joining_layer:
                results[1] = gradient @ weights[..., activated.shape[-1] :] if wanted[1] else None
                weights = weights[..., : activated.shape[-1]]
            if not (wanted[0] or any(wanted[2:place]) or (wanted[1] and results[1] is None)):
                return results
            # numpy's matmul is slow at outer products.
            gradient = gradient * weights if gradient.shape[-1] == 1 else gradient @ weights
            if depth:
                self.activation.chain(gradient.reshape(-1), activated.reshape(-1))
            if depth in self.standardized:
                _chain_standardize(gradient.reshape(-1, gradient.shape[-1]), *self.standardized[depth])
        return [gradient, *results[1:]]
