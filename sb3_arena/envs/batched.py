"""The base of our simulators, which step all their parallel envs in one call."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_arena.common.checks import check_count

Infos = list[dict[str, Any]]


class BatchedEnv(VecEnv):
    """Adds automatic resets, the time limit and SB3's conventions to a subclass's `_start` and `_advance`."""

    #: The array attributes that hold the simulation, for `state_dict`.
    state_names: ClassVar[tuple[str, ...]] = ()
    render_fps: ClassVar[int] = 30
    #: Whether a further env costs next to nothing.
    has_cheap_envs: ClassVar[bool] = True
    spec: EnvSpec | None = None

    def __init__(
        self,
        n_envs: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        max_episode_steps: int | None = None,
        render_mode: str | None = "rgb_array",
    ) -> None:
        check_count("n_envs", n_envs)
        if max_episode_steps is not None:
            check_count("max_episode_steps", max_episode_steps)
        self.render_mode = render_mode
        super().__init__(n_envs, observation_space, action_space)
        self.metadata: dict[str, Any] = {**self.metadata, "render_fps": self.render_fps}
        self.max_episode_steps = max_episode_steps
        self.rng = np.random.default_rng()
        self._n_steps = 0
        self._limit: float = max_episode_steps or np.inf
        self._next_check = 0.0
        self._deadlines = np.zeros(n_envs)
        self._actions_shape = (n_envs, *(action_space.shape or ()))

    @abstractmethod
    def _start(self, envs: np.ndarray) -> np.ndarray:
        """Begin an episode in each of `envs`, drawing from `self.rng`. Returns their observations, in a new array."""

    @abstractmethod
    def _advance(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Step every env. Returns observations, float32 rewards and terminations, in new arrays."""

    @abstractmethod
    def _draw(self, env: int) -> np.ndarray:
        """Return an RGB picture of one env."""

    def _infos(self, dones: np.ndarray) -> Infos:
        """Return a new dict for each env. Called after `_advance`, before finished envs restart."""
        return [{} for _ in range(self.num_envs)]

    def reset(self) -> np.ndarray:
        if any(self._options):
            raise self._no_single_envs("Reset options")
        if self._seeds[0] is not None:
            self.rng = np.random.default_rng(self._seeds[0])
            self._reset_seeds()
        return self._restart(np.arange(self.num_envs))

    def _restart(self, envs: np.ndarray) -> np.ndarray:
        self._deadlines[envs] = self._n_steps + self._limit
        return self._start(envs)

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = np.asarray(actions)
        # Compiled code does not check its indices.
        if self._actions.shape != self._actions_shape:
            raise ValueError(f"Expected actions of shape {self._actions_shape}, not {self._actions.shape}.")

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated = self._advance(self._actions)
        self._n_steps += 1
        dones = terminated
        if self._n_steps >= self._next_check:  # Most steps are nowhere near a time limit.
            dones = terminated | (self._deadlines <= self._n_steps)
            self._next_check = min(self._deadlines[~dones].min(initial=np.inf), self._n_steps + self._limit)
        infos = self._infos(dones)
        finished = dones.nonzero()[0]
        if len(finished):
            for env, last_observation in zip(finished.tolist(), observations[finished], strict=True):
                infos[env]["terminal_observation"] = last_observation
                infos[env]["TimeLimit.truncated"] = not terminated[env]
            observations[finished] = self._restart(finished)
        return observations, rewards, dones, infos

    def state_dict(self) -> dict[str, Any]:
        """Everything that decides the steps to come."""
        arrays = {name: getattr(self, name).copy() for name in self.state_names}
        return {"rng": self.rng.bit_generator.state, "steps_left": self._deadlines - self._n_steps, **arrays}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reset_seeds()
        self.rng.bit_generator.state = state["rng"]
        self._deadlines[:] = self._n_steps + state["steps_left"]
        self._next_check = 0
        for name in self.state_names:
            getattr(self, name)[:] = state[name]

    def get_images(self) -> Sequence[np.ndarray]:
        return [self._draw(env) for env in range(self.num_envs)]

    def close(self) -> None:
        pass

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        value = getattr(self, attr_name)
        if attr_name in self.state_names:
            return [value[env].copy() for env in self._get_indices(indices)]
        return [value for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise self._no_single_envs(f"Setting {attr_name!r}")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        raise self._no_single_envs(f"Calling {method_name!r}")

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]

    @staticmethod
    def _no_single_envs(what: str) -> NotImplementedError:
        return NotImplementedError(
            f"{what} needs an object for each parallel env, and this env is batched. "
            "Use make_vec_env(..., vec_env_cls=DummyVecEnv)."
        )
