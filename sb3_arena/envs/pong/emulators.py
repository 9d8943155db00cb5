"""A group of Pong emulators. Run as a program, it serves one group to its parent over stdin and stdout.

Nothing here is random and nothing imports torch: a game does not depend on where it runs, and a worker is small.
"""

import os
import pickle
import sys
from contextlib import suppress

import numpy as np
from ale_py import Action, ALEInterface, ALEState, LoggerMode, roms

SCREEN_SHAPE = (210, 160)
COURT_ROWS = slice(34, 194, 2)
#: The picture that each kind of observation is made from.
PICTURE_SHAPES = {"court": (40, 40), "screen": SCREEN_SHAPE, "positions": (80, 80), "centred": (80, 80)}
FRAMES_PER_STEP = 4
# The game is played with a paddle controller, on which "left" moves down and "right" moves up.
DOWN, UP, STILL = range(3)
ALE_ACTIONS = (Action.LEFT, Action.RIGHT, Action.NOOP)


def lit_pixels(screens: np.ndarray, observation: str) -> np.ndarray:
    """(n, 210, 160) colours -> True where something is, in the picture that `observation` is made from."""
    if observation == "screen":
        # Walls and background both span whole rows, and nothing else reaches the right edge.
        return screens != screens[:, :, -1:]
    court = screens[:, COURT_ROWS]
    lit = court != court[:, :1, -1:]
    if observation == "centred":  # With every other column, the ball is as large wherever it is.
        return lit.view("<u2").astype(np.uint8)
    # Neighbouring flags, read as one wider number, are not 0 if any is lit.
    if observation == "positions":
        return lit.view("u2") != 0
    lit = lit.view("u4") != 0
    return lit[:, ::2] | lit[:, 1::2]


class Emulators:
    """Pictures are returned with 8 pixels to a byte, since they may have to cross a pipe."""

    def __init__(self, n_games: int, observation: str) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)
        rom = roms.get_rom_path("pong")
        assert rom is not None
        self.games = [ALEInterface() for _ in range(n_games)]
        for game in self.games:
            game.setInt("random_seed", 0)
            game.setInt("frame_skip", 1)
            game.setFloat("repeat_action_probability", 0)
            game.loadROM(rom)
        self.fresh_state = self.games[0].cloneState(include_rng=True)
        self.observation = observation
        self.screens = np.zeros((n_games, *SCREEN_SHAPE), np.uint8)

    def _pictures(self, screens: np.ndarray) -> np.ndarray:
        return np.packbits(lit_pixels(screens, self.observation), axis=-1)

    def start(self, games: list[int], idle_frames: list[int]) -> np.ndarray:
        """Begin each of `games` anew, and let some frames pass."""
        for index, n_frames in zip(games, idle_frames, strict=True):
            game = self.games[index]
            game.restoreState(self.fresh_state)
            if n_frames == 0:  # A saved state has no picture in it.
                game.reset_game()
            for _ in range(n_frames):
                game.act(Action.NOOP)
            game.getScreen(self.screens[index])
        return self._pictures(self.screens[games])

    def step(self, moves: list[list[int]]) -> tuple[bytes, list[int], list[bool]]:
        """Play one move a frame in each game. Returns pictures, points won and whether each game is over."""
        points = []
        for game, frames, screen in zip(self.games, moves, self.screens, strict=True):
            points.append(sum([game.act(ALE_ACTIONS[move]) for move in frames]))
            game.getScreen(screen)
        return self._pictures(self.screens).tobytes(), points, [game.game_over() for game in self.games]

    def draw(self, index: int) -> np.ndarray:
        return self.games[index].getScreenRGB()

    def get_states(self) -> list[bytes]:
        return [game.cloneState(include_rng=True).serialize() for game in self.games]

    def set_states(self, states: list[bytes]) -> None:
        for game, state in zip(self.games, states, strict=True):
            game.restoreState(ALEState(state))


def serve(emulators: Emulators) -> None:
    """Answer calls until stdin closes, which it does however the parent ends."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Anything the emulator prints must not reach the answers.
    with suppress(EOFError, OSError), answers:
        while True:
            method, arguments = pickle.load(sys.stdin.buffer)
            pickle.dump(getattr(emulators, method)(*arguments), answers)
            answers.flush()


if __name__ == "__main__":
    serve(Emulators(n_games=int(sys.argv[1]), observation=sys.argv[2]))
