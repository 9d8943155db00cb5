"""Flipped replay for SB3's own SAC, TD3 and DDPG."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_arena.common.symmetry import Symmetries, as_symmetries
from sb3_arena.maddpg.replay import flip_at_random


class FlippedReplayBuffer(ReplayBuffer):
    """A `replay_buffer_class` that returns each sampled transition as its mirror image with chance one half.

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
