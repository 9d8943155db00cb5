"""The commands, small and at ten times the size, beside rl_zoo3's and SB3's nearest equivalents."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import chdir, redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import torch as th
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.harness import FIRST_SEED, process_seconds, seconds, seeds, table
from sb3_arena.cli import main
from sb3_arena.common.threads import torch_threads
from sb3_arena.zoo import Config, Experiment, compare, load_config, train
from sb3_arena.zoo.configs.yaml_file import read_yaml, write_yaml
from sb3_arena.zoo.runs.agent_file import read_replay, write_agent

#: The job, our seconds, what it is timed beside, and the seconds of that.
Row = tuple[str, float, str, float]

OUR_RUN, ZOO_RUN = "logs/ppo/CartPole-v1_2", "zoo/ppo/CartPole-v1_2"
PPO_FLAGS = f"--algo ppo --env CartPole-v1 --seed {FIRST_SEED} --num-threads 1"


def command(words: str, repeats: int = 1) -> float:
    return process_seconds(["-m", *words.split()], repeats, MPLBACKEND="agg")


def training() -> Iterator[Row]:
    yield "`train --help`", command("sb3_arena train --help", 3), "rl_zoo3", command("rl_zoo3.train --help")
    for steps in 1_536, 15_360:
        ours, zoo = (
            command(f"{program} {PPO_FLAGS} -n {steps}") for program in ("sb3_arena train", "rl_zoo3.train -f zoo")
        )
        yield f"`train` with rl_zoo3's PPO config, {steps:,} steps", ours, "rl_zoo3", zoo
    ours = command(f"sb3_arena train --resume {OUR_RUN} -n {15_360 + 256}")
    zoo = command(f"rl_zoo3.train {PPO_FLAGS} -f zoo -n 256 -i {ZOO_RUN}/CartPole-v1.zip")
    yield "`train --resume` of that run, for one rollout", ours, "rl_zoo3's `-i`", zoo


def several_seeds() -> Iterator[Row]:
    for steps in 7_000, 70_000:
        words = f"sb3_arena train --algo reinforce --env CartPole-v1 -n {steps} --seed {' '.join(map(str, seeds(4)))}"
        job = f"`train` with 4 seeds on both cores, REINFORCE, {steps:,} steps each"
        yield job, command(words), "the same with `--n-jobs 1`, one after another", command(f"{words} --n-jobs 1")


def enjoying() -> Iterator[Row]:
    for steps in 500, 5_000:
        ours = command(f"sb3_arena enjoy {OUR_RUN} --no-render -n {steps}")
        zoo = command(f"rl_zoo3.enjoy {PPO_FLAGS} -f zoo --exp-id 2 --no-render -n {steps}")
        yield f"`enjoy --no-render`, {steps:,} steps", ours, "rl_zoo3", zoo


def plotting() -> Iterator[Row]:
    for n_episodes in 100_000, 1_000_000:
        folder = f"plot{n_episodes}"
        run = Path(shutil.copytree(OUR_RUN, f"{folder}/ppo/CartPole-v1_1"))
        lengths = np.random.default_rng(0).integers(10, 500, n_episodes)
        columns = np.column_stack([lengths, lengths, lengths.cumsum() / 1e5, lengths.cumsum()])
        header = '#{"t_start": 0}\nr,l,t,timesteps'
        np.savetxt(run / "0.monitor.csv", columns, "%.1f,%d,%.6f,%d", header=header, comments="")
        ours = command(f"sb3_arena plot {folder} -y reward -o curves.png")
        zoo = command(f"rl_zoo3.plots.plot_train -a ppo -e CartPole-v1 -f {folder}")
        yield f"`plot`, {n_episodes:,} episodes", ours, "rl_zoo3's `plot_train`", zoo


def bookkeeping() -> Iterator[Row]:
    def bare(config: Config) -> None:
        with Experiment(config, FIRST_SEED) as experiment:
            experiment.learn()

    for steps in 50_000, 500_000:
        config = load_config("cem", "CartPole-v1", hyperparams={"n_timesteps": steps})
        ours = seconds(partial(train, config, seed=FIRST_SEED, verbose=0))
        job = f"`train()` with its log, evaluations and files, CEM, {steps:,} steps"
        yield job, ours, "our `learn()`, with none of them", seconds(partial(bare, config))


def comparing() -> Iterator[Row]:
    def by_hand(folder: str) -> None:
        env = make_vec_env("CartPole-v1", 20)
        for path in Path(folder).glob("*/*/CartPole-v1.zip"):
            evaluate_policy(PPO.load(path), env, 20)

    compare(OUR_RUN, n_episodes=1)  # The first PPO of a process imports more of torch.
    for n_runs in 2, 20:
        for seed in seeds(n_runs):
            path = Path(shutil.copytree(OUR_RUN, f"compare{n_runs}/ppo/CartPole-v1_{seed}"), "CartPole-v1/args.yml")
            write_yaml(path, {**read_yaml(path), "seed": seed})
        ours, theirs = (
            seconds(partial(job, f"compare{n_runs}"), 1) for job in (partial(compare, n_episodes=20), by_hand)
        )
        yield f"`compare()`, {n_runs} PPO runs of 20 episodes", ours, "a loop of `evaluate_policy` on 20 envs", theirs


class _Actor(th.nn.Module):
    """What a user writes, since SB3's policy itself cannot be exported."""

    def __init__(self, policy: th.nn.Module) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, observation: th.Tensor) -> th.Tensor:
        return self.policy.action_net(self.policy.mlp_extractor.forward_actor(observation)).argmax(1)


def exporting() -> Iterator[Row]:
    def by_hand(run: Path) -> None:
        th.onnx.export(_Actor(PPO.load(run / "CartPole-v1.zip").policy).eval(), (th.zeros(1, 4),), "by_hand.onnx")

    for width in 64, 640:
        config = Config(
            "ppo", "CartPole-v1", {"n_timesteps": 64, "n_steps": 64, "policy_kwargs": {"net_arch": [width] * 2}}
        )
        run = train(config, seed=FIRST_SEED, log_folder="export", eval_freq=-1, verbose=0).folder
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            if width == 64:  # The first export imports the exporter.
                by_hand(run)
                assert main(["export", str(run)]) == 0
            ours, theirs = seconds(partial(main, ["export", str(run)]), 1), seconds(partial(by_hand, run), 1)
        yield (
            f"`export` to ONNX with its check, PPO with two layers of {width}",
            ours,
            "`torch.onnx.export`, unchecked",
            theirs,
        )


def checkpoints() -> Iterator[Row]:
    """SB3 neither writes atomically nor waits for the disk."""
    with Experiment(Config("sac", "Pendulum-v1", {"n_timesteps": 5_000, "learning_starts": 5_000})) as experiment:
        model, path = experiment.learn(), Path("checkpoint.zip")
        saving = seconds(lambda: write_agent(path, model, {"statistics": {}}, with_replay=True))
        their_saving = seconds(lambda: (model.save("sac"), model.save_replay_buffer("buffer")))
        loading = seconds(lambda: read_replay(path, experiment.load(path, for_training=True)))
        their_loading = seconds(lambda: SAC.load("sac", experiment.env).load_replay_buffer("buffer"))
    yield "Checkpoint SAC on Pendulum with 5,000 transitions", saving, "`save` and `save_replay_buffer`", their_saving
    yield "Restore that checkpoint", loading, "`load` and `load_replay_buffer`", their_loading


def as_table(rows: list[Row]) -> str:
    def verdict(ratio: float) -> str:
        return f"{ratio:.2f}x" + ", ours is slower" * (round(ratio, 2) < 1)

    cells = [
        (job, f"{ours:.2f} s", peer, f"{theirs:.2f} s", verdict(theirs / ours)) for job, ours, peer, theirs in rows
    ]
    return table(["Job", "Ours", "Beside", "Its time", "Its time / ours"], cells)


def speed() -> str:
    with tempfile.TemporaryDirectory() as folder, chdir(folder), torch_threads(1):
        for algo in "cem", "reinforce":  # So that no row pays for compiling, which happens once for each install.
            train(load_config(algo, "CartPole-v1", hyperparams={"n_timesteps": 2_000}), log_folder="warm", verbose=0)
        whole = [*training(), *several_seeds(), *enjoying(), *plotting()]
        inside = [*bookkeeping(), *comparing(), *exporting(), *checkpoints()]
    return f"""## Commands

The env is CartPole unless a row names another. Our commands run on our compiled simulator of it, and rl_zoo3 and SB3 on
Gymnasium's, so those rows owe part of their ratio to the simulator. PPO has one torch thread. These are whole commands, from the
start of Python to its exit, timed once. Each `train` evaluates as it does by default: ours up to 20 times, and rl_zoo3 not
before step 25,000. `plot` also writes its picture to a file, which `plot_train` does not.

{as_table(whole)}

These are calls in a running process with one torch thread, so they leave out imports. `compare()` and `export` are timed once,
and the others are medians of 3.

{as_table(inside)}
"""
