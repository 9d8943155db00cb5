"""Tennis as a PettingZoo `ParallelEnv`."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from sb3_arena.envs.tennis.env import MIRROR, BatchedTennis


class ParallelTennis(ParallelEnv):
    """`sb3_arena/Tennis-v0` with an entry for each racket.

    :param render_mode: "human" opens a window, and "rgb_array" makes `render` return a picture.
    :param kwargs: `ball_velocity` and `max_episode_steps`, as for `gymnasium.make`.
    """

    metadata = {  # noqa: RUF012
        "name": "tennis_v0",
        "render_modes": ["human", "rgb_array"],
        "render_fps": BatchedTennis.render_fps,
    }
    symmetry = MIRROR
    cooperative = True

    def __init__(self, render_mode: str | None = None, **kwargs: Any) -> None:
        self.match: Any = gym.make("sb3_arena/Tennis-v0", render_mode=render_mode, **kwargs)
        self.render_mode = render_mode
        self.possible_agents = ["racket_0", "racket_1"]
        self.agents: list[str] = []
        self.observation_spaces = self._split(self.match.observation_space)
        self.action_spaces = self._split(self.match.action_space)

    def _split(self, joint: Any) -> dict[str, spaces.Box]:
        return self._by_agent([spaces.Box(low, high) for low, high in zip(joint.low, joint.high, strict=True)])

    def _by_agent(self, values: Any) -> dict[str, Any]:
        return dict(zip(self.possible_agents, values, strict=True))

    def observation_space(self, agent: str) -> spaces.Box:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> spaces.Box:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        observations, _ = self.match.reset(seed=seed, options=options)
        self.agents = list(self.possible_agents)
        return self._by_agent(observations), self._by_agent([{}, {}])

    def step(self, actions: dict[str, np.ndarray]) -> tuple[dict, ...]:
        if not self.agents:
            raise gym.error.ResetNeeded("No rally is in play. Call reset() first.")
        joint_action = np.array([actions[agent] for agent in self.agents], np.float32)
        observations, _, terminated, truncated, info = self.match.step(joint_action)
        if terminated or truncated:
            self.agents = []
        outcome: Any = observations, info["agent_rewards"].tolist(), [terminated] * 2, [truncated] * 2, [{}, {}]
        return tuple(map(self._by_agent, outcome))

    def render(self) -> Any:
        return self.match.render()

    def close(self) -> None:
        self.match.close()


#: The name by which PettingZoo's own modules offer an env.
parallel_env = ParallelTennis
