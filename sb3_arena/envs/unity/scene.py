"""What the wrapper needs of a running scene, whichever way it is reached."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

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
    groups: Sequence[int]
    interrupted: Sequence[bool] = ()
    #: (agents, choices): True where a discrete choice is forbidden.
    forbidden: np.ndarray | None = None


class Report(NamedTuple):
    """One message from the scene, by behaviour name. Empty batches are left out, and endings happened first."""

    decisions: dict[str, Batch]
    endings: dict[str, Batch]


#: By behaviour name, a row for each of the last decisions: the continuous values, then the discrete choices.
Actions = Mapping[str, np.ndarray]


class Scene(ABC):
    """Commands and reports take turns. They are separate calls so that several players can work at once."""

    #: Grows as behaviours first report.
    behaviors: dict[str, Behavior]
    has_camera = False

    @abstractmethod
    def send_reset(self) -> None: ...

    @abstractmethod
    def send_actions(self, actions: Actions) -> None:
        """Agents of a behaviour that is left out get zeros."""

    @abstractmethod
    def receive(self) -> Report: ...

    @abstractmethod
    def set_parameters(self, parameters: Mapping[str, float]) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


def has_channels_last(shape: Sequence[int], dimension_properties: Sequence[int]) -> bool:
    """Pictures are (height, width, channels) up to version 2 of Unity's package, and channels first from version 3."""
    if len(shape) != 3:
        return False
    spatial = [bool(flags & 2) for flags in dimension_properties]
    return spatial[0] if sum(spatial) == 2 else shape[2] <= shape[0]


def channels_first(shape: Sequence[int], channels_last: bool) -> tuple[int, ...]:
    return (shape[2], shape[0], shape[1]) if channels_last else tuple(shape)
