"""CEM beside ARS, PPO and EvoTorch."""

import logging
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from sb3_contrib import ARS
from stable_baselines3.common.callbacks import BaseCallback

from benchmarks import cartpole
from benchmarks.cartpole import EFFORT_HEADER, ENV_ID, SOLVED, effort_row, efforts, median, score_of, tuned_peer
from benchmarks.harness import in_processes, peak_megabytes, seeds, table, target_table
from sb3_arena import CEM, make_vec_env
from sb3_arena.common.monitor import EpisodeMonitor

POPULATION = 256


def solving() -> str:
    th.set_num_threads(1)

    def build(seed: int) -> CEM:
        return CEM("MlpPolicy", ENV_ID, seed=seed)

    runs = {
        "CEM, defaults": efforts(build, 50_000, seeds(10)),
        "ARS": efforts(*tuned_peer("ars"), seeds(10)),
        "PPO": efforts(*tuned_peer("ppo"), seeds(10)),
    }
    ours, *peers = runs.values()
    speed_up = min(median(peer, "seconds") for peer in peers) / median(ours, "seconds")
    solved = [score_of(build(seed).learn(50_000), ENV_ID, seed) >= SOLVED for seed in seeds(100)]
    episodes = median(ours, "episodes")
    targets = [
        ("The model after 50,000 steps solves it", "10 of 10 seeds", f"{sum(solved[:10])} of 10", all(solved[:10])),
        ("Episodes until solved, all counted", "at most 150", f"{episodes:.0f}", episodes <= 150),
        ("Time against the fastest peer", "10x less", f"{speed_up:.1f}x less", speed_up >= 10),
    ]
    return f"""## CEM: solving CartPole-v1

Medians of 10 seeds. {cartpole.METHOD}

{table(EFFORT_HEADER, [effort_row(name, each) for name, each in runs.items()])}

{target_table(targets)}

Over 100 seeds, the model after 50,000 steps solves it in {sum(solved)}. `extra_noise_std` was raised, to a value chosen on other seeds,
after one of the first ten failed.
"""


class UsersEnv(gym.Env):
    """A point to steer to the origin in 100 steps, written as a user would write it."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (8,))
    action_space = gym.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.state, self.time = self.np_random.normal(size=8).astype(np.float32), 0
        return self.state.copy(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.state[action // 2] += 0.1 if action % 2 else -0.1
        self.time += 1
        return self.state.copy(), -float(np.abs(self.state[:2]).sum()), False, self.time == 100, {}


class _ScoredSteps(BaseCallback):
    """Counts the steps of episodes that were ranked in a finished generation."""

    total = 0

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        env = self.training_env
        if isinstance(env, EpisodeMonitor):
            in_play = int((env.n_steps - env.episode_starts).sum())
        else:
            in_play = sum(map(len, env.get_attr("rewards")))
        self.total = self.model.num_timesteps - in_play


def _rate(work: Callable[[], int]) -> float:
    start = time.perf_counter()
    return work() / (time.perf_counter() - start)


def _cem_rate(env: Any, steps: int, seed: int, **settings: Any) -> float:
    model, scored = CEM("MlpPolicy", env, seed=seed, **settings), _ScoredSteps()
    return _rate(lambda: model.learn(steps, scored) and scored.total)


def _ars_rate(env: Any, steps: int, seed: int, **settings: Any) -> float:
    model = ARS("MlpPolicy", env, seed=seed, device="cpu", policy_kwargs={"net_arch": [16]}, **settings)
    return _rate(lambda: model.learn(steps).num_timesteps)


def _evotorch_rate(vectorised: bool, steps: int, seed: int) -> float:
    from evotorch.algorithms import CEM as TheirCEM
    from evotorch.neuroevolution import GymNE, VecGymNE

    logging.getLogger("evotorch").setLevel(logging.ERROR)
    th.manual_seed(seed)
    network = "Linear(obs_length, 16) >> Tanh() >> Linear(16, act_length)"
    problem = (VecGymNE if vectorised else GymNE)(ENV_ID, network, observation_normalization=True)
    searcher = TheirCEM(problem, popsize=POPULATION, parenthood_ratio=0.25, stdev_init=1.0)

    def work() -> int:
        while problem.interaction_count < steps:
            searcher.step()
        return int(problem.interaction_count)

    return _rate(work)


def _bare_rate(n_envs: int, steps: int) -> float:
    env, actions = make_vec_env(UsersEnv, n_envs), np.zeros(n_envs, int)
    env.reset()
    return _rate(lambda: sum(len(env.step(actions)[1]) for _ in range(steps // n_envs)))


def _megabytes_for_large_population() -> float:
    CEM("MlpPolicy", ENV_ID).learn(5000)
    before = peak_megabytes()
    env = make_vec_env(ENV_ID, 10_000, env_kwargs={"max_episode_steps": 20})
    model = CEM("MlpPolicy", env, pop_size=10_000, policy_kwargs={"net_arch": [143]}, seed=0).learn(600_000)
    assert len(model.std) >= 1000 and model._n_updates >= 2
    return peak_megabytes() - before


def throughput() -> str:
    th.set_num_threads(1)
    CEM("MlpPolicy", ENV_ID).learn(5000)
    contenders: dict[str, Callable[[int], float]] = {
        "CartPole, CEM": lambda seed: _cem_rate(ENV_ID, 2_000_000, seed, pop_size=POPULATION),
        "CartPole, EvoTorch `VecGymNE`": lambda seed: _evotorch_rate(True, 40_000, seed),
        "CartPole, EvoTorch `GymNE`": lambda seed: _evotorch_rate(False, 4_000, seed),
        "CartPole, ARS": lambda seed: _ars_rate(ENV_ID, 2_000, seed, n_delta=POPULATION // 2),
        "User's env, 1 slot, CEM": lambda seed: _cem_rate(UsersEnv(), 16_000, seed),
        "User's env, 1 slot, ARS": lambda seed: _ars_rate(UsersEnv(), 4_800, seed),
        "User's env, 64 slots, CEM": lambda seed: _cem_rate(make_vec_env(UsersEnv, 64), 64_000, seed, pop_size=64),
        "User's env, 64 slots, stepping alone": lambda seed: _bare_rate(64, 64_000),
    }
    rates = np.median([[measure(seed) for measure in contenders.values()] for seed in seeds(10)], axis=0)
    cem, evotorch_batched, evotorch_plain, ars, cem_one, ars_one, cem_many, bare = rates
    evotorch = max(evotorch_batched, evotorch_plain)
    (megabytes,) = in_processes(_megabytes_for_large_population, [()])
    targets = [
        ("CartPole, against EvoTorch's quicker way", "50x", f"{cem / evotorch:.0f}x", cem >= 50 * evotorch),
        ("CartPole, against ARS", "200x", f"{cem / ars:.0f}x", cem >= 200 * ars),
        ("User's env, 1 slot, against ARS", "4x", f"{cem_one / ars_one:.1f}x", cem_one >= 4 * ars_one),
        ("User's env, 64 slots, share of stepping alone", "70%", f"{cem_many / bare:.0%}", cem_many >= 0.7 * bare),
        ("10,000 candidates of 1,003 weights, all in play", "under 300 MB", f"{megabytes:.0f} MB", megabytes < 300),
    ]
    return f"""## CEM: steps a second and memory

Useful steps are those of episodes that were ranked in a finished generation. Medians of 10 seeds, one torch thread, a hidden
layer of 16 for all. On CartPole there are {POPULATION} candidates; CEM is timed over 2M steps of `learn`, EvoTorch's CEM over
whole generations up to 40,000 steps (`VecGymNE`) or one generation (`GymNE`), and ARS over one generation. The user's env is
a few lines of numpy with episodes of 100 steps. Memory is the rise in the process's peak beyond imports.

{table(("", "Useful steps a second"), [(name, f"{rate:,.0f}") for name, rate in zip(contenders, rates, strict=True)])}

{target_table(targets)}
"""
