"""What the wrapper needs of a running scene, whichever way it is reached."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np


class Behavior(NamedTuple):
    """The sensors and actuators of one kind of agent."""

    #: A rank of 3 is a picture: (channels, height, width).
    sensor_shapes: tuple[tuple[int, ...], ...]
    n_continuous: int
    branches: tuple[int, ...]


class Batch(NamedTuple):
    """Those agents of one behaviour that ask for a decision, or those whose episode is over."""

    ids: list[int]
    #: One float32 array for each sensor. Empty for endings that come without their observation.
    observations: list[np.ndarray]
    rewards: np.ndarray
    #: 0 for an agent that is in no group.
    groups: Sequence[int]
    interrupted: Sequence[bool] = ()
    #: (agents, options): True where an option of a discrete branch is forbidden.
    forbidden: np.ndarray | None = None


class Report(NamedTuple):
    """One message from the scene, by behaviour name. Empty batches are left out, and endings happened first."""

    decisions: dict[str, Batch]
    endings: dict[str, Batch]


#: By behaviour name, a row for each of the last decisions: the continuous values, then the discrete choices.
Actions = Mapping[str, np.ndarray]


class Scene(ABC):
    """Commands and reports take turns. They are separate calls so that several players can work at once."""

    def __init__(self) -> None:
        #: By full name, such as `Striker?team=1`. It grows as behaviours first report.
        self.behaviors: dict[str, Behavior] = {}
        #: The sensors that may be cameras, by behaviour.
        self.cameras: dict[str, list[int]] = {}
        #: The decisions of the last report.
        self.waiting: dict[str, Batch] = {}

    @abstractmethod
    def send_reset(self) -> None: ...

    def send_actions(self, actions: Actions) -> None:
        """Agents of a behaviour that is left out stay idle."""
        self._send_actions({name: actions[name] if name in actions else self.idle(name) for name in self.waiting})

    @abstractmethod
    def _send_actions(self, actions: Actions) -> None: ...

    def idle(self, name: str) -> np.ndarray:
        """Actions for the waiting agents of a behaviour: zeros, or else each branch's first allowed option."""
        (_, n_continuous, branches), batch = self.behaviors[name], self.waiting[name]
        actions = np.zeros((len(batch.ids), n_continuous + len(branches)), np.float32)
        if batch.forbidden is not None:
            for column, forbidden in enumerate(np.split(batch.forbidden, np.cumsum(branches)[:-1], 1), n_continuous):
                actions[:, column] = forbidden.argmin(1)
        return actions

    @abstractmethod
    def receive(self) -> Report: ...

    @abstractmethod
    def set_parameters(self, parameters: Mapping[str, float]) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


def behavior_of(sensor_shapes: Sequence[Sequence[int]], actuators: Any) -> Behavior:
    """With plain integers, from shapes that have their channels first and an `mlagents_envs` `ActionSpec`."""
    shapes = tuple(tuple(map(int, shape)) for shape in sensor_shapes)
    return Behavior(shapes, int(actuators.continuous_size), tuple(map(int, actuators.discrete_branches)))


def base_name(full_name: str) -> str:
    """`Striker?team=1` -> `Striker`"""
    return full_name.partition("?team=")[0]


def team_number(full_name: str) -> int:
    """`Striker?team=1` -> 1. API-4 has no teams, so there it is 0."""
    return int(full_name.partition("?team=")[2] or 0)


def has_channels_last(shape: Sequence[int], dimension_properties: Sequence[int]) -> bool:
    """Pictures are (height, width, channels) up to version 2 of Unity's package, and channels first from version 3."""
    if len(shape) != 3:
        return False
    spatial = [bool(flags & 2) for flags in dimension_properties]
    return spatial[0] if sum(spatial) == 2 else shape[2] <= shape[0]


def channels_first(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    return (shape[2], shape[0], shape[1]) if channels_last else tuple(shape)
