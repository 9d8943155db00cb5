"""Flipped replay: transitions are stored as they were played, and sampled as their mirror images half the time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_arena.common.symmetry import Symmetries, Symmetry, as_symmetries


def flip_at_random(
    symmetries: Sequence[Symmetry],
    rng: np.random.Generator,
    observations: Sequence[np.ndarray],
    actions: np.ndarray,
    by_agent: Sequence[np.ndarray] = (),
    by_option: Sequence[np.ndarray] = (),
) -> None:
    """Replace transitions by their mirror images, in place. Each symmetry takes each one with chance one half.

    :param symmetries: applied one after the other.
    :param rng: chooses the transitions.
    :param observations: arrays of (n, agents, values), such as those before and after the step.
    :param actions: (n, agents, values).
    :param by_agent: arrays of (n, agents), such as the agents' own rewards.
    :param by_option: arrays of flags in the shape of `actions`, such as masks.
    """
    for symmetry in symmetries:
        rows = (rng.random(len(actions)) < 0.5).nonzero()[0]
        for values in observations:
            values[rows] = symmetry.flip_observations(values.take(rows, 0))
        actions[rows] = symmetry.flip_actions(actions.take(rows, 0))
        for values in by_agent:
            values[rows] = symmetry.flip_rewards(values.take(rows, 0))
        for flags in by_option:
            flags[rows] = symmetry.flip_actions(flags.take(rows, 0)) != 0


class FlippedReplayBuffer(ReplayBuffer):
    """A `replay_buffer_class` for SB3's SAC, TD3 and DDPG that flips each sampled transition with chance one half.

    The algorithm supplies all arguments but the last.

    :param buffer_size: how many transitions it holds.
    :param observation_space: a Box.
    :param action_space: a Box.
    :param device: where sampled batches go.
    :param n_envs: the number of parallel envs.
    :param optimize_memory_usage: store each observation once, as in SB3.
    :param handle_timeout_termination: treat a time limit as a truncation, as in SB3.
    :param symmetry: one or several, given through `replay_buffer_kwargs`.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: th.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        symmetry: Symmetries | None = None,
    ) -> None:
        self.symmetries = as_symmetries(symmetry)
        if not self.symmetries:
            raise ValueError('FlippedReplayBuffer needs a symmetry: pass replay_buffer_kwargs={"symmetry": ...}.')
        for each in self.symmetries:
            each.check_spaces(observation_space, action_space)
        super().__init__(
            buffer_size,
            observation_space,
            action_space,
            device,
            n_envs,
            optimize_memory_usage,
            handle_timeout_termination,
        )
        # SB3 seeds numpy's global generator before it builds the buffer.
        self.rng = np.random.default_rng(np.random.randint(2**31))

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> ReplayBufferSamples:
        # Asked for without `env`, because a symmetry holds for raw values only.
        raw = super()._get_samples(batch_inds, None)
        observations, actions, next_observations, rewards = (
            values.numpy(force=True) for values in (raw.observations, raw.actions, raw.next_observations, raw.rewards)
        )
        by_agent: Any = actions.reshape(-1, *self.action_space.shape)  # type: ignore[misc]
        flip_at_random(self.symmetries, self.rng, [observations, next_observations], by_agent)
        return raw._replace(
            observations=self.to_torch(np.asarray(self._normalize_obs(observations, env))),
            actions=self.to_torch(by_agent.reshape(actions.shape)),
            next_observations=self.to_torch(np.asarray(self._normalize_obs(next_observations, env))),
            rewards=self.to_torch(self._normalize_reward(rewards, env)),
        )
