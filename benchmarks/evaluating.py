"""`evaluate` beside SB3's `evaluate_policy` and rl_zoo3's `enjoy`."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from benchmarks.harness import FIRST_SEED, table
from sb3_arena.common.threads import torch_threads
from sb3_arena.zoo import Config, evaluate, train

OWN_ENV = "benchmarks.own_envs:Shop-v0"
#: What each row is called, its env, and our `n_eval_envs`.
CASES = [
    ("Pendulum-v1: we play our simulator, and SB3 Gymnasium's env", "Pendulum-v1", None),
    ("LunarLander-v3: both play Gymnasium's env", "LunarLander-v3", None),
    ("A user's own env, of which we make one copy", OWN_ENV, None),
    ("The same env, with `n_eval_envs=10`", OWN_ENV, 10),
]
SIZES = 10, 100


def cpu_seconds() -> float:
    """Those of this process and of its children that have ended."""
    return sum(os.times()[:4])


def steps_per_second(play: Callable[[], int]) -> float:
    """The function returns how many steps it played. It is repeated until the clock's ticks no longer matter."""
    start, steps = cpu_seconds(), 0
    while cpu_seconds() - start < 0.5:
        steps += play()
    return steps / (cpu_seconds() - start)


def function_rows() -> list[tuple]:
    def ours(model: PPO, env_id: str, n_episodes: int, n_envs: int | None) -> int:
        return evaluate(model, env_id, n_episodes, seed=FIRST_SEED, n_eval_envs=n_envs).lengths.sum()

    def theirs(model: PPO, env_id: str, n_episodes: int, n_envs: int) -> int:
        env = make_vec_env(env_id, n_envs, FIRST_SEED, env_kwargs={} if env_id == OWN_ENV else {"render_mode": None})
        return sum(evaluate_policy(model, env, n_episodes, return_episode_rewards=True)[1])

    rows = []
    for name, env_id, n_envs in CASES:
        model = PPO("MlpPolicy", env_id, seed=FIRST_SEED, device="cpu")
        ours(model, env_id, 1, n_envs)
        for n_episodes in SIZES:
            own = steps_per_second(partial(ours, model, env_id, n_episodes, n_envs))
            one, ten = (steps_per_second(partial(theirs, model, env_id, n_episodes, n)) for n in (1, 10))
            rows.append((name, n_episodes, f"{own:,.0f}", *(f"{each:,.0f} ({own / each:.2f}x)" for each in (one, ten))))
    return rows


def command_rows() -> list[tuple]:
    def timed(words: str) -> float:
        start = cpu_seconds()
        subprocess.run([sys.executable, "-m", *words.split()], check=True, capture_output=True, cwd=folder)
        return cpu_seconds() - start

    rows, run = [], f"--algo ppo --env Pendulum-v1 -f . --seed {FIRST_SEED}"
    with tempfile.TemporaryDirectory() as folder:
        config = Config("ppo", "Pendulum-v1", {"n_timesteps": 64, "n_steps": 64})
        train(config, seed=FIRST_SEED, log_folder=folder, eval_freq=-1, verbose=0)
        for n_episodes in SIZES:
            own = timed(f"sb3_arena evaluate {run} --episodes {n_episodes}")
            zoo = timed(f"rl_zoo3.enjoy {run} --no-render --num-threads 1 -n {200 * n_episodes}")
            rows.append((n_episodes, f"{own:.1f}", f"{zoo:.1f}", f"{zoo / own:.2f}x"))
    return rows


def speed() -> str:
    with torch_threads(1):
        functions, commands = function_rows(), command_rows()
    return f"""## Evaluating

Steps a CPU second with an untrained PPO model, including the time to make the envs. In brackets is our speed as a multiple
of SB3's, so SB3 is the quicker wherever that is below 1.

{table(["Env", "Episodes", "`evaluate`", "`evaluate_policy`, 1 env", "`evaluate_policy`, 10 envs"], functions)}

CPU seconds for a whole command, with its imports, on a run of PPO on Pendulum-v1. Ours plays our simulator, and rl_zoo3
Gymnasium's env.

{table(["Episodes", "`sb3-arena evaluate`", "rl_zoo3's `enjoy --no-render`", "Its time / ours"], commands)}
"""
