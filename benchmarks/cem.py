"""How reliably CEM solves CartPole, and its speed beside ARS, EvoTorch and bare envs."""

import logging
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from sb3_contrib import ARS

from benchmarks.cartpole import ENV_ID, SOLVED, score_of
from benchmarks.harness import in_processes, peak_megabytes, seeds, table
from sb3_arena import CEM, make_vec_env

POPULATION = 256
HOPPER = "Hopper-v5"


def solving() -> str:
    th.set_num_threads(1)

    def n_solved(**settings: Any) -> int:
        models = {seed: CEM("MlpPolicy", ENV_ID, seed=seed, **settings).learn(50_000) for seed in seeds(100)}
        return sum(score_of(model, ENV_ID, seed) >= SOLVED for seed, model in models.items())

    rows = [("Class defaults", str(n_solved())), ("`CEM.TEXTBOOK`", str(n_solved(**CEM.TEXTBOOK)))]
    return f"""## CEM: CartPole-v1 after 50,000 steps

With our simulator. A model counts if its deterministic policy averages {SOLVED} over 100 fresh episodes.

{table(("Settings", "Seeds of 100"), rows)}
"""


def _half_trained_actions(steps: int) -> list[np.ndarray]:
    """A bare process replays these, since a step's cost depends on the contacts and on the episode's length."""
    model, env = CEM("MlpPolicy", HOPPER, seed=0).learn(steps), gym.make(HOPPER)
    observation, actions = env.reset(seed=0)[0], []
    while len(actions) < steps:
        actions.append(model.predict(observation)[0])
        observation, _, terminated, truncated, _ = env.step(actions[-1])
        observation = env.reset()[0] if terminated or truncated else observation
    return actions


def _bare_hopper_rate(actions: list[np.ndarray]) -> float:
    env = gym.make(HOPPER)
    env.reset(seed=0)
    start = time.perf_counter()
    for action in actions:
        if any(env.step(action)[2:4]):
            env.reset()
    return len(actions) / (time.perf_counter() - start)


def workers() -> str:
    th.set_num_threads(1)
    steps = 80_000
    actions = _half_trained_actions(steps // 2)
    bare = {1: _bare_hopper_rate(actions), 2: sum(in_processes(_bare_hopper_rate, [(actions,)] * 2))}
    rows = []
    for n_workers, bare_rate in bare.items():
        rate = np.median([_cem_rate(HOPPER, steps, seed, n_workers=n_workers) for seed in seeds(3)])
        rows.append((str(n_workers), f"{rate:,.0f}", f"{bare_rate:,.0f}", f"{rate / bare_rate:.0%}"))
    return f"""## CEM: workers on {HOPPER}

Steps a second over {steps:,} steps of `learn`, with the start of the workers, as the median of 3 seeds. A bare process only steps
Gymnasium's env, with actions that were recorded before.

{table(("Processes", "CEM", "Bare", "Share"), rows)}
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


def _rate(work: Callable[[], int]) -> float:
    start = time.perf_counter()
    return work() / (time.perf_counter() - start)


def _cem_rate(env: Any, steps: int, seed: int, **settings: Any) -> float:
    model = CEM("MlpPolicy", env, seed=seed, **settings)
    return _rate(lambda: model.learn(steps).num_timesteps)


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
    env = make_vec_env(ENV_ID, 5_000, env_kwargs={"max_episode_steps": 20})
    model = CEM("MlpPolicy", env, pop_size=10_000, policy_kwargs={"net_arch": [143]}, seed=0).learn(600_000)
    assert len(model.std) >= 1000 and model._n_updates >= 2
    return peak_megabytes() - before


def throughput() -> str:
    th.set_num_threads(1)
    CEM("MlpPolicy", ENV_ID).learn(5000)
    contenders: dict[str, Callable[[int], float]] = {
        "CartPole, CEM with our simulator": lambda seed: _cem_rate(ENV_ID, 2_000_000, seed, pop_size=POPULATION),
        "CartPole, CEM": lambda seed: _cem_rate(gym.make(ENV_ID), 20_000, seed, pop_size=POPULATION),
        "CartPole, EvoTorch `VecGymNE`": lambda seed: _evotorch_rate(True, 40_000, seed),
        "CartPole, EvoTorch `GymNE`": lambda seed: _evotorch_rate(False, 4_000, seed),
        "CartPole, ARS": lambda seed: _ars_rate(ENV_ID, 2_000, seed, n_delta=POPULATION // 2),
        "User's env, CEM": lambda seed: _cem_rate(UsersEnv(), 16_000, seed),
        "User's env, ARS": lambda seed: _ars_rate(UsersEnv(), 4_800, seed),
        "64 of the user's env, CEM": lambda seed: _cem_rate(make_vec_env(UsersEnv, 64), 64_000, seed, pop_size=64),
        "64 of the user's env, stepping alone": lambda seed: _bare_rate(64, 64_000),
    }
    rates = np.median([[measure(seed) for measure in contenders.values()] for seed in seeds(5)], axis=0)
    (megabytes,) = in_processes(_megabytes_for_large_population, [()])
    return f"""## CEM: steps a second and memory

Medians of 5 seeds, one torch thread, a hidden layer of 16 for all. CartPole is Gymnasium's own env, except in the first row. On it
there are {POPULATION} candidates; CEM is timed over `learn`, EvoTorch's CEM over whole generations up to 40,000 steps (`VecGymNE`) or
one generation (`GymNE`), and ARS over one generation. The user's env is a few lines of numpy with episodes of 100 steps.

{table(("Env and algorithm", "Steps a second"), [(name, f"{rate:,.0f}") for name, rate in zip(contenders, rates, strict=True)])}

With 10,000 candidates of 1,003 weights, the process's peak memory rises by {megabytes:.0f} MB beyond imports.
"""
