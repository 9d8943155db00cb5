"""Which agents share a network, and the reshaping that lets all the networks run side by side."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sb3_arena.common.roster import Roster
from sb3_arena.common.teams import Groups

#: The agents that each network serves; or how many networks there are, if they serve equal runs of agents.
Networks = int | Sequence[Sequence[int]]


def actor_agents(roster: Roster, shared: bool) -> Groups:
    """The agents that each actor plays, under the name of their role or, without sharing, of the one agent."""
    return dict(roster.roles) if shared else {str(name): (index,) for index, name in enumerate(roster.names)}


class Sharing:
    """Sorts arrays or tensors of (n, agents, ...) by network, and back.

    :param networks: see `Networks`.
    """

    def __init__(self, networks: Networks) -> None:
        self.n_networks = networks if isinstance(networks, int) else len(networks)
        self._order: list[int] | slice = slice(None)
        self._places: list[int] | None = None
        if not isinstance(networks, int):
            # A network with fewer agents than the others repeats one of them.
            order = np.concatenate([np.resize(agents, max(map(len, networks))) for agents in networks]).tolist()
            if order == list(range(len(order))):
                self._order = slice(len(order))  # The match may have further agents, whom other networks serve.
            else:
                self._order, self._places = order, [order.index(agent) for agent in sorted(set(order))]

    def by_network(self, values: Any) -> Any:
        """(n, agents, ...) -> (networks, rows, size), or (rows, size) for one network."""
        values = values[:, self._order]
        n, n_agents = values.shape[:2]
        if self.n_networks == 1:
            return values.reshape(n * n_agents, -1)
        n_rows = n * (n_agents // self.n_networks)
        return values.reshape(n, self.n_networks, -1).swapaxes(0, 1).reshape(self.n_networks, n_rows, -1)

    def by_agent(self, values: Any, n: int) -> Any:
        """Undo `by_network`, for a batch of `n`."""
        size = values.shape[-1]
        if self.n_networks > 1:
            values = values.reshape(self.n_networks, n, -1).swapaxes(0, 1)
        values = values.reshape(n, -1, size)
        return values if self._places is None else values[:, self._places]
