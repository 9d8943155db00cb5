"""From a scene's agents to equal matches. Unity does not say who plays with whom, so groups and ids have to tell."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain, groupby
from typing import Literal, NamedTuple

from sb3_arena.envs.unity.census import Agent
from sb3_arena.envs.unity.scene import team_number

#: The id in a seat that nobody has had.
NOBODY = -1

MatchSize = int | Literal["auto"]


class Lineup(NamedTuple):
    """Who starts in each seat. A seat is one agent's place in one match, and a match's seats are consecutive."""

    agents: list[Agent]
    match_size: int


def line_up(agents: Sequence[Agent], match_size: MatchSize, max_agents: Mapping[str, int]) -> Lineup:
    """Deal each behaviour's agents out to the matches, in the order of their groups and ids.

    :param agents: in that order.
    :param match_size: "auto" takes a match for each group, or else the smallest matches that are all alike.
    :param max_agents: by behaviour, how many seats to make if it has fewer agents now.
    """
    by_name = {name: list(members) for name, members in groupby(agents, lambda agent: agent.behavior_name)}
    by_name = {name: by_name[name] for name in sorted(by_name, key=lambda name: (team_number(name), name))}
    counts = {name: max(len(members), max_agents.get(name, 0)) for name, members in by_name.items()}
    if match_size == 1:
        return Lineup([*chain.from_iterable(_filled(by_name[name], name, counts[name]) for name in by_name)], 1)
    groups = _groups_by_team(agents)
    if match_size == "auto":
        n_matches = math.gcd(*(len(groups[team_number(name)]) or counts[name] for name in by_name))
    else:
        n_matches = max(round(sum(counts.values()) / match_size), 1)
    matches: list[list[Agent]] = [[] for _ in range(n_matches)]
    for name, members in by_name.items():
        if len(own := groups[team_number(name)]) == n_matches:
            shares = [[agent for agent in members if agent.group == group] for group in own]
            size = max(*map(len, shares), math.ceil(counts[name] / n_matches))
        else:
            size = math.ceil(counts[name] / n_matches)
            shares = [members[match * size : (match + 1) * size] for match in range(n_matches)]
            if match_size != "auto" and counts[name] % n_matches:
                raise _unequal(counts, match_size)
        for match, share in zip(matches, shares, strict=True):
            match += _filled(share, name, size)
    if match_size not in ("auto", len(matches[0])):
        raise _unequal(counts, match_size)
    return Lineup([*chain.from_iterable(matches)], len(matches[0]))


def line_up_as_listed(agents: Sequence[Agent], matches: Sequence[Sequence[int]]) -> Lineup:
    """Seat `agents` as the user's lists of ids say."""
    by_id = {agent.id: agent for agent in agents}
    listed = [*chain.from_iterable(matches)]
    if sorted(listed) != sorted(agent.id for agent in agents) or len(by_id) < len(agents):
        known = {name: [agent.id for agent in own] for name, own in groupby(agents, lambda agent: agent.behavior_name)}
        raise ValueError(f"matches must name each of the scene's agents once. Their ids are {known}.")
    return Lineup([by_id[agent_id] for agent_id in listed], len(matches[0]))


def _groups_by_team(agents: Sequence[Agent]) -> dict[int, list[int]]:
    """Each team's groups in order, or none if it has an agent that is in no group."""
    groups: dict[int, set[int]] = {}
    for agent in agents:
        groups.setdefault(team_number(agent.behavior_name), set()).add(agent.group)
    return {team: [] if 0 in own else sorted(own) for team, own in groups.items()}


def _filled(agents: list[Agent], behavior_name: str, size: int) -> list[Agent]:
    return agents + [Agent(behavior_name, 0, NOBODY)] * (size - len(agents))


def _unequal(counts: Mapping[str, int], match_size: MatchSize) -> ValueError:
    return ValueError(
        f"The scene's agents, {counts}, do not make up equal matches of {match_size}. Change agents_per_match, "
        "list each match's ids in `matches`, or make room for agents that join later with max_agents."
    )
