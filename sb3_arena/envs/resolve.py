"""From whatever a user may pass as an algorithm's env to the VecEnv that it trains on."""

from typing import Any

import gymnasium as gym
from stable_baselines3.common.vec_env import VecEnv

from sb3_arena.common.checks import check_count
from sb3_arena.common.labels import labels_of
from sb3_arena.common.monitor import EpisodeMonitor, monitored
from sb3_arena.envs.agent_slots import AgentsAsSlots
from sb3_arena.envs.foreign import as_vec_env
from sb3_arena.envs.make import batched_env, find_spec, make_vec_env
from sb3_arena.envs.self_play import SelfPlay
from sb3_arena.envs.turn_based import DEFAULT_MATCHES, TurnBasedVecEnv, turn_based_maker


def resolve_env(env: Any, n_batched_envs: int, atari_wrapper: Any = None) -> Any:
    """Turn whatever a user may pass for an env into a monitored VecEnv whose arrays are safe to keep.

    :param env: an id, an env of Gymnasium, old Gym or PettingZoo, a `VectorEnv` or a `VecEnv`. None stays None.
    :param n_batched_envs: how many parallel envs an id gets if it is batched, which makes them cheap. Any other gets
        one, since copies of it may be heavy or may not be able to run side by side.
    :param atari_wrapper: goes around an Atari env that is given by its id, or that still has ALE's own actions.
    """
    if env is None:
        return None
    if atari_wrapper and is_bare_atari(env):
        env = (
            make_vec_env(env, n_batched_envs, wrapper_class=atari_wrapper)
            if isinstance(env, str)
            else atari_wrapper(env)
        )
    if not isinstance(env, str):
        return _against_itself(monitored(as_vec_env(env)))
    check_count("n_envs", n_batched_envs)
    if turn_based_maker(env):
        return _against_itself(make_vec_env(env, DEFAULT_MATCHES))
    batched = None if env.startswith("unity:") else batched_env(find_spec(env), n_batched_envs, {})
    return make_vec_env(env) if batched is None else EpisodeMonitor(batched)


def shared_among_rivals(env: Any, model: Any) -> Any:
    """`AgentsAsSlots` around a bare game of rivals, whose one reward would be the sum of theirs.

    :param env: what `resolve_env` gave.
    :param model: a single-agent algorithm. One that has been made or loaded keeps the view of the game that it had.
    """
    if not (isinstance(env, EpisodeMonitor) and env.venv is env.unwrapped and env.sides):
        return env
    if hasattr(model, "action_space"):
        return AgentsAsSlots(env) if "shared_by" in labels_of(model.action_space) else env
    return AgentsAsSlots(env) if env.sides.roster.has_rivals else env


def is_bare_atari(env: Any) -> bool:
    """Whether this is one of ALE's ids, or one of its envs whose actions no wrapper has changed."""
    if isinstance(env, str):
        return not env.startswith("unity:") and "AtariEnv" in str(find_spec(env).entry_point)
    return isinstance(env, gym.Env) and hasattr(env.unwrapped, "ale") and env.action_space is env.unwrapped.action_space


def _against_itself(env: VecEnv) -> VecEnv:
    """Self-play around a bare turn-based game of rivals. Any other env stays as it is."""
    if not (isinstance(env, EpisodeMonitor) and isinstance(env.venv, TurnBasedVecEnv) and env.venv.roster.has_rivals):
        return env
    return SelfPlay(env)
