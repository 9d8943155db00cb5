"""Several runs side by side, each in a process and a folder of its own, under one progress display."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch as th
from tqdm import tqdm

from sb3_arena.common.checks import check_count
from sb3_arena.common.cores import how_many_at_once
from sb3_arena.common.shell import shell_command
from sb3_arena.common.signals import StopRequest, stop_signals_handled_by
from sb3_arena.zoo.configs.config import Config
from sb3_arena.zoo.configs.env_ids import UNITY_EDITOR
from sb3_arena.zoo.runs.agent import read_config
from sb3_arena.zoo.runs.agent_file import read_timesteps
from sb3_arena.zoo.runs.evaluation import Evaluation
from sb3_arena.zoo.runs.options import Options
from sb3_arena.zoo.runs.progress import Progress, Report, Standing
from sb3_arena.zoo.runs.run_folder import (
    Folders,
    RunFolder,
    as_list,
    empty_parents_removed,
    holds_runs,
    resume_command,
    runs_under,
)
from sb3_arena.zoo.runs.training import Result, carry_on, open_to_resume, queue, settle, train_queued
from sb3_arena.zoo.runs.workers import Workers

MAX_SEEDS = 10_000


class Summary(NamedTuple):
    """A run that has finished in another process. `load_agent(folder)` opens its model.

    :param folder: its run folder.
    :param evaluation: its score, as `train` gives it.
    :param steps: the timesteps that this call trained it for.
    :param seconds: how long they took.
    :param solved_at: with ``until_solved``, the episode at which it solved the env, if it did.
    :param verdict: with ``until_solved``, a sentence on whether it did, and how near it came. Otherwise it is empty.
    """

    folder: Path
    evaluation: Evaluation | None
    steps: int
    seconds: float
    solved_at: int | None
    verdict: str


@dataclass
class _Task:
    run: RunFolder
    seed: int
    config: Config
    train: Callable[[Report], Result]
    standing: Standing
    outcome: Summary | Exception | None = field(default=None, init=False)


def train_seeds(config: Config, seeds: Iterable[int], n_jobs: int | None = None, **flags: Any) -> list[Summary]:
    """Make a run for each seed, side by side. Each ends with the weights that `train` gives it alone.

    Ctrl-C leaves a checkpoint in each and then raises ``KeyboardInterrupt``. If one fails, the others finish before
    its error is raised. In a script, call it under ``if __name__ == "__main__":``.

    :param config: what to train.
    :param seeds: different whole numbers.
    :param n_jobs: how many train at once. None or -1 is enough to fill the cores.
    :param flags: as for `train`.
    """
    seeds = _checked(seeds)
    n_jobs = _at_once(n_jobs, len(seeds))
    if "seed" in flags:
        raise ValueError("train_seeds takes its seeds as its second argument. Leave out seed=.")
    config, options = settle(config, flags)
    all_options, tasks = [replace(options, seed=seed) for seed in seeds], []
    with empty_parents_removed(options.log_folder, config.algo):
        try:
            for own in all_options:
                run = queue(config, own)
                train = partial(train_queued, run, config, own)
                tasks.append(_Task(run, own.seed, config, train, Standing(0, config.n_timesteps, {})))
            heading = f"Training {config.algo} on {config.env_id} for {config.n_timesteps:,} steps, {len(seeds)} seeds"
            return _train_all(tasks, n_jobs, options, heading, {})
        except Exception:
            for task in tasks:
                if not task.standing.steps_made and not task.run.final_model.exists():  # It never got going.
                    shutil.rmtree(task.run.path)
            raise


def resume_runs(
    folders: Folders, n_timesteps: int | None = None, n_jobs: int | None = None, **flags: Any
) -> list[Summary]:
    """`resume` several runs, side by side as in `train_seeds`.

    :param folders: runs, or folders of runs. Of the latter it takes the unfinished ones or, with `n_timesteps`, all.
    :param n_timesteps: a new total for each. None keeps its own budget.
    :param n_jobs: how many train at once. None or -1 is enough to fill the cores.
    :param flags: as for `resume`.
    """
    runs: dict[Path, RunFolder] = {}
    for folder in as_list(folders):
        paths = [folder]
        if holds_runs(folder):
            paths = [run.path for run in runs_under(folder) if n_timesteps is not None or not run.is_finished()]
        runs.update((Path(path).resolve(), open_to_resume(path, flags)) for path in paths)
    if not runs:
        raise ValueError("All of these runs have finished. To train them further, give a new total with -n.")
    tasks = []
    for run in runs.values():
        config, latest = read_config(run), run.latest_model()
        config = config if n_timesteps is None else config.overlay({"n_timesteps": n_timesteps})
        left = max(config.n_timesteps - (read_timesteps(latest) if latest else 0), 0)
        train = partial(carry_on, run, n_timesteps, flags)
        tasks.append(_Task(run, run.seed(), config, train, Standing(0, left, {})))
    _, options = settle(tasks[0].config, flags)
    changes = {"n_timesteps": n_timesteps, **flags}
    return _train_all(tasks, _at_once(n_jobs, len(tasks)), options, f"Resuming {len(tasks)} of the runs", changes)


def _checked(seeds: Iterable[int]) -> list[int]:
    if not isinstance(seeds, Iterable):
        raise ValueError(f"seeds must be several whole numbers, such as [0, 1, 2] or range(3), not {seeds!r}.")
    counts = Counter(seeds)
    check_count("The number of seeds", counts.total(), most=MAX_SEEDS)
    for seed, count in counts.items():
        check_count("Each of several seeds", seed, least=0)
        if count > 1:
            raise ValueError(f"Seed {seed} is given {count} times, for the same run each time. Give it once.")
    return list(map(int, counts))


def _at_once(n_jobs: int | None, n_runs: int) -> int:
    if n_jobs is None or n_jobs == -1:
        return how_many_at_once(n_runs)
    check_count("--n-jobs", n_jobs)
    return min(n_jobs, n_runs)


def _train_all(
    tasks: Sequence[_Task], n_jobs: int, options: Options, heading: str, changes: dict[str, Any]
) -> list[Summary]:
    """`changes` are the flags of a resume. A run records them only once it starts, so advice must repeat them."""
    env_ids = {task.config.env_id for task in tasks}
    n_jobs = 1 if UNITY_EDITOR in env_ids else n_jobs
    say = tqdm.write if options.verbose > 0 else lambda _: None
    say(f"{heading}, {n_jobs} at a time")
    total = sum(task.config.n_timesteps for task in tasks)
    progress = Progress(total, total - _steps_left(tasks), options.progress or options.verbose == 1)
    request = StopRequest()
    # Rounding depends on the number of threads, so each run keeps as many as it would have alone.
    n_threads = options.num_threads if options.num_threads > 0 else th.get_num_threads()
    try:
        with stop_signals_handled_by(request), Workers(n_jobs, n_threads, env_ids) as workers:
            for index, value, has_ended in workers.run([partial(_job, t.train) for t in tasks], lambda: request.signal):
                task = tasks[index]
                if not has_ended:
                    task.standing = value
                elif request.signal is None or not isinstance(value, ChildProcessError):  # It had the signal too.
                    task.outcome = value
                    if isinstance(value, Summary):
                        say(_result_line(task.seed, value))
                progress.update(total - _steps_left(tasks), _mean_metrics(tasks), *_counts(tasks))
    except KeyboardInterrupt:
        pass  # The user has insisted, and the workers have been ended.
    finally:
        progress.close()
    summaries = [task.outcome for task in tasks if isinstance(task.outcome, Summary)]
    if len(summaries) < len(tasks) or request.signal is not None:
        raise _why_unfinished(tasks, request, changes)
    say(f"Compare them with: {shell_command(['sb3-arena', 'compare', *_folders_of(tasks)])}")
    return summaries


def _job(train: Callable[[Report], Result], report: Report) -> Summary | None:
    """What runs in a worker. It gives None if it is interrupted."""
    try:
        result = train(report)
    except KeyboardInterrupt:
        return None
    return Summary(result.folder, result.evaluation, result.steps, result.seconds, result.solved_at, result.verdict)


def _steps_left(tasks: Sequence[_Task]) -> int:
    return sum(task.standing.steps_left for task in tasks if task.outcome is None)


def _mean_metrics(tasks: Sequence[_Task]) -> dict[str, float]:
    """Over the runs that have started. Those of different envs have no mean."""
    if len({task.config.env_id for task in tasks}) > 1:
        return {}
    metrics = [task.standing.metrics for task in tasks]
    names = dict.fromkeys(name for own in metrics for name in own)
    return {name: float(np.mean([own[name] for own in metrics if name in own])) for name in names}


def _counts(tasks: Sequence[_Task]) -> list[str]:
    n_done, n_failed = (sum(isinstance(task.outcome, kind) for task in tasks) for kind in (Summary, Exception))
    return [f"{n_done}/{len(tasks)} runs done", *[f"{n_failed} failed"] * bool(n_failed)]


def _result_line(seed: int, summary: Summary) -> str:
    score = "" if summary.evaluation is None else f". Score: {summary.evaluation}"
    verdict = summary.verdict and f"\n  {summary.verdict}"
    return f"{summary.folder}: seed {seed}, {summary.steps:,} steps in {summary.seconds:.1f} s{score}{verdict}"


def _folders_of(tasks: Sequence[_Task]) -> list[Path]:
    return list(dict.fromkeys(task.run.path.parent for task in tasks))


def _why_unfinished(tasks: Sequence[_Task], request: StopRequest, changes: dict[str, Any]) -> BaseException:
    """The signal's exception, or else the first run's error, with word of all the runs that did not finish."""
    failed = [task for task in tasks if isinstance(task.outcome, Exception)]
    notes = [f"Seed{'s' * (len(failed) > 1)} {', '.join(str(task.seed) for task in failed)} failed"] * bool(failed)
    if stopped := [task.run for task in tasks if task.outcome is None]:
        notes.append(f"Carry on with: {resume_command(stopped, **changes)}")
    if request.signal is None and failed and isinstance(error := failed[0].outcome, Exception):
        own_notes = getattr(error, "__notes__", [])
        error.__notes__ = [notes[0], *own_notes, *notes[1:]]  # A command comes last, where it can be copied.
        return error
    if failed:
        notes[0] += f": {str(failed[0].outcome).rstrip('.')}"
    return request.as_exception(". ".join(["Stopped", *notes]))
