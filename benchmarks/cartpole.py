"""Training until CartPole-v1 is solved, for our algorithms and for peers with their tuned settings."""

import time
from collections.abc import Callable
from functools import partial

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from benchmarks.harness import seeds, table
from benchmarks.peers import Peer
from benchmarks.race import Judge, Run, Task, race
from sb3_arena import CEM, REINFORCE, make_vec_env

ENV_ID = "CartPole-v1"
SOLVED = 475
TASK = Task(ENV_ID, SOLVED, near=0, deviation=100, cap=30, n_episodes=100)
METHOD = (
    f"Solved means that the deterministic policy averages {SOLVED} over 100 fresh episodes of Gymnasium's env. That is "
    "checked off the clock, after each update that adds 4% or more to the steps. Times are CPU seconds for building "
    "the model and training it, after a warm-up run that pays for imports and compilation, with one torch thread, "
    "which is the quickest for all of them. A run that never solves counts with its whole budget. ARS and PPO have "
    "rl_zoo3's tuned settings."
)
EFFORT_HEADER = ("Algorithm", "Solved", "Seconds", "Episodes", "Steps", "Steps a second")

Builder = Callable[[int], BaseAlgorithm]


def mean_score(act: Callable[[np.ndarray], np.ndarray], env_id: str, seed: int, n_episodes: int = 100) -> float:
    """One episode in each of some fresh parallel envs, so that short episodes are not favoured."""
    env = make_vec_env(env_id, n_episodes, seed=seed + 10**6)
    observations, scores = env.reset(), {}
    while len(scores) < n_episodes:
        observations, _, dones, infos = env.step(act(observations))
        for index in dones.nonzero()[0]:
            scores.setdefault(index, infos[index]["episode"]["r"])
    env.close()
    return float(np.mean(list(scores.values())))


def score_of(model: BaseAlgorithm, env_id: str, seed: int, n_episodes: int = 100) -> float:
    return mean_score(lambda batch: model.predict(batch, deterministic=True)[0], env_id, seed, n_episodes)


def ours(algorithm: type[BaseAlgorithm], simulator: bool = False) -> Builder:
    """Return a builder with the class defaults, on Gymnasium's own env or on our batched simulator of it."""
    return lambda seed: algorithm("MlpPolicy", ENV_ID if simulator else gym.make(ENV_ID), seed=seed)


def tuned_peer(name: str) -> tuple[Builder, int]:
    """Return a builder of "ars" or "ppo" as rl_zoo3 configures it for CartPole, and its step budget."""
    peer = Peer(name.upper(), ENV_ID)
    return peer.build, peer.budget


def efforts(build: Builder, budget: int, seeds: range) -> list[Run]:
    build(0).learn(2000)
    judges = {seed: Judge(TASK, partial(gym.make, ENV_ID), seed) for seed in seeds}
    return [race(partial(build, seed), budget, judges[seed], TASK.cap, time.process_time) for seed in seeds]


def median(runs: list[Run], what: str) -> float:
    return float(np.median([getattr(run, what) for run in runs]))


def effort_row(name: str, runs: list[Run]) -> list[str]:
    counts = median(runs, "episodes"), median(runs, "steps"), np.median([run.steps / run.seconds for run in runs])
    solved = f"{sum(run.reached for run in runs)} of {len(runs)}"
    return [name, solved, f"{median(runs, 'seconds'):.3f}", *(f"{count:,.0f}" for count in counts)]


def solving() -> str:
    th.set_num_threads(1)
    contenders = {
        "CEM": (ours(CEM), 200_000),
        "REINFORCE": (ours(REINFORCE), 200_000),
        "ARS": tuned_peer("ars"),
        "PPO": tuned_peer("ppo"),
        "CEM, with our simulator": (ours(CEM, simulator=True), 200_000),
        "REINFORCE, with our simulator": (ours(REINFORCE, simulator=True), 200_000),
    }
    rows = [effort_row(name, efforts(*contender, seeds(10))) for name, contender in contenders.items()]
    return f"""## CartPole-v1

The first four rows train on Gymnasium's own env. The last two train on our compiled simulator of it, which is what our
algorithms get from the id, so they do not compare algorithms. Ours have their class defaults: for REINFORCE those include a
value baseline, GAE and clipping. Medians of 10 seeds. {METHOD}

{table(EFFORT_HEADER, rows)}
"""
