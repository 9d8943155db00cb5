"""The Unity wrapper's cost, and MADDPG learning Tennis through it. The player is the tests' stand-in, not Unity."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from mlagents_envs.base_env import ActionTuple

from benchmarks.harness import seeds, table
from sb3_arena.common.solved import StopWhenSolved
from sb3_arena.envs import UnityVecEnv
from sb3_arena.zoo import Experiment, load_config
from tests.unity_player import build
from tests.unity_stock import open_stock_env

# Agents: (rounds, steps in each). The player's messages repeat after 99 steps, so a round of 99 is the same work for
# every loop. Shorter rounds must not divide that, or each loop would always get the same part.
ROUNDS = {2: (30, 99), 20: (15, 99), 200: (15, 99), 2000: (14, 7)}
SIMULATOR = "sb3_arena/Tennis-v0"


def bare_loop(env: Any) -> Callable[[], None]:
    """The least that a user of mlagents_envs must do for a step: act, and run until agents ask again."""
    env.reset()
    actions = {name: np.zeros((len(env.get_steps(name)[0]), 2), np.float32) for name in env.behavior_specs}

    def step() -> None:
        for name, action in actions.items():
            env.set_actions(name, ActionTuple(action))
        env.step()
        while not sum(len(env.get_steps(name)[0]) for name in actions):
            env.step()

    return step


def wrapped_loop(env: UnityVecEnv) -> Callable[[], Any]:
    env.reset()
    actions = np.zeros((env.num_envs, *env.action_space.shape), np.float32)
    return lambda: env.step(actions)


def step_times(n_agents: int) -> dict[str, np.ndarray]:
    """Microseconds a step, for each round. Loops take turns, so that a slow moment hits all alike."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        settings = {"game": "tennis", "size": n_agents // 2, "canned": True}
        current, old = build(folder, "Current", **settings), build(folder, "Old", protocol="API-4", **settings)

        def opened(env: Any) -> Any:
            return stack.enter_context(closing(env))

        # The first three share one player and one client, so they differ in nothing but the wrapper.
        stock = opened(open_stock_env(current))
        loops = {
            "bare": bare_loop(stock),
            "agents": wrapped_loop(UnityVecEnv(stock, census_steps=0)),
            "matches": wrapped_loop(UnityVecEnv(stock, agents_per_match=2, census_steps=0)),
            "path": wrapped_loop(opened(UnityVecEnv(current, agents_per_match=2))),
            "API-4": wrapped_loop(opened(UnityVecEnv(old, agents_per_match=2))),
        }
        stock_step, seconds_inside = stock.step, 0.0

        def timed_step() -> None:
            nonlocal seconds_inside
            seconds_inside -= time.perf_counter()
            stock_step()
            seconds_inside += time.perf_counter()

        stock.step = timed_step
        n_rounds, n_steps = ROUNDS[n_agents]
        times = defaultdict(list)
        for _ in range(1 + n_rounds):
            for name, step in loops.items():
                start, seconds_inside = time.perf_counter(), 0.0
                for _ in range(n_steps):
                    step()
                seconds = time.perf_counter() - start
                times[name].append(seconds)
                times[f"{name}, outside"].append(seconds - seconds_inside)
        return {name: np.array(values[1:]) / n_steps * 1e6 for name, values in times.items()}


def overhead() -> str:
    times = {n_agents: step_times(n_agents) for n_agents in ROUNDS}
    added = {
        (n_agents, mode): np.median(rounds[f"{mode}, outside"] - rounds["bare, outside"])
        for n_agents, rounds in times.items()
        for mode in ("agents", "matches")
    }
    shares = {(n_agents, mode): cost / np.median(times[n_agents]["bare"]) for (n_agents, mode), cost in added.items()}
    wholes = {(n, mode): np.median(times[n][mode] / times[n]["bare"]) - 1 for n, mode in added}
    wrapper_rows, path_rows = [], []
    for n, rounds in times.items():
        bare = f"{np.median(rounds['bare']):,.0f}"
        costs = [f"{added[n, mode]:,.0f} ({shares[n, mode]:.1%})" for mode in ("agents", "matches")]
        whole = [f"{wholes[n, mode]:+.1%}" for mode in ("agents", "matches")]
        wrapper_rows.append([n, bare, *costs, " / ".join(whole), f"{added[n, 'matches'] / n:.2f}"])
        speeds = [
            f"{np.median(rounds[name]):,.0f} ({np.median(rounds['bare'] / rounds[name]):.1f}x)"
            for name in ("path", "API-4")
        ]
        path_rows.append([n, bare, *speeds])
    worst = max(share for (n_agents, _), share in [*shares.items(), *wholes.items()] if n_agents in (2, 200))
    growth = max(added[2000, mode] / added[200, mode] for mode in ("agents", "matches"))
    header = [
        "Agents",
        "Bare",
        "Added, single agents",
        "Added, matches",
        "Whole loop, single agents / matches",
        "Added per agent",
    ]
    return f"""## Unity: the wrapper's cost

Microseconds a step, as medians of rounds that take turns. The player is the tests' stand-in, repeating Tennis
messages that it made beforehand. It simulates and draws nothing, so a real player would make every share smaller, and
every speed-up too.

`UnityVecEnv` around an open `mlagents_envs` 0.28.0 env, against a bare loop of `set_actions`, `step` and `get_steps`
on the same env. "Added" is the extra time spent outside that env's `step`. "Whole loop" compares total times, which
is noisier.

{table(header, wrapper_rows)}

At 2 and at 200 agents it adds at most {worst:.1%}, by both measures.
Ten times the agents (200 to 2,000) cost {growth:.1f} times as much.

Given a path, `UnityVecEnv` uses its own client. With matches, and its speed against the bare loop:

{table(["Agents", "Bare", "API 1.5", "API-4"], path_rows)}
"""


def learn_tennis(protocol: str, seed: int) -> list[object]:
    th.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        path = build(folder, "Tennis", game="tennis", size=1, protocol=protocol, shuffle=True, new_ids=True)
        progress, start = StopWhenSolved(0.5, verbose=0), time.perf_counter()
        with Experiment(load_config("maddpg", f"unity:{path}"), seed) as through_unity:
            model = through_unity.learn(progress)
            seconds = time.perf_counter() - start
            model.save(f"{folder}/model.zip")
        with Experiment(load_config("maddpg", SIMULATOR), seed) as in_simulator:
            in_simulator.load(Path(folder, "model.zip"))
            score = in_simulator.evaluate(50).mean
    episodes = progress.solved_at or "not solved"
    return [protocol, seed, episodes, f"{model.num_timesteps:,}", f"{seconds:.0f}", f"{score:.2f}"]


def learning() -> str:
    rows = [learn_tennis(protocol, seed) for protocol in ("1.5.0", "API-4") for seed in seeds(2)]
    header = ["Protocol", "Seed", "Episodes to solve", "Steps", "Seconds", "Its score in `sb3_arena/Tennis-v0`"]
    return f"""## Unity: MADDPG learns Tennis through the wrapper

The shipped `unity:Tennis` config on the stand-in player, with one court, agents in a new order in each message and,
under API 1.5, new ids for each episode. The stand-in plays our simulator, so these are not Unity scores. Solved is a
mean of 0.5 over 100 training episodes. The model of that moment is then loaded unchanged in the simulator for 50
episodes.

{table(header, rows)}
"""
