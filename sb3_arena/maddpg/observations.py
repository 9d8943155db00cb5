"""The agents' observations as networks and replay hold them: (n, agents, values), padded and shrunk where need be."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from torch import nn

from sb3_arena.common.features import flatten, unflatten
from sb3_arena.common.normalizer import Normalizer
from sb3_arena.common.roster import Roster


class ObservationLayout:
    """`xp` names the library of the observations, `numpy` or `torch`.

    :param space: the env's observation space.
    :param roster: its agents.
    :param max_image_values: images are shrunk until all agents' together have no more values. None keeps their size.
    """

    def __init__(self, space: spaces.Space, roster: Roster, max_image_values: int | None = None) -> None:
        self.space, self.n_agents = space, len(roster)
        #: How many values each agent sees.
        self.sizes = [own.stop - own.start for own in roster.observation_slices]
        #: What one agent's networks read.
        self.agent_space = _agent_space(space, roster)
        self.is_image = is_image_space(self.agent_space)
        self.is_padded = len(set(self.sizes)) > 1
        if self.is_padded:
            self._is_real = (np.arange(max(self.sizes)) < np.array(self.sizes)[:, None]).ravel()
            self._sources = np.where(self._is_real, self._is_real.cumsum() - 1, 0)

        self._full_shape = shape = self.agent_space.shape
        #: The side of the squares of pixels that are averaged into one.
        self.shrinking = 1
        if self.is_image and max_image_values is not None:
            self._pixel_axes = (1, 2) if np.argmin(shape) == 0 else (0, 1)  # As SB3 finds the channels.
            while self.n_agents * math.prod(shape) > max_image_values and min(shape[i] for i in self._pixel_axes) > 1:
                self.shrinking += 1
                shape = tuple(
                    n // self.shrinking if i in self._pixel_axes else n for i, n in enumerate(self._full_shape)
                )
            self.agent_space = spaces.Box(0, 255, shape, np.uint8)
        self.size = math.prod(shape)

    def rows(self, observations: Any, xp: Any = np) -> Any:
        """n observations -> (n, agents * `size`), unscaled."""
        if self.shrinking > 1:
            return self.shrunk(observations, xp).reshape(-1, self.n_agents * self.size)
        if isinstance(self.space, spaces.Box) and observations.dtype == np.float32:
            rows = observations.reshape(len(observations), -1)  # VecNormalize gives floats for a Box of integers.
        else:
            rows = flatten(observations, self.space, xp)
        return rows[:, self._sources] * xp.asarray(self._is_real, device=rows.device) if self.is_padded else rows

    def observations(self, rows: np.ndarray) -> Any:
        """Undo `rows`, unless images were shrunk."""
        rows = rows.reshape(len(rows), -1)
        return unflatten(rows[:, self._is_real] if self.is_padded else rows, self.space)

    def shrunk(self, images: Any, xp: Any = np) -> Any:
        """Any number of agents' images -> (images, *shape), by averaging squares of pixels. A remainder is cut off."""
        images = images.reshape(-1, *self._full_shape)
        for axis in self._pixel_axes:
            before, side, after = self.agent_space.shape[:axis], self.agent_space.shape[axis], images.shape[axis + 2 :]
            whole_squares = images[(..., slice(side * self.shrinking), *[slice(None)] * len(after))]
            images = whole_squares.reshape(-1, *before, side, self.shrinking, *after).sum(axis + 2, dtype=xp.int32)
        return xp.asarray(images // self.shrinking**2, dtype=xp.uint8)


def _agent_space(space: Any, roster: Roster) -> spaces.Box:
    is_box = isinstance(space, spaces.Box)
    if len(roster) == 1 and is_box and len(space.shape) < 4:
        return space
    if is_box and len(space.shape) > 1 and space.shape[0] == len(roster):
        return spaces.Box(space.low.min(0), space.high.max(0), dtype=space.dtype.type)
    if len(roster) == 1 and is_box:
        return space
    return spaces.Box(-np.inf, np.inf, (max(own.stop - own.start for own in roster.observation_slices),))


class ActorNormalizers(nn.Module):
    """A `Normalizer` for each actor. Agents that share an actor share it, or one observation would mean two things.

    :param size: of one agent's observation.
    :param actor_agents: the agents that each actor plays.
    """

    def __init__(self, size: int, actor_agents: Iterable[Sequence[int]]) -> None:
        super().__init__()
        self.size, groups = size, [list(agents) for agents in actor_agents]
        self.normalizers = [Normalizer(size) for _ in groups]
        self._agents = [_as_index(agents) for agents in groups]
        actor_of = {agent: actor for actor, agents in enumerate(groups) for agent in agents}
        self._actors = [actor_of[agent] for agent in sorted(actor_of)]

    @property
    def statistics(self) -> np.ndarray:
        """Those of all the actors, side by side."""
        return np.concatenate([each.statistics for each in self.normalizers], 1)

    def update(self, observations: np.ndarray, acting: np.ndarray | None) -> None:
        """Take in (n, agents, size), but only where `acting` (n, agents), if that is given."""
        for normalizer, agents in zip(self.normalizers, self._agents, strict=True):
            own = observations[:, agents]
            normalizer.update(own.reshape(-1, self.size) if acting is None else own[acting[:, agents]])

    def standardize(self, observations: np.ndarray) -> np.ndarray:
        """(n, agents, size) of any real type -> the same in float32."""
        n = len(observations)
        if len(self.normalizers) == 1:
            return self.normalizers[0].standardize(observations.reshape(-1, self.size)).reshape(n, -1, self.size)
        result = np.empty(observations.shape, np.float32)
        for normalizer, agents in zip(self.normalizers, self._agents, strict=True):
            own = np.ascontiguousarray(observations[:, agents]).reshape(-1, self.size)
            result[:, agents] = normalizer.standardize(own).reshape(n, -1, self.size)
        return result

    def forward(self, observations: th.Tensor) -> th.Tensor:
        """`standardize` for tensors, which export can trace."""
        return th.stack(
            [self.normalizers[actor](observations[:, agent]) for agent, actor in enumerate(self._actors)], 1
        )

    def get_extra_state(self) -> th.Tensor:
        return th.from_numpy(self.statistics)

    def set_extra_state(self, state: th.Tensor) -> None:
        for normalizer, own in zip(self.normalizers, state.tensor_split(len(self.normalizers), 1), strict=True):
            normalizer.set_extra_state(own)


def _as_index(agents: list[int]) -> slice | list[int]:
    """A slice where one will do, since that takes no copy."""
    return slice(agents[0], agents[-1] + 1) if agents == list(range(agents[0], agents[-1] + 1)) else agents
