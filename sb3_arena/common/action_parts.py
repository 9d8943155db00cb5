"""One agent's action, whatever its space, as continuous values and discrete choices."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces


class ActionParts:
    """A space's continuous values end to end, and its discrete choices end to end, each counted from 0.

    :param space: a Box, Discrete, MultiDiscrete or MultiBinary, or a Tuple or Dict of those.
    """

    def __init__(self, space: spaces.Space) -> None:
        self.space, self.leaves = space, list(_leaves(space, space))
        boxes = [leaf for leaf in self.leaves if isinstance(leaf, spaces.Box)]
        self.low = _joined([box.low for box in boxes], np.float32)
        self.high = _joined([box.high for box in boxes], np.float32)
        discrete = [leaf for leaf in self.leaves if not isinstance(leaf, spaces.Box)]
        #: How many options each choice has.
        self.sizes: list[int] = _joined([_option_counts(leaf) for leaf in discrete], np.int64).tolist()
        self.n_values, self.n_options = len(self.low), sum(self.sizes)

    def build(self, values: np.ndarray, choices: np.ndarray) -> Any:
        """The action in the form of its own space."""
        if isinstance(self.space, spaces.Discrete):
            return int(choices[0] + self.space.start)
        unused, parts = {True: values, False: choices}, []
        for leaf in self.leaves:
            is_box, size = isinstance(leaf, spaces.Box), int(np.prod(leaf.shape))
            own, unused[is_box] = unused[is_box][:size].reshape(leaf.shape), unused[is_box][size:]
            parts.append((own + getattr(leaf, "start", 0)).astype(leaf.dtype))
        return _nested(self.space, iter(parts))

    def take_apart(self, action: Any) -> tuple[np.ndarray, np.ndarray]:
        """Undo `build`."""
        pairs = list(zip(self.leaves, _leaves(self.space, action), strict=True))
        if any(np.size(part) != np.prod(leaf.shape) for leaf, part in pairs):
            raise ValueError(f"The action {action!r} does not fit its space, {self.space}.")
        values = [part for leaf, part in pairs if isinstance(leaf, spaces.Box)]
        discrete = [(leaf, np.ravel(part)) for leaf, part in pairs if not isinstance(leaf, spaces.Box)]
        choices = _joined([part - np.ravel(getattr(leaf, "start", 0)) for leaf, part in discrete], np.int64)
        if ((choices < 0) | (choices >= self.sizes)).any():
            raise ValueError(f"The action {action!r} is not in its space, {self.space}.")
        return _joined(values, np.float32), choices

    def best_choices(self, scores: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        """(..., options) -> (..., choices): the allowed option with the highest score in each."""
        scores = scores if mask is None else np.where(mask, scores, -np.inf)
        choices = np.empty((*scores.shape[:-1], len(self.sizes)), np.int64)
        for index, (end, size) in enumerate(zip(np.cumsum(self.sizes), self.sizes, strict=True)):
            choices[..., index] = scores[..., end - size : end].argmax(-1)
        return choices

    def one_hot(self, choices: np.ndarray) -> np.ndarray:
        """(choices,) -> (options,)"""
        flags = np.zeros(self.n_options, np.float32)
        flags[np.cumsum(self.sizes, dtype=int) - np.array(self.sizes, int) + choices] = 1
        return flags


def _leaves(space: spaces.Space, tree: Any) -> Iterator[Any]:
    """The parts of `tree`, which is the space itself or one of its actions."""
    if isinstance(space, spaces.Tuple | spaces.Dict):
        for key in space.keys() if isinstance(space, spaces.Dict) else range(len(space)):
            yield from _leaves(space[key], tree[key])  # type: ignore[index]
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        yield tree
    else:
        raise ValueError(
            f"Actions of {type(space).__name__} are not supported. Use Box, Discrete, MultiDiscrete, MultiBinary, "
            "or a Tuple or Dict of those."
        )


def _nested(space: spaces.Space, parts: Iterator[np.ndarray]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _nested(part, parts) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_nested(part, parts) for part in space)
    return int(next(parts)) if isinstance(space, spaces.Discrete) else next(parts)


def _option_counts(space: Any) -> Any:
    if isinstance(space, spaces.MultiBinary):
        return np.full(space.shape, 2)
    return space.n if isinstance(space, spaces.Discrete) else space.nvec


def _joined(arrays: list[Any], dtype: Any) -> np.ndarray:
    return np.concatenate([np.empty(0), *arrays], None).astype(dtype)
