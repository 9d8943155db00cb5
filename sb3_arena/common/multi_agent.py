"""The contract between multi-agent envs and algorithms.

One env is one match, with one done flag and one reward, the sum over agents. Its attribute `roster` says who plays and
how their observations and actions are joined. An env of like agents with a Box of (agents, values) each way needs
none. It may also declare a `symmetry`, and with `cooperative = True` that its agents share a goal. `info` holds:

agent_rewards   each agent's reward, on every step
agents_acting   who acts on this observation; the others' values are zeros, and their actions are dropped
agents_out      who has left the match, as opposed to waiting or having yet to join
action_mask     which options of the discrete actions are allowed
match_score, team_scores, agent_scores   on the last step, as `Roster.scores` gives them

The middle three are in a reset's info too. Left out, they mean that all act, none is out and all is allowed.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_arena.common.checks import check_finite
from sb3_arena.common.labels import labels_of
from sb3_arena.common.masks import MASK_KEY
from sb3_arena.common.roster import Roster
from sb3_arena.common.symmetry import Symmetry, as_symmetries
from sb3_arena.common.vec_wrapper import first_infos


def roster_of(env: VecEnv) -> Roster:
    """The env's own roster, or else what its spaces imply."""
    roster = env.get_attr("roster", 0)[0] if env.has_attr("roster") else None
    is_split = "shared_by" in labels_of(env.action_space)  # A wrapper has made single agents of the match.
    if is_split or not isinstance(roster, Roster) or env.action_space.shape != roster.action_space.shape:
        return implied_roster(env.observation_space, env.action_space)
    seen = env.observation_space
    if seen.shape == roster.observation_space.shape:
        return roster
    if not isinstance(seen, spaces.Box) or len(seen.shape) < 2 or seen.shape[0] != len(roster):
        raise ValueError(
            f"A wrapper has made the match's observation {seen}, in which the agents' own cannot be told apart. "
            "Wrap the game itself, so that each agent's observation is changed."
        )
    row = spaces.Box(seen.low.min(0), seen.high.max(0), dtype=seen.dtype.type)  # Such as a stack of frames.
    return replace(roster, observation_spaces=(row,) * len(roster))


def implied_roster(observation_space: spaces.Space, action_space: spaces.Space) -> Roster:
    """A Box of (agents, values) for actions is one team of that many agents. Anything else is a single agent."""
    if not isinstance(action_space, spaces.Box) or len(action_space.shape) != 2 or action_space.shape[0] == 1:
        return Roster.of(["agent_0"], [observation_space], [action_space])
    seen = _one_agents_view(observation_space, action_space)
    own = [spaces.Box(low, high) for low, high in zip(action_space.low, action_space.high, strict=True)]
    return Roster.of([f"agent_{index}" for index in range(len(own))], [seen] * len(own), own)


def _one_agents_view(observation_space: spaces.Space, action_space: spaces.Box) -> spaces.Box:
    if not isinstance(observation_space, spaces.Box):
        raise ValueError(f"The observations of several agents must be a Box of (agents, ...), not {observation_space}.")
    shape = observation_space.shape
    if len(shape) < 2 or shape[0] != action_space.shape[0]:
        raise ValueError(
            f"Observations of shape {shape} and actions of shape {action_space.shape} disagree "
            "on the number of agents. Give each the shape (agents, values)."
        )
    low, high = observation_space.low.min(0), observation_space.high.max(0)
    return spaces.Box(low, high, dtype=observation_space.dtype.type)


class Turn(NamedTuple):
    """Who may do what, in each of several matches.

    :param acting: (matches, agents)
    :param out: (matches, agents)
    :param masks: (matches, options), or None if no match has any.
    """

    acting: np.ndarray
    out: np.ndarray
    masks: np.ndarray | None

    @property
    def waiting(self) -> np.ndarray:
        return ~(self.acting | self.out)


def turn_in(infos: Sequence[dict[str, Any]], roster: Roster) -> Turn:
    """What these infos tell. That of a match's last step is about the state that it ended in."""

    def column(key: str, size: int, default: bool) -> np.ndarray:
        flags = np.full((len(infos), size), default)
        for row, info in zip(flags, infos, strict=True):
            if key in info:
                row[:] = info[key]
        return flags

    has_masks = roster.n_options and any(MASK_KEY in info for info in infos)
    masks = column(MASK_KEY, roster.n_options, True) if has_masks else None
    return Turn(column("agents_acting", len(roster), True), column("agents_out", len(roster), False), masks)


def next_turn(
    env: VecEnv, roster: Roster, infos: Sequence[dict[str, Any]] | None = None, dones: np.ndarray | None = None
) -> Turn:
    """The turn that goes with the env's latest observations. Pass the step's infos and dones, or none after a reset."""
    if infos is None or dones is None:
        infos = first_infos(env)
    elif dones.any():
        infos = [first if done else info for first, info, done in zip(first_infos(env), infos, dones, strict=True)]
    return turn_in(infos, roster)


def credited_rewards(rewards: np.ndarray, was_out: np.ndarray, roster: Roster) -> np.ndarray:
    """Give an agent that is out the mean reward of its teammates who are still in, so that a sacrifice can pay.

    :param rewards: (n, agents), as the env gave them.
    :param was_out: (n, agents), before the step.
    :param roster: tells the teams.
    """
    if not was_out.any():
        return rewards
    credited = rewards.copy()
    for team in map(list, roster.teams.values()):
        own, is_in = rewards[:, team], ~was_out[:, team]
        mean = (own * is_in).sum(1, keepdims=True) / np.maximum(is_in.sum(1, keepdims=True), 1)
        # An env that goes on paying its absent agents has credited them itself.
        credited[:, team] = np.where(is_in | (own != 0), own, mean)
    return credited


def agent_rewards(rewards: np.ndarray, infos: Sequence[dict[str, Any]], n_agents: int) -> np.ndarray:
    """Each agent's reward, (envs, agents). Where the env gives only one reward, the agents share it equally."""
    if n_agents == 1:
        return np.asarray(rewards, np.float32)[:, None]
    if "agent_rewards" not in infos[0]:
        return np.repeat(np.asarray(rewards, np.float32)[:, None] / n_agents, n_agents, axis=1)
    shares = np.array([info["agent_rewards"] for info in infos], np.float32)
    if shares.shape[1:] != (n_agents,):
        raise ValueError(f"info['agent_rewards'] must hold {n_agents} numbers, not shape {shares.shape[1:]}.")
    gaps = abs(shares.sum(1) - rewards)
    if gaps.any() and not (gaps <= 1e-4 * abs(shares).sum(1)).all():
        check_finite("the env's rewards", gaps)
        env = gaps.argmax()
        raise ValueError(
            f"The reward, {rewards[env]:g}, is not the sum of info['agent_rewards'], {shares[env]}. "
            "A wrapper that changes rewards must change both."
        )
    return shares


def declared_symmetries(env: VecEnv) -> list[Symmetry]:
    return as_symmetries(env.get_attr("symmetry", 0)[0] if env.has_attr("symmetry") else None)


def is_cooperative(env: VecEnv) -> bool:
    return env.has_attr("cooperative") and bool(env.get_attr("cooperative", 0)[0])
