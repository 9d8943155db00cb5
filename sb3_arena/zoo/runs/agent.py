"""From a run folder, a model file or a model to an agent that is ready to play."""

import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from sb3_arena.common.archive import zip_path
from sb3_arena.common.checks import check_choice
from sb3_arena.envs.make import can_draw
from sb3_arena.zoo.configs.classes import import_packages
from sb3_arena.zoo.configs.config import Config, load_config
from sb3_arena.zoo.configs.env_ids import ADAPTERS, folder_name, full_id, is_unity
from sb3_arena.zoo.runs.agent_base import Agent
from sb3_arena.zoo.runs.experiment import Experiment
from sb3_arena.zoo.runs.lone_agent import LoneAgent, algorithm_of, open_lone_file
from sb3_arena.zoo.runs.migration import with_env_of_format_2
from sb3_arena.zoo.runs.opponents import SELF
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
    config = load_config(
        arguments["algo"],
        env_id,
        run.settings / "config.yml",
        {"env_kwargs": None} if moved else None,
        {**kept, **(env_kwargs or {})},
    )
    is_old = arguments.get("format_version", 0) <= 2 and not (moved and is_unity(env_id))
    return with_env_of_format_2(config) if is_old else config


def load_agent(
    model: Any,
    env: Any = None,
    env_kwargs: Mapping[str, Any] | None = None,
    watching: str | None = None,
    algo: str | None = None,
    *,
    conf_file: str | Path | None = None,
    vec_normalize: str | Path | None = None,
    allow_pickle: bool = False,
    seed: int = 0,
    device: str = "auto",
    n_eval_envs: int | None = None,
) -> Agent:
    """Make a model ready to play. The result has ``model``, ``evaluate`` and ``evaluation_env``, and opens no env yet.

    A model of a run gets that run's env and wrappers. Any other gets only the normalisation that it was trained with.

    :param model: a run folder, any saved ``.zip``, or a model. An `Agent` is given back as it is.
    :param env: an id, or an env object, which is played as it is. None is the run's own.
    :param env_kwargs: for an id, laid over the run's.
    :param watching: "human" for a window or "rgb_array" for a recording. Otherwise the env does not draw.
    :param algo: needed for one of SB3's files outside a run, as opening it unpickles it. A run or a file of any other
        algorithm is refused unopened.
    :param conf_file: for a file outside a run, a config with the wrappers that it was trained with.
    :param vec_normalize: for one of SB3's files outside a run, what ``VecNormalize.save`` wrote.
    :param allow_pickle: let one of our files outside a run load its author's functions and classes.
    :param seed: picks the episodes of evaluations.
    :param device: for torch.
    :param n_eval_envs: parallel envs to play on. None picks a number that suits the env.
    """
    if isinstance(model, Agent):
        if env is not None or env_kwargs or n_eval_envs:
            raise ValueError("An agent has its env already. To play another, pass the agent's model or its file.")
        return model
    path = _existing(Path(model)) if isinstance(model, str | os.PathLike) else None
    if path is None and not hasattr(model, "predict"):
        raise ValueError(f"Expected a model, a model file or a run folder, not {model!r:.80}.")
    env_id, run = env if isinstance(env, str) else None, path and _run_of(path)
    if (conf_file or vec_normalize) and (run or not path or (conf_file and vec_normalize)):
        raise ValueError("--conf-file and --vec-normalize are for a model file outside a run, and only one at a time.")

    if path is None or not (run or conf_file):
        statistics = None
        if path is not None:
            model, statistics = open_lone_file(path, algorithm_of(path, algo), device, allow_pickle, vec_normalize)
        agent = LoneAgent(model, env, _with_pictures(env_id, env_kwargs, watching), statistics, seed, n_eval_envs)
        agent.path = path
        return agent

    if run:
        config = _run_config(run, env_id, env_kwargs, watching, algo)
        path = run.pick_model() if path.is_dir() else path
    elif env_id:
        config = load_config(
            algorithm_of(path, algo), env_id, conf_file, None, _with_pictures(env_id, env_kwargs, watching)
        )
    else:
        raise ValueError("--conf-file needs the id of an env. Give it with --env.")
    experiment = Experiment(config, seed, device=device, n_eval_envs=n_eval_envs)
    if run and run.read_arguments().get("vec_env") == "subproc":  # Its copies may not be able to share a process.
        experiment.eval_config = config.overlay({"n_envs": 1})
    experiment.load(path)
    if env is None or env_id:
        return experiment
    return LoneAgent(experiment.model, env, env_kwargs, experiment.outer_statistics(), seed)


def _existing(path: Path) -> Path:
    """As with SB3's ``load``, the ``.zip`` may be left out."""
    if not path.exists() and zip_path(path).is_file():
        return zip_path(path)
    if path.suffix == ".zip" and not path.is_file():
        raise ValueError(f"There is no model file {path}.")
    return path


def _run_of(path: Path) -> RunFolder | None:
    """The run that the path is, or lies in. None for a file elsewhere."""
    if not path.is_file():
        return RunFolder.open(path)
    return RunFolder.open(path.parent) if any(path.parent.glob("*/args.yml")) else None


def _run_config(
    run: RunFolder, env_id: str | None, env_kwargs: Mapping[str, Any] | None, watching: str | None, algo: str | None
) -> Config:
    arguments = run.read_arguments()
    if algo is not None and algo != arguments["algo"]:
        raise ValueError(f"{run.path} is a run of {arguments['algo']}, not {algo}. Name another, or leave out --algo.")
    played, moved = _env_to_play(env_id, arguments)
    if not moved:
        env_kwargs = {**(arguments.get("eval_env_kwargs") or {}), **(env_kwargs or {})}
    return read_config(run, env_id, _with_pictures(played, env_kwargs, watching))


def _with_pictures(env_id: str | None, env_kwargs: Mapping[str, Any] | None, watching: str | None) -> dict[str, Any]:
    if watching and env_id and (env_id.partition(":")[0] in ADAPTERS or can_draw(env_id)):
        return {"render_mode": watching if is_unity(env_id) else "rgb_array", **(env_kwargs or {})}
    return dict(env_kwargs or {})


@contextmanager
def borrowed_agent(model: Any, env: Any = None, **options: Any) -> Iterator[Agent]:
    """`load_agent`, closed afterwards unless it was an agent already."""
    for name in options:
        check_choice("argument", name, ["n_episodes", *inspect.signature(load_agent).parameters])
    agent = load_agent(model, env, **options)
    with nullcontext() if agent is model else agent:
        yield agent


def load_opponent(opponent: Any, algo: str | None = None, allow_pickle: bool = False) -> Any:
    """An `Agent` for the path of a model or a run. Any other opponent is given back as it is."""
    if not isinstance(opponent, str | os.PathLike) or opponent in ("random", SELF):
        return opponent
    if not _existing(Path(opponent)).exists():
        raise ValueError(f"The opponent {str(opponent)!r} is not random, self, a model file or a run folder.")
    try:
        return load_agent(opponent, algo=algo, allow_pickle=allow_pickle, device="cpu")
    except ValueError as error:
        raise ValueError(str(error).replace("--algo", "--opponent-algo")) from error
