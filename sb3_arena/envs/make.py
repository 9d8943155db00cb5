"""From an env id to the fastest VecEnv that we have for it."""

import inspect
import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from stable_baselines3.common import env_util
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_arena.common.checks import check_choice, check_count, unknown_name
from sb3_arena.common.monitor import EpisodeMonitor
from sb3_arena.common.seeding import derive_seed

# Keyed by entry point, so that an id which a user has registered anew never gets the wrong simulator.
_CLASSIC = "gymnasium.envs.classic_control"
_BATCHED = {
    f"{_CLASSIC}.cartpole:CartPoleEnv": "classic:CartPole",
    f"{_CLASSIC}.pendulum:PendulumEnv": "classic:Pendulum",
    f"{_CLASSIC}.acrobot:AcrobotEnv": "classic:Acrobot",
    f"{_CLASSIC}.mountain_car:MountainCarEnv": "classic:MountainCar",
    f"{_CLASSIC}.continuous_mountain_car:Continuous_MountainCarEnv": "classic:MountainCarContinuous",
    "sb3_arena.envs.pong.env:PongEnv": "pong.env:BatchedPong",
    "sb3_arena.envs.tennis.env:TennisEnv": "tennis.env:BatchedTennis",
}


def find_spec(env_id: str) -> EnvSpec:
    """Look up `Name-v1`, `Name` (its latest version) or `module:Name-v1` (imported first), as `gymnasium.make` does."""
    module, _, name = env_id.rpartition(":")
    if module == "pettingzoo":
        adapter = "sb3_arena.envs.pettingzoo:PettingZooEnv"
        return EnvSpec(env_id, adapter, disable_env_checker=True, kwargs={"env": name})
    if module:
        import_module(module)
    if name not in gym.registry:
        import_module("ale_py")  # Registers the Atari ids.
    if name in gym.registry:
        return gym.registry[name]
    versions = [spec for spec in gym.registry.values() if spec.id == f"{name}-v{spec.version}"]
    if not versions:
        raise unknown_name("env", name, gym.registry)
    return max(versions, key=lambda spec: spec.version or 0)


def _batched_env(env_id: str, n_envs: int, env_kwargs: dict[str, Any]) -> VecEnv | None:
    """Return our simulator for this id, unless we have none or it does not take these arguments."""
    spec = find_spec(env_id)
    if not isinstance(spec.entry_point, str) or spec.entry_point not in _BATCHED or spec.additional_wrappers:
        return None
    simulator: Any = load_env_creator(f"sb3_arena.envs.{_BATCHED[spec.entry_point]}")
    arguments = {"max_episode_steps": spec.max_episode_steps, **spec.kwargs, **env_kwargs}
    # Gymnasium reads None as "the registered limit" and -1 as "no limit".
    limit = spec.max_episode_steps if arguments["max_episode_steps"] is None else arguments["max_episode_steps"]
    arguments["max_episode_steps"] = None if limit == -1 else limit
    render_mode = arguments.pop("render_mode", None)
    if render_mode not in (None, "rgb_array") or arguments.keys() - inspect.signature(simulator).parameters.keys():
        return None
    env = simulator(n_envs, **arguments)
    env.spec = spec
    return env


def _unity_env(env_id: str, n_players: int, seed: int, env_kwargs: dict[str, Any]) -> VecEnv:
    """`unity:PATH` starts a build, and `unity:` waits for the Editor."""
    from sb3_arena.envs.unity.env import UnityVecEnv

    for name in env_kwargs:
        check_choice("Unity argument", name, UnityVecEnv.__init__.__kwdefaults__.keys() - {"seed"})  # type: ignore[union-attr]
    return UnityVecEnv(env_id.removeprefix("unity:") or None, n_players, seed=seed, **env_kwargs)


def make_vec_env(
    env_id: str | Callable[..., gym.Env],
    n_envs: int = 1,
    seed: int | None = None,
    env_kwargs: dict[str, Any] | None = None,
    *,
    monitor_dir: str | os.PathLike[str] | None = None,
    wrapper_class: Callable[[gym.Env], gym.Env] | None = None,
    vec_env_cls: type[DummyVecEnv | SubprocVecEnv] | None = None,
    monitor_kwargs: dict[str, Any] | None = None,
) -> VecEnv:
    """Return a monitored VecEnv: our batched one where there is one and the arguments allow it, else SB3's own.

    :param env_id: a Gymnasium id, `unity:PATH`, or a function that makes an env.
    :param n_envs: the number of slots or, for Unity, of players.
    :param monitor_dir: folder for a CSV file of the episodes.
    :param wrapper_class: wraps each single env, so it rules out a batched one. So does `vec_env_cls`.
    """
    check_count("n_envs", n_envs)
    env_kwargs, monitor_kwargs = env_kwargs or {}, monitor_kwargs or {}
    env_seed = derive_seed(seed, "env")
    env = None
    needs_single_envs = wrapper_class or vec_env_cls or monitor_kwargs
    if isinstance(env_id, str) and env_id.startswith("unity:"):
        if needs_single_envs:
            raise ValueError("A Unity scene has no single envs to wrap. Put a VecEnvWrapper around the whole.")
        env = _unity_env(env_id, n_envs, env_seed, env_kwargs)
    elif isinstance(env_id, str) and not needs_single_envs:
        env = _batched_env(env_id, n_envs, env_kwargs)
    is_batched = env is not None
    if env is None:
        env = env_util.make_vec_env(
            _single_env_maker(env_id),
            n_envs,
            env_seed,
            wrapper_class=wrapper_class,
            env_kwargs=env_kwargs,
            vec_env_cls=vec_env_cls,
            monitor_kwargs=monitor_kwargs,
        )
    env.seed(env_seed)
    if is_batched or monitor_dir is not None or env.has_attr("n_agents"):
        env = EpisodeMonitor(env, monitor_dir, monitor_kwargs.get("info_keywords", ()))
    return env


def _single_env_maker(env_id: str | Callable[..., gym.Env]) -> Callable[..., gym.Env]:
    """Hand over the spec and not the id, which a worker process would not find in its own registry."""
    if not isinstance(env_id, str):
        return env_id
    spec = find_spec(env_id)

    def make(**env_kwargs: Any) -> gym.Env:
        creator = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
        metadata = getattr(creator, "metadata", None)
        can_draw = isinstance(metadata, dict) and "rgb_array" in metadata.get("render_modes", ())
        if can_draw and "render_mode" in inspect.signature(creator).parameters:  # type: ignore[arg-type]
            env_kwargs = {"render_mode": "rgb_array", **env_kwargs}
        return gym.make(spec, **env_kwargs)

    return make


def resolve_env(env: GymEnv | str | None, batched_slots: int) -> Any:
    """Turn an id into an env, and pass anything else through.

    Slots cost a batched simulator next to nothing, so it gets `batched_slots`. Any other env gets one, since
    copies of it may be heavy or may not be able to run side by side.
    """
    if not isinstance(env, str):
        return env
    batched = None if env.startswith("unity:") else _batched_env(env, batched_slots, {})
    return make_vec_env(env) if batched is None else EpisodeMonitor(batched)
