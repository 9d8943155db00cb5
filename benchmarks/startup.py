"""Whole scripts in a new process: imports, compiling or loading compiled code, and the first calls."""

import shutil
import tempfile
from pathlib import Path

from benchmarks.harness import FIRST_SEED, ROOT, process_seconds, table

_PONG = "make_vec_env('sb3_arena/Pong-v0', 4)"
# Ours, the peer's package and class, the env, and further arguments for each of the two.
SCRIPTS = [
    ("CEM", "sb3_contrib", "ARS", "'CartPole-v1'", "'MlpPolicy'", "'MlpPolicy'"),
    ("REINFORCE", "stable_baselines3", "PPO", "'CartPole-v1'", "'MlpPolicy'", "'MlpPolicy'"),
    ("REINFORCE", "stable_baselines3", "PPO", _PONG, "'PongPolicy'", "'MlpPolicy', n_steps=512"),
    (
        "MADDPG",
        "stable_baselines3",
        "DDPG",
        "'Pendulum-v1'",
        "'MlpPolicy'",
        "'MlpPolicy', train_freq=4, batch_size=96, policy_kwargs=dict(net_arch=[128, 128])",
    ),
]
STEPS = 2048


def _script(package: str, name: str, env: str, arguments: str) -> str:
    imports = f"from {package} import {name}" + "\nfrom sb3_arena import make_vec_env" * (env == _PONG)
    return f"{imports}\n{name}({arguments}, env={env}, seed={FIRST_SEED}).learn({STEPS})"


def _run(code: str, repeats: int, **variables: str) -> float:
    return process_seconds(["-P", "-c", code], repeats, **variables)


def _read_only_copy(folder: Path) -> str:
    """A file in the place of each `__pycache__` stops even root from caching beside the code."""
    package = Path(
        shutil.copytree(ROOT / "sb3_arena", folder / "sb3_arena", ignore=shutil.ignore_patterns("__pycache__"))
    )
    for module in package.rglob("__init__.py"):
        module.with_name("__pycache__").touch()
    return str(folder)


def scripts() -> str:
    importing = _run("from sb3_arena import CEM, REINFORCE, MADDPG", 5), _run("from stable_baselines3 import PPO", 5)
    rows = []
    for name, package, peer, env, arguments, peer_arguments in SCRIPTS:
        code = _script("sb3_arena", name, env, arguments)
        with tempfile.TemporaryDirectory() as folder:
            cold, warm = (_run(code, repeats, NUMBA_CACHE_DIR=f"{folder}/cache") for repeats in (1, 3))
            fenced = {"PYTHONPATH": _read_only_copy(Path(folder)), "XDG_CACHE_HOME": f"{folder}/home"}
            _, read_only = (_run(code, repeats, **fenced) for repeats in (1, 3))
            assert list(Path(folder, "home").rglob("*.nbi")), "The read-only copy was not the one imported."
        theirs = _run(_script(package, peer, env, peer_arguments), 3)
        cells = [f"{time:.2f} s ({theirs / time:.2f}x)" for time in (cold, warm, read_only)]
        rows.append((f"{name}, {'Pong' if env == _PONG else env[1:-1]}", *cells, f"{peer}, {theirs:.2f} s"))
    return f"""## Start-up

A script that imports an algorithm and learns for {STEPS:,} steps, from the start of Python to its exit, with the peer's time over
ours in brackets. The first run after installing compiles; the other columns are medians of 3. A read-only install keeps its
compiled code in the home folder. DDPG has MADDPG's layers and batches, and one update for four steps. ARS and PPO keep their
defaults, so their work is not matched: on Pong PPO makes 320 small gradient steps, and REINFORCE about 9 large ones.

{table(("", "First run", "Later runs", "Later runs, read-only install", "Peer"), rows)}

Importing all three algorithms takes {importing[0]:.2f} s, and importing SB3 alone {importing[1]:.2f} s. Where a ratio is below 1,
the cause is numba: it compiles once for each install, and sets itself up once in each process.
"""
