"""How fast Tennis steps and MADDPG updates."""

import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium.wrappers import FlattenObservation, TransformAction
from stable_baselines3 import DDPG

from benchmarks.harness import table
from benchmarks.tennis_runs import ENV_ID
from sb3_arena import MADDPG, make_vec_env
from sb3_arena.envs.tennis.parallel import parallel_env

BATCH, LAYERS = 128, [128, 128]


def rate(work: Callable[[], Any], units: int, seconds: float = 0.5) -> float:
    """Units a second: the median of five spells, after one that is not counted."""
    rates = []
    for _ in range(6):
        start, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < seconds or not calls:
            work()
            calls += 1
        rates.append(calls * units / elapsed)
    return float(np.median(rates[1:]))


def flat_tennis() -> gym.Env:
    """Tennis as one agent with 48 inputs and 4 outputs, which gives every library the very same networks."""
    env = FlattenObservation(gym.make(ENV_ID))
    return TransformAction(env, lambda action: action.reshape(2, 2), gym.spaces.Box(-1, 1, (4,)))


def updates() -> str:
    import jax
    import sbx

    th.set_num_threads(1)
    same = {"batch_size": BATCH, "learning_starts": 2000, "buffer_size": 10_000, "device": "cpu"}
    plain = {"policy_delay": 1, "n_steps": 1, "target_policy_noise": 0, "averaging_updates": None}
    networks = {"net_arch": LAYERS, "n_critics": 1, "layer_norm": False}
    models = {
        "MADDPG": MADDPG("MlpPolicy", flat_tennis(), **same, **plain, policy_kwargs=networks, symmetry=None),
        "SB3 DDPG": DDPG("MlpPolicy", flat_tennis(), **same, policy_kwargs={"net_arch": LAYERS}),
        "SBX DDPG": sbx.DDPG("MlpPolicy", flat_tennis(), **same, policy_kwargs={"net_arch": LAYERS}),
    }
    rates = {}
    for name, model in models.items():
        model.learn(2010)
        for run in 1, 32:
            # JAX would otherwise still be working when the clock is read.
            def update(model: Any = model, run: int = run) -> None:
                model.train(run, BATCH)
                if isinstance(model, sbx.DDPG):
                    jax.block_until_ready(model.policy.actor_state)

            rates[name, run] = rate(update, run)
    rows = [(name, *(f"{rates[name, run]:,.0f}" for run in (1, 32))) for name in models]
    over_sb3, over_sbx = (
        max(rates["MADDPG", 1], rates["MADDPG", 32]) / max(rates[name, 1], rates[name, 32])
        for name in ("SB3 DDPG", "SBX DDPG")
    )
    return "\n\n".join(
        [
            "## MADDPG: updates a second",
            f"One actor and one critic of {LAYERS} on Tennis's joint observation and action, batches of {BATCH}, "
            "and both networks trained in every update, sampling included. MADDPG and SB3 have one thread; JAX may "
            "use both cores.",
            table(("Learner", "One update a call", "32 updates a call"), rows),
            f"Each at its best, MADDPG makes {over_sb3:.1f}x the updates of SB3 and {over_sbx:.2f}x those of SBX.",
        ]
    )


def simulator() -> str:
    rng, rows = np.random.default_rng(0), {}
    for n_envs in 1, 16, 256, 4096:
        env = make_vec_env(ENV_ID, n_envs, seed=0)
        env.reset()
        actions = rng.uniform(-1, 1, (100, n_envs, 2, 2)).astype(np.float32)
        rows[f"`VecEnv`, {n_envs}"] = rate(
            lambda env=env, all=actions: [env.step(a)[2] for a in all], 100 * n_envs, 0.2
        )

    single, parallel, actions = gym.make(ENV_ID), parallel_env(), actions[:, 0]
    single.reset(seed=0), parallel.reset(seed=0)

    def play_single() -> None:
        for action in actions:
            if any(single.step(action)[2:4]):
                single.reset()

    def play_parallel() -> None:
        for action in actions:
            parallel.step(dict(zip(parallel.agents, action, strict=True)))
            if not parallel.agents:
                parallel.reset()

    rows["`gymnasium.Env`, 1"], rows["`ParallelEnv`, 1"] = rate(play_single, 100, 0.2), rate(play_parallel, 100, 0.2)
    return "\n\n".join(
        [
            "## Tennis: steps a second",
            "Random play on one core, resets and episode monitoring included. Its short episodes are the slowest case.",
            table(("Interface, matches", "Match steps a second"), [(name, f"{x:,.0f}") for name, x in rows.items()]),
        ]
    )
