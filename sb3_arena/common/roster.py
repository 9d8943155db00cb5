"""The agents of a match, and how their own observations and actions make up the match's."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from statistics import fmean
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from sb3_arena.common.action_parts import ActionParts
from sb3_arena.common.checks import unknown_name
from sb3_arena.common.encoding import saved_as
from sb3_arena.common.masks import MASK_KEY, as_masks
from sb3_arena.common.teams import Groups, Teams, given_teams, roles_of, teams_by_name

#: How the episode totals of a team's agents make its score.
SCORE_RULES: dict[str, Any] = {"sum": sum, "mean": fmean, "max": max, "min": min}


@saved_as("roster")
@dataclass(frozen=True)
class Roster:
    """Who plays. A match's observation and action hold the agents' own end to end, in this order, with no padding.

    :param names: the agents' ids.
    :param observation_spaces: each agent's own.
    :param action_spaces: each agent's own.
    :param teams: the positions of each team's agents.
    :param roles: the positions of the agents that play alike: they have one team and equal spaces.
    :param keeps_images: if all agents see images of one shape, stack those instead of flattening them.
    """

    names: tuple[Hashable, ...]
    observation_spaces: tuple[spaces.Space, ...]
    action_spaces: tuple[spaces.Space, ...]
    teams: Groups
    roles: Groups
    keeps_images: bool = True

    @classmethod
    def of(
        cls,
        names: Iterable[Hashable],
        observation_spaces: Iterable[spaces.Space],
        action_spaces: Iterable[spaces.Space],
        teams: Teams | None = None,
        keeps_images: bool = True,
    ) -> Self:
        """Work out the teams and roles.

        :param names: the agents' ids.
        :param observation_spaces: each agent's own.
        :param action_spaces: each agent's own.
        :param teams: each team's agents, by name or by kind: "red" stands for "red_0", "red_1" and so on. By default
            each kind is a team, except that each "player" is on its own.
        :param keeps_images: False flattens images too.
        """
        names, observation_spaces, action_spaces = tuple(names), tuple(observation_spaces), tuple(action_spaces)
        groups = teams_by_name(names) if teams is None else given_teams(names, teams)
        roles = roles_of(names, groups, list(zip(observation_spaces, action_spaces, strict=True)))
        return cls(names, observation_spaces, action_spaces, groups, roles, keeps_images)

    def __len__(self) -> int:
        return len(self.names)

    @property
    def has_rivals(self) -> bool:
        return len(self.teams) > 1

    @cached_property
    def _positions(self) -> dict[Hashable, int]:
        return {name: index for index, name in enumerate(self.names)}

    def position(self, name: Hashable) -> int:
        if name not in self._positions:
            raise unknown_name("agent", str(name), list(map(str, self.names)))
        return self._positions[name]

    @cached_property
    def sees_images(self) -> bool:
        first = self.observation_spaces[0]
        is_image = isinstance(first, spaces.Box) and len(first.shape) == 3 and first.dtype == np.uint8
        return self.keeps_images and is_image and all(space == first for space in self.observation_spaces)

    @cached_property
    def observation_space(self) -> spaces.Box:
        """Of shape (agents, values) if all see as many, else (values,); or (agents, *image)."""
        if self.sees_images:
            image: Any = self.observation_spaces[0]
            return spaces.Box(np.stack([image.low] * len(self)), np.stack([image.high] * len(self)), dtype=np.uint8)
        boxes: list[Any] = [spaces.flatten_space(space) for space in self.observation_spaces]
        if not all(isinstance(box, spaces.Box) for box in boxes):
            raise ValueError("An agent's observation has no fixed size. Turn it into an array with a wrapper.")
        return _joint_box([box.low for box in boxes], [box.high for box in boxes])

    @cached_property
    def observation_slices(self) -> list[slice]:
        """Where each agent's values lie in the flattened joint observation."""
        return _slices(map(spaces.flatdim, self.observation_spaces))

    @cached_property
    def action_parts(self) -> list[ActionParts]:
        return [ActionParts(space) for space in self.action_spaces]

    @cached_property
    def is_discrete(self) -> bool:
        """Whether every action is."""
        return not any(parts.n_values for parts in self.action_parts)

    @cached_property
    def action_space(self) -> spaces.Box | spaces.MultiDiscrete:
        """All choices, if all actions are discrete. Else a Box: each agent's values, then a score for each option."""
        if self.is_discrete:
            return spaces.MultiDiscrete([size for parts in self.action_parts for size in parts.sizes])
        lows = [np.append(parts.low, -np.ones(parts.n_options)) for parts in self.action_parts]
        return _joint_box(lows, [np.append(parts.high, np.ones(parts.n_options)) for parts in self.action_parts])

    @cached_property
    def action_slices(self) -> list[slice]:
        """Where each agent's action lies in the flattened joint action."""
        return _slices(len(p.sizes) if self.is_discrete else p.n_values + p.n_options for p in self.action_parts)

    @cached_property
    def mask_slices(self) -> list[slice]:
        """Where each agent's options lie in the joint mask."""
        return _slices(parts.n_options for parts in self.action_parts)

    @property
    def n_options(self) -> int:
        return self.mask_slices[-1].stop

    def flags(self, names: Iterable[Hashable]) -> np.ndarray:
        """(agents,), true for those named."""
        flags = np.zeros(len(self), bool)
        flags[[self.position(name) for name in names]] = True
        return flags

    def join_observations(self, observations: Mapping[Any, Any]) -> np.ndarray:
        """Some agents' own observations -> the joint one, with zeros for the other agents."""
        joint = np.zeros(self.observation_slices[-1].stop, self.observation_space.dtype)
        for name, observation in observations.items():
            index = self.position(name)
            space, own = self.observation_spaces[index], self.observation_slices[index]
            values: Any = np.ravel(observation) if isinstance(space, spaces.Box) else spaces.flatten(space, observation)
            if len(values) != own.stop - own.start:
                raise ValueError(f"The observation of {name!r} has {len(values)} values, and its space is {space}.")
            joint[own] = values
        return joint.reshape(self.observation_space.shape)

    def split_observation(self, joint: np.ndarray, agents: Iterable[int] | None = None) -> dict[Any, Any]:
        """The own observations, by name, of the agents at these positions, or of all."""
        values = np.ravel(joint)
        return {
            self.names[index]: spaces.unflatten(self.observation_spaces[index], values[self.observation_slices[index]])
            for index in (range(len(self)) if agents is None else agents)
        }

    def join_masks(self, observations: Mapping[Any, Any], infos: Mapping[Any, Any] | None = None) -> np.ndarray | None:
        """The joint mask (options,) from each `action_mask` in the agents' observations or infos, or None."""
        joint = None
        for name, observation in observations.items():
            for source in observation, (infos or {}).get(name):
                if isinstance(source, Mapping) and source.get(MASK_KEY) is not None:
                    own = self.mask_slices[self.position(name)]
                    joint = np.ones(self.n_options, bool) if joint is None else joint
                    if own.stop > own.start:
                        joint[own] = as_masks(source[MASK_KEY], 1, own.stop - own.start)[0]
                    break
        return joint

    def split_action(
        self, joint: np.ndarray, agents: Iterable[int] | None = None, mask: np.ndarray | None = None
    ) -> dict[Any, Any]:
        """The own actions, by name, of the agents at these positions, or of all.

        They obey `mask`: the best allowed score is taken, and the first allowed option in place of a forbidden choice.
        """
        joint, actions = np.ravel(joint), {}
        if len(joint) != self.action_slices[-1].stop:
            raise ValueError(f"An action of {len(joint)} values does not fit the match's space, {self.action_space}.")
        for index in range(len(self)) if agents is None else agents:
            parts, own = self.action_parts[index], joint[self.action_slices[index]]
            values, choices = own[: parts.n_values], own[parts.n_values :]
            allowed = None if mask is None else mask[self.mask_slices[index]]
            if parts.sizes and not self.is_discrete:
                choices = parts.best_choices(choices, allowed)
            elif parts.sizes and allowed is not None and not allowed.all():
                choices = parts.best_choices(parts.one_hot(choices.astype(int)), allowed)
            actions[self.names[index]] = parts.build(values, choices)
        return actions

    def join_actions(self, actions: Mapping[Any, Any]) -> np.ndarray:
        """Some agents' own actions -> the joint one, with zeros for the other agents."""
        joint = np.zeros(self.action_slices[-1].stop, self.action_space.dtype)
        for name, action in actions.items():
            parts = self.action_parts[index := self.position(name)]
            values, choices = parts.take_apart(action)
            joint[self.action_slices[index]] = (
                choices if self.is_discrete else np.append(values, parts.one_hot(choices))
            )
        return joint.reshape(self.action_space.shape)

    def scores(self, totals: np.ndarray, rule: str) -> dict[str, Any]:
        """The entries of `info` for a match whose agents have these episode totals.

        :param totals: (agents,)
        :param rule: one of `SCORE_RULES`.
        """
        own, score = totals.tolist(), SCORE_RULES[rule]
        teams = {team: float(score([own[index] for index in members])) for team, members in self.teams.items()}
        agents = dict(zip(self.names, own, strict=True))
        return {"match_score": next(iter(teams.values())), "team_scores": teams, "agent_scores": agents}


def _slices(sizes: Iterable[int]) -> list[slice]:
    return [slice(begin, end) for begin, end in pairwise(accumulate(map(int, sizes), initial=0))]


def _joint_box(lows: Sequence[np.ndarray], highs: Sequence[np.ndarray]) -> spaces.Box:
    join: Any = np.stack if len({len(low) for low in lows}) == 1 else np.concatenate
    return spaces.Box(join(lows).astype(np.float32), join(highs).astype(np.float32))
