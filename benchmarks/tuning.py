"""The tuner beside rl_zoo3's, its cost and its scaling, and CEM on Ray."""

import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, closing, redirect_stderr, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import optuna

from benchmarks.harness import in_processes, seeds, table
from benchmarks.records import Records
from sb3_arena import CEM, make_vec_env
from sb3_arena.cem import RayWorkers
from sb3_arena.common.statistics import margin_of_error
from sb3_arena.common.threads import torch_threads
from sb3_arena.rl_zoo import launch, register
from sb3_arena.tuning import load_space, tune
from sb3_arena.tuning.scoring import TrialRunner
from sb3_arena.tuning.search import Search
from sb3_arena.zoo import Config, Experiment, load_config

RACES = Records("tuning_races", "env steps tuner seed", "cpu_seconds trials score")
#: CEM gets far fewer steps than its shipped configs are made for, so that there is something to find.
RACE_TASKS = {"CartPole-v1": 3_000, "Acrobot-v1": 20_000}
ZOO_FLAGS = {
    "rl_zoo3": "",
    "rl_zoo3, evaluating as ours does": "--eval-episodes 40 --n-eval-envs 40 --n-evaluations 4",
}
N_RACES = 5


def final_score(algo: str, env_id: str, values: dict, seed: int) -> float:
    with torch_threads(1), Experiment(Config(algo, env_id, values), seed) as experiment:
        experiment.learn()
        return experiment.evaluate(100).mean


def timed_score(*run) -> tuple[float, float]:
    start = time.perf_counter()
    return final_score(*run), time.perf_counter() - start


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def our_study(env_id: str, steps: int, seed: int) -> tuple[dict, int, float]:
    """The winner's config, the number of trials and the CPU seconds."""
    start = cpu_seconds()
    result = tune("cem", env_id, n_timesteps=steps, seed=seed, verbose=0)
    return result.config.values, len(result.study.trials), cpu_seconds() - start


def zoo_study(env_id: str, steps: int, seed: int, flags: str, seconds: float) -> tuple[dict, int, float]:
    register()
    start, optimize = cpu_seconds(), optuna.Study.optimize

    def stop_in_time(study, _trial):
        if cpu_seconds() - start > seconds:
            study.stop()

    def until_time_is_up(study, *args, **kwargs):
        optimize(study, *args, callbacks=[stop_in_time], **kwargs)
        raise SystemExit  # Its plots would open a browser.

    command = f"--algo cem --env {env_id} -n {steps} --seed {seed} --optimize --n-trials 100000 --num-threads 1 {flags}"
    with mock.patch.object(optuna.Study, "optimize", until_time_is_up), suppress(SystemExit):
        launch("train", f"{command} --study-name race --storage sqlite:///zoo.db".split())
    used = cpu_seconds() - start
    study = optuna.load_study(study_name="race", storage="sqlite:///zoo.db")
    shipped = load_config("cem", env_id, hyperparams={"n_timesteps": steps})
    return shipped.overlay(load_space(shipped).values(study.best_params)).values, len(study.trials), used


def _quietly(function, *arguments):
    optuna.logging.disable_default_handler()
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        open(os.devnull, "w") as nowhere,
        redirect_stdout(nowhere),
        redirect_stderr(nowhere),
        torch_threads(1),
    ):
        return function(*arguments)


def alone(function, *arguments):
    """In a fork, which has our imports and keeps rl_zoo3's patches to itself."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_quietly, function, *arguments).result()


def run_race(env_id: str, steps: int, seed: int) -> None:
    """Ours runs with its defaults, and the zoo's then gets as many CPU seconds. A recorded result is kept."""

    def entry(tuner: str, study: Callable[[], tuple[dict, int, float]]) -> dict:
        keys = {"env": env_id, "steps": steps, "tuner": tuner, "seed": seed}
        if not RACES.find(**keys):
            values, n_trials, seconds = study()
            score = float(np.mean([final_score("cem", env_id, values, fresh) for fresh in seeds(20)]))
            RACES.put(**keys, cpu_seconds=seconds, trials=n_trials, score=score)
        return RACES.find(**keys)[0]

    entry("none", lambda: (load_config("cem", env_id, hyperparams={"n_timesteps": steps}).values, 0, 0.0))
    seconds = entry("sb3-arena tune", partial(alone, our_study, env_id, steps, seed))["cpu_seconds"]
    for tuner, flags in ZOO_FLAGS.items():
        entry(tuner, partial(alone, zoo_study, env_id, steps, seed, flags, seconds))


def race() -> str:
    rows = []
    for env_id, steps in RACE_TASKS.items():
        for number in range(N_RACES):  # A study takes 1,500 seeds, and none of them scores a winner.
            run_race(env_id, steps, 10_000 * (number + 1))
        for tuner in "sb3-arena tune", *ZOO_FLAGS, "none":
            found = RACES.find(env=env_id, steps=steps, tuner=tuner)
            seconds, trials, scores = (
                np.array([row[key] for row in found]) for key in ("cpu_seconds", "trials", "score")
            )
            score = f"{scores.mean():.0f}" + f" ± {margin_of_error(scores):.0f}" * (tuner != "none")
            rows.append(
                (
                    env_id,
                    f"{steps:,}",
                    tuner,
                    f"{seconds.mean():.1f}",
                    f"{trials.mean():.0f}",
                    score,
                    f"{scores.min():.0f}",
                )
            )
    header = ["Env", "Steps a run", "Tuner", "CPU seconds", "Trials", "Winner's score", "Worst study"]
    return f"""## Our tuner and rl_zoo3's

Both tune CEM on our simulator of the env, with one space, TPE and SQLite, for a budget far below the shipped config's.
Ours runs with its defaults, and its time includes its runs on fresh seeds and its plots. rl_zoo3's `--optimize` then gets
the same CPU seconds: with its defaults, and with `{[*ZOO_FLAGS.values()][-1]}`. Imports are not
counted. Each winner is trained on 20 fresh seeds, and scored on 100 episodes for each. Rows are means of {N_RACES} studies,
with the 95% interval. "none" is the starting config.

{table(header, rows)}
"""


def configs() -> str:
    tasks = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]
    shipped = [load_config(algo, env_id) for algo in ("cem", "reinforce") for env_id in tasks]
    calls = [(config.algo, config.env_id, config.values, seed) for config in shipped for seed in seeds(10)]
    results = np.reshape(in_processes(timed_score, calls), (len(shipped), -1, 2)).transpose(0, 2, 1)
    rows = [
        (c.algo, c.env_id, f"{c.n_timesteps:,}", f"{np.median(times):.1f}", f"{x.mean():.1f}", f"{x.min():.1f}")
        for c, (x, times) in zip(shipped, results, strict=True)
    ]
    return f"""## The shipped configs for classic control

Each is trained on 10 seeds, on one core, and scored on 100 episodes for each seed.

{table(["Algorithm", "Env", "Steps", "Seconds", "Mean score", "Worst seed"], rows)}
"""


def workers() -> str:
    times = {}
    same_work = {"n_trials": 50, "sampler": "random", "pruner": "none", "n_timesteps": 50_000, "verbose": 0}
    with tempfile.TemporaryDirectory() as folder:
        tune("cem", "CartPole-v1", n_trials=1, n_timesteps=2000, n_final_seeds=2, log_folder=folder, verbose=0)
        for n_jobs in 1, 2:
            start = time.perf_counter()
            tune("cem", "CartPole-v1", n_jobs=n_jobs, study_name=f"jobs{n_jobs}", log_folder=folder, **same_work)
            times[n_jobs] = time.perf_counter() - start
    return f"""## Tuning with two workers

One `tune()` call of 50 trials of CEM on CartPole, with its runs on fresh seeds and its plots. The sampler is random and
nothing is pruned, so both do the same work.

{table(["`n_jobs`", "Seconds"], [(n_jobs, f"{seconds:.1f}") for n_jobs, seconds in times.items()])}

Two are {times[1] / times[2]:.2f}x as fast as one.
"""


def overhead() -> str:
    sampling, run, sample = [], TrialRunner.run, Search.sample

    def timed_run(runner, trial_seeds):  # A forked worker inherits this.
        start = time.perf_counter()
        outcome = run(runner, trial_seeds)
        outcome.runs[0]["seconds"] = time.perf_counter() - start
        return outcome

    def timed_sample(*arguments):
        start = time.perf_counter()
        params = sample(*arguments)
        sampling.append(time.perf_counter() - start)
        return params

    tiny = {"n_timesteps": 120, "eval_episodes": 1, "env_kwargs": {"max_episode_steps": 2}, "n_final_seeds": 2}
    with (
        tempfile.TemporaryDirectory(dir=Path(__file__).parent) as folder,  # On a real disk, as a user's study is.
        mock.patch.object(TrialRunner, "run", timed_run),
        mock.patch.object(Search, "sample", timed_sample),
    ):
        trials = tune("cem", "CartPole-v1", n_trials=1001, log_folder=folder, verbose=0, **tiny).study.trials
    assert all(trial.state.name == "COMPLETE" for trial in trials)
    cycles = np.diff([trial.datetime_start.timestamp() for trial in trials])
    ours = 1000 * (cycles - [trial.user_attrs["runs"][0]["seconds"] for trial in trials[:-1]] - sampling[1:])
    sampler = 1000 * np.array(sampling[1:])
    spans = {"50 to 150": slice(50, 150), "450 to 550": slice(450, 550), "900 to 1,000": slice(900, 1000)}
    rows = [(name, f"{ours[span].mean():.1f}", f"{sampler[span].mean():.1f}") for name, span in spans.items()]
    return f"""## The tuner's cost for each trial

All the time between two trials' starts that is not spent in their runs: SQLite, pruning and the trip to the worker.
Trials have CEM's default space and 3 seeds, and none is pruned, so each stores all its reports.

{table(["Trials", "Overhead, ms", "Optuna's TPE sampler, ms"], rows)}
"""


def slow_env(env_id: str):
    class Slow(gym.Wrapper):  # Defined here, so that it travels to the workers whole.
        def step(self, action):
            end = time.thread_time() + 0.001
            while time.thread_time() < end:
                pass
            return super().step(action)

    return lambda: Slow(gym.make(env_id))


def ray() -> str:
    rows = []
    for env_id, pop_size, steps in ("Pendulum-v1", 8, 4800), ("CartPole-v1", 32, 16_000):
        speeds, waits = [], []
        for n_workers in 0, 1, 2:
            make = slow_env(env_id)
            with closing(RayWorkers(make, n_workers) if n_workers else make_vec_env(make)) as env:
                model, start = CEM("MlpPolicy", env, pop_size=pop_size, seed=seeds(1)[0]), time.perf_counter()
                model.learn(1600)
                middle = time.perf_counter()
                model.learn(steps, reset_num_timesteps=False)
                speeds.append(steps / (time.perf_counter() - middle))
                waits.append(middle - start - 1600 / speeds[-1])
        plain, one, two = speeds
        ratios = f"{two / plain:.2f}x", f"{two / one:.2f}x"
        rows.append(
            (env_id, pop_size, f"{steps:,}", *(f"{speed:.0f}" for speed in speeds), *ratios, f"{waits[-1]:.1f}")
        )
    header = ["Env", "`pop_size`", "Steps", "No Ray", "1 worker", "2 workers", "Over no Ray", "Over 1", "Start-up, s"]
    return f"""## CEM on Ray

Steps a second on an env that burns 1 ms of CPU a step, once Ray has started. Pendulum's episodes are all of one length;
CartPole's differ, so a generation may wait for its last one, and those played beyond the budget are dropped.

{table(header, rows)}
"""
