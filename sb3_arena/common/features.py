"""Observations as rows of numbers. The same code serves numpy when playing and torch when exporting."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import maybe_transpose

from sb3_arena.common.nesting import leaves

#: SB3's `NatureCNN` shrinks a smaller picture to nothing.
SMALLEST_CNN_SIDE = 36
_NUMERIC = (spaces.Box, spaces.MultiBinary)
_SUPPORTED = (*_NUMERIC, spaces.Discrete, spaces.MultiDiscrete)
_HALF = np.dtype(np.float16)


def check_observation_space(space: spaces.Space) -> None:
    for part in space.values() if isinstance(space, spaces.Dict) else [space]:
        if not isinstance(part, _SUPPORTED):
            raise ValueError(
                f"Observations of {type(part).__name__} are not supported here. Use Box, Discrete, MultiDiscrete, "
                "MultiBinary or a flat Dict of those; gymnasium.wrappers.FlattenObservation converts most others."
            )


def _as_type_of(space: Any, values: np.ndarray) -> np.ndarray:
    """SubprocVecEnv passes on whatever type the env returned, and VecNormalize gives fractions for whole numbers."""
    dtype = space.dtype
    if dtype == _HALF or (dtype.kind != "f" and values.dtype.kind == "f"):  # Numba has no half precision.
        dtype = np.float32
    return values.astype(dtype, copy=False)


def flatten(observations: Any, space: spaces.Space, xp: Any = np) -> Any:
    """A batch of n observations -> (n, `spaces.flatdim(space)`), with discrete values one-hot.

    :param xp: `numpy` or `torch`, whichever holds the observations.
    """
    if isinstance(space, _NUMERIC):
        rows = observations.reshape(-1, math.prod(space.shape))
        return _as_type_of(space, rows) if xp is np else rows
    if isinstance(space, spaces.Dict):
        parts = [flatten(observations[key], part, xp) for key, part in space.items()]
        return xp.concatenate(parts if xp is np else [part.double() for part in parts], 1)
    assert isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    columns = observations.reshape(-1, math.prod(space.shape or ()))
    if isinstance(space, spaces.Discrete):
        return columns == xp.arange(int(space.start), int(space.start + space.n), device=columns.device)
    ranges = zip(space.start.ravel().tolist(), space.nvec.ravel().tolist(), strict=True)
    one_hots = [
        columns[:, i : i + 1] == xp.arange(start, start + size, device=columns.device)
        for i, (start, size) in enumerate(ranges)
    ]
    return xp.concatenate(one_hots, 1)


def unflatten(rows: np.ndarray, space: spaces.Space) -> Any:
    """Undo `flatten`."""
    if isinstance(space, spaces.Dict):
        columns = np.split(rows, np.cumsum([spaces.flatdim(part) for part in space.values()])[:-1], 1)
        return {key: unflatten(own, part) for (key, part), own in zip(space.items(), columns, strict=True)}
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        one_hots = np.split(rows, np.cumsum(sizes)[:-1], 1)  # An absent agent's are all zeros.
        rows = np.stack([one_hot.argmax(1) for one_hot in one_hots], 1) + np.ravel(space.start)
    else:
        rows = _as_type_of(space, rows)
    return rows.reshape(-1, *space.shape)  # type: ignore[misc]


def count_one_hots(space: spaces.Space) -> int:
    """How many values of a row are 1 if all of it is one-hot, else 0."""
    if isinstance(space, spaces.Dict):
        counts = [count_one_hots(part) for part in space.values()]
        return all(counts) * sum(counts)
    return int(np.prod(space.shape or ())) if isinstance(space, spaces.Discrete | spaces.MultiDiscrete) else 0


def as_batch(observation: Any, space: spaces.Space) -> tuple[Any, bool]:
    """Return what a user passed to `predict` as a batch, and whether it was one already."""
    if isinstance(space, spaces.Dict) and space.keys() <= (given := leaves(observation, space.spaces)).keys():
        parts = {key: as_batch(given[key], part) for key, part in space.items()}
        return {key: batch for key, (batch, _) in parts.items()}, any(was_batch for _, was_batch in parts.values())
    if isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
        raise ValueError("predict() got an (observation, info) pair. Unpack it: observation, info = env.reset().")
    if isinstance(space, spaces.Dict):
        raise ValueError(f"predict() needs an observation with the parts {list(space.keys())}.")
    array = np.asarray(observation)
    if array.ndim >= 3:
        array = maybe_transpose(array, space)
    if space.shape not in (array.shape, array.shape[1:]):
        raise ValueError(
            f"predict() needs an observation of shape {space.shape}, or a batch of them, not {array.shape}."
        )
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        size = space.n if isinstance(space, spaces.Discrete) else space.nvec
        if ((array < space.start) | (array >= space.start + size)).any():
            raise ValueError(f"predict() got {array}, which is not in {space}.")
    return (array[None], False) if array.shape == space.shape else (array, True)
