"""Gymnasium's five classic control tasks, batched."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from sb3_arena.common.checks import check_number
from sb3_arena.envs import classic_physics as physics
from sb3_arena.envs.batched import BatchedEnv


class ClassicControl(BatchedEnv):
    """Spaces and pictures come from one of Gymnasium's own envs, the steps from `classic_physics`."""

    state_names = ("state",)
    env_id: ClassVar[str]
    #: Each state value starts uniformly within `start_spread` of `start_centre`.
    start_centre: ClassVar[tuple[float, ...] | float] = 0.0
    start_spread: ClassVar[tuple[float, ...]]
    #: How many leading state values are observed as a cosine and a sine.
    n_angles: ClassVar[int] = 0
    step_physics: Callable[[np.ndarray, np.ndarray], physics.Outcome]

    def __init__(self, n_envs: int, max_episode_steps: int | None = None) -> None:
        self._original = self._make_original()
        super().__init__(n_envs, self._original.observation_space, self._original.action_space, max_episode_steps)
        self.metadata["render_fps"] = self._original.metadata["render_fps"]
        self.state = np.zeros((n_envs, len(self.start_spread)))
        self._start_low = np.subtract(self.start_centre, self.start_spread)
        self._start_width = np.multiply(2, self.start_spread)

    def _make_original(self) -> Any:
        return gym.make(self.env_id, render_mode="rgb_array").unwrapped

    def __getstate__(self) -> dict[str, Any]:
        # Once it has drawn, the original holds pygame objects, which cannot be pickled.
        return {**vars(self), "_original": self._make_original()}

    def _start(self, envs: np.ndarray) -> np.ndarray:
        starts = self._start_low + self._start_width * self.rng.random((len(envs), len(self.start_spread)))
        self.state[envs] = starts
        return physics.observe_angles(starts, self.n_angles)

    def _advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        rewards, terminated = self.step_physics(self.state, actions)
        return physics.observe_angles(self.state, self.n_angles), rewards, terminated

    def _draw(self, env: int) -> np.ndarray:
        self._original.state, self._original.last_u = self.state[env], None
        return self._original.render()

    def close(self) -> None:
        self._original.close()


class CartPole(ClassicControl):
    env_id = "CartPole-v1"
    start_spread = (0.05,) * 4
    step_physics = staticmethod(physics.cart_pole)


class Pendulum(ClassicControl):
    env_id = "Pendulum-v1"
    start_spread = (math.pi, 1.0)
    n_angles = 1

    def __init__(self, n_envs: int, max_episode_steps: int | None = None, g: float = 10.0) -> None:
        check_number("g", g)
        super().__init__(n_envs, max_episode_steps)
        self.g = float(g)

    def step_physics(self, states: np.ndarray, actions: np.ndarray) -> physics.Outcome:
        return physics.pendulum(states, actions, self.g)


class Acrobot(ClassicControl):
    env_id = "Acrobot-v1"
    start_spread = (0.1,) * 4
    n_angles = 2
    step_physics = staticmethod(physics.acrobot)


class MountainCar(ClassicControl):
    env_id = "MountainCar-v0"
    start_centre = (-0.5, 0.0)
    start_spread = (0.1, 0.0)
    step_physics = staticmethod(physics.mountain_car)


class MountainCarContinuous(MountainCar):
    env_id = "MountainCarContinuous-v0"
    step_physics = staticmethod(physics.mountain_car_continuous)
