"""Make what an env returns safe to keep: arrays and infos of our own, and rewards that are numbers."""

import reprlib
from copy import deepcopy
from numbers import Number
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_arena.common.nesting import flat_space, leaves
from sb3_arena.common.vec_wrapper import TransparentWrapper

_NUMBERS = {bool, int, float, np.bool_, np.int32, np.int64, np.float32, np.float64}
_IMMUTABLE = {*_NUMBERS, str, type(None)}


def copied(value: Any) -> Any:
    """As `deepcopy`, but over ten times quicker on what envs mostly return: an array, or a dict of numbers."""
    kind = type(value)
    if kind is np.ndarray:
        return value.copy()
    if kind is dict:
        if _IMMUTABLE.issuperset(map(type, value.values())):
            return value.copy()
        return {key: copied(part) for key, part in value.items()}
    return value if kind in _IMMUTABLE else deepcopy(value)


def plain_rewards(rewards: Any, n_envs: int) -> np.ndarray:
    """Return a new array with one number for each env, from numbers or from arrays of one element."""
    values = np.asarray(rewards)
    if values.size != n_envs or values.dtype.kind not in "biuf":
        raise ValueError(
            f"A reward must be one number, and the env gave {reprlib.repr(rewards)}. With several agents, return "
            "the sum, and put each agent's own reward in info['agent_rewards']."
        )
    return values.reshape(n_envs).astype(np.float64)


def plain_reward(reward: Any) -> float:
    """Return a number, from a number or from an array of one element."""
    is_number = type(reward) in _NUMBERS or isinstance(reward, Number)  # The first test is the quick one.
    return float(reward) if is_number else plain_rewards(reward, 1).item()


def _returned(result: Any, method: str, *names: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != len(names):
        raise ValueError(f"An env's {method}() must return {', '.join(names)}. This one gave {reprlib.repr(result)}.")
    return result


class PlainSteps(gym.Wrapper):
    """Goes under any monitor or wrapper of ours, since those keep observations, add up rewards and write in infos."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = _returned(self.env.reset(**kwargs), "reset", "observation", "info")
        return copied(observation), copied(info)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if type(result := self.env.step(action)) is not tuple or len(result) != 5:  # The quick test first.
            _returned(result, "step", "observation", "reward", "terminated", "truncated", "info")
        observation, reward, terminated, truncated, info = result
        return copied(observation), plain_reward(reward), terminated, truncated, copied(info)


class FlatObservations(gym.ObservationWrapper):
    """Gives Tuple and nested observations as a flat Dict."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space: Any = flat_space(env.observation_space)

    def observation(self, observation: Any) -> dict[str, Any]:
        return leaves(observation, self.observation_space.spaces)


class PlainVecSteps(TransparentWrapper):
    """Does the work of `PlainSteps` and `FlatObservations` for somebody else's VecEnv."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv, flat_space(venv.observation_space))

    def _plain(self, observations: Any) -> Any:
        space: Any = self.observation_space
        return copied(observations if space is self.venv.observation_space else leaves(observations, space.spaces))

    def reset(self) -> Any:
        return self._plain(self.venv.reset())

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        infos = list(map(copied, infos))
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = self._plain(info["terminal_observation"])
        rewards = plain_rewards(rewards, self.num_envs).astype(np.float32)
        return self._plain(observations), rewards, np.array(dones, bool), infos

    def state_dict(self) -> dict[str, Any]:
        """There is no state, and saying so lets a run resume exactly."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
