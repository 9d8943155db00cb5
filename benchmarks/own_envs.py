"""Two envs of the kinds that users write, on which no default was chosen. Each comes with a rule of thumb to match."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Shop(gym.Env):
    """Order 0 to 8 units a day, which arrive in two days, against a random demand that follows the week."""

    observation_space = spaces.Box(0, np.inf, (5,))
    action_space = spaces.Discrete(9)
    DEMAND = (2, 2, 3, 3, 4, 7, 6)

    def _observe(self) -> np.ndarray:
        angle = 2 * np.pi * self.day / 7
        return np.float32([self.stock, *self.ordered, 1 + np.cos(angle), 1 + np.sin(angle)])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.stock, self.ordered, self.day = 8, [3, 3], int(self.np_random.integers(7))
        return self._observe(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.stock += self.ordered.pop(0)
        self.ordered.append(int(action))
        sold = min(self.stock, int(self.np_random.poisson(self.DEMAND[self.day])))
        self.stock, self.day = self.stock - sold, (self.day + 1) % 7
        return self._observe(), 100.0 * sold - 40.0 * int(action) - 6.0 * self.stock, False, False, {}

    def rule_of_thumb(self) -> int:
        """Order up to the next three days' mean demand, and three more."""
        wanted = sum(self.DEMAND[(self.day + ahead) % 7] for ahead in range(3)) + 3
        return int(np.clip(wanted - self.stock - sum(self.ordered), 0, 8))


class Ferry(gym.Env):
    """Bring a 50-tonne ferry to its berth from up to 500 m away, across a current, with thrust in newtons."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,))
    action_space = spaces.Box(-20_000, 20_000, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position, self.velocity = self.np_random.uniform(-500, 500, 2), np.zeros(2)
        self.current = self.np_random.uniform(-1, 1, 2)
        return np.float32([*self.position, *self.velocity]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.velocity += 2 * (action / 50_000 + 0.02 * (self.current - self.velocity))
        self.position += 2 * self.velocity
        cost = np.hypot(*self.position) / 1000 + 0.02 * np.square(action / 20_000).sum()
        return np.float32([*self.position, *self.velocity]), -float(cost), False, False, {}

    def rule_of_thumb(self) -> np.ndarray:
        """A critically damped spring."""
        return np.float32(50_000 * (-0.01 * self.position - 0.2 * self.velocity)).clip(-20_000, 20_000)


gym.register("Shop-v0", Shop, max_episode_steps=70)
gym.register("Ferry-v0", Ferry, max_episode_steps=100)
