"""The tuner beside rl_zoo3's, and on two cores."""

import math
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress
from functools import partial
from unittest import mock

import numpy as np
import optuna

from benchmarks.evaluating import cpu_seconds
from benchmarks.harness import FIRST_SEED, seconds, seeds, table
from benchmarks.records import Records
from sb3_arena.common.statistics import margin_of_error
from sb3_arena.common.threads import torch_threads
from sb3_arena.rl_zoo import launch, register
from sb3_arena.tuning import load_space, tune
from sb3_arena.zoo import Config, Experiment, load_config

RACES = Records("tuning_races", "env steps tuner seed", "cpu_seconds trials score")
#: CEM gets far fewer steps than its shipped configs are made for, so that there is something to find.
RACE_TASKS = {"CartPole-v1": 3_000}
OURS, UNTUNED = "sb3-arena tune", "None (the shipped config)"
EVALUATING_ALIKE = "--eval-episodes 40 --n-eval-envs 40 --n-evaluations 4"
ZOO_FLAGS = {"rl_zoo3": "", "rl_zoo3 with our evaluations": EVALUATING_ALIKE}
N_RACES = 5


def final_score(algo: str, env_id: str, values: dict, seed: int) -> float:
    with torch_threads(1), Experiment(Config(algo, env_id, values), seed) as experiment:
        experiment.learn()
        return experiment.evaluate(100).mean


def our_study(env_id: str, steps: int, seed: int, **settings) -> tuple[dict, int, float]:
    """The winner's config, the number of trials and the CPU seconds."""
    start = cpu_seconds()
    result = tune("cem", env_id, n_timesteps=steps, seed=seed, verbose=0, **settings)
    return result.config.values, len(result.study.trials), cpu_seconds() - start


def zoo_study(env_id: str, steps: int, seed: int, flags: str, allowed: float) -> tuple[dict, int, float]:
    register()
    start, optimize = cpu_seconds(), optuna.Study.optimize

    def stop_in_time(study, _trial):
        if cpu_seconds() - start > allowed:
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
            values, n_trials, spent = study()
            score = float(np.mean([final_score("cem", env_id, values, fresh) for fresh in seeds(20)]))
            RACES.put(**keys, cpu_seconds=spent, trials=n_trials, score=score)
        return RACES.find(**keys)[0]

    entry(UNTUNED, lambda: (load_config("cem", env_id, hyperparams={"n_timesteps": steps}).values, 0, 0.0))
    allowed = entry(OURS, partial(alone, our_study, env_id, steps, seed))["cpu_seconds"]
    for tuner, flags in ZOO_FLAGS.items():
        entry(tuner, partial(alone, zoo_study, env_id, steps, seed, flags, allowed))


def race() -> str:
    rows = []
    for env_id, steps in RACE_TASKS.items():
        for number in range(N_RACES):  # A study draws on 1,500 seeds from its first, and none of them scores a winner.
            run_race(env_id, steps, 10_000 * (number + 1))
        for tuner in OURS, *ZOO_FLAGS, UNTUNED:
            found = RACES.find(env=env_id, steps=steps, tuner=tuner)
            spent, trials, scores = (np.array([row[key] for row in found]) for key in RACES.columns[-3:])
            score = f"{scores.mean():.0f}" + f" ± {margin_of_error(scores):.0f}" * (tuner != UNTUNED)
            effort = f"{spent.mean():.1f}", f"{trials.mean():.0f}"
            rows.append((f"{env_id}, {steps:,} steps", tuner, *effort, score, f"{scores.min():.0f}"))
    untuned = {row["env"]: row["score"] for row in RACES.find(tuner=UNTUNED)}
    kept = [row["score"] == untuned[row["env"]] for row in RACES.find(tuner=OURS)]
    header = ["Each run", "Tuner", "CPU seconds", "Trials", "Winner's score", "Worst of the studies"]
    return f"""## Tuning: our tuner and rl_zoo3's

Both tune CEM on our simulator of the env, with the same search space, TPE and SQLite. A run has far fewer steps than the
shipped config asks for, so that there is something to find. Ours runs with its defaults, and its time includes its runs on
fresh seeds and its plots. rl_zoo3's `--optimize` then gets as many CPU seconds, once with its defaults and once with
`{EVALUATING_ALIKE}`. Imports are not counted. Each winner is trained on 20 seeds
from {FIRST_SEED}, and scored on 100 episodes for each. A row is the mean of {N_RACES} studies, with its 95% interval.

{table(header, rows)}

Ours keeps the shipped config unless a trial clearly beats it on fresh seeds, and it kept it in {sum(kept)} of {len(kept)} studies.
rl_zoo3 takes the trial with the best single run. It fits fewer trials into the time largely because it collects garbage after
each, which would not matter with longer runs.
"""


def speed() -> str:
    env_id, steps, rows = "CartPole-v1", 20_000, []
    ours = {"sampler": "random", "pruner": "none", "n_seeds": 1, "n_finalists": 1, "n_final_seeds": 2}
    theirs = "--sampler random --pruner none --eval-episodes 40 --n-eval-envs 40 --n-evaluations 1 --n-trials"
    final_score("cem", env_id, {"n_timesteps": 2000}, FIRST_SEED)  # Loads the compiled simulator for both.
    for n_trials in 5, 50:
        study = partial(our_study, n_trials=n_trials, eval_episodes=40, n_evaluations=1, **ours)
        own = alone(study, env_id, steps, FIRST_SEED)[-1]
        zoo = alone(zoo_study, env_id, steps, FIRST_SEED, f"{theirs} {n_trials}", math.inf)[-1]
        rows.append((n_trials, f"{own:.1f}", f"{zoo:.1f}", f"{zoo / own:.2f}x"))
    return f"""## Tuning: the cost of a study

CPU seconds for the same search, without imports. Each trial trains CEM once, for {steps:,} steps on our simulator of
{env_id}, and scores it on 40 episodes. The sampler is random, and nothing is pruned. Ours also makes up to 8 runs on fresh
seeds and draws two plots. rl_zoo3 does neither here. Much of its time is a garbage collection after each trial, so the
gap narrows with longer runs.

{table(["Trials", "`tune`", "rl_zoo3's `--optimize`", "Its time / ours"], rows)}
"""


def workers() -> str:
    times = {}
    same_work = {"n_trials": 20, "sampler": "random", "pruner": "none", "n_timesteps": 100_000, "seed": FIRST_SEED}
    with tempfile.TemporaryDirectory() as folder:
        study = partial(tune, "cem", "CartPole-v1", log_folder=folder, verbose=0)
        study(n_trials=1, n_timesteps=2000, n_final_seeds=2)
        for n_jobs in 1, 2:
            times[n_jobs] = seconds(partial(study, n_jobs=n_jobs, study_name=f"jobs{n_jobs}", **same_work), 1)
    return f"""## Tuning: two processes

A study of 20 trials of CEM, on our simulator of CartPole-v1 with 100,000 steps a run, takes {times[1]:.1f} s with
`n_jobs=1` and {times[2]:.1f} s with `n_jobs=2`, which is {times[1] / times[2]:.2f}x as fast. That includes the runs on fresh
seeds and the plots. The sampler is random and nothing is pruned, so both do the same work.
"""
