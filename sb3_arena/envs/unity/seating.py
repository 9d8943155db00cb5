"""Keeps each agent of a scene in its seat, whatever the order and the ids that Unity reports.

A seat is a row of the arrays that come out. A slot is one seat, or the consecutive seats of one match.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sb3_arena.envs.unity.errors import UnityError
from sb3_arena.envs.unity.scene import Actions, Batch, Report

_ALL_TOGETHER = (
    "A VecEnv steps all its slots together, so the same agents must ask for every decision: give them one Decision "
    "Requester period and offset, and restart agents in place of removing or adding them."
)


class Agent(NamedTuple):
    """Sorts so that the members of a team, and within it those of a group, are neighbours."""

    team: str
    group: int
    id: int


class Ending(NamedTuple):
    reward: float
    interrupted: bool
    #: One row for each sensor. Empty if the scene does not tell.
    readings: list[np.ndarray]


class Seating:
    """
    :param teams: the full names of the behaviours that play.
    :param matches: the ids of each match's agents, or None to deal each team out in order.
    """

    def __init__(self, teams: Sequence[str], match_size: int, matches: Sequence[Sequence[int]] | None) -> None:
        self.teams = teams
        self.match_size = match_size
        self._matches = matches
        self.agents: list[Agent] = []
        self._seats: dict[tuple[str, int], int] = {}
        #: By seat: the episodes that have ended in this step.
        self.endings: dict[int, Ending] = {}
        self._ids: list[list[int]] = []
        self._batches: list[Batch] = []
        self._early_rewards: np.ndarray | None = None

    def start(self, report: Report) -> bool:
        """Read a report that follows a reset. Returns whether the agents are waiting for actions."""
        self.endings, self._early_rewards = {}, None
        return self._read_decisions(report, range(len(self.agents)))

    def advance(self, report: Report) -> bool:
        """Read a report that follows actions. Returns whether the step is complete."""
        for team, batch in report.endings.items():
            for row, agent_id in enumerate(batch.ids):
                seat = self._seats.get((team, agent_id))
                # Any other ending is that of an episode with no decision in it, which no transition can hold.
                if seat is not None and seat not in self.endings:
                    readings = [sensor[row] for sensor in batch.observations]
                    self.endings[seat] = Ending(batch.rewards[row], bool(batch.interrupted[row]), readings)
        if not self._read_decisions(report, self.endings):
            return False
        if self.endings and self.match_size > 1:
            self._check_matches_end_whole()
        return True

    def _read_decisions(self, report: Report, free_seats: Sequence[int] | dict[int, Ending]) -> bool:
        batches = [report.decisions[team] for team in self.teams if team in report.decisions]
        if not batches:
            return False
        ids = [batch.ids for batch in batches]
        if ids != self._ids:
            teams = [team for team in self.teams if team in report.decisions]
            agents = [
                Agent(team, int(group), agent_id)
                for team, batch in zip(teams, batches, strict=True)
                for group, agent_id in zip(batch.groups, batch.ids, strict=True)
            ]
            self._place(agents, set(free_seats))
            self._ids = ids
        self._batches = batches
        return True

    def _place(self, agents: list[Agent], free_seats: set[int]) -> None:
        """Work out the seat of each row of the decisions."""
        keys = [(agent.team, agent.id) for agent in agents]
        present = set(keys)
        if len(present) < len(keys):
            raise UnityError(f"An agent asked for two decisions at once. {_ALL_TOGETHER}")
        if not self.agents:
            self.agents = self._first_seating(agents)
        elif present != self._seats.keys():
            leavers = [seat for key, seat in self._seats.items() if key not in present]
            newcomers = [agent for agent, key in zip(agents, keys, strict=True) if key not in self._seats]
            self._replace(leavers, newcomers, free_seats)
        self._seats = {(agent.team, agent.id): seat for seat, agent in enumerate(self.agents)}
        seat_of_row = np.array([self._seats[key] for key in keys])
        self._row_of_seat = np.argsort(seat_of_row)
        self._team_seats = {team: seat_of_row[[agent.team == team for agent in agents]] for team in self.teams}

    def _first_seating(self, agents: list[Agent]) -> list[Agent]:
        teams = [sorted(agent for agent in agents if agent.team == team) for team in self.teams]
        if not all(teams):
            raise UnityError(f"The teams {', '.join(self.teams)} take turns. {_ALL_TOGETHER}")
        if self._matches is not None:
            by_id = {agent.id: agent for agent in agents}
            listed = [agent_id for match in self._matches for agent_id in match]
            if sorted(listed) != sorted(agent.id for agent in agents) or len(by_id) < len(agents):
                known = {team[0].team: sorted(agent.id for agent in team) for team in teams}
                raise ValueError(f"matches must name each of the scene's agents once. Their ids are {known}.")
            return [by_id[agent_id] for agent_id in listed]
        if self.match_size == 1:
            return [agent for team in teams for agent in team]
        n_matches, left_over = divmod(len(agents), self.match_size)
        if left_over or any(len(team) % n_matches for team in teams):
            sizes = {team[0].team: len(team) for team in teams}
            raise ValueError(
                f"The scene's agents, {sizes}, do not make up equal matches of {self.match_size}. "
                "Change agents_per_match, or list each match's ids in `matches`."
            )
        shares = [len(team) // n_matches for team in teams]
        return [
            agent
            for match in range(n_matches)
            for team, share in zip(teams, shares, strict=True)
            for agent in team[match * share : (match + 1) * share]
        ]

    def _replace(self, leavers: list[int], newcomers: list[Agent], free_seats: set[int]) -> None:
        """Unity counts ids upwards, so new ones take over in the order of the old."""
        leavers.sort(key=self.agents.__getitem__)
        newcomers.sort()
        same_teams = [self.agents[seat].team for seat in leavers] == [agent.team for agent in newcomers]
        if not (same_teams and free_seats.issuperset(leavers)):
            changes = [f"{_some([self.agents[seat].id for seat in leavers])} did not ask for a decision"] * bool(
                leavers
            )
            changes += [f"{_some([agent.id for agent in newcomers])} joined"] * bool(newcomers)
            raise UnityError(f"Of the scene's agents, {' and '.join(changes)}. {_ALL_TOGETHER}")
        if self._matches is not None and len({seat // self.match_size for seat in leavers}) > 1:
            raise UnityError(
                "The agents of several matches got new ids at once, so `matches` no longer says who belongs together. "
                "Restart agents with EndEpisode(), which keeps their ids."
            )
        for seat, agent in zip(leavers, newcomers, strict=True):
            self.agents[seat] = agent

    def _check_matches_end_whole(self) -> None:
        for match in {seat // self.match_size for seat in self.endings}:
            seats = range(match * self.match_size, (match + 1) * self.match_size)
            if not all(seat in self.endings for seat in seats):
                raise UnityError(
                    f"The match of agents {[self.agents[seat].id for seat in seats]} ended for only some of them; "
                    f"{_some(sorted(self.agents[seat].id for seat in self.endings))} ended in this step. If they are "
                    "paired wrongly, list each match's ids in `matches`. If agents end one by one, give each its own "
                    "slot by leaving out agents_per_match."
                )

    def _by_seat(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Each team's rows -> a new array with a row for each seat."""
        return (arrays[0] if len(arrays) == 1 else np.concatenate(arrays)).take(self._row_of_seat, 0)

    def readings(self) -> list[np.ndarray]:
        """What the waiting agents observe: a new array for each sensor."""
        return list(map(self._by_seat, zip(*[batch.observations for batch in self._batches], strict=True)))

    def forbidden(self, n_choices: int) -> np.ndarray:
        return self._by_seat(
            [
                np.zeros((len(batch.ids), n_choices), bool) if batch.forbidden is None else batch.forbidden
                for batch in self._batches
            ]
        )

    def finish_step(self) -> tuple[np.ndarray, dict[int, Ending]]:
        """Return the step's rewards and endings.

        What an agent earns before its first decision belongs to its new episode, and is paid with its first step.
        """
        endings, self.endings = self.endings, {}
        rewards = self._by_seat([batch.rewards for batch in self._batches])
        early_rewards = np.zeros(len(rewards), np.float32) if endings else None
        for seat, ending in endings.items():
            early_rewards[seat], rewards[seat] = rewards[seat], ending.reward  # type: ignore[index]
        if self._early_rewards is not None:
            rewards += self._early_rewards
        self._early_rewards = early_rewards
        return rewards, endings

    def by_team(self, actions: np.ndarray) -> Actions:
        """A row for each seat -> each team's rows, in the order of its decisions."""
        return {team: actions.take(seats, 0) for team, seats in self._team_seats.items()}


def _some(ids: list[int]) -> str:
    return f"ids {ids}" if len(ids) <= 12 else f"ids {ids[:12]} and {len(ids) - 12} more"
