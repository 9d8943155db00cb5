"""A batched simulator of one env, seen as an ordinary Gymnasium env."""

from typing import Any

import gymnasium as gym
import numpy as np

from sb3_arena.envs.batched import BatchedEnv


class SingleEnv(gym.Env):
    """Never resets by itself, and keeps the simulator's time limit if it has one.

    For a window, Gymnasium's `make(..., render_mode="human")` adds its own wrapper around our pictures.
    """

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 30}  # noqa: RUF012

    def __init__(self, simulator: BatchedEnv, render_mode: str | None = None) -> None:
        self.simulator = simulator
        self.observation_space = simulator.observation_space
        self.action_space = simulator.action_space
        self.render_mode = render_mode
        self.metadata = {**self.metadata, "render_fps": simulator.render_fps}
        self._n_steps = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.simulator.rng = self.np_random
        self._n_steps = 0
        return self.simulator.reset()[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = np.asarray(action)[None]
        self.simulator.step_async(actions)
        observations, rewards, terminated = self.simulator._advance(actions)
        self._n_steps += 1
        truncated = self._n_steps == self.simulator.max_episode_steps
        info = self.simulator._infos(terminated | truncated)[0]
        return observations[0], float(rewards[0]), bool(terminated[0]), truncated, info

    def render(self) -> Any:
        return self.simulator._draw(0) if self.render_mode else None

    def close(self) -> None:
        self.simulator.close()
