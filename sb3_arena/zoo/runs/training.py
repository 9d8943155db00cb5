"""A run from start to end: check everything, make the folder, train, save. And the same from a checkpoint."""

import importlib.util
import pickle
import secrets
import shutil
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path, PureWindowsPath
from typing import Any

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.logger import HumanOutputFormat, KVWriter, Logger, TensorBoardOutputFormat

from sb3_arena.cem import workers_pay
from sb3_arena.common.checks import check_choice
from sb3_arena.common.cores import share_of, usable_cores
from sb3_arena.common.files import FileInUseError, atomic_write, set_aside
from sb3_arena.common.processes import is_dead_pipe
from sb3_arena.common.scores import ScoreLogger
from sb3_arena.common.shell import shell_command
from sb3_arena.zoo.configs.classes import import_packages
from sb3_arena.zoo.configs.config import Config, read_section
from sb3_arena.zoo.configs.env_ids import UNITY_EDITOR
from sb3_arena.zoo.runs.agent import read_config
from sb3_arena.zoo.runs.agent_file import read_replay, read_state, read_timesteps
from sb3_arena.zoo.runs.env_state import can_carry_on, set_env_state
from sb3_arena.zoo.runs.episode_log import open_log
from sb3_arena.zoo.runs.evaluation import Evaluation
from sb3_arena.zoo.runs.experiment import Experiment
from sb3_arena.zoo.runs.options import Options
from sb3_arena.zoo.runs.progress import Report
from sb3_arena.zoo.runs.run_folder import (
    RunFolder,
    claim_numbered_folder,
    empty_parents_removed,
    latest_of,
    resume_command,
)
from sb3_arena.zoo.runs.supervisor import Supervisor

#: A generation seldom has enough episodes to keep more busy.
_MOST_AUTOMATIC_WORKERS = 32
_FIXED_ON_RESUME = {"seed", "log_folder", "trained_agent", "eval_episodes", "eval_env_kwargs", "vec_env"}


@dataclass(frozen=True)
class Result:
    """A finished run.

    :param folder: its run folder.
    :param model: the trained model.
    :param evaluation: its score. None in the Unity Editor, and for a silent run with evaluations turned off.
    :param steps: the timesteps that this call trained for.
    :param seconds: how long they took, with the evaluations among them.
    :param solved_at: with ``until_solved``, the episode at which it solved the env, if it did.
    :param verdict: with ``until_solved``, a sentence on whether it did, and how near it came. Otherwise it is empty.
    """

    folder: Path
    model: BaseAlgorithm
    evaluation: Evaluation | None
    steps: int
    seconds: float
    solved_at: int | None
    verdict: str


def train(config: Config, **flags: Any) -> Result:
    """Train in a new run folder.

    Ctrl-C leaves a checkpoint and then raises ``KeyboardInterrupt``. SIGTERM and SIGHUP do so with ``SystemExit``.

    :param config: what to train.
    :param flags: those of the command, such as ``seed=0`` or ``log_folder="logs"``. `Options` lists them.
    """
    config, options = settle(config, flags)
    with _experiment(config, options) as experiment, empty_parents_removed(options.log_folder, config.algo):
        model = _begin(experiment, options)
        first_step, run = model.num_timesteps, RunFolder.create(options.log_folder, config.algo, config.env_id)
        try:
            with run.locked():
                return _train_in(run, experiment, options, {})
        except Exception:
            if model.num_timesteps <= first_step + model.n_envs:  # It never got going.
                experiment.end_training()
                shutil.rmtree(run.path)
            raise


def settle(config: Config, flags: dict[str, Any]) -> tuple[Config, Options]:
    """The config and the options that a new run really has."""
    options = _options(flags)
    if options.seed < 0:
        options = replace(options, seed=secrets.randbelow(2**31))
    if config.env_id == UNITY_EDITOR:  # There is only one Editor, so there can be no second env.
        options = replace(options, eval_freq=-1)
    return _continuing(config, Path(options.trained_agent)) if options.trained_agent else config, options


def queue(config: Config, options: Options) -> RunFolder:
    """Make the folder of a run that waits for its turn, so that `resume` can start it if that never comes."""
    run = RunFolder.create(options.log_folder, config.algo, config.env_id)
    run.write_settings(config.values, {**_arguments(config, options), "queued": True})
    return run


def train_queued(run: RunFolder, config: Config, options: Options, report: Report) -> Result:
    """`train`, in a worker and in the folder that `queue` made."""
    import_packages(options.gym_packages)
    with run.locked(), _experiment(config, options) as experiment:
        _begin(experiment, options)
        return _train_in(run, experiment, options, {}, report)


def _begin(experiment: Experiment, options: Options) -> BaseAlgorithm:
    """Make a new run's model, and complete its config."""
    config = experiment.config = _on_all_cores(experiment, options)
    model = _first_model(experiment, options)
    if model.num_timesteps:
        experiment.config = config.overlay({"n_timesteps": model.num_timesteps + config.n_timesteps})
    if options.eval_env_kwargs and options.evaluates:  # A bad one should not wait for the first evaluation.
        experiment.evaluation_env(options.eval_episodes or experiment.evaluation_batch())
    return model


def resume(folder: str | Path, n_timesteps: int | None = None, **flags: Any) -> Result:
    """Carry on a run from its checkpoint or, if it has none, from its latest model. Signals act as in ``train``.

    :param folder: the run's.
    :param n_timesteps: a new total. None keeps the run's own budget.
    :param flags: those of the command that are to change.
    """
    return carry_on(open_to_resume(folder, flags), n_timesteps, flags)


def open_to_resume(folder: str | Path, flags: dict[str, Any]) -> RunFolder:
    """The run, if it can be resumed with these flags."""
    if fixed := sorted(_FIXED_ON_RESUME & flags.keys()):
        raise ValueError(
            f"--{fixed[0].replace('_', '-')} cannot change in a resumed run. Start a new one from it with -i."
        )
    run = RunFolder.open(Path(folder).parent if Path(folder).name == "checkpoint.zip" else folder)
    if "format_version" not in run.read_arguments():
        flag = shell_command(["-i", run.path])
        raise ValueError(f"rl_zoo3 made {run.path}, with no checkpoint. Start a new run from it with {flag}.")
    return run


def carry_on(run: RunFolder, n_timesteps: int | None, flags: dict[str, Any], report: Report | None = None) -> Result:
    """`resume`, here or in a worker."""
    arguments = run.read_arguments()
    config = read_config(run)
    if n_timesteps is not None:
        config = config.overlay({"n_timesteps": n_timesteps})
    saved = {field.name: arguments[field.name] for field in fields(Options) if field.name in arguments}
    with run.locked():
        source, state = _where_to_resume(run)
        _check_unedited(config, state, run)
        if n_timesteps is not None and source and n_timesteps < (made := read_timesteps(source)):
            raise ValueError(f"-n is the total, and this run has made {made:,} steps already.")
        if n_timesteps is not None and state.get("reached_target"):
            saved["target_score"] = None  # It would stop the run again at once.
        if n_timesteps is not None and state.get("solved"):
            saved["until_solved"] = False
        if n_timesteps is not None or "target_score" in flags:
            state["reached_target"] = False
        options = _options({**saved, **flags})
        with _experiment(config, options) as experiment:
            if source is None:  # It ended before it saved anything.
                (_begin if arguments.get("queued") else _first_model)(experiment, options)
                return _train_in(run, experiment, options, {}, report)
            env = experiment.training_env()
            is_exact = can_carry_on(env, state.get("env", []))
            model = experiment.load(source, for_training=True, force_reset=not is_exact)
            if run.checkpoint.exists():
                read_replay(run.checkpoint, model)
            if is_exact:
                set_env_state(env, state["env"])
            return _train_in(run, experiment, options, state, report)


def _where_to_resume(run: RunFolder) -> tuple[Path | None, dict[str, Any]]:
    """A model file, and the state in it. The checkpoint, which is exact, yields only to a later final model."""
    for path in filter(Path.exists, [run.checkpoint, run.final_model, run.best_model]):
        try:
            read_timesteps(path), read_state(path)
        except ValueError as error:
            set_aside(path, error)
    source = latest_of([run.checkpoint, run.final_model]) if run.checkpoint.exists() else run.latest_model()
    return source, read_state(source) if source else {}


def _on_all_cores(experiment: Experiment, options: Options) -> Config:
    """The config, with a CEM worker for each core where that pays and nothing needs to see each step."""
    config = experiment.config
    sees_each_step = config.callbacks or config.vec_env_wrappers or config.self_play is not None
    if config.algo != "cem" or "n_workers" in config.values or sees_each_step:
        return config
    env, n_cores = experiment.training_env(), options.num_threads if options.num_threads > 0 else usable_cores()
    if n_cores == 1 or env.render_mode is not None or not workers_pay(env):
        return config
    # Any number above 1 gives the same weights, so a run beside others ends as it would alone.
    return config.overlay({"n_workers": min(max(share_of(n_cores), 2), _MOST_AUTOMATIC_WORKERS)})


def _continuing(config: Config, model: Path) -> Config:
    """The config that a run from this model really has, as far as the model's own run folder can tell."""
    with suppress(ValueError, OSError):  # The model lies in no run folder, or in one whose config no longer holds.
        run = RunFolder.open(model if model.is_dir() else model.parent)
        if (arguments := run.read_arguments())["algo"] == config.algo:
            _, values = read_section(run.settings / "config.yml", config.algo, arguments["env"])
            if values and values.get("n_workers", 1) != 1:  # They may not suit this config, or this machine.
                del values["n_workers"]
            return config.continuing(values) if values else config
    return config


def _check_unedited(config: Config, state: dict[str, Any], run: RunFolder) -> None:
    now = config.fixed_by_checkpoint()
    before = state.get("fixed_settings", now)
    for key in before | now:
        if before.get(key) != now.get(key):
            raise ValueError(
                f"{key} was {before.get(key, 'not set')} when this run was trained, and a resumed run keeps it. "
                f"Undo the change in {run.settings / 'config.yml'}, "
                f"or start a new run with {shell_command(['-i', run.checkpoint])}."
            )


def _options(flags: dict[str, Any]) -> Options:
    for key in flags:
        check_choice("option", key, Options.__dataclass_fields__)
    plain: dict[str, Any] = {key: str(value) if isinstance(value, Path) else value for key, value in flags.items()}
    return Options(**plain)


def _arguments(config: Config, options: Options) -> dict[str, Any]:
    return {"algo": config.algo, "env": config.env_id, **asdict(options)}


def _experiment(config: Config, options: Options) -> Experiment:
    for package, wanted in ("tensorboard", options.tensorboard_log or options.track), ("wandb", options.track):
        if wanted and importlib.util.find_spec(package) is None:
            raise ValueError(f"These flags need {package}. Install it with: pip install {package}")
    if config.evaluation_callbacks and not options.evaluates:
        name = config.evaluation_callbacks[0].func.__name__
        raise ValueError(f"{name} is judged by evaluations, so --eval-freq must be above 0.")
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
    experiment.config.check_policy_of(model)
    if hasattr(model, "load_replay_buffer"):
        empty = model.replay_buffer
        checkpoint, exported = path.with_name("checkpoint.zip"), path.with_name("replay_buffer.pkl")
        if not read_replay(checkpoint if checkpoint.exists() else path, model) and exported.exists():
            with exported.open("rb") as file:
                model.load_replay_buffer(file)
        # SB3's buffers are laid out by env, so one fits only as many envs as filled it.
        if isinstance(model.replay_buffer, BaseBuffer) and model.replay_buffer.n_envs != model.n_envs:
            model.replay_buffer = empty
    return model


def _train_in(
    run: RunFolder, experiment: Experiment, options: Options, state: dict[str, Any], report: Report | None = None
) -> Result:
    config, model, monitor = experiment.config, experiment.model, experiment.monitor
    say = print if options.verbose > 0 and report is None else lambda *_, **__: None
    run.write_settings(config.values, _arguments(config, options))
    open_log(monitor, run.episodes, model.num_timesteps)
    monitor.count_timesteps_from(model.num_timesteps, model.n_envs)
    supervisor = Supervisor(experiment, run, options, report)
    supervisor.reached_target = state.get("reached_target", False)
    advice = f"Carry on with: {resume_command([run])}"
    first_step, start, evaluation = supervisor.steps, time.monotonic(), None

    with _logging(run, experiment, options, state.get("logger_folder")), supervisor.watching():
        origin = f"resumed at step {first_step:,}" if state else f"config from {config.source or 'Python'}"
        say(f"Training {config.algo} on {config.env_id} for {config.n_timesteps:,} steps, seed {options.seed}")
        say(f"Run folder: {run.path} ({origin})", flush=True)
        try:
            _learn(experiment, supervisor, options)
            seconds = time.monotonic() - start
            if supervisor.signal is None:
                _save_final(run, supervisor, options)
                evaluation = _final_evaluation(experiment, supervisor, options)
            else:
                _save_last_checkpoint(run, supervisor)
        except KeyboardInterrupt:
            if supervisor.signal is None:
                raise
            raise supervisor.stop_request.as_exception("" if report else f"Stopped at once. {advice}") from None
        except Exception as error:
            if supervisor.steps > first_step + model.n_envs or state:
                error.add_note(advice)
            raise
    if supervisor.signal is not None:
        raise supervisor.stop_request.as_exception("" if report else f"Stopped at step {supervisor.steps:,}. {advice}")

    verdict = "" if supervisor.solving is None else supervisor.solving.verdict()
    if verdict:
        say(verdict)
    reason = f"Reached the target of {options.target_score:g}. " if supervisor.reached_target else ""
    say(f"{reason}Trained for {supervisor.steps - first_step:,} steps in {seconds:.1f} s")
    if evaluation is not None:
        say(f"Score: {evaluation}")
    elif (score := supervisor.training_score()) is not None:
        say(f"The last training episodes, exploration included, averaged {score:.2f}. `evaluate` scores the model.")
    say(f"Model: {run.final_model}")
    return Result(run.path, model, evaluation, supervisor.steps - first_step, seconds, supervisor.solved_at, verdict)


def _final_evaluation(experiment: Experiment, supervisor: Supervisor, options: Options) -> Evaluation | None:
    if options.evaluates:
        return supervisor.evaluate_final()
    if options.verbose <= 0 or experiment.config.env_id == UNITY_EDITOR:
        return None
    experiment.end_training()  # Evaluations may be off because the env allows no second copy.
    return supervisor.play(lambda: experiment.final_evaluation(options.eval_episodes))


def _learn(experiment: Experiment, supervisor: Supervisor, options: Options) -> None:
    interval = options.log_interval  # As in the zoo, -1 is the algorithm's own and anything lower is none.
    first_step = supervisor.steps
    try:
        if not supervisor.reached_target and supervisor.solved_at is None:
            experiment.learn(supervisor, **({} if interval == -1 else {"log_interval": max(interval, 0) or None}))
    except FloatingPointError:
        raise  # The last checkpoint is worth more than one that NaN has reached.
    except Exception as error:
        # SIGTERM to the whole process group also ends SubprocVecEnv's workers. The model is unharmed.
        if supervisor.signal is not None and is_dead_pipe(error):
            return
        if supervisor.steps > first_step:
            with suppress(Exception):  # The first error is the one to report.
                supervisor.save_checkpoint(between_steps=False)
        raise


def _save_last_checkpoint(run: RunFolder, supervisor: Supervisor) -> None:
    try:
        supervisor.save_checkpoint()
    except FileInUseError as error:
        supervisor.save_model(spare := run.numbered_model(supervisor.steps))
        error.add_note(f"The model is in {spare}")
        raise


def _save_final(run: RunFolder, supervisor: Supervisor, options: Options) -> None:
    """The model comes first, since there may be no room for more."""
    model: Any = supervisor.model
    try:
        supervisor.save_model(run.final_model)
    except FileInUseError:
        _save_last_checkpoint(run, supervisor)  # Resuming from it only writes the final model.
        raise
    if (normalizer := model.get_vec_normalize_env()) is not None:  # For rl_zoo3 and VecNormalize.load.
        with atomic_write(run.settings / "vecnormalize.pkl") as file:
            pickle.dump(normalizer, file)
    try:
        supervisor.save_checkpoint()
    except OSError as error:
        warnings.warn(f"The model is saved, but its checkpoint is not: {error}", stacklevel=1)
    if options.save_replay_buffer and getattr(model, "replay_buffer", None) is not None:
        with atomic_write(run.path / "replay_buffer.pkl") as file:
            model.save_replay_buffer(file)


@contextmanager
def _logging(run: RunFolder, experiment: Experiment, options: Options, earlier: str | None) -> Iterator[None]:
    """SB3's tables at ``--verbose 2``, TensorBoard in the ``earlier`` folder or a new one, and Weights & Biases."""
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
    folder = None
    if options.tensorboard_log or options.track:
        parent, kind = Path(options.tensorboard_log or run.path / "tensorboard", run.name), config.algorithm.__name__
        # Only the name is kept, as the run may have moved, even from Windows.
        name = PureWindowsPath(earlier).name if earlier else claim_numbered_folder(parent, kind).name
        folder = str(parent.absolute() / name)
    writers: list[KVWriter] = [HumanOutputFormat(sys.stdout)] if options.verbose > 1 else []
    logger = ScoreLogger(folder, [*writers, TensorBoardOutputFormat(folder)] if folder else writers, experiment.model)
    experiment.model.set_logger(logger)
    try:
        yield
    finally:
        logger.close()
        experiment.model.set_logger(Logger(None, []))
        if tracker is not None:
            tracker.finish()
