"""When a match is over. Unity has no matches: it ends and starts each agent's episodes on their own."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sb3_arena.envs.unity.seating import Ending


class Finish(NamedTuple):
    """A match that has ended.

    :param match: its index among the parallel envs.
    :param still_in: for each agent, whether the time limit found it playing. None if it found nobody.
    """

    match: int
    still_in: np.ndarray | None


class Matches:
    """Follows who is in each match. A single agent is a match of one.

    A match is over when nobody is left in it. Agents in no group may restart one by one for ever, so theirs is also
    over once each has ended an episode.

    :param n_matches: how many there are.
    :param size: the seats in each.
    :param has_groups: whether the scene puts its agents in groups, whose episodes it ends as a whole.
    """

    def __init__(self, n_matches: int, size: int, has_groups: bool) -> None:
        self._size, self._has_groups = size, has_groups
        self._playing = np.zeros((n_matches, size), bool)
        self._has_ended = np.zeros((n_matches, size), bool)
        #: All agents act, and none has ended an episode in a match that goes on.
        self.is_regular = False
        #: (matches, agents): who acts on the latest observations.
        self.acting = self._everyone = np.ones((n_matches, size), bool)

    def start(self, acting: np.ndarray | None) -> None:
        """The scene has been reset. `acting` is by seat, and None for all."""
        self._playing[:] = self._has_ended[:] = False
        self._join(acting)

    def advance(self, endings: Mapping[int, Ending], acting: np.ndarray | None) -> list[Finish]:
        """Take in a step, and return the matches that it has ended."""
        if self.is_regular and acting is None and not endings:
            return []
        size = self._size
        touched = sorted({seat // size for seat in endings})
        end_whole = self.is_regular and acting is None and len(endings) == size * len(touched)
        if end_whole and not any(ending.interrupted for ending in endings.values()):
            return [Finish(match, None) for match in touched]
        finishes = []
        interrupted_seats = np.zeros_like(self._playing)
        for seat, ending in endings.items():
            self._playing.flat[seat], self._has_ended.flat[seat] = False, True
            interrupted_seats.flat[seat] = ending.interrupted
        for match in touched:
            playing = self._playing[match]
            if not (playing if self._has_groups else playing & ~self._has_ended[match]).any():
                still_in = playing | interrupted_seats[match]
                finishes.append(Finish(match, still_in if still_in.any() else None))
                self._has_ended[match] = False
        self._join(acting)
        return finishes

    def _join(self, acting: np.ndarray | None) -> None:
        self.acting = self._everyone if acting is None else acting.reshape(self._playing.shape)
        self._playing |= self.acting
        self.is_regular = acting is None and not self._has_ended.any()

    def out(self) -> np.ndarray:
        """(matches, agents): who has ended its episode and not come back."""
        return self._has_ended & ~self._playing

    def waiting(self) -> np.ndarray:
        """(matches, agents): who is between two decisions."""
        return self._playing & ~self.acting

    def restarted(self) -> np.ndarray:
        """(matches, agents): who is in a later episode than the one that its match began with."""
        return self._has_ended & self._playing
