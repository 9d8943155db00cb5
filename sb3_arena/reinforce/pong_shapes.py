"""Smooth patterns over Pong's inputs. A hidden unit's weights are a learned mix of them.

A picture times a shape is one number, such as the ball's height. Each shape is scaled so that this number is of the
order of 1. Heights and widths are in pixels of the screen, from the court's top left corner. Saved models hold only
the mix, so a change to these shapes needs a migration.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from sb3_arena.envs.pong.emulators import COURT_ROWS, PICTURE_SHAPES
from sb3_arena.envs.pong.inputs import ACTION_COLUMN, CENTRE_ROW, WALL_COLUMN

#: Positions are standardised by these and not by running statistics, whose drift would spoil the agent's aim. The
#: ball's x is centred near our paddle, and magnified so far that the standardiser clips it in the other half.
POSITION_MEANS = (0.82, 0.5, 0.5, 0.5, 0, 0, 0, 0)
POSITION_SCALES = (50, 4, 4, 4, 40, 24, 14, 20)
_COURT_HEIGHT = 160


def _now(pattern: np.ndarray) -> np.ndarray:
    """The shape that reads `pattern` off this frame."""
    return np.stack([0 * pattern, pattern], dtype=np.float32)


def _change(pattern: np.ndarray) -> np.ndarray:
    """The shape that reads how it has changed since the last frame."""
    return np.stack([-pattern, pattern], dtype=np.float32)


def _tents(values: np.ndarray, peaks: Sequence[float] | np.ndarray) -> list[np.ndarray]:
    """For each peak, a pattern that is 1 there and falls to 0 at the peaks on either side."""
    return [np.interp(values, peaks, heights) for heights in np.eye(len(peaks))]


def _lanes(x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The columns in which a lit pixel is the ball, our paddle and the opponent's."""
    player, opponent = (x >= 140) & (x < 144), (x >= 16) & (x < 20)
    return ~(player | opponent), player, opponent


def _centred() -> Iterator[np.ndarray]:
    """Here `y` is measured from our paddle, so a few ramps tell nearly everything. The ball is 2 lit pixels."""
    rows, columns = np.indices((2 * CENTRE_ROW, PICTURE_SHAPES["centred"][1]))
    y, x = 2 * (rows - CENTRE_ROW) + 1, 2 * columns
    ball, player, opponent = _lanes(x)
    ball = ball * (columns != ACTION_COLUMN) * (columns != WALL_COLUMN) / 2
    player, opponent = player / 16, opponent / 16
    yield from (_now(ball * ramp) for ramp in (1, (x - 80) / 40, y / 40, np.clip(y / 16, -3, 3)))
    yield from (_change(ball * ramp) for ramp in (1, np.clip(x - 80, -56, 52) / 4, y / 24, np.clip(y / 6, -8, 8)))
    yield _change(player * y / 12)
    yield from (_now(opponent), _now(opponent * y / 40), _change(opponent * y / 24))
    yield _now((columns == WALL_COLUMN) * y / 80)
    yield from (_now((columns == ACTION_COLUMN) * (y * side > 0)) for side in (-1, 1))
    for stretch in _tents(x, [60, 100, 124, 140])[1:]:  # Finer, as the ball comes near.
        near = ball * stretch
        yield from (_now(near), _now(near * np.clip(y / 8, -2, 2)), _change(near * np.clip(y / 8, -4, 4)))


def _fixed(y: np.ndarray, x: np.ndarray, ball_pixels: float, paddle_pixels: float) -> Iterator[np.ndarray]:
    """For a picture that stays in place: ramps, and then a grid of tents. The scores and walls are in no shape."""
    on_court, height = (y >= 0) & (y < _COURT_HEIGHT), (y - 80) / 40
    sizes = ball_pixels, paddle_pixels, paddle_pixels
    ball, player, opponent = (lane * on_court / size for lane, size in zip(_lanes(x), sizes, strict=True))
    yield from (_now(ball * ramp) for ramp in (1, (x - 80) / 40, height))
    yield from (_change(ball * ramp) for ramp in (np.clip(x - 80, -56, 52) / 4, 4 * height, 1))
    for paddle in player, opponent:
        yield from (_now(paddle), _now(paddle * height), _change(2 * paddle * height))
    bands = _tents(y, np.linspace(0, _COURT_HEIGHT, 16))
    for band in bands:
        yield from (_now(1.5 * player * band), _change(player * band))
    for stretch in _tents(x, [20, 60, 92, 108, 120, 130, 140]):
        for band in bands:
            yield from (_now(ball * stretch * band), _change(0.7 * ball * stretch * band))


def _positions() -> Iterator[np.ndarray]:
    """Each standardised number, and the small differences between them on which a return depends."""
    ball_x, ball_y, player, opponent, ball_dx, ball_dy, player_dy, opponent_dy = np.eye(8, dtype=np.float32)
    gap = ball_y - player
    yield from (0.4 * ball_x, 2 * ball_y, 2 * player, 2 * opponent, 2 * ball_dx, ball_dy, player_dy, 2 * opponent_dy)
    yield from (5 * gap, 5 * (gap + ball_dy / 3 - 0.3 * player_dy), 4 * (ball_y - opponent))


def shapes_for(observation: str) -> np.ndarray:
    """(inputs, shapes) for "centred", "court", "screen" or "positions"."""
    if observation == "centred":
        shapes = _centred()
    elif observation == "positions":
        shapes = _positions()
    else:
        rows, columns = np.indices(PICTURE_SHAPES[observation], sparse=True)
        if observation == "court":
            shapes = _fixed(4 * rows + 2, 4 * columns + 2, ball_pixels=2, paddle_pixels=4.5)
        else:
            shapes = _fixed(rows - COURT_ROWS.start, columns, ball_pixels=8, paddle_pixels=64)
    return np.array([shape.reshape(-1) for shape in shapes]).T.copy()
