"""Whole scripts in a new process: imports, compiling or loading compiled code, and the first calls."""

import tempfile

from benchmarks.harness import FIRST_SEED, process_seconds, table

_PONG = "make_vec_env('sb3_arena/Pong-v0', 4)"
_LIKE_MADDPG = "'MlpPolicy', train_freq=4, batch_size=96, policy_kwargs=dict(net_arch=[128, 128])"
# Ours, the peer's package and class, the env, and further arguments for each of the two.
SCRIPTS = [
    ("CEM", "sb3_contrib", "ARS", "'CartPole-v1'", "'MlpPolicy'", "'MlpPolicy'"),
    ("REINFORCE", "stable_baselines3", "PPO", "'CartPole-v1'", "'MlpPolicy'", "'MlpPolicy'"),
    ("REINFORCE", "stable_baselines3", "PPO", _PONG, "'PongPolicy'", "'MlpPolicy', n_steps=512"),
    ("MADDPG", "stable_baselines3", "DDPG", "'Pendulum-v1'", "'MlpPolicy'", _LIKE_MADDPG),
]
STEPS = 2048


def _script(package: str, name: str, env: str, arguments: str) -> str:
    imports = f"from {package} import {name}" + "\nfrom sb3_arena import make_vec_env" * (env == _PONG)
    return f"{imports}\n{name}({arguments}, env={env}, seed={FIRST_SEED}).learn({STEPS})"


def _run(code: str, **variables: str) -> float:
    return process_seconds(["-P", "-c", code], 1, **variables)


def scripts() -> str:
    importing = _run("from sb3_arena import CEM, REINFORCE, MADDPG"), _run("from stable_baselines3 import PPO")
    rows = []
    for name, package, peer, env, arguments, peer_arguments in SCRIPTS:
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (_run(_script("sb3_arena", name, env, arguments), NUMBA_CACHE_DIR=cache) for _ in range(2))
            theirs = _run(_script(package, peer, env, peer_arguments), NUMBA_CACHE_DIR=cache)
        cells = [f"{time:.1f} s ({theirs / time:.2f}x)" for time in (cold, warm)]
        rows.append((f"{name}, {'Pong' if env == _PONG else env[1:-1]}", *cells, f"{peer}, {theirs:.1f} s"))
    return f"""## Start-up

Each script imports an algorithm and learns for {STEPS:,} steps. It is timed once, from the start of Python to its exit, and the
peer's time over ours is in brackets. Where that is below 1 the peer is quicker. Numba compiles our code in the first run after
installing, and sets itself up once in every process.

On CartPole and Pendulum, ours run on our compiled simulators and the peers on Gymnasium's. On Pong both run on
`sb3_arena/Pong-v0`. The peers keep their default settings, so the work is not matched, except that DDPG has two layers of 128,
batches of 96 and one update for four steps, and PPO's rollout on Pong is {STEPS:,} steps in all.

{table(("Script", "First run", "Later runs", "Peer"), rows)}

Importing all three algorithms takes {importing[0]:.1f} s, and importing SB3 alone {importing[1]:.1f} s.
"""
