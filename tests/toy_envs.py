"""Small envs whose right answers are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Probe(gym.Env):
    """Random observations from any space. It checks every action, and counts the steps that it really makes."""

    def __init__(self, observation_space=None, action_space=None, length=5, reward=lambda observation, action: 1.0):
        self.observation_space = observation_space or spaces.Box(-1, 1, (3,))
        self.action_space = action_space or spaces.Discrete(2)
        self.length, self.reward = length, reward
        self.n_steps = 0

    def observe(self):
        self.observation = self.observation_space.sample()
        return self.observation

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.n_steps += 1
        self.time += 1
        reward = self.reward(self.observation, action)
        return self.observe(), reward, self.time == self.length, False, {}


class Spoil(gym.Wrapper):
    """From the 30th step on, gives NaN as the "observations" or the "rewards"."""

    def __init__(self, env, part):
        super().__init__(env)
        self.part, self.n_steps = part, 0

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.n_steps += 1
        if self.n_steps >= 30 and self.part == "observations":
            observation = observation * np.nan
        elif self.n_steps >= 30:
            reward = np.nan
            if "agent_rewards" in info:
                info["agent_rewards"] = info["agent_rewards"] * np.nan
        return observation, reward, terminated, truncated, info
