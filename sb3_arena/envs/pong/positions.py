"""Where the ball and the paddles are, read from the picture of the court."""

import numpy as np

from sb3_arena.common.compiled import compiled

BALL_X, BALL_Y, PLAYER_Y, OPPONENT_Y = range(4)
_OPPONENT_COLUMN, PLAYER_COLUMN, _PADDLE_WIDTH = 8, 70, 2


@compiled
def longest_run(column: np.ndarray) -> tuple[int, int]:
    """Where a paddle begins and ends: the longest lit run, since the ball may be passing through the same column."""
    run = longest = end = 0
    for row, lit in enumerate(column):
        run = run + 1 if lit else 0
        if run > longest:
            longest, end = run, row + 1
    return end - longest, end


@compiled
def locate(courts: np.ndarray) -> np.ndarray:
    """(n, 80, 80) -> (n, 4): ball x, ball y, player y, opponent y, as shares of the court. What is not seen is 0."""
    positions = np.zeros((len(courts), 4), np.float32)
    for court, position in zip(courts, positions):  # noqa: B905 (numba has no `strict`)
        position[PLAYER_Y] = sum(longest_run(court[:, PLAYER_COLUMN])) / 2
        position[OPPONENT_Y] = sum(longest_run(court[:, _OPPONENT_COLUMN])) / 2
        n_lit = 0
        for y in range(court.shape[0]):
            for x in range(court.shape[1]):
                if court[y, x] and not (
                    0 <= x - _OPPONENT_COLUMN < _PADDLE_WIDTH or 0 <= x - PLAYER_COLUMN < _PADDLE_WIDTH
                ):
                    n_lit += 1
                    position[BALL_X] += x + 0.5
                    position[BALL_Y] += y + 0.5
        position[:PLAYER_Y] /= max(n_lit, 1)
    return positions / np.float32(courts.shape[1])


def with_motion(before: np.ndarray, now: np.ndarray) -> np.ndarray:
    """(n, 4), (n, 4) -> (n, 8): the positions now, then how each has changed, or 0 if it was not seen both times."""
    return np.concatenate([now, (now - before) * ((before > 0) & (now > 0))], axis=1)
