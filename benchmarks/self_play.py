"""Self-play on PettingZoo's board games: how well it plays afterwards, and where the time goes."""

import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
import torch as th

from benchmarks.board_players import perfect_tictactoe, win_or_block
from benchmarks.harness import FIRST_SEED, seeds, table
from sb3_arena.zoo import Experiment, evaluate, load_config

TICTACTOE = "pettingzoo:pettingzoo.classic.tictactoe_v3"
CONNECT_FOUR = "pettingzoo:pettingzoo.classic.connect_four_v3"
#: Each game's id, and what makes each of its opponents from a generator.
GAMES: dict[str, tuple[str, dict[str, Callable[[np.random.Generator], Any]]]] = {
    "Tic-tac-toe": (TICTACTOE, {"Perfect play": perfect_tictactoe, "Random play": lambda _: "random"}),
    "Connect Four": (CONNECT_FOUR, {"Random play": lambda _: "random", "Wins or blocks": win_or_block}),
}
N_SEEDS = 2
N_MATCHES = 500

STOCK_STEPS = 50_000
_PPO = {"n_envs": 32, "n_steps": 64, "batch_size": 256, "n_epochs": 4, "learning_rate": 0.002, "ent_coef": 0.02}
_DQN = {"n_envs": 32, "train_freq": 1, "batch_size": 128, "learning_rate": 0.002, "target_update_interval": 1000}
STOCK = {"REINFORCE": ("reinforce", {}), "MaskablePPO": ("ppo_mask", _PPO), "PPO": ("ppo", _PPO), "DQN": ("dqn", _DQN)}


def _trained(algo: str, env_id: str, seed: int, settings: dict[str, Any]) -> tuple[Any, float]:
    """The final model, and the CPU seconds that it took."""
    with Experiment(load_config(algo, env_id, hyperparams=settings), seed) as experiment:
        start = time.process_time()
        return experiment.learn(), time.process_time() - start


def _scores(model: Any, env_id: str, opponent: Any, seed: int) -> np.ndarray:
    """(seats, matches): 1 for a win, 0 for a draw and -1 for a loss."""
    sides = evaluate(model, env_id, N_MATCHES, seed=seed, opponent=opponent).sides
    return np.array([side.evaluation.scores for side in sides.values()])


def _percentages(flags: np.ndarray) -> str:
    return ", ".join(f"{100 * own.mean():.1f}" for own in flags)


def _seconds_per_move(env_id: str, n_moves: int = 10_000) -> float:
    """Of the game's own `observe` and `step`, without PettingZoo's wrappers."""
    game = import_module(env_id.removeprefix("pettingzoo:")).raw_env()
    draws, start = np.random.default_rng(0).random(n_moves).tolist(), time.process_time()
    game.reset()
    for draw in draws:
        legal = game.observe(game.agent_selection)["action_mask"].nonzero()[0].tolist()
        game.step(legal[int(draw * len(legal))])
        if game.terminations[game.agent_selection]:
            game.reset()
    return (time.process_time() - start) / n_moves


def games() -> str:
    th.set_num_threads(1)
    costs, results = [], []
    for game, (env_id, opponents) in GAMES.items():
        runs = {seed: _trained("reinforce", env_id, seed, {}) for seed in seeds(N_SEEDS)}
        steps, seconds = runs[FIRST_SEED][0].num_timesteps, [seconds for _, seconds in runs.values()]
        share = 2 * steps * _seconds_per_move(env_id) / np.mean(seconds)  # A step is a move and its reply.
        costs.append((game, f"{steps:,}", ", ".join(f"{each:.0f}" for each in seconds), f"{share:.0%}"))
        for name, make in opponents.items():
            by_seed = [_scores(model, env_id, make(np.random.default_rng(s)), s) for s, (model, _) in runs.items()]
            for seat, scores in zip(("First", "Second"), np.swapaxes(by_seed, 0, 1), strict=True):
                results.append((game, name, seat, _percentages(scores > 0), _percentages(scores < 0)))
    return f"""## Self-play: tic-tac-toe and Connect Four

REINFORCE with the `turn_based` section of `zoo_configs/reinforce.yml` trains on PettingZoo's own games, on one thread.
Lists give one figure for each seed. The game's share is estimated from two moves of random play for each step.

{table(("Game", "Steps", "CPU seconds", "Share taken by the game's own code"), costs)}

The final model then plays its likeliest move, in {N_MATCHES} matches from each seat. Perfect play picks at random among the
moves that minimax finds best. "Wins or blocks" completes a line of four if it can, or else stops one, or else moves at random.

{table(("Game", "Opponent", "The model's seat", "Won, %", "Lost, %"), results)}
"""


def algorithms() -> str:
    th.set_num_threads(1)
    rows = []
    for name, (algo, settings) in STOCK.items():
        model, seconds = _trained(algo, TICTACTOE, FIRST_SEED, {**settings, "n_timesteps": STOCK_STEPS})
        scores = _scores(model, TICTACTOE, "random", FIRST_SEED)
        rates = f"{model.num_timesteps / seconds:,.0f}", _percentages(scores > 0), _percentages(scores < 0)
        rows.append((name, *rates))
    return f"""## Self-play: other algorithms

Each algorithm plays tic-tac-toe against its past selves for {STOCK_STEPS:,} steps, with one seed and one thread, and then
{N_MATCHES} matches from each seat against random play. SB3's algorithms have the settings in `benchmarks/self_play.py`, which are
not tuned, so this shows that they learn and is no ranking. PPO and DQN read no masks, and lose by any illegal move.

{table(("Algorithm", "Steps a CPU second", "Won from the first and second seat, %", "Lost, %"), rows)}
"""
