"""A quick stand-in for Pong's emulator, to search settings on. No reported figure comes from it.

Its rules were read off the real game, and a test compares the opening of a game with the emulator's. It is not exact,
and it draws no scores. `pong_search.py` trains on it.
"""

from typing import Any

import numpy as np

from sb3_arena.common.compiled import compiled
from sb3_arena.envs.pong.emulators import DOWN, SCREEN_SHAPE, STILL, UP, lit_pixels
from sb3_arena.envs.pong.env import BatchedAlePong, BatchedPong
from sb3_arena.envs.pong.workers import LocalGroup

# A game is a row of whole numbers, in the cartridge's own units. The paddle follows `AIM`, which follows the dial.
X, Y, SPEED_X, SPEED_Y, WAIT, DIAL, AIM, PLAYER, OPPONENT, FRAME, WON, LOST = range(12)
NEW_GAME = np.array([0, 0, -1, 0, 59, 408_823, 109, 109, 22, 7, 0, 0])


@compiled
def _move_ball(game: np.ndarray) -> None:
    """The further from a paddle's middle the ball lands, the steeper it leaves."""
    if 188 <= game[X] <= 192 and -2 <= game[Y] - game[PLAYER] - game[PLAYER] % 2 <= 15:
        game[SPEED_X], game[SPEED_Y] = -1, (game[Y] - game[PLAYER] - 5) // 4
    elif 64 <= game[X] <= 68 and -4 <= game[Y] - game[OPPONENT] <= 14:
        game[SPEED_X], game[SPEED_Y] = 1, (game[Y] - game[OPPONENT] - 5) // 4
    if (game[Y] <= 45 and game[SPEED_Y] < 0) or (game[Y] >= 206 and game[SPEED_Y] > 0):
        game[SPEED_Y] *= -1
        game[Y] += np.sign(game[SPEED_Y])
    game[X] += game[SPEED_X]
    game[Y] += game[SPEED_Y]


@compiled
def _play_frame(game: np.ndarray, move: int) -> int:
    """Returns the point won, if any."""
    game[FRAME] += 1
    point = 0
    if game[WAIT]:
        game[WAIT] -= 1
        game[Y] = 0
        if not game[WAIT]:  # The serve.
            game[SPEED_Y] = -1 if game[SPEED_Y] < 0 else 1
            game[X], game[Y], game[OPPONENT] = 128 + game[SPEED_X], 128 + game[SPEED_Y], 128
    elif 52 < game[X] < 205:
        _move_ball(game)
    else:
        point = 1 if game[X] <= 52 else -1
        game[WON if point > 0 else LOST] += 1
        game[WAIT] = 63
    if game[FRAME] % 8 != 1:  # That one missed frame is all that lets the opponent be beaten.
        game[OPPONENT] += 2 * np.sign(game[Y] - game[OPPONENT])
    game[DIAL] = min(max(game[DIAL] + 23_000 * (int(move == DOWN) - int(move == UP)), 27_450), 790_196)
    game[PLAYER] = game[AIM]
    if game[FRAME] % 2 == 0:
        game[AIM] = (game[AIM] + min(max(2 * round(game[DIAL] * 1.252085e-4 + 3.42), 38), 204)) // 2
    return point


@compiled
def _paint(game: np.ndarray, screen: np.ndarray, colour: int) -> None:
    ball = game[Y] - 48, game[X] - 49, 4, 2
    player, opponent = ((game[PLAYER] - 47) // 2 * 2, 140, 16, 4), (game[OPPONENT] - 49, 16, 16, 4)
    for top, left, height, width in (ball, player, opponent):
        screen[34 + max(top, 0) : 34 + min(max(top + height, 0), 160), max(left, 0) : max(left + width, 0)] = colour


@compiled
def _play(games: np.ndarray, screens: np.ndarray, moves: np.ndarray) -> np.ndarray:
    points = np.zeros(len(games), np.int64)
    for index, game in enumerate(games):
        _paint(game, screens[index], 0)
        for move in moves[index]:
            if max(game[WON], game[LOST]) < 21:
                points[index] += _play_frame(game, move)
        _paint(game, screens[index], 1)
    return points


class StandIns:
    """Answers the calls of `Emulators` that training makes."""

    def __init__(self, n_games: int, observation: str) -> None:
        self.games, self.observation = np.tile(NEW_GAME, (n_games, 1)), observation
        self.screens = np.zeros((n_games, *SCREEN_SHAPE), np.uint8)

    def _pictures(self, screens: np.ndarray) -> np.ndarray:
        return np.packbits(lit_pixels(screens, self.observation), axis=-1)

    def start(self, games: list[int], idle_frames: list[int]) -> np.ndarray:
        self.games[games], self.screens[games] = NEW_GAME, 0
        for index, n_frames in zip(games, idle_frames, strict=True):
            _play(self.games[index, None], self.screens[index, None], np.full((1, n_frames), STILL))
        return self._pictures(self.screens[games])

    def step(self, moves: list[list[int]]) -> tuple[bytes, np.ndarray, np.ndarray]:
        points = _play(self.games, self.screens, np.array(moves))
        return self._pictures(self.screens).tobytes(), points, self.games[:, [WON, LOST]].max(1) == 21


class _StandInGroup(LocalGroup):
    def __init__(self, n_games: int, observation: str) -> None:
        self.emulators: Any = StandIns(n_games, observation)


class StandInPong(BatchedPong):
    """Takes the arguments of `BatchedPong`."""

    def _start_emulators(self) -> None:
        self.shares, self.groups = [slice(0, self.num_envs)], [_StandInGroup(self.num_envs, self.observation)]


class StandInAlePong(StandInPong, BatchedAlePong):
    """The same with a third action."""
