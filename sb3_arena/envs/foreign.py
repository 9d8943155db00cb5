"""From the env objects that users bring to a VecEnv that keeps SB3's conventions."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecNormalize
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from sb3_arena.common.monitor import monitor_env
from sb3_arena.common.nesting import flat_space, is_nested
from sb3_arena.envs.pettingzoo import PettingZooEnv
from sb3_arena.envs.plain import FlatObservations, PlainSteps, PlainVecSteps
from sb3_arena.envs.sequential import SequentialVecEnv
from sb3_arena.envs.vector import VectorEnvAdapter


def as_gymnasium(env: Any) -> gym.Env:
    """Take one env of Gymnasium, old Gym or PettingZoo."""
    if isinstance(env, VectorEnv | VecEnv):
        raise ValueError(f"Expected a single env, not a {type(env).__name__}. Pass that to the algorithm itself.")
    if isinstance(env, gym.Env):
        return env
    packages = {base.__module__.partition(".")[0] for base in type(env).__mro__}
    if "gym" in packages:
        return _from_old_gym(env)
    if "pettingzoo" in packages or hasattr(env, "possible_agents"):
        return PettingZooEnv(env)
    if callable(env):
        raise ValueError(f"The env is {env!r}, which makes envs. Call it, or give it to make_vec_env.")
    raise ValueError(f"The env is a {type(env).__name__}. Pass an id, or an object of a subclass of gymnasium.Env.")


def _from_old_gym(env: Any) -> gym.Env:
    layer = env
    while layer is not layer.unwrapped:
        if "checked_step" in vars(layer):  # The checker that `gym.make` adds crashes under numpy 2.
            layer.checked_step = True
        layer = layer.env
    converted = _patch_env(env)
    converted.spec = None  # Gymnasium's wrappers cannot read old Gym's.
    return converted


def prepare_env(env: Any, wrapper_class: Callable[[gym.Env], gym.Env] | None = None, **monitor_kwargs: Any) -> gym.Env:
    """Make one env ready for a VecEnv, with no more wrappers than it needs.

    :param env: as for `as_gymnasium`.
    :param wrapper_class: wraps the env, and sees its observations nested as they are.
    :param monitor_kwargs: as for SB3's `Monitor`.
    """
    env = as_gymnasium(env)
    env = monitor_env(env if is_wrapped(env, Monitor) else PlainSteps(env), wrapper_class, **monitor_kwargs)
    return env if flat_space(env.observation_space) is env.observation_space else FlatObservations(env)


def as_vec_env(env: Any) -> VecEnv:
    """Take any env object. A VecEnv is mended in place as far as it can be, so that it stays the user's object."""
    if isinstance(env, VecEnvWrapper) and isinstance(env.venv, VectorEnv):
        env = env.venv  # SuperSuit's wrapper for SB3 cannot be seeded, and does not tell of time limits.
    if isinstance(env, VectorEnv):
        return VectorEnvAdapter(env)
    if not isinstance(env, VecEnv):
        return SequentialVecEnv([lambda: prepare_env(env)])
    layers: list[Any] = [env]
    while isinstance(layers[-1], VecEnvWrapper):
        layer = layers[-1]
        if isinstance(getattr(layer.venv, "venv", None), VectorEnv):
            layer.venv = as_vec_env(layer.venv)
        layers.append(layer.venv)
    if type(layers[-1]) is DummyVecEnv:
        layers[-1].__class__ = SequentialVecEnv
    return PlainVecSteps(env) if _needs_plain_steps(layers) else env


def _needs_plain_steps(layers: list[VecEnv]) -> bool:
    # VecNormalize makes new arrays, and SB3's EvalCallback would trip over a further layer on it.
    if any(isinstance(layer, VecNormalize | PlainVecSteps) for layer in layers):
        return False
    is_known = (type(layer).__module__.startswith(("stable_baselines3.", "sb3_arena.")) for layer in layers)
    return not all(is_known) or is_nested(layers[0].observation_space)
