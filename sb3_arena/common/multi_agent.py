"""The contract between multi-agent envs and algorithms.

One env is one match. Observations are a Box of (agents, values), actions likewise, and all agents finish together.
The reward is the sum over agents. `info["agent_rewards"]` holds each one's on every step, and `info["match_score"]`
the env's own score on the last. The env has an attribute `n_agents`. It may also declare a `symmetry`, and with
`cooperative = True` that its agents are one team.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_arena.common.checks import check_finite
from sb3_arena.common.features import check_observation_space
from sb3_arena.common.symmetry import Symmetry, as_symmetries


def agent_observation_space(observation_space: spaces.Space, action_space: spaces.Space) -> spaces.Box:
    """What one agent sees. Flat actions are one agent's, and it sees all: as one row, if that is not a Box."""
    if not isinstance(action_space, spaces.Box) or len(action_space.shape) not in (1, 2):
        raise ValueError(
            "Continuous actions are needed: a Box of shape (agents, values), or (values,) for one agent, "
            f"not {action_space}."
        )
    n_agents = (1, *action_space.shape)[-2]
    if n_agents == 1:
        check_observation_space(observation_space)
        is_box = isinstance(observation_space, spaces.Box)
        return observation_space if is_box else spaces.Box(-np.inf, np.inf, (spaces.flatdim(observation_space),))  # type: ignore[return-value]
    if not isinstance(observation_space, spaces.Box):
        raise ValueError(f"The observations of several agents must be a Box of (agents, ...), not {observation_space}.")
    shape = observation_space.shape
    if len(shape) < 2 or shape[0] != n_agents:
        raise ValueError(
            f"Observations of shape {shape} and actions of shape {action_space.shape} disagree "
            "on the number of agents. Give each the shape (agents, values)."
        )
    low, high = observation_space.low.min(0), observation_space.high.max(0)
    return spaces.Box(low, high, dtype=observation_space.dtype.type)


def joint_shapes(observation_space: spaces.Space, action_space: spaces.Space) -> tuple[int, int, int]:
    """The number of agents, and the size of each one's observation and action."""
    observation_size = math.prod(agent_observation_space(observation_space, action_space).shape)
    n_agents, action_size = (1, *action_space.shape)[-2:]  # type: ignore[misc]
    return n_agents, observation_size, action_size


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
