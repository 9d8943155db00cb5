"""MADDPG and flipped replay away from Tennis: mpe2's simple_spread, and Pendulum with SB3's TD3."""

import time

import numpy as np
import torch as th
from stable_baselines3 import DDPG, TD3
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import VecNormalize

from benchmarks.cartpole import score_of
from benchmarks.curves import plot_curves
from benchmarks.harness import in_processes, ratio_interval, seeds, table
from benchmarks.tennis_runs import DecayingNoise
from sb3_arena import FlippedReplayBuffer, Symmetry, make_vec_env
from sb3_arena.zoo import Experiment, load_config

SPREAD = "pettingzoo:mpe2.simple_spread_v4"
SPREAD_PLAYERS = ("Random play", "SB3 DDPG on the joint env", "MADDPG, `symmetry: null`", "MADDPG")
PENDULUM_STEPS, PENDULUM_INTERVAL, PENDULUM_GOOD = 5000, 250, -250


def spread_run(player: str, seed: int) -> tuple[float, float]:
    """The score over 100 fresh episodes, and the seconds of training."""
    th.set_num_threads(1)
    config = load_config("maddpg", SPREAD)
    env_kwargs, rng, start = config.env_kwargs, np.random.default_rng(seed), time.perf_counter()
    model, scale = None, lambda observations: observations
    if player.startswith("MADDPG"):
        with Experiment(config.overlay({"symmetry": None}) if "null" in player else config, seed) as experiment:
            model = experiment.learn()
    elif player.startswith("SB3"):
        env = VecNormalize(make_vec_env(SPREAD, 4, env_kwargs=env_kwargs), gamma=0.9)
        noise, scale = DecayingNoise((3, 5), 0.5, 0.15, 5000, n_envs=4), env.normalize_obs
        settings = {"learning_starts": 1000, "batch_size": 128, "tau": 0.05, "gamma": 0.9, "n_steps": 3, "seed": seed}
        model = DDPG(
            "MlpPolicy", env, gradient_steps=2, action_noise=noise, policy_kwargs={"net_arch": [128, 128]}, **settings
        )
        model.learn(config.n_timesteps)
    seconds = time.perf_counter() - start

    env, scores = make_vec_env(SPREAD, 10, seed + 10**6, env_kwargs), []
    observations = env.reset()
    while len(scores) < 100:  # Every episode has the same length.
        actions = model.predict(scale(observations), deterministic=True)[0] if model else rng.random((10, 3, 5))
        observations, _, _, infos = env.step(actions)
        scores += [info["episode"]["r"] for info in infos if "episode" in info]
    return float(np.mean(scores)), seconds


def spread() -> str:
    calls = [(player, seed) for player in SPREAD_PLAYERS for seed in seeds(4)]
    results = np.reshape(in_processes(spread_run, calls), (len(SPREAD_PLAYERS), -1, 2))
    rows = [
        (player, f"{np.median(scores):.1f} ({scores.min():.1f} to {scores.max():.1f})", f"{np.median(seconds):.0f}")
        for player, (scores, seconds) in zip(SPREAD_PLAYERS, results.swapaxes(1, 2), strict=True)
    ]
    return "\n\n".join(
        [
            "## MADDPG: simple_spread",
            "mpe2's `simple_spread_v4` with three agents and continuous actions, after "
            f"{load_config('maddpg', SPREAD).n_timesteps:,} steps. The score is one agent's total over an "
            "episode's 25 steps, averaged over the agents; papers that sum over agents show three times this. "
            "It is made of penalties for distance and collisions, so no policy reaches 0. DDPG has the same layer "
            "sizes, discount, n-step returns, noise and number of updates, and `VecNormalize`. Neither was tuned on "
            "this game. Median and range of 4 seeds, each over 100 fresh episodes; two runs at a time, one core each.",
            table(("", "Score", "Seconds of training"), rows),
        ]
    )


def pendulum_run(flipped: bool, seed: int) -> list[float]:
    th.set_num_threads(1)
    mirror = Symmetry(observation_signs=[1, -1, -1], action_signs=[-1])
    flipping = {"replay_buffer_class": FlippedReplayBuffer, "replay_buffer_kwargs": {"symmetry": mirror}}
    model = TD3(
        "MlpPolicy",
        make_vec_env("Pendulum-v1"),
        learning_rate=3e-3,
        batch_size=64,
        tau=0.05,
        gamma=0.98,
        action_noise=NormalActionNoise(np.zeros(1), np.full(1, 0.1)),
        policy_kwargs={"net_arch": [64, 64]},
        seed=seed,
        **(flipping if flipped else {}),
    )
    scores = []
    while len(scores) < PENDULUM_STEPS // PENDULUM_INTERVAL:
        scores.append(score_of(model.learn(PENDULUM_INTERVAL, reset_num_timesteps=False), "Pendulum-v1", seed))
    return scores


def pendulum() -> str:
    calls = [(flipped, seed) for flipped in (True, False) for seed in seeds(10)]
    scores = np.reshape(in_processes(pendulum_run, calls), (2, 10, -1))
    steps, is_good = PENDULUM_INTERVAL * np.arange(1, scores.shape[-1] + 1), scores >= PENDULUM_GOOD
    needed = np.where(is_good.any(2), steps[is_good.argmax(2)], PENDULUM_STEPS)
    labels = "FlippedReplayBuffer", "ReplayBuffer"
    rows = [
        (
            f"`{label}`",
            f"{is_good[i].any(1).sum()} of 10",
            f"{np.median(needed[i]):,.0f}",
            f"{np.median(scores[i, :, -1]):.0f}",
        )
        for i, label in enumerate(labels)
    ]
    panels = {"TD3 on Pendulum-v1": {label: [(steps, run) for run in scores[i]] for i, label in enumerate(labels)}}
    return "\n\n".join(
        [
            "## Flipped replay for SB3's TD3",
            f"Pendulum-v1 for {PENDULUM_STEPS:,} steps, scored over 100 fresh episodes every {PENDULUM_INTERVAL}. "
            f"Medians of 10 seeds; a run that never reaches {PENDULUM_GOOD} counts with all its steps.",
            table(("", f"Reach {PENDULUM_GOOD}", "Steps to that", "Last score"), rows),
            f"Steps without flipping over steps with it: {ratio_interval(needed[1], needed[0])}.",
            f"![TD3 with and without flipping]({plot_curves('pendulum_flipping', panels, 'Steps')})",
        ]
    )
