"""From the last two pictures of a game to what the agent sees. The fast envs and `PongInput` share all of it."""

from collections.abc import Iterable

import numpy as np
from gymnasium import spaces

from sb3_arena.common.compiled import compiled
from sb3_arena.envs.pong.emulators import DOWN, PICTURE_SHAPES, STILL, UP
from sb3_arena.envs.pong.positions import PLAYER_COLUMN, locate, longest_run, with_motion

#: In the centred picture, our paddle's middle is always just above this row. The whole court fits on either side.
CENTRE_ROW = 84
#: Two columns that the ball never reaches. They show the last action and where the walls are.
ACTION_COLUMN, WALL_COLUMN = 0, 79
_PADDLE_ROWS = 8


def observation_space(observation: str) -> spaces.Box:
    if observation == "positions":
        return spaces.Box(-1, 1, (8,))
    height, width = PICTURE_SHAPES[observation]
    return spaces.Box(0, 255, (2, 2 * CENTRE_ROW if observation == "centred" else height, width), np.uint8)


def kind_of(space: spaces.Space) -> str | None:
    """The kind of observation whose space this is, or None if it is not one of Pong's."""
    return next((observation for observation in PICTURE_SHAPES if space == observation_space(observation)), None)


def check_actions(actions: Iterable[object], n_actions: int) -> None:
    if not set(range(n_actions)).issuperset(actions):
        choices = [f"{DOWN} (down)", f"{UP} (up)", f"{STILL} (still)"][:n_actions]
        raise ValueError(f"Pong's actions are {', '.join(choices[:-1])} and {choices[-1]}, not {actions}.")


@compiled
def _centred(courts: np.ndarray, last_actions: np.ndarray) -> np.ndarray:
    """(n, 2, 80, 80) -> (n, 2, 168, 80): both frames slid up or down as far as puts our paddle in the middle now."""
    n_games, _, height, width = courts.shape
    pictures = np.zeros((n_games, 2, 2 * CENTRE_ROW, width), np.uint8)
    for game in range(n_games):
        begin, end = longest_run(courts[game, 1, :, PLAYER_COLUMN])
        # Part of the paddle may be behind a wall, so measure from the end that shows.
        top = CENTRE_ROW - (end - _PADDLE_ROWS // 2 if begin == 0 else begin + _PADDLE_ROWS // 2)
        top = min(max(top, 0), 2 * CENTRE_ROW - height)
        for frame in range(2):
            source, target = courts[game, frame].reshape(-1), pictures[game, frame, top : top + height].reshape(-1)
            for pixel in range(len(source)):
                target[pixel] = 255 * source[pixel]
        pictures[game, 1, top, WALL_COLUMN] = pictures[game, 1, top + height - 1, WALL_COLUMN] = 255
        if last_actions[game] != STILL:
            pictures[game, 1, 0 if last_actions[game] == UP else -1, ACTION_COLUMN] = 255
    return pictures


def observe(observation: str, pictures: np.ndarray, last_actions: np.ndarray) -> np.ndarray:
    """Observations of one kind.

    :param observation: "court", "screen", "positions" or "centred".
    :param pictures: (n, 2, height, width) bytes, 1 where something is: the last frame and this one. It is overwritten.
    :param last_actions: (n,), the actions that led to this frame.
    """
    if observation == "positions":
        return with_motion(locate(pictures[:, 0]), locate(pictures[:, 1]))
    if observation == "centred":
        return _centred(pictures, last_actions)
    pictures *= 255
    return pictures
