"""Pong from the screen: the shipped recipe, its variants, and PPO on the same env."""

import time
from typing import Any

import numpy as np
import psutil
import torch as th
from matplotlib.figure import Figure
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.utils import LinearSchedule

from benchmarks.curves import plot_curves
from benchmarks.harness import IMAGES, in_processes, ratio_interval, table
from sb3_arena import REINFORCE, make_vec_env
from sb3_arena.envs.pong.emulators import Emulators
from sb3_arena.zoo import load_config
from sb3_arena.zoo.runs.evaluation import evaluate

PONG = "sb3_arena/Pong-v0"
RECIPE = load_config("reinforce", PONG)
SEEDS = range(1006, 1013)
POINTS_WINDOW = 400


class _Record(BaseCallback):
    """Notes the score at which the latest points are being won, which does not lag as whole games do, and memory."""

    def __init__(self, goal: float = np.inf) -> None:
        super().__init__()
        self.goal = goal
        self.points: list[float] = []
        self.steps: list[int] = []
        self.scores: list[float] = []
        self.megabytes: list[float] = []

    def _on_step(self) -> bool:
        rewards = self.locals["rewards"]
        self.points += rewards[rewards != 0].tolist()
        if self.n_calls % 100 == 0 and len(self.points) >= POINTS_WINDOW:
            won = self.points[-POINTS_WINDOW:].count(1)
            self.steps.append(self.num_timesteps)
            self.scores.append(21 * (2 * won - POINTS_WINDOW) / max(won, POINTS_WINDOW - won))
        if self.n_calls % 1000 == 0:
            process = psutil.Process()
            self.megabytes.append(sum(each.memory_info().rss for each in [process, *process.children()]) / 2**20)
        return not (self.scores and self.scores[-1] >= self.goal)


def _score(model: Any, seed: int, env_kwargs: dict[str, Any]) -> float:
    env = make_vec_env(PONG, 30, env_kwargs=env_kwargs)
    score = evaluate(model, env, 30, True, seed + 10**6, 27_000).mean
    env.close()
    return score


def _train(seed: int, env_kwargs: dict[str, Any], settings: dict[str, Any], picture: bool = False) -> dict[str, Any]:
    start, record = time.perf_counter(), _Record()
    env = make_vec_env(PONG, RECIPE.n_envs, env_kwargs=env_kwargs)
    model = REINFORCE("PongPolicy", env, seed=seed, **settings)
    built = time.perf_counter()
    model.learn(RECIPE.n_timesteps, record)
    end = time.perf_counter()
    env.close()
    if picture:
        _draw_weights(model)
    return {
        "seconds": end - start,
        "rate": model.num_timesteps / (end - built),
        "score": _score(model, seed, env_kwargs),
        "curve": (record.steps, record.scores),
        "megabytes": record.megabytes,
    }


def _draw_weights(model: REINFORCE) -> None:
    """The hidden units that sway the choice most: what each makes of a pixel lit in this frame."""
    policy: Any = model.policy
    weights = policy.hidden_weights.detach().numpy().reshape(2, 40, 40, -1)[1]
    readout = policy.output.weight.detach().numpy()[0]
    figure = Figure((10, 5.4), layout="constrained")
    for axes, unit in zip(figure.subplots(2, 4).flat, np.argsort(-readout)[[0, 1, 2, 3, -1, -2, -3, -4]], strict=True):
        reach = np.quantile(abs(weights[..., unit]), 0.99)
        axes.imshow(weights[..., unit], cmap="RdBu_r", vmin=-reach, vmax=reach)
        axes.set(title=f"Unit {unit}: votes {'up' if readout[unit] > 0 else 'down'}", xticks=[], yticks=[])
    figure.savefig(IMAGES / "pong-weights.png", dpi=70)


def _bare_rate() -> float:
    game = Emulators(1, cell=4).games[0]
    start = time.perf_counter()
    for frame in range(80_000):
        game.act(3 + frame // 20 % 2)
        if frame % 4 == 0 and game.game_over():
            game.reset_game()
    return 20_000 / (time.perf_counter() - start)


def recipe() -> str:
    runs = [in_processes(_train, [(seed, {}, {}, seed == SEEDS[0])])[0] for seed in SEEDS]
    bare = sum(in_processes(_bare_rate, [(), ()]))
    score, seconds, rate = (float(np.median([run[key] for run in runs[:3]])) for key in ("score", "seconds", "rate"))
    memory = runs[0]["megabytes"]
    peak, half = max(max(run["megabytes"]) for run in runs), len(memory) // 2
    outcome = f"{score:+.1f} in {seconds:.0f} s and {RECIPE.n_timesteps:,} steps"
    summary = [
        ("Score", outcome),
        ("Steps a second, training", f"{rate / bare:.0%} of {bare:,.0f}"),
        ("Memory, all processes", f"{peak:.0f} MB at most"),
    ]
    rows = [
        (s, f"{r['score']:+.1f}", f"{r['seconds']:.0f}", f"{r['rate']:,.0f}") for s, r in zip(SEEDS, runs, strict=True)
    ]
    image = plot_curves("pong-learning", {"Pong": {"REINFORCE": [run["curve"] for run in runs]}}, "Steps")
    return f"""## Pong: the recipe

The shipped config on both cores. The score is the deterministic policy's mean over 30 fresh games, and the time runs from
making the env to the end of `learn`. The summary is the median of the first three seeds. The six seeds before these are
left out: the recipe was revised after it fell short on them. Its settings were searched on seeds below 1000, with a quick
stand-in for the emulator; every figure here is from the real one.

{table(("Seed", "Score", "Seconds", "Steps a second"), rows)}

{table(("", "Measured"), summary)}

The median score of all {len(runs)} seeds is {np.median([run["score"] for run in runs]):+.1f}. In the first run, memory averaged {np.mean(memory[half : half + 3]):.0f} MB at half time and {np.mean(memory[-3:]):.0f} MB at the end. The curve is the game
score that the last {POINTS_WINDOW} points of training play amount to.

![Pong's learning curve: median and quartiles]({image})
"""


def _megabytes(n_steps: int) -> list[float]:
    record = _Record()
    REINFORCE("PongPolicy", make_vec_env(PONG, RECIPE.n_envs), seed=SEEDS[0]).learn(n_steps, record)
    return record.megabytes


def memory() -> str:
    n_parts = 4
    (megabytes,) = in_processes(_megabytes, [(n_parts * RECIPE.n_timesteps,)])
    peaks = [f"{part.max():.0f}" for part in np.array_split(megabytes, n_parts)]
    steps = [f"{(part + 1) * RECIPE.n_timesteps:,}" for part in range(n_parts)]
    return f"""## Pong: memory over a long run

One run of {n_parts} times the recipe's length, all processes together. The store holds a fixed number of rallies, so it follows
their length.

{table(("Up to step", *steps), [("Most MB in that stretch", *peaks)])}
"""


def variants() -> str:
    seed = SEEDS[0]
    changes: dict[str, tuple[dict, dict]] = {
        "Sticky actions at 0.25": ({"sticky_actions": 0.25}, {}),
        "The whole screen": ({"observation": "screen"}, {}),
        "Positions": ({"observation": "positions"}, {}),
        "Sigmoid": ({}, {"policy_kwargs": {"activation": "sigmoid"}}),
    }
    runs = [in_processes(_train, [(seed, *change)])[0] for change in changes.values()]
    rows = [
        (
            name,
            f"{run['score']:+.1f}",
            f"{run['seconds']:.0f}",
            f"{RECIPE.n_timesteps:,}",
            f"{max(run['megabytes']):,.0f}",
        )
        for name, run in zip(changes, runs, strict=True)
    ]
    return f"""## Pong: variants

One change to the recipe each, with no tuning of its own, scored as above on one seed, so differences of a few points mean
little.

{table(("", "Score", "Seconds", "Steps", "Memory, MB"), rows)}
"""


DECAY_GOAL, DECAY_STEPS = 0, 500_000
DECAY_RATES = {"Decay": (0.0012, 0.0024, 0.005), "No decay": (0.0024, 0.005, 0.01)}
N_DECAY_SEEDS = 6


def _curve_to_draw_level(variant: str, learning_rate: float, seed: int, steps: int) -> tuple[list[int], list[float]]:
    th.set_num_threads(1)
    record, settings = _Record(goal=DECAY_GOAL), {} if variant == "Decay" else {"episode_decay": 0}
    # The same schedule whatever the run's length.
    schedule = LinearSchedule(learning_rate, learning_rate * (1 - steps / DECAY_STEPS), 1)
    REINFORCE("PongPolicy", make_vec_env(PONG, RECIPE.n_envs), schedule, seed=seed, **settings).learn(steps, record)
    return record.steps, record.scores


def decay() -> str:
    trials = [(name, rate, seed, 160_000) for name, rates in DECAY_RATES.items() for rate in rates for seed in (0, 1)]
    # Sooner is better and, among runs that are cut off, higher.
    merits = [np.mean(scores[-5:]) - steps[-1] / 10_000 for steps, scores in in_processes(_curve_to_draw_level, trials)]
    best = np.reshape(merits, (len(DECAY_RATES), -1, 2)).mean(axis=2).argmax(axis=1)
    rates = {name: options[index] for (name, options), index in zip(DECAY_RATES.items(), best, strict=True)}
    calls = [(name, rates[name], seed, DECAY_STEPS) for name in ("No decay", "Decay") for seed in SEEDS[:N_DECAY_SEEDS]]
    curves = in_processes(_curve_to_draw_level, calls)
    runs = {"Decay": curves[N_DECAY_SEEDS:], "No decay": curves[:N_DECAY_SEEDS]}
    needed = {name: [steps[-1] for steps, _ in each] for name, each in runs.items()}
    rows = [
        (name, rates[name], ", ".join(f"{s[-1]:,}" + " (cut off)" * (r[-1] < DECAY_GOAL) for s, r in each))
        for name, each in runs.items()
    ]
    return f"""## Pong: decay against no decay

Steps until training play draws level over {POINTS_WINDOW} points, on {N_DECAY_SEEDS} seeds. "No decay" is `episode_decay=0`: one pass over
each batch of rallies. Each side has the starting learning rate that did best in 160,000 steps on two other seeds, of
{DECAY_RATES["Decay"]} with decay and {DECAY_RATES["No decay"]} without. A run that is cut off counts as its limit.

{table(("", "Learning rate", "Steps"), rows)}

No decay / decay: {ratio_interval(needed["No decay"], needed["Decay"])}, a 95% bootstrap interval that so few seeds make rough.

![Median training score and quartiles; a finished run keeps its last score]({plot_curves("pong-decay", {"Pong": runs}, "Steps")})
"""
