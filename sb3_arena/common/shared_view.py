"""A match as one policy sees it that plays each agent in turn."""

from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_arena.common.roster import Roster


class SharedView:
    """One observation space and one action space for all agents.

    Where agents' spaces differ, observations are padded with zeros and followed by the role, one-hot. Discrete actions
    are padded with options that the masks forbid, and continuous ones run from -1 to 1.

    :param roster: the agents.
    """

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        joint: Any = roster.observation_space
        bounds = [(joint.low.ravel()[own], joint.high.ravel()[own]) for own in roster.observation_slices]
        same_actions = all(_is_like(parts, roster.action_parts[0]) for parts in roster.action_parts)
        self._see_alike = roster.sees_images or (
            same_actions and all(np.array_equal(each, bounds[0]) for each in bounds)
        )
        self._act_alike = same_actions
        self.observation_space = self._observation_space(bounds)
        self.action_space = self._action_space()
        #: Whether some agent lacks some option, so that masks matter even in a game that has none.
        self.pads_options = roster.is_discrete and not same_actions

    def _observation_space(self, bounds: list[tuple[np.ndarray, np.ndarray]]) -> spaces.Box:
        if self.roster.sees_images:
            return self.roster.observation_spaces[0]  # type: ignore[return-value]
        if self._see_alike:
            return spaces.Box(*bounds[0])
        low, high = np.zeros((2, max(len(low) for low, _ in bounds) + len(self.roster.roles)), np.float32)
        for own_low, own_high in bounds:
            own = slice(len(own_low))
            low[own], high[own] = np.minimum(low[own], own_low), np.maximum(high[own], own_high)
        high[-len(self.roster.roles) :] = 1
        return spaces.Box(low, high)

    def _action_space(self) -> spaces.Space:
        roster, joint = self.roster, self.roster.action_space
        if isinstance(joint, spaces.MultiDiscrete):
            sizes = np.ones(max(len(parts.sizes) for parts in roster.action_parts), np.int64)
            for parts in roster.action_parts:
                sizes[: len(parts.sizes)] = np.maximum(sizes[: len(parts.sizes)], parts.sizes)
            self._first_options = np.cumsum(sizes) - sizes
            return spaces.Discrete(sizes[0]) if len(sizes) == 1 else spaces.MultiDiscrete(sizes)
        if self._act_alike:
            return spaces.Box(joint.low[0], joint.high[0])
        return spaces.Box(-1, 1, (max(own.stop - own.start for own in roster.action_slices),))

    def observations(self, joint: np.ndarray) -> np.ndarray:
        """(matches, ...) -> (matches, agents, ...)"""
        shape = (len(joint), len(self.roster), *self.observation_space.shape)
        if self._see_alike:
            return joint.reshape(shape)
        padded, joint = np.zeros(shape, np.float32), joint.reshape(len(joint), -1)
        for index, own in enumerate(self.roster.observation_slices):
            padded[:, index, : own.stop - own.start] = joint[:, own]
        for number, members in enumerate(self.roster.roles.values(), -len(self.roster.roles)):
            padded[:, members, number] = 1
        return padded

    def joint_actions(self, actions: np.ndarray) -> np.ndarray:
        """(matches, agents, ...) -> (matches, ...). An option that an agent lacks wraps round to one that it has."""
        space, n_matches = self.roster.action_space, len(actions)
        if self._act_alike:
            return actions.reshape(n_matches, *space.shape)
        actions = actions.reshape(n_matches, len(self.roster), -1)
        parts = [actions[:, index, : own.stop - own.start] for index, own in enumerate(self.roster.action_slices)]
        joint = np.concatenate(parts, 1).reshape(n_matches, *space.shape)
        if isinstance(space, spaces.MultiDiscrete):
            return joint % space.nvec
        is_bounded = np.isfinite(space.low) & np.isfinite(space.high)
        low, high = np.where(is_bounded, space.low, -1), np.where(is_bounded, space.high, 1)
        return (low + (joint + 1) / 2 * (high - low)).clip(space.low, space.high).astype(np.float32)

    def masks(self, joint: np.ndarray) -> np.ndarray:
        """(matches, options) -> (matches, agents, options of the shared space), for a game of discrete actions."""
        if self._act_alike:
            return joint.reshape(len(joint), len(self.roster), -1)
        masks = np.zeros((len(joint), len(self.roster), spaces.flatdim(self.action_space)), bool)
        for index, (parts, own) in enumerate(zip(self.roster.action_parts, self.roster.mask_slices, strict=True)):
            firsts, unused = np.split(self._first_options, [len(parts.sizes)])
            options = np.concatenate([first + np.arange(size) for first, size in zip(firsts, parts.sizes, strict=True)])
            masks[:, index, options], masks[:, index, unused] = joint[:, own], True
        return masks


def _is_like(one: Any, other: Any) -> bool:
    return one.sizes == other.sizes and np.array_equal([one.low, one.high], [other.low, other.high])
