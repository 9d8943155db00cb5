"""The contract between multi-agent envs and algorithms.

One slot is one match. Observations are a Box of (agents, values), actions likewise, and all agents finish together.
The reward is the sum over agents. `info["agent_rewards"]` holds each one's on every step, and `info["match_score"]`
the env's own score on the last. The env has an attribute `n_agents`. It may also declare a `symmetry`, and with
`cooperative = True` that its agents are one team.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv

from sb3_arena.common.checks import check_finite
from sb3_arena.common.symmetry import Symmetry, as_symmetries


def joint_shapes(observation_space: spaces.Space, action_space: spaces.Space) -> tuple[int, int, int]:
    """The number of agents, and the size of each one's observation and action. Flat spaces are one agent's."""
    shapes = []
    for name, space in ("observations", observation_space), ("actions", action_space):
        if not isinstance(space, spaces.Box) or len(space.shape) not in (1, 2):
            raise ValueError(
                f"Continuous {name} are needed: a Box of shape (agents, values), or (values,) for one agent, "
                f"not {space}."
            )
        shapes.append((1, *space.shape)[-2:])
    (n_agents, observation_size), (n_acting, action_size) = shapes
    if n_agents != n_acting:
        raise ValueError(
            f"Observations of shape {observation_space.shape} and actions of shape {action_space.shape} disagree "
            "on the number of agents. Give each the shape (agents, values)."
        )
    if not action_space.is_bounded():  # type: ignore[attr-defined]
        raise ValueError(f"Actions need finite bounds, not {action_space}. Give the env's action space some.")
    return n_agents, observation_size, action_size


def agent_rewards(rewards: np.ndarray, infos: Sequence[dict[str, Any]], n_agents: int) -> np.ndarray:
    """Each agent's reward, (slots, agents). Where the env gives only one reward, the agents share it equally."""
    if n_agents == 1 or "agent_rewards" not in infos[0]:
        return np.repeat(np.asarray(rewards, np.float32)[:, None] / n_agents, n_agents, axis=1)
    shares = np.array([info["agent_rewards"] for info in infos], np.float32)
    if shares.shape[1:] != (n_agents,):
        raise ValueError(f"info['agent_rewards'] must hold {n_agents} numbers, not shape {shares.shape[1:]}.")
    gaps = abs(shares.sum(1) - rewards)
    if gaps.any() and not (gaps <= 1e-4 * abs(shares).sum(1)).all():
        check_finite("the env's rewards", gaps)
        slot = gaps.argmax()
        raise ValueError(
            f"The reward, {rewards[slot]:g}, is not the sum of info['agent_rewards'], {shares[slot]}. "
            "A wrapper that changes rewards must change both."
        )
    return shares


def declared_symmetries(env: VecEnv) -> list[Symmetry]:
    return as_symmetries(env.get_attr("symmetry", 0)[0] if env.has_attr("symmetry") else None)


def is_cooperative(env: VecEnv) -> bool:
    return env.has_attr("cooperative") and bool(env.get_attr("cooperative", 0)[0])
