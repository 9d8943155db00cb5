"""Between a behaviour's sensors and actuators and the spaces that SB3 knows."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from gymnasium import spaces

from sb3_arena.envs.unity.errors import UnityError
from sb3_arena.envs.unity.scene import Behavior


class Layout:
    """Vector sensors are joined into one. Each picture stands alone, so with a picture and anything else it is a Dict.

    :param match_shape: `(agents,)` if a slot is a match, else `()`.
    """

    def __init__(self, behavior: Behavior, match_shape: tuple[int, ...], uint8_pictures: bool) -> None:
        self.behavior = behavior
        self._match_shape = match_shape
        self._uint8_pictures = uint8_pictures
        shapes, n_continuous, branches = behavior
        if not shapes or not (n_continuous or branches):
            raise UnityError(f"The agents have no {'actions' if shapes else 'sensors'}. Give them some in Unity.")

        self._pictures = [sensor for sensor, shape in enumerate(shapes) if len(shape) == 3]
        self._vectors = [sensor for sensor, shape in enumerate(shapes) if len(shape) != 3]
        boxes: dict[str, spaces.Space] = {}
        for number, sensor in enumerate(self._pictures):
            shape = (*match_shape, *shapes[sensor])
            picture = spaces.Box(0, 255, shape, np.uint8) if uint8_pictures else spaces.Box(-np.inf, np.inf, shape)
            boxes[f"picture_{number}"] = picture
        if self._vectors:
            size = sum(math.prod(shapes[sensor]) for sensor in self._vectors)
            boxes["vector"] = spaces.Box(-np.inf, np.inf, (*match_shape, size))
        self.keys = list(boxes)
        self._shapes = [(-1, *box.shape) for box in boxes.values()]  # type: ignore[misc]
        self.observation_space = spaces.Dict(boxes) if len(boxes) > 1 else boxes[self.keys[0]]

        # SB3 has no space for mixed actions, and matches take a Box: there, each discrete choice gets a score.
        self._is_box = bool(n_continuous or match_shape)
        self.action_space: spaces.Space
        if self._is_box:
            self.action_space = spaces.Box(-1, 1, (*match_shape, n_continuous + sum(branches)))
        else:
            self.action_space = spaces.MultiDiscrete([*branches]) if len(branches) > 1 else spaces.Discrete(branches[0])

    def observe(self, readings: Sequence[np.ndarray]) -> list[np.ndarray]:
        """One array for each sensor, with a row for each agent -> one for each of `keys`, with a row for each slot."""
        if not self._pictures and len(readings) == 1:
            return [readings[0].reshape(self._shapes[0])]
        parts = [self._picture(readings[sensor]) for sensor in self._pictures]
        if self._vectors:
            parts.append(np.hstack([readings[sensor].reshape(len(readings[0]), -1) for sensor in self._vectors]))
        return [part.reshape(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def _picture(self, values: np.ndarray) -> np.ndarray:
        if not self._uint8_pictures:
            return values
        if values.min() < 0 or values.max() > 1:
            raise UnityError(
                f"A sensor of shape {values.shape[1:]} has values outside 0 to 1, so it is no picture. "
                "Set uint8_pictures=False to keep them."
            )
        return np.rint(values * 255).astype(np.uint8)

    def agent_actions(self, actions: np.ndarray, forbidden: Callable[[], np.ndarray]) -> np.ndarray:
        """A row for each slot -> a row for each agent: the continuous values, then the discrete choices."""
        _, n_continuous, branches = self.behavior
        if not self._is_box:
            choices = actions.reshape(len(actions), -1)
            if not ((choices >= 0) & (choices < branches) & (choices % 1 == 0)).all():
                raise ValueError(f"Actions must lie in {self.action_space}, not {actions.tolist()}.")
            return choices
        values = actions.reshape(-1, actions.shape[-1]) if self._match_shape else actions
        # One call, where np.isfinite(...).all() is several: with few agents, calls are the whole cost.
        if not math.isfinite(np.vdot(values, values)):
            raise FloatingPointError("NaN or infinity in the actions given to Unity. Check the policy's weights.")
        if branches:
            # A policy with a Box for actions cannot be given masks, so they are applied here.
            scores = np.split(np.where(forbidden(), -np.inf, values[:, n_continuous:]), np.cumsum(branches)[:-1], 1)
            values = np.column_stack([values[:, :n_continuous], *(branch.argmax(axis=1) for branch in scores)])
        return values
