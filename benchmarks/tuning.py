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

from benchmarks.harness import in_processes, seeds, table, verdict
from sb3_arena import CEM, make_vec_env
from sb3_arena.cem import RayWorkers
from sb3_arena.common.threads import torch_threads
from sb3_arena.tuning import tune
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


def zoo_winner(study: optuna.Study, env_id: str, budget: int) -> Config:
    """The best trial's params, read as rl_zoo3's `convert_ars_params` reads them."""
    params = dict(study.best_params)
    n_delta = 2 ** params.pop("n_delta_pow")
    params.update(n_delta=n_delta, n_top=max(int(params.pop("top_frac_size") * n_delta), 1), n_timesteps=budget)
    return load_config("ars", env_id, hyperparams=params)


def race(env_id: str, budget: int) -> str:
    """Both commands start together on a core each, and the zoo's is stopped when ours has written its last file."""
    flags = f"--env {env_id} --n-trials 100000 --study-name race"
    ours = f"sb3_arena tune --algo cem {flags} -n {budget} --timeout {SEARCH_SECONDS}"
    theirs = f"rl_zoo3.train --algo ars {flags} -n {budget} --optimize --num-threads 1 --storage sqlite:///zoo.db"
    quiet = {"stdout": subprocess.DEVNULL, "env": os.environ | {"OMP_NUM_THREADS": "1"}}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        start = time.perf_counter()
        with subprocess.Popen([sys.executable, "-m", *theirs.split()], stderr=subprocess.DEVNULL, **quiet) as zoo:
            try:
                subprocess.run([sys.executable, "-m", *ours.split()], check=True, **quiet)
            finally:
                zoo.kill()
        wall = time.perf_counter() - start
        zoo_study = optuna.load_study(study_name="race", storage="sqlite:///zoo.db")
        trials = optuna.load_study(study_name="race", storage="sqlite:///logs/studies/race/study.db").trials
        our_runs = sum(run["end"] == "finished" for trial in trials for run in trial.user_attrs["runs"])
        zoo_runs = sum(trial.state.is_finished() for trial in zoo_study.trials)
        winners = load_config("cem", env_id, "logs/studies/race/best.yml"), zoo_winner(zoo_study, env_id, budget)
    calls = [(config.algo, env_id, config.values, seed) for config in winners for seed in seeds(10)]
    our_scores, zoo_scores = np.reshape(in_processes(final_score, calls), (2, -1))

    def shown(scores: np.ndarray) -> str:
        return f"{scores.mean():.1f} (worst seed {scores.min():.1f})"

    rows = [
        ("`sb3-arena tune --algo cem`", f"{budget:,}", len(trials), our_runs, shown(our_scores)),
        ("`rl_zoo3 --optimize --algo ars`", f"{budget:,}", zoo_runs, zoo_runs, shown(zoo_scores)),
    ]
    return f"""## Tuning on {env_id}

Each tuner had one core for the same {wall:.0f} s, and its own default config and space. Our time includes the runs
on fresh seeds, which are not counted below; nor are pruned runs. Each winner was then trained on 10 fresh seeds and
scored on 100 episodes each.

{table(["Tuner", "Steps in a run", "Trials", "Completed training runs", "Winner's score"], rows)}

Runs: {our_runs / zoo_runs:.1f}x, for a target of 10x ({verdict(our_runs >= 10 * zoo_runs)}). A winner that is at least
as good: {verdict(our_scores.mean() >= zoo_scores.mean())}.
"""


def cartpole() -> str:
    return race("CartPole-v1", 50_000)


def pendulum() -> str:
    return race("Pendulum-v1", 300_000) + (
        "\nThe zoo's own budget here is 2,000,000 steps, at which it would finish no run in this time. This one is too "
        "short for either method to solve the task; the next table has CEM at its full budget.\n"
    )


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

Each is trained on 10 seeds, on one core, and scored on 100 episodes for each seed. Failures on these seeds led to
new settings, chosen on other seeds, for CEM on Pendulum and for REINFORCE on Acrobot and MountainCarContinuous.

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
    speedup = times[1] / times[2]
    return f"""## Tuning with two workers

One `tune()` call of 50 trials of CEM on CartPole, with its runs on fresh seeds and its plots. The sampler is random and
nothing is pruned, so both do the same work.

{table(["`n_jobs`", "Seconds"], [(n_jobs, f"{seconds:.1f}") for n_jobs, seconds in times.items()])}

{speedup:.2f}x, for a target of 1.8x ({verdict(speedup >= 1.8)}).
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
    early, _, late = (ours[span].mean() for span in spans.values())
    return f"""## The tuner's cost for each trial

All the time between two trials' starts that is not spent in their runs: SQLite, pruning and the trip to the worker.
Trials have 7 params and 3 seeds, and none is pruned, so each stores all its reports.

{table(["Trials", "Overhead, ms", "Optuna's TPE sampler, ms"], rows)}

Under 50 ms: {verdict(max(early, late) < 50)}. From 100 to 1,000 trials it changes by {late - early:+.1f} ms, or
{late / early:.2f}x; flat, taken as within a fifth: {verdict(late < 1.2 * early)}.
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
    rows, verdicts = [], []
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
        verdicts.append(f"{verdict(two >= 1.7 * max(plain, one))} on {env_id}")
    header = ["Env", "`pop_size`", "Steps", "No Ray", "1 worker", "2 workers", "Over no Ray", "Over 1", "Start-up, s"]
    return f"""## CEM on Ray

Steps a second on an env that burns 1 ms of CPU a step, once Ray has started. Pendulum's episodes are all of one length;
CartPole's differ, so a generation may wait for its last one, and those played beyond the budget are dropped.

{table(header, rows)}

Target of 1.7x with two workers, over no Ray and over one worker: {", ".join(verdicts)}.
"""
