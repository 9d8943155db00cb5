"""Fixed opponents for PettingZoo's board games. Each is a function from the game's own observation to a move."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

Move = Callable[[dict[str, np.ndarray]], Any]

_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]


@cache
def _move_values(mine: frozenset[int], theirs: frozenset[int]) -> dict[int, int]:
    """For each free square of tic-tac-toe, the outcome of taking it under perfect play: 1, 0 or -1."""

    def value(after: frozenset[int]) -> int:
        has_won = any(after.issuperset(line) for line in _LINES)
        return 1 if has_won else -max(_move_values(theirs, after).values(), default=0)

    return {square: value(mine | {square}) for square in range(9) if square not in mine | theirs}


def perfect_tictactoe(rng: np.random.Generator) -> Move:
    """Picks at random among the moves that minimax finds best."""

    def move(observation: dict[str, np.ndarray]) -> int:
        marks = observation["observation"].reshape(9, 2).T
        values = _move_values(*(frozenset(own.nonzero()[0].tolist()) for own in marks))
        return rng.choice([square for square, value in values.items() if value == max(values.values())])

    return move


def _makes_four(discs: np.ndarray, row: int, column: int) -> bool:
    def run(down: int, right: int) -> int:
        for distance in range(1, 4):
            r, c = row + distance * down, column + distance * right
            if not (0 <= r < 6 and 0 <= c < 7 and discs[r, c]):
                return distance - 1
        return 3

    return any(run(down, right) + run(-down, -right) >= 3 for down, right in [(0, 1), (1, 0), (1, 1), (1, -1)])


def win_or_block(rng: np.random.Generator) -> Move:
    """In Connect Four: wins at once if it can, else stops the other from doing so, else moves at random."""

    def move(observation: dict[str, np.ndarray]) -> int:
        board, columns = observation["observation"], observation["action_mask"].nonzero()[0].tolist()
        rows = 5 - board.sum((0, 2))
        for discs in board[..., 0], board[..., 1]:
            if urgent := [column for column in columns if _makes_four(discs, rows[column], column)]:
                return rng.choice(urgent)
        return rng.choice(columns)

    return move
