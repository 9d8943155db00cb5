"""From an env id or object to the fastest VecEnv that we have for it."""

import inspect
import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from sb3_arena.common.checks import SIZE_LIMITS, check_choice, check_count, unknown_name
from sb3_arena.common.monitor import EpisodeMonitor
from sb3_arena.common.seeding import derive_seed
from sb3_arena.envs.foreign import old_gym_spec, prepare_env
from sb3_arena.envs.plain import PlainSteps
from sb3_arena.envs.pool import EnvPoolVecEnv
from sb3_arena.envs.sequential import SequentialVecEnv
from sb3_arena.envs.turn_based import TurnBasedVecEnv, turn_based_maker
from sb3_arena.envs.vector import VectorEnvAdapter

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
    module, _, name = env_id.partition(":") if env_id.startswith("pettingzoo:") else env_id.rpartition(":")
    if module == "pettingzoo":
        adapter = "sb3_arena.envs.pettingzoo:PettingZooEnv"
        return EnvSpec(env_id, adapter, disable_env_checker=True, kwargs={"env": name})
    if module == "envpool":
        return EnvSpec(env_id, vector_entry_point="sb3_arena.envs.pool:EnvPoolVecEnv")
    if module:
        import_module(module)
    if name not in gym.registry:
        import_module("ale_py")  # Registers the Atari ids.
    if name in gym.registry:
        return gym.registry[name]
    versions = [spec for spec in gym.registry.values() if spec.id == f"{name}-v{spec.version}"]
    if spec := max(versions, key=lambda spec: spec.version or 0, default=None) or old_gym_spec(name):
        return spec
    remedy = "For an env of your own, call gymnasium.register in a module, and give its id as module:Name-v0."
    raise unknown_name("env", name, gym.registry, remedy)


def can_draw(env_id: str) -> bool:
    """Whether the env takes `render_mode="rgb_array"`."""
    if env_id.startswith("unity:"):
        return False
    spec = find_spec(env_id)
    if env_id.startswith("envpool:"):
        return True
    entry_point = spec.entry_point or spec.vector_entry_point
    creator: Any = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    metadata = getattr(creator, "metadata", None)
    has_pictures = isinstance(metadata, dict) and "rgb_array" in metadata.get("render_modes", ())
    return has_pictures and any(
        parameter.name == "render_mode" or parameter.kind is parameter.VAR_KEYWORD
        for parameter in inspect.signature(creator).parameters.values()
    )


def batched_env(spec: EnvSpec, n_envs: int, env_kwargs: dict[str, Any]) -> VecEnv | None:
    """Return an env that steps all its copies in one call, unless this id has none that takes these arguments."""
    if spec.id.startswith("envpool:"):
        return EnvPoolVecEnv(spec.id.removeprefix("envpool:"), n_envs, **env_kwargs)
    if make_game := turn_based_maker(spec.id):
        games = TurnBasedVecEnv.made_by(make_game, n_envs, **env_kwargs)
        games.spec = spec
        return games
    if spec.entry_point is None:
        return VectorEnvAdapter(gym.make_vec(spec, n_envs, **env_kwargs))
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


def _batched_as_wrapped(wrapper_class: Any, spec: EnvSpec, n_envs: int, env_kwargs: dict[str, Any]) -> VecEnv | None:
    """A wrapper may know of a batched env that does its work. A subclass of it may do more, so it inherits none."""
    wrapper = partial(wrapper_class)
    if not isinstance(wrapper.func, type) or "batched" not in vars(wrapper.func):
        return None
    return wrapper.func.batched(spec, n_envs, env_kwargs, **wrapper.keywords)  # type: ignore[attr-defined]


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
    """Return a monitored VecEnv: a batched one where there is one and the arguments allow it, else a `DummyVecEnv`.

    :param env_id: a Gymnasium id, `pettingzoo:MODULE`, `envpool:ID`, `unity:PATH`, or a function that makes an env.
    :param n_envs: the number of parallel envs or, for Unity, of players.
    :param seed: decides the episodes from the next reset on.
    :param env_kwargs: the env's own arguments. It draws only if they have a `render_mode`.
    :param monitor_dir: folder for a CSV file of the episodes.
    :param wrapper_class: wraps each single env, so it rules out a batched one. `PongInput` has its own.
    :param vec_env_cls: steps the single envs, so it rules out a batched one too.
    :param monitor_kwargs: as for SB3's `Monitor`. All but `info_keywords` rule out a batched env.
    """
    check_count("n_envs", n_envs)
    env_kwargs, monitor_kwargs = env_kwargs or {}, dict(monitor_kwargs or {})
    info_keywords = monitor_kwargs.pop("info_keywords", ())
    env_seed = derive_seed(seed, "env")
    needs_single_envs = wrapper_class or vec_env_cls or monitor_kwargs
    env, make = None, env_id
    if isinstance(env_id, str):
        spec = None if env_id.startswith("unity:") else find_spec(env_id)
        if needs_single_envs and (spec is None or spec.entry_point is None or turn_based_maker(env_id)):
            raise ValueError(f"{env_id} has no single envs to wrap. Put a VecEnvWrapper around the whole.")
        if spec is None:
            env = _unity_env(env_id, n_envs, env_seed, env_kwargs)
        elif not needs_single_envs:
            env = batched_env(spec, n_envs, env_kwargs)
        elif not (vec_env_cls or monitor_kwargs):
            env = _batched_as_wrapped(wrapper_class, spec, n_envs, env_kwargs)
        # A worker process would not find the id in its own registry.
        make = partial(gym.make, spec)  # type: ignore[arg-type]
    if env is None:

        def make_one(index: int) -> gym.Env:
            single = prepare_env(make(**env_kwargs), wrapper_class, **monitor_kwargs)  # type: ignore[operator]
            single.action_space.seed(env_seed + index)
            return single

        env = _side_by_side([partial(make_one, index) for index in range(n_envs)], vec_env_cls)
    env.seed(env_seed)
    return EpisodeMonitor(env, monitor_dir, info_keywords)


def _side_by_side(makers: list[Any], vec_env_cls: Any) -> VecEnv:
    if vec_env_cls in (None, DummyVecEnv):
        return SequentialVecEnv(makers)
    if isinstance(vec_env_cls, type) and issubclass(vec_env_cls, SubprocVecEnv):
        check_count("n_envs with a process for each", len(makers), most=SIZE_LIMITS["n_processes"])
    return vec_env_cls([lambda make=make: PlainSteps(make()) for make in makers])
