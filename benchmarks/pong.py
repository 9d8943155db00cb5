"""Pong: the standard game, our own, and each choice that the lesson offers.

Scores are kept in results/pong_runs.csv, and only the runs that it lacks are made. One seed of each game is
trained into the package, as the agent that it ships.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv

from benchmarks.curves import plot_curves
from benchmarks.harness import FIRST_SEED, ROOT, in_processes, seeds, table
from benchmarks.pong_weights import draw_weights
from benchmarks.records import Records
from sb3_arena import REINFORCE, make_vec_env
from sb3_arena.envs import PongInput
from sb3_arena.envs.pong.emulators import Emulators
from sb3_arena.zoo import load_config
from sb3_arena.zoo.configs.env_ids import folder_name
from sb3_arena.zoo.runs.evaluation import evaluate

STANDARD, OURS = "ALE/Pong-v5", "sb3_arena/Pong-v0"
N_GAMES = 30
PRETRAINED = Path("sb3_arena", "pretrained")
SHIPPED_SEEDS = {STANDARD: 3000, OURS: 3001}
RUNS = Records("pong_runs", "variant seed", "steps score game_ends game_scores")


class Variant(NamedTuple):
    env_id: str = OURS
    observation: str | None = None
    choices: tuple[tuple[str, str], ...] = ()
    n_seeds: int = 3
    n_timesteps: int | None = None

    @property
    def env_kwargs(self) -> dict[str, str]:
        return {"observation": self.observation} if self.observation else {}


_SIGMOID, _UNIFORM = ("activation", "sigmoid"), ("init", "uniform")
GAMES = {STANDARD: Variant(STANDARD, n_seeds=5), OURS: Variant(n_seeds=5)}
CHOICES = {
    "Positions": Variant(observation="positions", n_timesteps=800_000),
    "Sigmoid": Variant(choices=(_SIGMOID,)),
    "Uniform weights": Variant(choices=(_UNIFORM,)),
    "All three together": Variant(observation="positions", choices=(_SIGMOID, _UNIFORM), n_timesteps=800_000),
    "The whole screen": Variant(observation="screen"),
}
VARIANTS = GAMES | CHOICES


def _train(variant: Variant, seed: int, folder: Path) -> Path:
    """Run the command that a user would type, and return the path of its model."""
    run = ROOT / folder / "reinforce" / f"{folder_name(variant.env_id)}_1"
    shutil.rmtree(run, ignore_errors=True)
    words = f"train --algo reinforce --env {variant.env_id} --seed {seed} --eval-freq -1".split()
    if variant.n_timesteps:
        words += ["-n", str(variant.n_timesteps)]
    if variant.observation:
        words += ["--env-kwargs", f"observation:{variant.observation}"]
    if variant.choices:
        words += ["-params", *(f"policy_kwargs.{name}:{value}" for name, value in variant.choices)]
    command = [sys.executable, "-m", "sb3_arena", *words, "-f", folder.as_posix()]
    subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
    return run / f"{folder_name(variant.env_id)}.zip"


def _score(model: REINFORCE, variant: Variant, seed: int) -> float:
    if variant.env_id == STANDARD:  # Through the plain wrapper and ALE's own env, not on our emulators.
        env = make_vec_env(STANDARD, 6, wrapper_class=PongInput, vec_env_cls=DummyVecEnv)
    else:
        env = make_vec_env(OURS, 6, env_kwargs=variant.env_kwargs)
    score = evaluate(model, env, N_GAMES, True, seed + 10**6, 27_000).mean
    env.close()
    return score


def _shrink(model: REINFORCE, path: Path) -> None:
    """Keep what playing and further training need: no stored rallies, and no state of the emulators."""
    model.save(path, exclude=["store", "in_play", "new_episodes", "_last_obs", "_last_original_obs"])
    for name in "checkpoint.zip", ".lock":
        path.with_name(name).unlink(missing_ok=True)


def measure(name: str, seed: int) -> dict[str, Any]:
    """One run's record, which is made if there is none."""
    variant, is_shipped = VARIANTS[name], seed == SHIPPED_SEEDS.get(name)
    if not RUNS.find(variant=name, seed=seed):
        with tempfile.TemporaryDirectory() as scratch:
            path = _train(variant, seed, PRETRAINED if is_shipped else Path(scratch))
            model = REINFORCE.load(path)
            games = np.loadtxt(path.with_name("0.monitor.csv"), delimiter=",", skiprows=2, usecols=(0, 1), ndmin=2)
        if is_shipped:
            _shrink(model, path)
        # A point of the curve is the mean of as many games as are played side by side.
        rounds = np.array_split(games, max(len(games) // model.n_envs, 1))
        RUNS.put(
            variant=name,
            seed=seed,
            steps=model.num_timesteps,
            score=_score(model, variant, seed),
            game_ends=np.cumsum([int(each[:, 1].sum()) for each in rounds]).tolist(),
            game_scores=[round(float(each[:, 0].mean()), 1) for each in rounds],
        )
    return RUNS.find(variant=name, seed=seed)[0]


def _runs(variants: dict[str, Variant]) -> dict[str, list[dict[str, Any]]]:
    return {name: [measure(name, seed) for seed in seeds(variant.n_seeds)] for name, variant in variants.items()}


def _score_table(first_heading: str, runs: dict[str, list[dict[str, Any]]]) -> str:
    rows = [
        (
            name,
            f"{each[0]['steps']:,}",
            f"{np.median([run['score'] for run in each]):+.1f}",
            ", ".join(f"{run['score']:+.1f} ({run['seed']})" for run in each),
        )
        for name, each in runs.items()
    ]
    return table((first_heading, "Steps", "Median score", "Each run (its seed)"), rows)


def scores() -> str:
    runs = _runs(GAMES)
    curves = {name: [(run["game_ends"], run["game_scores"]) for run in each] for name, each in runs.items()}
    draw_weights(REINFORCE.load(next((ROOT / PRETRAINED).glob(f"reinforce/{folder_name(STANDARD)}_1/*.zip"))).policy)
    return f"""## Pong: scores

Each run is `sb3-arena train --algo reinforce --env ID --seed SEED --eval-freq -1`. Its score is the mean of {N_GAMES} fresh games,
in which the agent takes its likeliest action. A step is 4 frames. `{STANDARD}` has ALE's own sticky actions, at 0.25. It
is trained on our emulators, and scored on `PongInput(gymnasium.make("{STANDARD}"))`. `{OURS}` has no sticky
actions, so its score cannot stand beside published ones.

{_score_table("Env", runs)}

The settings were searched on a quick stand-in for the emulator, `tuning/pong_stand_in.py`, and every figure here is from the
real one. Published Atari agents see the screen as it is and use one design for all games. Ours has an input and shapes that
were made for Pong, which is why it needs so few steps.

The curves show the games of training, in which actions are drawn at random from the policy. A finished run keeps its last score.

![Score against steps of training: median and quartiles]({plot_curves("pong-learning", {"Pong": curves}, "Steps")})
"""


def choices() -> str:
    return f"""## Pong: the lesson's choices

Each row makes [one choice](pong.md#the-choices) on `{OURS}`, and changes no other setting but the number of steps.
Runs are made and scored as above. "All three together" stands for positions, sigmoid and uniform weights.

{_score_table("Choice", _runs(CHOICES))}
"""


class _PeakMemory(BaseCallback):
    megabytes = 0.0

    def _on_step(self) -> bool:
        if self.n_calls % 2000 == 0:
            family = [psutil.Process(), *psutil.Process().children()]
            self.megabytes = max(self.megabytes, sum(each.memory_info().rss for each in family) / 2**20)
        return True


def _timed(variant: Variant) -> tuple[int, float, float]:
    """Steps, seconds and megabytes."""
    config, memory, start = load_config("reinforce", variant.env_id), _PeakMemory(), time.perf_counter()
    wrapper_class = PongInput if variant.env_id == STANDARD else None
    env = make_vec_env(variant.env_id, config.n_envs, env_kwargs=variant.env_kwargs, wrapper_class=wrapper_class)
    model = REINFORCE("PongPolicy", env, seed=FIRST_SEED, **config.arguments).learn(config.n_timesteps, memory)
    return model.num_timesteps, time.perf_counter() - start, memory.megabytes


def _bare_rate() -> float:
    game = Emulators(1, "court").games[0]
    start = time.perf_counter()
    for frame in range(80_000):
        game.act(3 + frame // 20 % 2)
        if frame % 4 == 0 and game.game_over():
            game.reset_game()
    return 20_000 / (time.perf_counter() - start)


def speed() -> str:
    runs = {name: in_processes(_timed, [(VARIANTS[name],)])[0] for name in (*GAMES, "The whole screen")}
    court_rate, bare_rate = runs[OURS][0] / runs[OURS][1], sum(in_processes(_bare_rate, [(), ()]))
    rows = [
        (
            name,
            f"{steps:,}",
            f"{seconds:.0f}",
            f"{steps / seconds:,.0f}",
            f"{steps / seconds / court_rate:.0%}",
            f"{mb:,.0f}",
        )
        for name, (steps, seconds, mb) in runs.items()
    ]
    header = "Env", "Steps", "Seconds", "Steps a second", "Share of the court's speed", "Peak memory, MB"
    return f"""## Pong: speed and memory

The scores above were measured while the machine did other work, so each row here is one further run, on seed {FIRST_SEED} and
two idle cores. The time runs from making the env to the end of `learn`, and leaves out Python's start. Memory is that of all
processes together. With no agent at all, the emulator makes {bare_rate:,.0f} steps a second on the two cores.

{table(header, rows)}
"""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Make some of the runs, so that several cores can share them.")
    parser.add_argument("runs", nargs="+", metavar="VARIANT:SEED", help=f"a variant is one of {', '.join(VARIANTS)}")
    for name, _, seed in (run.rpartition(":") for run in parser.parse_args().runs):
        measure(name, int(seed))
