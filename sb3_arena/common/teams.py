"""Who plays with whom, and who plays alike, from the agents' names or from what a user says."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from sb3_arena.common.checks import unknown_name

#: What stands before a name in the key of that team's or agent's score.
TEAM, AGENT = "team/", "agent/"

Groups = dict[str, tuple[int, ...]]
#: Each team's members, by their own names or by the name of their kind.
Teams = Mapping[str, Hashable | Iterable[Hashable]]


def kind_of(name: Hashable) -> str:
    """A name without its number: "adversary_2" is an "adversary". One that is only a number is an "agent"."""
    return re.sub(r"[\W_]*\d+$", "", str(name)) or "agent"


def grouped(labels: Iterable[str]) -> Groups:
    """The positions at which each label stands."""
    groups: dict[str, list[int]] = {}
    for index, label in enumerate(labels):
        groups.setdefault(label, []).append(index)
    return {label: tuple(indices) for label, indices in groups.items()}


def teams_by_name(names: Sequence[Hashable]) -> Groups:
    """Each kind is a team. PettingZoo calls rivals of one kind "player", so each of those is on its own."""
    return grouped(str(name) if kind_of(name) == "player" else kind_of(name) for name in names)


def given_teams(names: Sequence[Hashable], teams: Teams) -> Groups:
    """Check that `teams` places each agent once, and return the members' positions."""
    if not isinstance(teams, Mapping):
        raise ValueError(f"teams must map each team's name to its agents, as in {{'red': [{names[0]!r}]}}.")
    known = {**grouped(map(kind_of, names)), **grouped(map(str, names))}
    groups = {}
    for team, members in teams.items():
        listed: Any = members if isinstance(members, Iterable) and not isinstance(members, str) else [members]
        for member in listed:
            if str(member) not in known:
                raise unknown_name("agent in teams", str(member), known)
        groups[str(team)] = tuple(sorted({index for member in listed for index in known[str(member)]}))
    placed = [index for members in groups.values() for index in members]
    if misplaced := [name for index, name in enumerate(names) if placed.count(index) != 1]:
        raise ValueError(f"teams must put each agent in exactly one team, and does not do so for {misplaced}.")
    return {team: members for team, members in groups.items() if members}


def roles_of(names: Sequence[Hashable], teams: Groups, forms: Sequence[Any]) -> Groups:
    """Agents have one role if they have one kind, one team and equal `forms`, which are their spaces."""
    team_of = {index: team for team, members in teams.items() for index in members}
    seen: list[tuple[str, str, Any]] = []
    numbers = []
    for index, name in enumerate(names):
        if (role := (kind_of(name), team_of[index], forms[index])) not in seen:
            seen.append(role)
        numbers.append(seen.index(role))
    kinds = [kind for kind, _, _ in seen]
    # A kind that splits into several roles lends each the name of its first agent.
    labels = [kind if kinds.count(kind) == 1 else str(names[numbers.index(n)]) for n, kind in enumerate(kinds)]
    return grouped(labels[number] for number in numbers)
