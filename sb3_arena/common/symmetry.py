"""A symmetry of a game: how to turn one transition into its mirror image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_arena.common.checks import check_choice
from sb3_arena.common.encoding import saved_as


@saved_as("Symmetry")
@dataclass(frozen=True)
class Symmetry:
    """How to turn a transition into its mirror image. Flipping twice must give back the original.

    What is left out stays as it is. A discrete action counts as one-hot, so `actions` reorders its options.

    :param agents: in the mirror image, agent `i` has the observation, action and reward of agent `agents[i]`.
    :param observations: value `j` of each agent's observation is the original's value `observations[j]`.
    :param observation_signs: value `j` is then multiplied by `observation_signs[j]`, which is 1 or -1.
    :param actions: the same order, for each agent's action.
    :param action_signs: the same signs, for each agent's action.
    """

    agents: Sequence[int] | None = None
    observations: Sequence[int] | None = None
    observation_signs: Sequence[int] | None = None
    actions: Sequence[int] | None = None
    action_signs: Sequence[int] | None = None

    def __post_init__(self) -> None:
        for name, values in vars(self).items():
            if values is not None:
                object.__setattr__(self, name, _checked(name, values))
        for name in "observation", "action":
            order, signs = getattr(self, f"{name}s"), getattr(self, f"{name}_signs")
            if order and signs and len(order) != len(signs):
                raise ValueError(f"The symmetry has {len(order)} {name}s but {len(signs)} {name}_signs.")
            if order and signs and any(signs[i] != signs[j] for i, j in enumerate(order)):
                raise ValueError(f"Flipping twice must change nothing: give {name}s that trade places the same sign.")

    @property
    def swaps_agents(self) -> bool:
        return any(agent != place for place, agent in enumerate(self.agents or ()))

    def check_spaces(self, observation_space: spaces.Space, action_space: spaces.Space) -> None:
        """Raise a ValueError unless the symmetry maps each space onto itself."""
        for name, space, flip in (
            ("observation", observation_space, self.flip_observations),
            ("action", action_space, self.flip_actions),
        ):
            if not isinstance(space, spaces.Box) or len(space.shape) not in (1, 2):
                raise ValueError(f"A symmetry needs {name}s in a Box of (values,) or (agents, values), not {space}.")
            n_agents, size = (1, *space.shape)[-2:]
            for field, expected in ("agents", n_agents), (f"{name}s", size), (f"{name}_signs", size):
                if (values := getattr(self, field)) is not None and len(values) != expected:
                    raise ValueError(
                        f"The symmetry's {field} has {len(values)} entries, and this env needs {expected}: "
                        f"its {name}s have shape {space.shape}."
                    )
            bounds = np.array([space.low, space.high], float).reshape(2, n_agents, size)
            if not np.allclose(np.sort(flip(bounds), axis=0), bounds):
                raise ValueError(f"The symmetry takes {name}s out of their bounds, {space}. Check its order and signs.")

    def flip_observations(self, observations: np.ndarray) -> np.ndarray:
        """(..., agents, values) -> the same shape. With one agent, (..., values) will do."""
        return self._flip(observations, self.observations, self.observation_signs)

    def flip_actions(self, actions: np.ndarray) -> np.ndarray:
        return self._flip(actions, self.actions, self.action_signs)

    def flip_rewards(self, rewards: np.ndarray) -> np.ndarray:
        """(..., agents) -> the same shape."""
        return self._flip(rewards[..., None], None, None)[..., 0]

    def _flip(self, values: np.ndarray, order: Sequence[int] | None, signs: Sequence[int] | None) -> np.ndarray:
        if self.agents is not None and len(self.agents) > 1:
            values = values.take(self.agents, axis=-2)
        if order is not None:
            values = values.take(order, axis=-1)
        return values if signs is None else values * np.array(signs, np.int8)


def _checked(name: str, values: Any) -> tuple[int, ...]:
    values = values.tolist() if isinstance(values, np.ndarray) else values
    is_list = isinstance(values, list | tuple | range) and len(values) > 0
    if not is_list or any(isinstance(value, bool) or not isinstance(value, Real) for value in values):
        raise ValueError(f"A symmetry's {name} must be a list of numbers, not {values!r}.")
    if name.endswith("_signs"):
        if not set(values) <= {1, -1}:
            raise ValueError(f"A symmetry's {name} must each be 1 or -1, not {values}.")
    elif sorted(values) != list(range(len(values))):
        raise ValueError(f"A symmetry's {name} must hold each of 0 to {len(values) - 1} once, not {values}.")
    elif any(values[int(partner)] != i for i, partner in enumerate(values)):
        raise ValueError(f"Flipping twice must change nothing, so {name} may only trade places in pairs: {values}.")
    return tuple(int(value) for value in values)


#: A symmetry, the mapping of its arguments as YAML gives it, or several of either.
Symmetries = Symmetry | Mapping[str, Any] | Sequence[Symmetry | Mapping[str, Any]]


def as_symmetries(description: Symmetries | None) -> list[Symmetry]:
    items: Any = description if isinstance(description, list | tuple) else [] if description is None else [description]
    for item in items:
        if not isinstance(item, Symmetry | Mapping):
            raise ValueError(f"symmetry must be a Symmetry or a mapping such as {{agents: [1, 0]}}, not {item!r}.")
        for name in item if isinstance(item, Mapping) else ():
            check_choice("symmetry entry", name, [field.name for field in fields(Symmetry)])
    return [item if isinstance(item, Symmetry) else Symmetry(**item) for item in items]
