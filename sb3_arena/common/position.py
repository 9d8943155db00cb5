"""Telling whether an env has been stepped, reset or seeded since we last used it."""

from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv

# Larger arrays are data that the env reads, and too slow to copy at each call of `learn`.
_MOST_COPIED_VALUES = 100_000


def _simulators(env: VecEnv) -> Iterator[Any]:
    """The innermost VecEnv, and each layer of each env that it holds in this process."""
    yield env.unwrapped
    if "vector_env" in vars(env.unwrapped):
        yield vars(env.unwrapped)["vector_env"].unwrapped
    for layer in vars(env.unwrapped).get("envs", ()):
        while isinstance(layer, gym.Wrapper):
            yield layer
            layer = layer.env
        yield layer


def _mark(value: Any) -> Any:
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.ndarray) and value.size <= _MOST_COPIED_VALUES and value.dtype != object:
        return value.tobytes()
    return value


class Position:
    """A shallow look at an env's attributes. No env has a way to say whether it was used, but using one changes these.

    It sees past every monitor, so it also notices a user who steps the bare env that they gave to the model.
    """

    def __init__(self, env: VecEnv) -> None:
        self.marks = [_mark(value) for layer in _simulators(env) for value in getattr(layer, "__dict__", {}).values()]

    def has_moved(self, env: VecEnv) -> bool:
        now = Position(env).marks
        return len(now) != len(self.marks) or not all(map(_is_same, now, self.marks))


def _is_same(now: Any, before: Any) -> bool:
    is_plain = isinstance(now, int | float | str | bytes | np.generic) and type(now) is type(before)
    return now is before or (is_plain and bool(now == before))
