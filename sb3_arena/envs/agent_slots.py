"""Each agent of each match as an env of its own, so that a single-agent algorithm can learn one shared policy."""

from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_arena.common.monitor import monitored
from sb3_arena.common.multi_agent import agent_rewards, joint_shapes


class AgentsAsSlots(VecEnvWrapper):
    """Env `match * n_agents + agent` gets that agent's observation and reward, and the match's score in its logs.

    :param venv: envs of one match each. Their monitor goes on counting matches.
    """

    def __init__(self, venv: VecEnv) -> None:
        venv = monitored(venv)
        self.n_agents = joint_shapes(venv.observation_space, venv.action_space)[0]
        self._n_matches = venv.num_envs
        super().__init__(venv, self._first_agents(venv.observation_space), self._first_agents(venv.action_space))
        self.num_envs = self._n_matches * self.n_agents

    def _first_agents(self, space: Any) -> spaces.Box:
        low, high = (bound.reshape(self.n_agents, -1) for bound in (space.low, space.high))
        if (low != low[0]).any() or (high != high[0]).any():
            raise ValueError(f"Agents can share a policy only if their bounds are the same, and these differ: {space}.")
        return spaces.Box(low[0], high[0], dtype=space.dtype)

    def reset(self) -> np.ndarray:
        return np.reshape(self.venv.reset(), (self.num_envs, -1))  # type: ignore[arg-type]

    def step_async(self, actions: np.ndarray) -> None:
        self.venv.step_async(np.reshape(actions, (self._n_matches, *self.venv.action_space.shape)))  # type: ignore[misc]

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, match_infos = self.venv.step_wait()
        infos = [dict(info) for info in match_infos for _ in range(self.n_agents)]
        for index, info in enumerate(infos):
            if "terminal_observation" in info:
                info["terminal_observation"] = np.atleast_2d(info["terminal_observation"])[index % self.n_agents]
        rewards = agent_rewards(rewards, match_infos, self.n_agents).ravel()
        return np.reshape(observations, (self.num_envs, -1)), rewards, dones.repeat(self.n_agents), infos  # type: ignore[arg-type]

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self.venv.get_attr(attr_name, [index // self.n_agents for index in self._get_indices(indices)])
