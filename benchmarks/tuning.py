"""The tuner beside rl_zoo3's, its cost and its scaling, and CEM on Ray."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, closing
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import optuna

from benchmarks.harness import in_processes, seeds, table
from sb3_arena import CEM, make_vec_env
from sb3_arena.cem import RayWorkers
from sb3_arena.common.threads import torch_threads
from sb3_arena.tuning import load_space, tune
from sb3_arena.tuning.scoring import TrialRunner
from sb3_arena.tuning.search import Search
from sb3_arena.zoo import Config, Experiment, load_config

SEARCH_SECONDS = 35


def final_score(algo: str, env_id: str, values: dict, seed: int) -> float:
    with torch_threads(1), Experiment(Config(algo, env_id, values), seed) as experiment:
        experiment.learn()
        return experiment.evaluate(100).mean


def timed_score(*run) -> tuple[float, float]:
    start = time.perf_counter()
    return final_score(*run), time.perf_counter() - start


def race(env_id: str = "Acrobot-v1", budget: int = 300_000) -> str:
    """Both commands start together on a core each, and the zoo's is stopped when ours has written its last file."""
    flags = f"--algo cem --env {env_id} -n {budget} --n-trials 100000 --study-name race"
    ours = f"-m sb3_arena tune {flags} --timeout {SEARCH_SECONDS}"
    theirs = f"-m sb3_arena zoo train {flags} --optimize --num-threads 1 --storage sqlite:///zoo.db"
    quiet = {"stdout": subprocess.DEVNULL, "env": os.environ | {"OMP_NUM_THREADS": "1"}}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        start = time.perf_counter()
        with subprocess.Popen([sys.executable, *theirs.split()], stderr=subprocess.DEVNULL, **quiet) as zoo:
            try:
                subprocess.run([sys.executable, *ours.split()], check=True, **quiet)
            finally:
                zoo.kill()
        wall = time.perf_counter() - start
        zoo_study = optuna.load_study(study_name="race", storage="sqlite:///zoo.db")
        trials = optuna.load_study(study_name="race", storage="sqlite:///logs/studies/race/study.db").trials
        zoo_trials = [trial for trial in zoo_study.trials if trial.state.is_finished()]
        shipped = load_config("cem", env_id, hyperparams={"n_timesteps": budget})
        zoo_winner = shipped.overlay(load_space(shipped).values(zoo_study.best_params))
        winners = load_config("cem", env_id, "logs/studies/race/best.yml"), zoo_winner, shipped
    calls = [(config.algo, env_id, config.values, seed) for config in winners for seed in seeds(10)]
    scores = [
        f"{x.mean():.1f} (worst seed {x.min():.1f})" for x in np.reshape(in_processes(final_score, calls), (3, -1))
    ]
    our_runs = sum(run["end"] == "finished" for trial in trials for run in trial.user_attrs["runs"])
    zoo_runs = sum(trial.state.name == "COMPLETE" for trial in zoo_trials)
    rows = [
        ("`sb3-arena tune`", len(trials), our_runs, scores[0]),
        ("rl_zoo3's `--optimize`", len(zoo_trials), zoo_runs, scores[1]),
        ("None: the starting config", "", "", scores[2]),
    ]
    return f"""## Our tuner and rl_zoo3's

Both tune CEM on our {env_id} simulator, from one config and one space, with {budget:,} steps a run. Each has one core
for the same {wall:.0f} s. Our time includes the runs on fresh seeds, which are not counted below. Each winner is then
trained on 10 fresh seeds, and scored on 100 episodes for each.

{table(["Tuner", "Trials", "Completed training runs", "Winner's score"], rows)}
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
