"""The values that the critics estimate: whose rewards each sums, whose actions it steers, and who inherits it."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from sb3_arena.common.checks import check_choice
from sb3_arena.common.roster import Roster

CriticKind = Literal["central", "per_agent", "local"]
KINDS: tuple[CriticKind, ...] = "central", "per_agent", "local"
#: One kind for all, or one for each team by its name. A team that is left out has a central one.
CriticKinds = CriticKind | Mapping[str, CriticKind]


def teams_by_critic(critic: CriticKinds, roster: Roster) -> dict[CriticKind, list[tuple[int, ...]]]:
    """The teams that have each kind of critic, for the kinds in use."""
    kinds = critic if isinstance(critic, Mapping) else dict.fromkeys(roster.teams, critic)
    for team, kind in kinds.items():
        check_choice("team in critic", team, roster.teams)
        check_choice("critic", kind, KINDS)
    teams = {kind: [own for team, own in roster.teams.items() if kinds.get(team, "central") == kind] for kind in KINDS}
    return {kind: own for kind, own in teams.items() if own}


class Credit:
    """There is a value for each agent, except that a team with `team_reward` and a central critic has just one.

    :param roster: the agents and their teams.
    :param critic: the kinds of critic.
    :param team_reward: a value sums the rewards of its whole team.
    """

    def __init__(self, roster: Roster, critic: CriticKinds, team_reward: bool) -> None:
        #: For each kind of critic, the agents that own each of its values.
        self.owners: dict[CriticKind, list[tuple[int, ...]]] = {
            kind: teams if kind == "central" and team_reward else [(i,) for i in sorted(i for t in teams for i in t)]
            for kind, teams in teams_by_critic(critic, roster).items()
        }
        agents = np.arange(len(roster))
        self._owns = np.array([np.isin(agents, own) for owners in self.owners.values() for own in owners]).T
        in_team = np.array([np.isin(agents, members) for members in roster.teams.values()]).T
        is_on_side = in_team @ in_team.T @ self._owns
        self._earns = (is_on_side if team_reward else self._owns).astype(np.float32)
        self._are_allied = (self._owns.T @ is_on_side).astype(np.float32)

    def rewards(self, agent_rewards: np.ndarray) -> np.ndarray:
        """(n, agents) -> (n, values)"""
        return agent_rewards @ self._earns

    def of_any_owner(self, flags: np.ndarray) -> np.ndarray:
        """(n, agents) -> (n, values)"""
        return flags @ self._owns

    def lives_on(self, in_play: np.ndarray) -> np.ndarray:
        """(n, agents) -> (n, values): whether someone of the value's team is still in play."""
        return in_play @ self._owns @ self._are_allied > 0

    def inherited(self, q_values: np.ndarray, in_play: np.ndarray | None) -> np.ndarray:
        """(critics, n, values), in which an absent agent's value is the mean of those of its teammates in play.

        Critics learn nothing about absent agents, so their own estimates would be guesses.
        """
        if in_play is None:
            return q_values
        is_known = in_play @ self._owns
        mean = (q_values * is_known) @ self._are_allied / np.maximum(is_known @ self._are_allied, 1)
        return np.where(is_known, q_values, mean)
