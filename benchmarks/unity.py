"""The cost of a step through the Unity wrapper. The player is the tests' stand-in, not Unity."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
from mlagents_envs.base_env import ActionTuple

from benchmarks.harness import table
from sb3_arena.envs import UnityVecEnv
from tests.unity_player import build
from tests.unity_stock import open_stock_env

# The player's messages repeat after 99 steps, so a round of that many is the same work for every loop.
N_ROUNDS, N_STEPS = 10, 99
AGENT_COUNTS = 2, 20, 200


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

        # The first two share one player and one client, so they differ in nothing but the wrapper.
        stock = opened(open_stock_env(current))
        loops = {
            "`mlagents_envs` alone": bare_loop(stock),
            "`UnityVecEnv` around it": wrapped_loop(UnityVecEnv(stock, agents_per_match=2, census_steps=0)),
            "`UnityVecEnv` given a path": wrapped_loop(opened(UnityVecEnv(current, agents_per_match=2))),
            "The same, on an API-4 build": wrapped_loop(opened(UnityVecEnv(old, agents_per_match=2))),
        }
        times = defaultdict(list)
        for _ in range(1 + N_ROUNDS):
            for name, step in loops.items():
                start = time.perf_counter()
                for _ in range(N_STEPS):
                    step()
                times[name].append(time.perf_counter() - start)
        return {name: np.array(values[1:]) / N_STEPS * 1e6 for name, values in times.items()}


def overhead() -> str:
    rows = []
    for n_agents in AGENT_COUNTS:
        times = step_times(n_agents)
        bare, *others = times.values()
        cells = [f"{np.median(own):,.0f} ({np.median(bare / own):.2f}x)" for own in others]
        rows.append([n_agents, f"{np.median(bare):,.0f}", *cells])
    return f"""## Unity: the cost of a step

Microseconds a step, as the median of {N_ROUNDS} rounds that take turns, and the speed relative to `mlagents_envs` alone. That is a
bare loop of `set_actions`, `step` and `get_steps` on Unity's `mlagents_envs` 0.28.0. Given a path, `UnityVecEnv` uses a
client of its own. The player is the tests' stand-in, which repeats Tennis messages that it made beforehand. It simulates
and draws nothing, so with a real player every ratio would be nearer to 1.

{table(["Agents", *times], rows)}
"""
