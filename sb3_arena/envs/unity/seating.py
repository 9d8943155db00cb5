"""Keeps each agent of a scene in its seat, whatever the order, the ids and the times at which Unity reports it."""

import warnings
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from sb3_arena.envs.unity.census import Agent, Kind, is_named, kind_in
from sb3_arena.envs.unity.errors import UnityError
from sb3_arena.envs.unity.lineup import NOBODY, Lineup
from sb3_arena.envs.unity.scene import Actions, Batch, Behavior, Report, Scene

#: The seat of an agent that has none, and the row of a seat whose agent does not ask for a decision.
_NONE = -1


class Ending(NamedTuple):
    reward: float
    interrupted: bool
    #: One row for each sensor. Empty if the scene does not tell.
    readings: list[np.ndarray]


class Seating:
    """Turns one scene's reports into arrays with a row for each seat, and such arrays into its actions.

    Seats whose agents differ in sensors or actuators cannot share an array, so there is one for each `Behavior`.

    :param scene: the source of the reports.
    :param lineup: who starts in each seat.
    :param kinds: the kind of agent that each seat is for.
    :param behavior_names: those that play, or none for all.
    :param is_listed: whether the user gave the ids of each match.
    """

    def __init__(
        self, scene: Scene, lineup: Lineup, kinds: Sequence[Kind], behavior_names: Collection[str], is_listed: bool
    ) -> None:
        self.scene, self.agents, self.match_size = scene, list(lineup.agents), lineup.match_size
        self._behavior_names, self._is_listed = behavior_names, is_listed
        self.kinds = kinds
        self._seats_of: dict[Behavior, list[int]] = defaultdict(list)
        # A seat's row among those of its Behavior. The last entry serves agents with no seat.
        self._own_rows = np.zeros(len(self.agents) + 1, int)
        for seat, kind in enumerate(self.kinds):
            self._own_rows[seat] = len(self._seats_of[kind.behavior])
            self._seats_of[kind.behavior].append(seat)
        self._seat_by_id: dict[Kind, dict[int, int]] = defaultdict(dict)
        for seat, (agent, kind) in enumerate(zip(self.agents, self.kinds, strict=True)):
            if agent.id != NOBODY:
                self._seat_by_id[kind][agent.id] = seat
        # For each behaviour that has reported: its agents' seats by id, or None if it does not play.
        self._seats: dict[str, dict[int, int] | None] = {}
        # The seats whose agents are in no episode: they have yet to ask for its first decision.
        self._free = set(range(len(self.agents)))
        # By seat: the episodes that have ended in this step.
        self._endings: dict[int, Ending] = {}
        # The seats whose agents ask for the first decision of an episode.
        self._starters: set[int] = set()
        #: For each seat, whether its agent asks for a decision. None if all do.
        self.acting: np.ndarray | None = None
        self._ids: dict[str, list[int]] = {}
        self._batches: dict[str, Batch] = {}
        self._unseated: set[str] = set()
        self._has_warned = False

    def forget_episodes(self) -> None:
        """The scene has been reset."""
        self._free, self._endings = set(range(len(self.agents))), {}

    def read(self, report: Report) -> bool:
        """Take in a report. Returns whether it completes a step: whether a seated agent asks for a decision."""
        if len(self._seats) < len(self.scene.behaviors):
            for name in self.scene.behaviors:
                plays = not self._behavior_names or is_named(name, self._behavior_names)
                self._seats[name] = self._seat_by_id[kind_in(self.scene, name)] if plays else None
        for name, batch in report.endings.items():
            seats = self._seats[name] or {}
            for row, seat in enumerate(map(seats.get, batch.ids)):
                # Any other ending is that of an episode with no decision in it, which no transition can hold.
                if seat is not None and seat not in self._free:
                    readings = [sensor[row] for sensor in batch.observations]
                    self._endings[seat] = Ending(batch.rewards[row], bool(batch.interrupted[row]), readings)
                    self._free.add(seat)
        batches = {name: batch for name, batch in report.decisions.items() if self._seats[name] is not None}
        if not batches:
            return False
        ids = {name: batch.ids for name, batch in batches.items()}
        self._batches = batches
        if ids != self._ids or self._unseated:
            self._place()
            self._ids = ids
        if self.acting is None:
            self._starters, self._free = self._free, set()
            return True
        self._starters = {seat for seat in self._free if self.acting[seat]}
        self._free -= self._starters
        return bool(self.acting.any())

    def _place(self) -> None:
        """Work out the seat of each row of the decisions, and the row of each seat."""
        seats = self._look_up()
        if any(_NONE in own for own in seats.values()):
            self._seat_newcomers(seats)
            seats = self._look_up()
        self._unseated = {name for name, own in seats.items() if _NONE in own}
        self._action_rows = {name: self._own_rows.take(own) for name, own in seats.items()}
        self._is_seated = {name: np.array(seats[name])[:, None] != _NONE for name in self._unseated}
        self._rows = self._rows_of(seats.values())
        n_acting = np.count_nonzero(self._rows != _NONE)
        if n_acting < sum(len(own) - own.count(_NONE) for own in seats.values()):
            raise UnityError("An agent asked for two decisions at once. Give each agent one Decision Requester.")
        self.acting = None if n_acting == len(self.agents) else self._rows != _NONE
        self._names_of = {
            behavior: [name for name in seats if self.scene.behaviors[name] == behavior] for behavior in self._seats_of
        }
        self._rows_by_behavior = dict.fromkeys(self._seats_of, self._rows)
        if len(self._seats_of) > 1 or self._unseated:
            for behavior, own in self._seats_of.items():
                self._rows_by_behavior[behavior] = self._rows_of(seats[name] for name in self._names_of[behavior])[own]

    def _look_up(self) -> dict[str, list[int]]:
        seats: dict[str, list[int]] = {}
        for name, batch in self._batches.items():
            find = (self._seats[name] or {}).get
            seats[name] = [find(agent_id, _NONE) for agent_id in batch.ids]
        return seats

    def _rows_of(self, seats: Iterable[list[int]]) -> np.ndarray:
        """The seats of some batches' rows -> each seat's row in those batches laid end to end."""
        in_order = [seat for own in seats for seat in own]
        rows = np.full(len(self.agents) + 1, _NONE)
        rows[in_order] = np.arange(len(in_order))
        return rows[:-1]

    def _seat_newcomers(self, seats: dict[str, list[int]]) -> None:
        """An agent gets a new id whenever it is switched on, so a newcomer is often one that has been here before."""
        newcomers = sorted(
            Agent(name, int(self._batches[name].groups[row]), self._batches[name].ids[row])
            for name, own in seats.items()
            for row, seat in enumerate(own)
            if seat == _NONE
        )
        vacant = self._free.difference(*seats.values())
        # Unity counts ids upwards, so new ones take over in the order of the old. Matches in play come last.
        queues: dict[str | Kind, deque[int]] = defaultdict(deque)
        for seat in sorted(vacant, key=lambda seat: (self._is_in_play(seat), *self._age(seat))):
            queues[self.agents[seat].behavior_name].append(seat)
            queues[self.kinds[seat]].append(seat)
        has_groups = self.match_size > 1 and any(agent.group for agent in newcomers)
        homes = {agent.group: seat for seat, agent in enumerate(self.agents) if agent.group} if has_groups else {}
        guessed = set()
        for agent in newcomers:
            kind = kind_in(self.scene, agent.behavior_name)
            if agent.group in homes:
                own = [seat for seat in self._match_of(homes[agent.group]) if self.kinds[seat] == kind]
                named = [seat for seat in own if self.agents[seat].behavior_name == agent.behavior_name]
                choices: list[Iterable[int]] = [named, own]
            else:
                choices = [_emptying(queues[agent.behavior_name]), _emptying(queues[kind])]
                if agent.group and has_groups:  # A new group needs a match in which its team has nobody.
                    choices = [(seat for seat in own if vacant.issuperset(self._team_of(seat))) for own in choices]
            seat = next((seat for own in choices for seat in own if seat in vacant), _NONE)
            if seat == _NONE:
                self._warn_of(agent)
                continue
            vacant.remove(seat)
            if agent.group not in homes:
                guessed.add(seat // self.match_size)
            if agent.group and has_groups:
                homes[agent.group] = seat
            self._seat_by_id[kind].pop(self.agents[seat].id, None)
            self._seat_by_id[kind][agent.id], self.agents[seat] = seat, agent
        if self._is_listed and len(guessed) > 1:
            raise UnityError(
                "The agents of several matches got new ids at once, so `matches` no longer says who belongs together. "
                "Restart agents with EndEpisode(), which keeps their ids, or put each match's agents in a group."
            )

    def _match_of(self, seat: int) -> range:
        first = seat - seat % self.match_size
        return range(first, first + self.match_size)

    def _team_of(self, seat: int) -> list[int]:
        return [other for other in self._match_of(seat) if self.kinds[other].team == self.kinds[seat].team]

    def _is_in_play(self, seat: int) -> bool:
        return not self._free.issuperset(self._match_of(seat))

    def _age(self, seat: int) -> tuple[int, ...]:
        agent = self.agents[seat]
        if self.match_size == 1:  # Spare seats first, since an evaluation waits for an episode from every env.
            return agent.id, seat
        return agent.id == NOBODY, agent.group, agent.id, seat

    def _warn_of(self, agent: Agent) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The scene has more agents of {agent.behavior_name} than it had at the start. They stay idle until "
                "others leave. To train them all, set max_agents to the most that there can be at once.",
                stacklevel=1,
            )

    def _by_seat(self, arrays: Sequence[np.ndarray], rows: np.ndarray) -> np.ndarray:
        """Some batches' values -> a new array with a row for each seat, of zeros where nobody asks."""
        if self.acting is not None:
            arrays = [*arrays, np.zeros_like(arrays[0][:1])]
        return (arrays[0] if len(arrays) == 1 else np.concatenate(arrays)).take(rows, 0)

    def readings(self, behavior: Behavior) -> list[np.ndarray]:
        """What the agents with these sensors observe: a new array for each sensor."""
        rows = self._rows_by_behavior[behavior]
        if batches := [self._batches[name].observations for name in self._names_of[behavior]]:
            return [self._by_seat(sensor, rows) for sensor in zip(*batches, strict=True)]
        return [np.zeros((len(rows), *shape), np.float32) for shape in behavior.sensor_shapes]

    def forbidden(self, behavior: Behavior) -> np.ndarray:
        """(seats, options): True where the scene rules out an option of the agents with these actuators."""
        rows, n_options = self._rows_by_behavior[behavior], sum(behavior.branches)
        masks = [
            np.zeros((len(batch.ids), n_options), bool) if batch.forbidden is None else batch.forbidden
            for batch in map(self._batches.__getitem__, self._names_of[behavior])
        ]
        return self._by_seat(masks, rows) if masks else np.zeros((len(rows), n_options), bool)

    def finish_step(self) -> tuple[np.ndarray, dict[int, Ending]]:
        """Return the step's rewards and endings, by seat.

        As Unity's trainer does, it drops what an agent earns before an episode's first decision. No action caused that.
        """
        endings, self._endings = self._endings, {}
        rewards = self._by_seat([batch.rewards for batch in self._batches.values()], self._rows)
        for seat in self._starters:
            rewards[seat] = 0
        for seat, ending in endings.items():
            rewards[seat] = ending.reward
        return rewards, endings

    def by_name(self, actions: dict[Behavior, np.ndarray]) -> Actions:
        """A row for each seat -> each behaviour's rows, in the order of its decisions."""
        rows = {}
        for name, own_rows in self._action_rows.items():
            if (own := actions.get(self.scene.behaviors[name])) is not None:
                rows[name] = own.take(own_rows, 0)
                if name in self._unseated:
                    rows[name] = np.where(self._is_seated[name], rows[name], self.scene.idle(name))
        return rows

    def count(self, behavior: Behavior) -> int:
        """The number of seats for agents with these sensors and actuators."""
        return len(self._seats_of[behavior])


def _emptying(queue: deque[int]) -> Iterator[int]:
    """Each seat is offered once, so that seating many newcomers takes time in proportion."""
    while queue:
        yield queue.popleft()
