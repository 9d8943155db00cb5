"""The commands beside rl_zoo3's and SB3's nearest equivalents."""

import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import torch as th
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.harness import FIRST_SEED, process_seconds, seconds, table
from sb3_arena.zoo import Config, Experiment, load_agent, load_config, train
from sb3_arena.zoo.runs.agent_file import read_replay, write_agent

Row = tuple[str, float, str, float]


def command(words: str, repeats: int = 1) -> float:
    return process_seconds(["-m", *words.split()], repeats, MPLBACKEND="agg")


def training() -> list[Row]:
    flags = f"--algo ppo --env CartPole-v1 -n 50000 --seed {FIRST_SEED} --num-threads 1"
    ours, zoo = command(f"sb3_arena train {flags}"), command(f"rl_zoo3.train {flags} -f zoo")
    rows = [("`train`, the zoo's PPO config on CartPole, 50,000 steps, whole command", ours, "rl_zoo3", zoo)]
    # Each opens its run of 50,000 steps, learns for one rollout more, and saves.
    ours = command("sb3_arena train --resume logs/ppo/CartPole-v1_1 -n 50400")
    zoo = command(f"rl_zoo3.train {flags} -f zoo -n 256 -i zoo/ppo/CartPole-v1_1/CartPole-v1.zip")
    rows.append(("`train --resume` of that run for one rollout, whole command", ours, "rl_zoo3's `-i`", zoo))

    def bare(config: Config) -> None:
        with Experiment(config, FIRST_SEED) as experiment:
            experiment.learn()

    for steps in 50_000, 500_000:
        config = load_config("cem", "CartPole-v1", hyperparams={"n_timesteps": steps})
        bare(config.overlay({"n_timesteps": 5000}))
        ours = seconds(lambda: train(config, seed=FIRST_SEED, verbose=0))  # noqa: B023
        job = f"`train()`, CEM on CartPole, {steps:,} steps, with its log, evaluations and files"
        rows.append((job, ours, "the same `learn()` with none of them", seconds(lambda: bare(config))))  # noqa: B023
    return rows


def evaluating() -> list[Row]:
    run, rows = "logs/ppo/CartPole-v1_1", []

    def ours(n_episodes: int) -> None:
        with load_agent(run) as agent:
            agent.evaluate(n_episodes)

    def theirs(n_episodes: int, n_envs: int) -> None:
        evaluate_policy(PPO.load(f"{run}/CartPole-v1.zip"), make_vec_env("CartPole-v1", n_envs), n_episodes)

    for n_episodes, n_envs in (100, 1), (100, 100), (1000, 100):
        times = seconds(lambda: ours(n_episodes)), seconds(lambda: theirs(n_episodes, n_envs), 1)  # noqa: B023
        job = f"Load that PPO and evaluate it on {n_episodes:,} episodes"
        rows.append((job, times[0], f"`evaluate_policy`, {n_envs} env{'s' * (n_envs > 1)}", times[1]))
    return rows


def checkpoints() -> list[Row]:
    """SB3 neither writes atomically nor waits for the disk."""
    with Experiment(Config("sac", "Pendulum-v1", {"n_timesteps": 20_000, "learning_starts": 20_000})) as experiment:
        model, path = experiment.learn(), Path("checkpoint.zip")
        saving = seconds(lambda: write_agent(path, model, {}, with_replay=True))
        their_saving = seconds(lambda: (model.save("sac"), model.save_replay_buffer("buffer")))
        loading = seconds(lambda: read_replay(path, experiment.load(path, for_training=True)))
        their_loading = seconds(lambda: SAC.load("sac", experiment.env).load_replay_buffer("buffer"))
    return [
        ("Checkpoint SAC with 20,000 transitions", saving, "`save` + `save_replay_buffer`", their_saving),
        ("Restore that checkpoint", loading, "`load` + `load_replay_buffer`", their_loading),
    ]


def plotting() -> list[Row]:
    rows = []
    for n_episodes in 100_000, 1_000_000:
        folder = f"plot{n_episodes}"
        run = train(Config("cem", "CartPole-v1", {"n_timesteps": 2000}), log_folder=folder, verbose=0).folder
        lengths = np.random.default_rng(0).integers(10, 500, n_episodes)
        columns = np.column_stack([lengths, lengths, lengths.cumsum() / 1e5, lengths.cumsum()])
        header = '#{"t_start": 0}\nr,l,t,timesteps'
        np.savetxt(run / "0.monitor.csv", columns, "%.1f,%d,%.6f,%d", header=header, comments="")
        ours = command(f"sb3_arena plot {folder} -o curves.png")
        zoo = command(f"rl_zoo3.plots.plot_train -a cem -e CartPole-v1 -f {folder}")
        rows.append((f"`plot`, {n_episodes:,} episodes, whole command", ours, "rl_zoo3's `plot_train`", zoo))
    return rows


def speed() -> str:
    threads = th.get_num_threads()
    th.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        helping = command("sb3_arena train --help", 5)
        rows = [("`train --help`", helping, "rl_zoo3", command("rl_zoo3.train --help"))]
        rows += [*training(), *evaluating(), *checkpoints(), *plotting()]
    th.set_num_threads(threads)
    cells = [
        (job, f"{ours:.3f} s", peer, f"{theirs:.3f} s", f"{theirs / ours:.2f}x") for job, ours, peer, theirs in rows
    ]
    return (
        "## Commands\n\nOne torch thread. Whole commands, imports included, and `evaluate_policy` are timed once; the "
        "rest are medians of 3 or 5.\n\n"
        f"{table(['Job', 'Ours', 'Beside', 'Its time', 'Its time / ours'], cells)}"
    )
