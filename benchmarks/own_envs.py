"""Envs of the kinds that users write. Each comes with a rule of thumb to match."""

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


class Greenhouse(gym.Env):
    """Keep a greenhouse at 295 K and 70% humidity through a day, with a heater in watts and a vent from 0 to 1."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,))
    action_space = spaces.Box(np.float32([0, 0]), np.float32([8000, 1]))

    def _observe(self) -> np.ndarray:
        self.sun = self.clearness * max(-np.cos(2 * np.pi * self.time / 96), 0)
        self.outside = self.night + self.sun / 100
        return np.float32([self.inside, self.humidity, self.outside, self.sun])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.inside, self.humidity, self.night, self.clearness = self.np_random.uniform(
            [288, 0.5, 275, 200], [298, 0.9, 287, 900]
        )
        self.time = 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        heating, vent = map(float, action)
        watts = heating + 6 * self.sun - (150 + 900 * vent) * (self.inside - self.outside)
        self.inside += watts / 4000 + self.np_random.normal(0, 0.1)
        self.humidity += (0.02 + self.sun / 10_000) * (1 - self.humidity) - 0.3 * vent * (self.humidity - 0.4)
        self.time += 1
        cost = abs(self.inside - 295) + 10 * abs(self.humidity - 0.7) + heating / 8000
        return self._observe(), -float(cost), False, False, {}

    def rule_of_thumb(self) -> np.ndarray:
        """A proportional controller for each, and the vent opens against heat too."""
        vent = 0.1 + 3 * (self.humidity - 0.7) + 0.2 * max(self.inside - 295.5, 0)
        return np.float32([2500 + 2000 * (295 - self.inside) - 4 * self.sun, vent]).clip(0, [8000, 1])


class Workshop(gym.Env):
    """Run a machine gently or hard, or service it, as it wears and orders queue up. A breakdown is dear."""

    observation_space = spaces.MultiDiscrete([8, 7])
    action_space = spaces.Discrete(3)
    SERVICE, GENTLE, HARD = range(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.wear, self.queue = int(self.np_random.integers(4)), int(self.np_random.integers(4))
        return np.array([self.wear, self.queue]), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        made = min(int(action), self.queue)
        reward = 10.0 * made - self.queue
        if action == self.SERVICE:
            self.wear, reward = 0, reward - 15
        elif self.np_random.random() < (0.2 if action == self.GENTLE else 0.7):
            self.wear += 1
        if self.wear == 8 or self.np_random.random() < 0.05 * max(self.wear - 4, 0):
            self.wear, reward = 0, reward - 100
        self.queue = min(self.queue - made + int(self.np_random.poisson(1.2)), 6)
        return np.array([self.wear, self.queue]), reward, False, False, {}

    def rule_of_thumb(self) -> int:
        """Service it before it can break, and run it hard only for a queue."""
        return self.SERVICE if self.wear >= 4 else self.HARD if self.queue >= 2 else self.GENTLE


gym.register("Shop-v0", Shop, max_episode_steps=70)
gym.register("Ferry-v0", Ferry, max_episode_steps=100)
gym.register("Greenhouse-v0", Greenhouse, max_episode_steps=96)
gym.register("Workshop-v0", Workshop, max_episode_steps=60)
