"""The scenes of all an env's players, stepped as one: seats run on from one player to the next."""

import time
from collections.abc import Callable, Sequence

import numpy as np

from sb3_arena.common.checks import unknown_name
from sb3_arena.envs.unity.errors import UnityError
from sb3_arena.envs.unity.scene import Report, Scene
from sb3_arena.envs.unity.seating import Ending, Seating

# A named behaviour that has not reported after this many messages is taken for a misspelling.
_MAX_REPORTS_TO_APPEAR = 100


class Stage:
    """Resets the scenes, and finds out which agents play.

    :param behavior_names: those to train. May be empty if the scene has only one.
    :param seat: makes a scene's seating from the full names of its teams.
    """

    def __init__(
        self,
        scenes: Sequence[Scene],
        behavior_names: Sequence[str],
        seat: Callable[[list[str]], Seating],
        timeout: float,
    ) -> None:
        self._behavior_names, self._timeout = behavior_names, timeout
        self.awaits_report = False
        for scene in scenes:
            scene.send_reset()
        self._players = [(scene, self._first_seating(scene, seat)) for scene in scenes]
        self.seatings = [seating for _, seating in self._players]
        self._n_behaviors = {scene: len(scene.behaviors) for scene in scenes}
        behaviors = {scene.behaviors[team] for scene, seating in self._players for team in seating.teams}
        if len(behaviors) > 1:
            raise UnityError(
                f"The behaviours {', '.join(self.seatings[0].teams)} differ in their sensors or actions, and a VecEnv "
                "has one space for each. Choose one with behavior_name."
            )
        (self.behavior,) = behaviors
        self.n_seats = sum(len(seating.agents) for seating in self.seatings)

    def _first_seating(self, scene: Scene, seat: Callable[[list[str]], Seating]) -> Seating:
        for _ in range(_MAX_REPORTS_TO_APPEAR):
            report = scene.receive()
            if teams := self._teams(scene):
                seating = seat(teams)
                if seating.start(report):
                    return seating
            scene.send_actions({})
        known = {*scene.behaviors, *map(_base_name, scene.behaviors)}
        for name in self._behavior_names:
            if known and name not in known:
                raise unknown_name("behavior_name", name, known)
        raise UnityError("No agent in the scene asks for a decision. Give the agents a Decision Requester.")

    def _teams(self, scene: Scene) -> list[str]:
        """The full names of the behaviours to train, or none while one of them has yet to report."""
        names = self._behavior_names or sorted(set(map(_base_name, scene.behaviors)))
        if len(names) > 1 and not self._behavior_names:
            raise UnityError(f"The scene has several behaviours: {', '.join(names)}. Choose with behavior_name.")
        in_order = sorted(scene.behaviors, key=lambda team: (len(team), team))
        teams = [[team for team in in_order if name in (team, _base_name(team))] for name in names]
        return list(dict.fromkeys(team for named in teams for team in named)) if all(teams) else []

    def reset(self) -> None:
        for scene, _ in self._players:
            if self.awaits_report:
                scene.receive()
            scene.send_reset()
        self._collect(Seating.start)

    def send_actions(self, actions: np.ndarray) -> None:
        start = 0
        for scene, seating in self._players:
            scene.send_actions(seating.by_team(actions[start:]))
            start += len(seating.agents)
        self.awaits_report = True

    def finish_step(self) -> tuple[np.ndarray, dict[int, Ending]]:
        """Wait for the step's rewards and endings, by seat."""
        self._collect(Seating.advance)
        rewards, endings = self.seatings[0].finish_step()
        if len(self.seatings) == 1:
            return rewards, endings
        parts, start = [rewards], len(rewards)
        for seating in self.seatings[1:]:
            rewards, more_endings = seating.finish_step()
            endings.update((start + seat, ending) for seat, ending in more_endings.items())
            parts.append(rewards)
            start += len(rewards)
        return np.concatenate(parts), endings

    def _collect(self, read: Callable[[Seating, Report], bool]) -> None:
        """Let each player run until its agents wait for actions. Some messages hold only endings or other agents."""
        running, deadline = self._players, None
        while running:
            still_running = []
            for scene, seating in running:
                report = scene.receive()
                if len(scene.behaviors) > self._n_behaviors[scene]:
                    self._check_no_new_team(scene, seating)
                if not read(seating, report):
                    deadline = deadline or time.monotonic() + self._timeout
                    if time.monotonic() > deadline:
                        raise UnityError(
                            f"The agents of {', '.join(seating.teams)} have asked for no decision in {self._timeout:g} "
                            "s. Restart them when their episode ends. If the scene is only slow, raise `timeout`."
                        )
                    scene.send_actions({})
                    still_running.append((scene, seating))
            running = still_running
        self.awaits_report = False

    def _check_no_new_team(self, scene: Scene, seating: Seating) -> None:
        if self._teams(scene) != seating.teams:
            raise UnityError(
                f"Agents of another team have appeared: the scene now has {', '.join(scene.behaviors)}. A VecEnv "
                "steps all its slots together, so teams cannot take turns or join late."
            )
        self._n_behaviors[scene] = len(scene.behaviors)

    def forbidden(self) -> np.ndarray:
        """(seats, choices): True where the scene rules a discrete choice out."""
        return np.concatenate([seating.forbidden(sum(self.behavior.branches)) for seating in self.seatings])

    def readings(self) -> list[np.ndarray]:
        if len(self.seatings) == 1:
            return self.seatings[0].readings()
        return [np.concatenate(sensor) for sensor in zip(*map(Seating.readings, self.seatings), strict=True)]


def _base_name(behavior_name: str) -> str:
    return behavior_name.partition("?team=")[0]
