"""Who is in a scene. Unity tells only who asks for a decision, so we watch it for a while before training."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from sb3_arena.common.checks import unknown_name
from sb3_arena.envs.unity.errors import UnityError
from sb3_arena.envs.unity.scene import Behavior, Report, Scene, base_name, team_number

# A named behaviour that has not reported after this many messages is taken for a misspelling.
_MAX_REPORTS_TO_APPEAR = 100


class Agent(NamedTuple):
    """Sorts so that the agents of a behaviour, and within it those of a group, are neighbours."""

    behavior_name: str
    group: int
    id: int


class Kind(NamedTuple):
    """Agents of one kind can take each other's seats. One may change its behaviour's name and keep its kind."""

    team: int
    behavior: Behavior


def kind_in(scene: Scene, behavior_name: str) -> Kind:
    return Kind(team_number(behavior_name), scene.behaviors[behavior_name])


def is_named(behavior_name: str, names: Collection[str]) -> bool:
    return behavior_name in names or base_name(behavior_name) in names


class Census:
    """Leaves the agents idle and notes who asks for decisions. The scene must have been sent a reset.

    :param scene: the scene to watch.
    :param n_steps: how many reports with decisions to read after the first.
    :param awaited: behaviours that must appear, however long that takes.
    :param awaited_ids: agents that must appear.
    """

    def __init__(self, scene: Scene, n_steps: int, awaited: Collection[str], awaited_ids: Collection[int]) -> None:
        self._scene = scene
        #: Without their observations.
        self._reports: list[Report] = []
        #: For each camera, whether it has shown nothing but flat colour so far.
        self._is_blank: dict[tuple[str, int], bool] = {}
        known: set[str] = set()
        unseen_ids, n_decisions = set(awaited_ids), 0
        for _ in range(n_steps + _MAX_REPORTS_TO_APPEAR):
            if self._reports:
                scene.send_actions({})
            self.last_report = report = scene.receive()
            self._note(report)
            n_decisions += bool(report.decisions)
            unseen_ids.difference_update(*(batch.ids for batch in report.decisions.values()))
            known.update(report.decisions, map(base_name, report.decisions))
            if n_decisions > n_steps and known.issuperset(awaited) and not unseen_ids:
                break
        if not n_decisions:
            raise UnityError("No agent in the scene asks for a decision. Give the agents a Decision Requester.")
        for name in set(awaited) - known:
            raise unknown_name("behavior_name", name, known)

    def _note(self, report: Report) -> None:
        decisions, endings = ({name: x._replace(observations=[]) for name, x in part.items()} for part in report)
        self._reports.append(Report(decisions, endings))
        for name, batch in report.decisions.items():
            for sensor in self._scene.cameras.get(name, ()):
                pictures = batch.observations[sensor]
                is_flat = bool((pictures == pictures[..., :1, :1]).all())
                self._is_blank[name, sensor] = is_flat and self._is_blank.get((name, sensor), True)

    def has_blank_camera(self, names: Collection[str]) -> bool:
        """Whether one of these behaviours has a camera whose every picture was of one colour."""
        return any(is_blank for (name, _), is_blank in self._is_blank.items() if name in names)

    def agents(self, names: Sequence[str]) -> list[Agent]:
        """The agents of these behaviours: for each kind, those that were there when it had the most."""
        lasting, aliases = self._lasting_ids(), self._aliases(names)
        present: dict[Kind, dict[int, Agent]] = defaultdict(dict)
        most: dict[Kind, list[Agent]] = defaultdict(list)
        for decisions, endings in self._reports:
            for name in endings.keys() & names:
                for agent_id in set(endings[name].ids) - lasting:
                    present[kind_in(self._scene, name)].pop(agent_id, None)
            for name in decisions.keys() & names:
                agents = present[kind_in(self._scene, name)]
                for agent_id, group in zip(decisions[name].ids, decisions[name].groups, strict=True):
                    agents.setdefault(agent_id, Agent(aliases[name], int(group), agent_id))
            most.update((kind, list(now.values())) for kind, now in present.items() if len(now) > len(most[kind]))
        return sorted(agent for agents in most.values() for agent in agents)

    def _aliases(self, names: Sequence[str]) -> dict[str, str]:
        """Behaviours of one kind between which agents move count as one, the first by name."""
        ids: dict[str, set[int]] = {name: set() for name in names}
        for decisions, _ in self._reports:
            for name in decisions.keys() & names:
                ids[name].update(decisions[name].ids)
        kinds = {name: kind_in(self._scene, name) for name in names}
        return {
            name: min([name, *(other for other in names if kinds[other] == kinds[name] and ids[other] & ids[name])])
            for name in names
        }

    def _lasting_ids(self) -> set[int]:
        """Those that played on after an ending. They need their seats between episodes too."""
        ended: set[int] = set()
        lasting: set[int] = set()
        for decisions, endings in self._reports:
            ended.update(*(batch.ids for batch in endings.values()))
            lasting.update(*(ended.intersection(batch.ids) for batch in decisions.values()))
        return lasting
