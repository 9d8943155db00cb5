"""From a run folder back to its config and a model that is ready to play."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sb3_arena.envs.make import can_draw
from sb3_arena.zoo.configs.classes import import_packages
from sb3_arena.zoo.configs.config import Config, load_config
from sb3_arena.zoo.configs.env_ids import ADAPTERS, folder_name, full_id, is_unity
from sb3_arena.zoo.runs.experiment import Experiment
from sb3_arena.zoo.runs.run_folder import RunFolder


def _env_to_play(env_id: str | None, arguments: dict[str, Any]) -> tuple[str, bool]:
    """Its id, and whether it is another than the run's. A moved Unity build is not, nor is a shorter form of the id."""
    import_packages(arguments.get("gym_packages") or [])
    own = arguments["env"]
    if env_id is None or env_id == own.rpartition(":")[2]:
        return own, False
    return env_id, folder_name(full_id(env_id)) != folder_name(own)


def read_config(run: RunFolder, env_id: str | None = None, env_kwargs: Mapping[str, Any] | None = None) -> Config:
    """The run's config. On another env, ``env_kwargs`` are those that the default config has for that env."""
    arguments = run.read_arguments()
    env_id, moved = _env_to_play(env_id, arguments)
    kept = arguments.get("env_kwargs") or {}  # rl_zoo3 keeps those of the command line here
    if moved:
        kept = load_config(arguments["algo"], env_id).values.get("env_kwargs") or {}
    return load_config(
        arguments["algo"],
        env_id,
        run.settings / "config.yml",
        {"env_kwargs": None} if moved else None,
        {**kept, **(env_kwargs or {})},
    )


def load_agent(
    path: str | Path,
    env_id: str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    watching: str | None = None,
    algo: str | None = None,
    **options: Any,
) -> Experiment:
    """Open a run folder, or one model file in it. The result has ``model``, ``evaluate`` and ``evaluation_env``.

    :param path: the folder or the file.
    :param env_id: an env to play on instead of the run's own.
    :param env_kwargs: laid over the run's.
    :param watching: "human" for a window or "rgb_array" for a recording. Otherwise the env does not draw.
    :param algo: refuse a run of any other algorithm before its model is opened, which for SB3's means unpickled.
    :param options: for ``Experiment``.
    """
    path = Path(path)
    if path.suffix == ".zip" and not path.is_file():
        raise ValueError(f"There is no model file {path}.")
    run = RunFolder.open(path.parent if path.is_file() else path)
    arguments = run.read_arguments()
    if algo is not None and algo != arguments["algo"]:
        raise ValueError(f"{run.path} is a run of {arguments['algo']}, not {algo}. Name another, or leave out --algo.")
    played, moved = _env_to_play(env_id, arguments)
    if not moved:
        env_kwargs = {**(arguments.get("eval_env_kwargs") or {}), **(env_kwargs or {})}
    if watching and (played.partition(":")[0] in ADAPTERS or can_draw(played)):
        env_kwargs = {"render_mode": watching if is_unity(played) else "rgb_array", **(env_kwargs or {})}
    experiment = Experiment(read_config(run, env_id, env_kwargs), **options)
    experiment.load(path if path.is_file() else run.pick_model())
    return experiment
