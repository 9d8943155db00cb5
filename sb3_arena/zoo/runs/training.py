"""A run from start to end: check everything, make the folder, train, save. And the same from a checkpoint."""

import importlib.util
import pickle
import secrets
import shlex
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.logger import HumanOutputFormat, KVWriter, Logger, TensorBoardOutputFormat
from stable_baselines3.common.utils import get_latest_run_id
from stable_baselines3.common.vec_env import unwrap_vec_wrapper

from sb3_arena.common.checks import check_choice
from sb3_arena.common.files import atomic_write
from sb3_arena.common.monitor import EpisodeMonitor
from sb3_arena.zoo.configs.config import Config, read_section
from sb3_arena.zoo.configs.env_ids import UNITY_EDITOR
from sb3_arena.zoo.runs.agent import read_config
from sb3_arena.zoo.runs.agent_file import read_replay, read_state
from sb3_arena.zoo.runs.env_state import is_complete, set_env_state
from sb3_arena.zoo.runs.evaluation import Evaluation
from sb3_arena.zoo.runs.experiment import Experiment
from sb3_arena.zoo.runs.options import Options
from sb3_arena.zoo.runs.run_folder import RunFolder
from sb3_arena.zoo.runs.supervisor import Supervisor

_FIXED_ON_RESUME = {"seed", "log_folder", "trained_agent", "eval_episodes", "eval_env_kwargs", "vec_env"}


@dataclass(frozen=True)
class Result:
    """How a run ended. ``signal`` is the number of the signal that stopped it early, if one did."""

    folder: Path
    model: BaseAlgorithm
    evaluation: Evaluation | None
    signal: int | None


def train(config: Config, **flags: Any) -> Result:
    """Train in a new run folder. ``flags`` are those of the command, such as ``seed=0`` or ``log_folder="logs"``."""
    options = _options(flags)
    if options.seed < 0:
        options = replace(options, seed=secrets.randbelow(2**31))
    if config.env_id == UNITY_EDITOR:  # There is only one Editor, so there can be no second env.
        options = replace(options, eval_freq=-1)
    if options.trained_agent:
        config = _continuing(config, Path(options.trained_agent))
    with _experiment(config, options) as experiment:
        if steps := _first_model(experiment, options).num_timesteps:
            experiment.config = config.overlay({"n_timesteps": steps + config.n_timesteps})
        if options.eval_env_kwargs and options.evaluates:  # A bad one should not wait for the first evaluation.
            experiment.evaluation_env(options.eval_episodes or experiment.usual_eval_episodes())
        run = RunFolder.create(options.log_folder, config.algo, config.env_id)
        with run.locked():
            return _train_in(run, experiment, options, {})


def resume(folder: str | Path, n_timesteps: int | None = None, **flags: Any) -> Result:
    """Carry on from a run's checkpoint, to its own budget or to ``n_timesteps`` in all."""
    if fixed := sorted(_FIXED_ON_RESUME & flags.keys()):
        raise ValueError(
            f"--{fixed[0].replace('_', '-')} cannot change in a resumed run. Start a new one from it with -i."
        )
    run = RunFolder.open(Path(folder).parent if Path(folder).name == "checkpoint.zip" else folder)
    arguments = run.read_arguments()
    # Without a checkpoint the run starts again, which would overwrite its log and its models.
    if "format_version" not in arguments or (not run.checkpoint.exists() and any(run.path.glob("*.zip"))):
        latest = max(run.path.glob("*.zip"), key=lambda path: path.stat().st_mtime, default=run.final_model)
        raise ValueError(f"{run.path} has no checkpoint. Start a new run from its model with -i {latest}.")
    config = read_config(run)
    if n_timesteps is not None:
        config = config.overlay({"n_timesteps": n_timesteps})
    saved = {field.name: arguments[field.name] for field in fields(Options) if field.name in arguments}
    if n_timesteps is not None and run.checkpoint.exists() and read_state(run.checkpoint).get("reached_target"):
        saved["target_score"] = None  # It would stop the run again at once.
    options = _options({**saved, **flags})
    with run.locked(), _experiment(config, options) as experiment:
        if not run.checkpoint.exists():  # It was killed before its first one.
            _first_model(experiment, options)
            (run.path / "0.monitor.csv").unlink(missing_ok=True)
            return _train_in(run, experiment, options, {})
        state = read_state(run.checkpoint)
        if "env" not in state:
            raise ValueError(f"{run.checkpoint} is a plain model, not a checkpoint. Start a new run from it with -i.")
        _check_unedited(config, state, run)
        model = experiment.load(run.checkpoint, for_training=True, force_reset=not is_complete(state["env"]))
        read_replay(run.checkpoint, model)
        if n_timesteps is not None and n_timesteps < model.num_timesteps:
            raise ValueError(f"-n is the total, and this run has made {model.num_timesteps:,} steps already.")
        if n_timesteps is not None or "target_score" in flags:
            state["reached_target"] = False
        return _train_in(run, experiment, options, state)


def _continuing(config: Config, model: Path) -> Config:
    """The config that a run from this model really has, as far as the model's own run folder can tell."""
    with suppress(ValueError, OSError):  # The model lies in no run folder, or in one whose config no longer holds.
        run = RunFolder.open(model if model.is_dir() else model.parent)
        if (arguments := run.read_arguments())["algo"] == config.algo:
            _, values = read_section(run.settings / "config.yml", config.algo, arguments["env"])
            return config.continuing(values) if values else config
    return config


def _check_unedited(config: Config, state: dict[str, Any], run: RunFolder) -> None:
    now = config.fixed_by_checkpoint()
    before = state.get("fixed_settings", now)
    for key in before | now:
        if before.get(key) != now.get(key):
            raise ValueError(
                f"{key} was {before.get(key, 'not set')} when this run was trained, and a resumed run keeps it. "
                f"Undo the change in {run.settings / 'config.yml'}, or start a new run with -i {run.checkpoint}."
            )


def _options(flags: dict[str, Any]) -> Options:
    for key in flags:
        check_choice("option", key, Options.__dataclass_fields__)
    plain: dict[str, Any] = {key: str(value) if isinstance(value, Path) else value for key, value in flags.items()}
    return Options(**plain)


def _experiment(config: Config, options: Options) -> Experiment:
    for package, wanted in ("tensorboard", options.tensorboard_log or options.track), ("wandb", options.track):
        if wanted and importlib.util.find_spec(package) is None:
            raise ValueError(f"These flags need {package}. Install it with: pip install {package}")
    if options.num_threads > 0:
        th.set_num_threads(options.num_threads)
    return Experiment(
        config,
        options.seed,
        device=options.device,
        vec_env=options.vec_env,
        eval_env_kwargs=options.eval_env_kwargs,
        n_eval_envs=options.n_eval_envs,
    )


def _first_model(experiment: Experiment, options: Options) -> BaseAlgorithm:
    """A new model, or the one that ``-i`` names, with its replay buffer if that lies beside it."""
    if not options.trained_agent:
        return experiment.build()
    path = Path(options.trained_agent)
    path = RunFolder.open(path).pick_model() if path.is_dir() else path
    if not path.is_file():
        raise ValueError(f"There is no model file {path}.")
    model = experiment.load(path, for_training=True, update=True)
    if hasattr(model, "load_replay_buffer"):
        empty = model.replay_buffer
        checkpoint, exported = path.with_name("checkpoint.zip"), path.with_name("replay_buffer.pkl")
        if not read_replay(checkpoint if checkpoint.exists() else path, model) and exported.exists():
            with exported.open("rb") as file:
                model.load_replay_buffer(file)
        # SB3's buffers are laid out by slot, so one fits only as many slots as filled it.
        if not experiment.is_own and model.replay_buffer.n_envs != model.n_envs:
            model.replay_buffer = empty
    return model


def _train_in(run: RunFolder, experiment: Experiment, options: Options, state: dict[str, Any]) -> Result:
    config, model, env = experiment.config, experiment.model, experiment.training_env()
    say = print if options.verbose > 0 else lambda *_, **__: None
    run.write_settings(config.values, {"algo": config.algo, "env": config.env_id, **asdict(options)})
    monitor: Any = unwrap_vec_wrapper(env, EpisodeMonitor)
    monitor.write_to(run.path / "0.monitor.csv")
    if state:
        set_env_state(env, state["env"])
    monitor.count_timesteps_from(model.num_timesteps, env.num_envs)
    supervisor = Supervisor(experiment, run, options)
    supervisor.reached_target = state.get("reached_target", False)
    resume_command = f"sb3-arena train --resume {shlex.quote(str(run.path))}"
    first_step, start, evaluation = supervisor.steps, time.monotonic(), None

    with _logging(run, experiment, options, state.get("logger_folder")), supervisor.watching():
        origin = f"resumed at step {first_step:,}" if state else f"config from {config.source or 'Python'}"
        say(f"Training {config.algo} on {config.env_id} for {config.n_timesteps:,} steps, seed {options.seed}")
        say(f"Run folder: {run.path} ({origin})", flush=True)
        try:
            _learn(experiment, supervisor, options)
            seconds = time.monotonic() - start
            supervisor.save_checkpoint()
            if supervisor.signal is None:
                _save_final(run, supervisor, options)
                evaluation = supervisor.evaluate(final=True) if options.evaluates else None
        except OSError as error:
            raise OSError(f"{error}. What was saved before is whole. Carry on with: {resume_command}") from error

    if supervisor.signal is not None:
        print(f"Stopped at step {supervisor.steps:,}. Carry on with: {resume_command}", file=sys.stderr)
    else:
        reason = f"Reached the target of {options.target_score:g}. " if supervisor.reached_target else ""
        say(f"{reason}Trained for {supervisor.steps - first_step:,} steps in {seconds:.1f} s")
        if evaluation is not None:
            say(f"Score: {evaluation}")
        elif (score := supervisor.training_score()) is not None:
            say(f"Score: {score:.2f} over the last training episodes")
        say(f"Model: {run.final_model}")
    return Result(run.path, model, evaluation, supervisor.signal)


def _learn(experiment: Experiment, supervisor: Supervisor, options: Options) -> None:
    interval = options.log_interval  # As in the zoo, -1 is the algorithm's own and anything lower is none.
    try:
        if not supervisor.reached_target:
            experiment.learn(supervisor, **({} if interval == -1 else {"log_interval": max(interval, 0) or None}))
    except (EOFError, ConnectionError):
        # A signal to the whole process group also ends SubprocVecEnv's workers. The model is unharmed.
        if supervisor.signal is None:
            raise


def _save_final(run: RunFolder, supervisor: Supervisor, options: Options) -> None:
    model: Any = supervisor.model
    supervisor.save_model(run.final_model)
    if (normalizer := model.get_vec_normalize_env()) is not None:  # For rl_zoo3 and VecNormalize.load.
        with atomic_write(run.settings / "vecnormalize.pkl") as file:
            pickle.dump(normalizer, file)
    if options.save_replay_buffer and getattr(model, "replay_buffer", None) is not None:
        with atomic_write(run.path / "replay_buffer.pkl") as file:
            model.save_replay_buffer(file)


@contextmanager
def _logging(run: RunFolder, experiment: Experiment, options: Options, folder: str | None) -> Iterator[None]:
    """SB3's tables at ``--verbose 2``, TensorBoard in ``folder`` or a new one, and Weights & Biases."""
    config, tracker = experiment.config, None
    if options.track:
        import wandb

        tracker = wandb.init(
            project=options.wandb_project_name,
            entity=options.wandb_entity,
            name=f"{config.algo}/{run.path.name}",
            config={"algo": config.algo, "env": config.env_id, "seed": options.seed, **config.values},
            dir=run.path,
            sync_tensorboard=True,
        )
    if folder is None and (options.tensorboard_log or options.track):
        parent, name = Path(options.tensorboard_log or run.path / "tensorboard", run.name), config.algorithm.__name__
        folder = str(parent.absolute() / f"{name}_{get_latest_run_id(str(parent), name) + 1}")
    writers: list[KVWriter] = [HumanOutputFormat(sys.stdout)] if options.verbose > 1 else []
    logger = Logger(folder, [*writers, TensorBoardOutputFormat(folder)] if folder else writers)
    experiment.model.set_logger(logger)
    try:
        yield
    finally:
        logger.close()
        experiment.model.set_logger(Logger(None, []))
        if tracker is not None:
            tracker.finish()
