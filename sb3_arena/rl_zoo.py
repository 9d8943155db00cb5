"""Our algorithms and configs inside the real rl_zoo3. Nothing else in the package imports it."""

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecFrameStack

from sb3_arena.common.checks import check_choice
from sb3_arena.common.seeding import derive_seed
from sb3_arena.envs.make import make_vec_env
from sb3_arena.zoo.configs.algorithms import OWN_ALGORITHMS, algorithm_class
from sb3_arena.zoo.configs.classes import import_extra
from sb3_arena.zoo.configs.config import Config, load_config

SCRIPTS = {
    "train": "train",
    "enjoy": "enjoy",
    "plot_train": "plots.plot_train",
    "all_plots": "plots.all_plots",
    "plot_from_file": "plots.plot_from_file",
}


@functools.cache
def register() -> None:
    """Add ``cem``, ``reinforce`` and ``maddpg`` to rl_zoo3. Call it before the zoo parses its arguments."""
    zoo = import_extra("rl_zoo3", "zoo")
    zoo.ALGOS.update({name: _loadable_by_the_zoo(algorithm_class(name)) for name in OWN_ALGORITHMS})
    manager = import_extra("rl_zoo3.exp_manager", "zoo").ExperimentManager
    _replace_for_ours(manager, "read_hyperparameters", _read_hyperparameters)
    _replace_for_ours(manager, "_preprocess_action_noise", _add_our_arguments)
    _replace_for_ours(manager, "create_envs", _create_envs)


def launch(script: str, arguments: Sequence[str]) -> None:
    """Run one of the zoo's scripts with our algorithms in it.

    :param script: "train", "enjoy", "plot_train", "all_plots" or "plot_from_file".
    :param arguments: the words of its command line.
    """
    check_choice("rl_zoo3 script", script, SCRIPTS)
    register()
    run = getattr(importlib.import_module(f"rl_zoo3.{SCRIPTS[script]}"), script)
    before, sys.argv = sys.argv, [f"sb3-arena zoo {script}", *arguments]
    try:
        run()
    finally:
        sys.argv = before


def _loadable_by_the_zoo(algorithm: Any) -> type:
    class ForZoo(algorithm):
        @classmethod
        def load(cls, *args: Any, custom_objects: Any = None, **kwargs: Any) -> Any:
            # The zoo's enjoy swaps in dummy schedules to get round old pickles, which our files never hold.
            # It also plays behind its own VecNormalize, so the model must not standardise observations again.
            return super().load(*args, custom_objects={"wrapper_statistics": None}, **kwargs)

    ForZoo.__name__ = ForZoo.__qualname__ = algorithm.__name__
    return ForZoo


def _replace_for_ours(manager: type, name: str, ours: Callable[..., Any]) -> None:
    theirs = getattr(manager, name)

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return (ours if self.algo in OWN_ALGORITHMS else theirs)(self, *args, **kwargs)

    setattr(manager, name, method)


def _read_hyperparameters(manager: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the keys for the zoo to act on, and all values for it to save."""
    is_default = Path(manager.config).parent == Path(sys.modules["rl_zoo3"].__path__[0], "hyperparams")
    path = None if is_default else manager.config
    config = load_config(manager.algo, manager.env_name.gym_id, path, env_kwargs=manager.env_kwargs)
    changes = manager.custom_hyperparams or {}
    _register_search(config.overlay(changes))
    if manager.storage and manager.study_name and manager.trial_id is not None:
        config = config.overlay(manager.load_trial(manager.storage, manager.study_name, manager.trial_id))
    config = manager.arena_config = config.overlay(changes)
    if config.self_play is not None or config.shared_policy:
        raise ValueError("rl_zoo3 cannot train with self_play or shared_policy. Use `sb3-arena train` for this config.")
    print(f"Hyperparameters from {config.source}: {config.values}")
    manager.eval_env_kwargs = {**config.env_kwargs, **manager.eval_env_kwargs}
    values = {"policy": "MlpPolicy", **config.values}
    values = {key: value for key, value in values.items() if key not in ("self_play", "shared_policy")}
    # The zoo would turn clip_range into a schedule and noise_type into an object, which ours do not take.
    return {key: value for key, value in values.items() if key == "gamma" or key not in config.arguments}, values


def _add_our_arguments(manager: Any, hyperparams: dict[str, Any], *_: Any) -> dict[str, Any]:
    """The zoo's last step before it calls the constructor."""
    return {**hyperparams, **manager.arena_config.arguments}


def _create_envs(manager: Any, n_envs: int, eval_env: bool = False, no_log: bool = False) -> VecEnv:
    """The zoo's wrappers around our envs, which are batched and score a match by the game's own rule."""
    env = make_vec_env(
        manager.env_name.gym_id,
        n_envs,
        derive_seed(manager.seed, "evaluation") if eval_env else manager.seed,
        manager.eval_env_kwargs if eval_env else manager.env_kwargs,
        monitor_dir=None if eval_env or no_log else manager.save_path,
        wrapper_class=manager.env_wrapper,
        vec_env_cls=SubprocVecEnv if manager.vec_env_class is SubprocVecEnv else None,
        monitor_kwargs=manager.monitor_kwargs,
    )
    env = manager._maybe_normalize(manager.vec_env_wrapper(env) if manager.vec_env_wrapper else env, eval_env)
    return VecFrameStack(env, manager.frame_stack) if manager.frame_stack else env


def _register_search(config: Config) -> None:
    """Give the zoo's ``-optimize`` and ``--trial-id`` our default search space for this config."""

    @functools.cache
    def space() -> Any:
        from sb3_arena.tuning import load_space

        whole = load_space(config)
        # A trial of the zoo's can change only the constructor's arguments.
        settings = algorithm_class(config.algo).setting_names()  # type: ignore[attr-defined]
        return whole.without([key for key in whole.dimensions if key.partition(".")[0] not in settings])

    tables = importlib.import_module("rl_zoo3.hyperparams_opt")
    tables.HYPERPARAMS_SAMPLER[config.algo] = lambda trial, *_: config.overlay(space().suggest(trial)).arguments
    tables.HYPERPARAMS_CONVERTER[config.algo] = lambda params: space().values(params)
