"""Opening a model file of any algorithm, with the statistics that it was trained with."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_arena.common.algorithm import ArenaAlgorithm, global_generators_kept
from sb3_arena.common.checks import limited_weights
from sb3_arena.common.encoding import NeedsPickleError
from sb3_arena.common.errors import explained
from sb3_arena.common.seeding import derive_seed
from sb3_arena.zoo.configs.config import Config
from sb3_arena.zoo.runs.agent_file import read_state
from sb3_arena.zoo.runs.normalization import Statistics, standardize_observations, statistics_of

_Load = Callable[..., BaseAlgorithm]
_SCHEDULES = ("learning_rate", "critic_learning_rate", "noise_std")
_NO_REPLAY: dict[str, Any] = {
    "buffer_size": 1,
    "replay_buffer_class": None,
    "replay_buffer_kwargs": {},
    "optimize_memory_usage": False,
}


def load_model(
    config: Config, path: Path, env: VecEnv | None, device: str, seed: int, force_reset: bool, changes: dict[str, Any]
) -> tuple[BaseAlgorithm, Statistics]:
    """The model in `path`, and its statistics.

    :param env: to train on, or None for a model that will only play.
    :param seed: the run's.
    :param force_reset: False carries on the episodes in play.
    :param changes: settings to use in place of the file's.
    """
    is_ours, state = issubclass(config.algorithm, ArenaAlgorithm), read_state(path)
    statistics = state["statistics"] if state else _zoo_statistics(config, path, may_unpickle=not is_ours)
    replacements: dict[str, Any] = {}
    if is_ours and standardize_observations(statistics):
        replacements["wrapper_statistics"] = None  # The config's wrappers apply them, so the model must not.
    wrapper = None if env is None else unwrap_vec_normalize(env)
    if env and wrapper and wrapper.observation_space != wrapper.venv.observation_space:
        replacements["observation_space"] = env.observation_space  # Other trainers leave it the env's integer one.
    load = partial(
        config.algorithm.load, path, env, device, custom_objects=replacements, force_reset=force_reset, **changes
    )
    with explained(f"Cannot load {path} as {config.algo} with this env and config", KeyError, RuntimeError):
        return (_load_ours(config, load, replacements) if is_ours else _load_sb3s(load, env, seed)), statistics


def load_lone_model(algorithm: type[BaseAlgorithm], path: Path, device: str, allow_pickle: bool) -> BaseAlgorithm:
    """The model in a file that has no config, for playing only."""
    load = partial(algorithm.load, path, None, device)
    with explained(f"Cannot load {path} as {algorithm.__name__}", KeyError, RuntimeError, AttributeError):
        if not issubclass(algorithm, ArenaAlgorithm):
            return _load_sb3s(load, None, 0)
        with suppress(NeedsPickleError):
            return load(allow_pickle=allow_pickle)
        with suppress(NeedsPickleError):  # A schedule, which is often a lambda, has no part in playing.
            return load(custom_objects=dict.fromkeys(_SCHEDULES, 0.0))
    raise ValueError(
        f"{path} holds a function or class of its author's, and loading that runs their code. "
        "If you trust the file, add --allow-pickle, or in Python allow_pickle=True."
    )


def _load_ours(config: Config, load: _Load, replacements: dict[str, Any]) -> BaseAlgorithm:
    try:
        return load()
    except NeedsPickleError:  # The config names the user's classes, so nothing has to be unpickled.
        classes = {key: value for key, value in config.arguments.items() if key.endswith(("_class", "_kwargs"))}
        if isinstance(config.policy, type):
            classes["policy_class"] = config.policy
        return load(custom_objects={**classes, **replacements})


def _load_sb3s(load: _Load, env: VecEnv | None, seed: int) -> BaseAlgorithm:
    with global_generators_kept(), limited_weights():
        model = load(verbose=0, **(_NO_REPLAY if env is None else {}))
    if env is not None:  # Its file holds no random state.
        model.set_random_seed(derive_seed(seed, f"from step {model.num_timesteps}"))
    return model


def _zoo_statistics(config: Config, path: Path, may_unpickle: bool) -> Statistics:
    """rl_zoo3 keeps them in a pickle beside the model. Only a model that is itself a pickle may use it."""
    files = list(path.parent.glob("*/vecnormalize.pkl"))
    if config.normalize is None or not files:
        return {}
    if not may_unpickle:
        raise ValueError(f"rl_zoo3 pickled this model's statistics in {files[0]}. Use `sb3-arena zoo` on this run.")
    return statistics_of([pickle.loads(files[0].read_bytes())])
