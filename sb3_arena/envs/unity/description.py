"""How an agent's sensors and actuators become the spaces that SB3 knows. Models keep this, to go back into Unity.

It needs no `unity` extra.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_arena.common.labels import labels_of
from sb3_arena.envs.unity.errors import UnityError


@dataclass(frozen=True)
class UnityAgent:
    """One agent, as its Behavior Parameters describe it.

    Its action is its continuous values and then its discrete branches.

    :param name: its behaviour's, without `?team=`.
    :param team: the name of its team in the roster.
    :param sensor_shapes: in Unity's order. A rank of 3 is (channels, height, width), and a size may be 0.
    :param n_continuous: the number of continuous actions.
    :param branches: the number of options in each discrete branch.
    :param byte_sensors: the sensors whose values, from 0 to 1, are observed as bytes from 0 to 255.
    :param other_names: further behaviours, with the same sensors and actuators, that its policy also plays.
    """

    name: str
    team: str
    sensor_shapes: tuple[tuple[int, ...], ...]
    n_continuous: int
    branches: tuple[int, ...]
    byte_sensors: tuple[int, ...] = ()
    other_names: tuple[str, ...] = ()

    @cached_property
    def parts(self) -> dict[str, list[int]]:
        """The sensors in each part of the observation: one in each `picture_N`, and the rest end to end in `vector`.

        With several parts the observation is a Dict, and with one it is that part. Empty sensors are in none.
        """
        used = [sensor for sensor, shape in enumerate(self.sensor_shapes) if math.prod(shape)]
        pictures = [sensor for sensor in used if len(self.sensor_shapes[sensor]) == 3]
        vectors = [sensor for sensor in used if sensor not in pictures]
        parts = {f"picture_{number}": [sensor] for number, sensor in enumerate(pictures)}
        return dict(sorted({**parts, "vector": vectors}.items() if vectors else parts.items()))

    @cached_property
    def observation_space(self) -> spaces.Space:
        boxes: dict[str, spaces.Space] = {}
        for key, sensors in self.parts.items():
            shapes = [self.sensor_shapes[sensor] for sensor in sensors]
            if key == "vector":
                boxes[key] = spaces.Box(-np.inf, np.inf, (sum(map(math.prod, shapes)),))
            elif sensors[0] in self.byte_sensors:
                boxes[key] = spaces.Box(0, 255, shapes[0], np.uint8)
            else:
                boxes[key] = spaces.Box(-np.inf, np.inf, shapes[0])
        return spaces.Dict(boxes) if len(boxes) > 1 else next(iter(boxes.values()))

    def observe(self, readings: Sequence[np.ndarray]) -> list[np.ndarray]:
        """An array for each sensor -> one for each of `parts`. Each has a row for each of any number of agents."""
        return [
            self._vector([readings[sensor] for sensor in sensors])
            if key == "vector"
            else _as_bytes(readings[sensors[0]])
            if sensors[0] in self.byte_sensors
            else readings[sensors[0]]
            for key, sensors in self.parts.items()
        ]

    @staticmethod
    def _vector(readings: list[np.ndarray]) -> np.ndarray:
        rows = [values if values.ndim == 2 else values.reshape(len(values), -1) for values in readings]
        return rows[0] if len(rows) == 1 else np.hstack(rows)


def _as_bytes(values: np.ndarray) -> np.ndarray:
    if values.min() < 0 or values.max() > 1:
        raise UnityError(
            f"A sensor of shape {values.shape[1:]} has values outside 0 to 1, so it is no picture. "
            "Set uint8_pictures=False to keep them."
        )
    return np.rint(values * 255).astype(np.uint8)


def unity_agents(model: Any) -> list[UnityAgent]:
    """The agents that a model was made for: those of a match in the roster's order, or the one. Empty if not Unity's.

    :param model: any SB3 model, new or loaded, or an env.
    """
    return [UnityAgent(**entry) for entry in labels_of(model.action_space).get("behaviors", ())]
