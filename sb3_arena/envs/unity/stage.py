"""The scenes of all an env's players, stepped as one: seats run on from one player to the next."""

import time
from collections.abc import Sequence

import numpy as np

from sb3_arena.envs.unity.errors import UnityError
from sb3_arena.envs.unity.scene import Behavior
from sb3_arena.envs.unity.seating import Ending, Seating


class Stage:
    """Sends to every player before it waits for any, so that they run side by side.

    :param seatings: one for each player.
    :param timeout: seconds for which a scene may run without a decision for us to make.
    """

    def __init__(self, seatings: Sequence[Seating], timeout: float) -> None:
        self.seatings, self._timeout = seatings, timeout
        self.awaits_report = False
        self._first_seats = np.cumsum([0, *(len(seating.agents) for seating in seatings)]).tolist()
        self.n_seats = self._first_seats.pop()

    def reset(self, seatings: Sequence[Seating] | None = None) -> None:
        """Reset these players' scenes, or all."""
        seatings = self.seatings if seatings is None else seatings
        for seating in seatings:
            if self.awaits_report:
                seating.scene.receive()
            seating.scene.send_reset()
            seating.forget_episodes()
        self._collect(seatings)

    def send_actions(self, actions: dict[Behavior, np.ndarray]) -> None:
        """`actions` has a row for each seat."""
        for seating in self.seatings:
            seating.scene.send_actions(seating.by_name(actions))
            if seating is not self.seatings[-1]:
                actions = {behavior: rows[seating.count(behavior) :] for behavior, rows in actions.items()}
        self.awaits_report = True

    def finish_step(self) -> tuple[np.ndarray, dict[int, Ending]]:
        """Wait for the step's rewards and endings, by seat."""
        self._collect(self.seatings)
        if len(self.seatings) == 1:
            return self.seatings[0].finish_step()
        rewards, endings = zip(*(seating.finish_step() for seating in self.seatings), strict=True)
        pairs = zip(self._first_seats, endings, strict=True)
        return np.concatenate(rewards), {first + seat: ending for first, own in pairs for seat, ending in own.items()}

    def _collect(self, running: Sequence[Seating]) -> None:
        """Let each player run until an agent waits for our action. Some messages hold only endings or other agents."""
        deadline = None
        while running := [seating for seating in running if not seating.read(seating.scene.receive())]:
            deadline = deadline or time.monotonic() + self._timeout
            if time.monotonic() > deadline:
                names = sorted({agent.behavior_name for agent in running[0].agents})
                raise UnityError(
                    f"The agents of {', '.join(names)} have asked for no decision in {self._timeout:g} s. "
                    "Restart them when their episode ends. If the scene is only slow, raise `timeout`."
                )
            for seating in running:
                seating.scene.send_actions({})
        self.awaits_report = False

    def agent_ids(self) -> np.ndarray:
        """(matches, agents): Unity's id of the latest agent in each seat."""
        ids = [agent.id for seating in self.seatings for agent in seating.agents]
        return np.reshape(ids, (-1, self.seatings[0].match_size))

    def acting(self) -> np.ndarray | None:
        """For each seat, whether its agent asks for a decision. None if all do."""
        if len(self.seatings) == 1:
            return self.seatings[0].acting
        if all(seating.acting is None for seating in self.seatings):
            return None
        return np.concatenate([np.ones(len(s.agents), bool) if s.acting is None else s.acting for s in self.seatings])

    def readings(self, behavior: Behavior) -> list[np.ndarray]:
        """For each sensor, a row for each seat of this behaviour."""
        if len(self.seatings) == 1:
            return self.seatings[0].readings(behavior)
        return [np.concatenate(sensor) for sensor in zip(*(s.readings(behavior) for s in self.seatings), strict=True)]

    def forbidden(self, behavior: Behavior) -> np.ndarray:
        """(seats of this behaviour, options): True where the scene rules an option out."""
        return np.concatenate([seating.forbidden(behavior) for seating in self.seatings])
