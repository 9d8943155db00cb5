"""From the env objects that users bring to a VecEnv that keeps SB3's conventions."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper, VecNormalize
from stable_baselines3.common.vec_env.patch_gym import _patch_env

from sb3_arena.common.monitor import EpisodeMonitor, monitor_env
from sb3_arena.common.nesting import flat_space, is_nested
from sb3_arena.common.vec_wrapper import layers
from sb3_arena.envs.pettingzoo import PettingZooEnv
from sb3_arena.envs.plain import FlatObservations, PlainSteps, PlainVecSteps
from sb3_arena.envs.sequential import SequentialVecEnv
from sb3_arena.envs.turn_based import TurnBasedVecEnv, is_turn_based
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


def old_gym_spec(name: str) -> EnvSpec | None:
    """Gymnasium's kind of entry for an id that the user's modules have registered with old Gym, if they have."""
    registry = getattr(sys.modules.get("gym.envs.registration"), "registry", {})
    if name not in getattr(registry, "env_specs", registry):  # Gym 0.21 keeps them a level deeper.
        return None
    return EnvSpec(name, partial(_make_with_old_gym, name), disable_env_checker=True)


def _make_with_old_gym(name: str, /, **kwargs: Any) -> gym.Env:
    return _from_old_gym(sys.modules["gym"].make(name, **kwargs))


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
    if is_turn_based(env):
        return TurnBasedVecEnv.copies_of(env)
    if not isinstance(env, VecEnv):
        return SequentialVecEnv([lambda: prepare_env(env)])
    stack = layers(env)
    if isinstance(stack[-1], VectorEnv):  # SuperSuit's wrapper again, under further ones.
        stack[-3].venv = as_vec_env(stack[-2])
    if type(stack[-1]) is DummyVecEnv:
        stack[-1].__class__ = SequentialVecEnv
    return PlainVecSteps(env) if _needs_plain_steps(layers(env)) else env


def _needs_plain_steps(stack: list[VecEnv]) -> bool:
    # VecNormalize makes new arrays, and SB3's EvalCallback would trip over a further layer on it.
    if any(isinstance(layer, VecNormalize | PlainVecSteps) for layer in stack):
        return False
    is_known = (type(layer).__module__.startswith(("stable_baselines3.", "sb3_arena.")) for layer in stack)
    # SubprocVecEnv passes on rewards as they come. Only that of `make_vec_env` has plain envs inside.
    passes_any_reward = isinstance(stack[-1], SubprocVecEnv) and not isinstance(stack[-2:][0], EpisodeMonitor)
    return not all(is_known) or passes_any_reward or is_nested(stack[0].observation_space)
