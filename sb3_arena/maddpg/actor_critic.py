"""The networks of all agents. Those of one shape run side by side, as copies in one `Mlp`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch as th
from gymnasium import spaces
from torch import nn

from sb3_arena.maddpg.losses import own_action_only
from sb3_arena.networks.layers import Function, in_numpy
from sb3_arena.networks.mlp import Mlp

CriticKind = Literal["central", "per_agent", "local"]


def by_network(values: Any, n_networks: int) -> Any:
    """(n, agents, ...) -> (agents, n, size) if each agent has its own network, else (n * agents, size)."""
    n, n_agents = values.shape[:2]
    return values.reshape(n, n_agents, -1).swapaxes(0, 1) if n_networks > 1 else values.reshape(n * n_agents, -1)


def by_agent(values: Any, n_agents: int) -> Any:
    """Undo `by_network`."""
    return values.swapaxes(0, 1) if values.ndim == 3 else values.reshape(-1, n_agents, values.shape[-1])


def _extract(extractors: nn.ModuleList, observations: th.Tensor) -> th.Tensor:
    """(n, agents, *shape) -> (n, agents, features), by one extractor or one for each agent, if there are any."""
    if len(extractors) == 0:
        return observations
    if len(extractors) == 1:
        return by_agent(extractors[0](observations.flatten(0, 1)), observations.shape[1])
    return th.stack([extractor(observations[:, agent]) for agent, extractor in enumerate(extractors)], 1)


class FromRows(nn.Module):
    """Hands a features extractor the parts of a Dict observation, which replay keeps as one row.

    :param extractor: reads a dict of float tensors, with discrete values one-hot, as in SB3.
    :param space: the observation space.
    """

    def __init__(self, extractor: nn.Module, space: spaces.Dict) -> None:
        super().__init__()
        self.extractor, self.sizes = extractor, [spaces.flatdim(part) for part in space.values()]
        self.shapes = {key: part.shape if isinstance(part, spaces.Box) else (-1,) for key, part in space.items()}

    def forward(self, rows: th.Tensor) -> th.Tensor:
        parts = zip(self.shapes.items(), rows.split(self.sizes, 1), strict=True)
        return self.extractor({key: part.reshape(rows.shape[0], *shape) for (key, shape), part in parts})


def _start_near_zero(layer: Any) -> None:
    """As in the DDPG paper, for the last layer, so that the first actions and values say next to nothing."""
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, -3e-3, 3e-3)


class Actor(nn.Module):
    """mu_i(o_i): each agent's action from its own observation alone.

    :param sizes: of one agent's features, each hidden layer, and one agent's action.
    :param activation_fn: the class of the activation.
    :param n_networks: 1 if the agents share the network, else their number.
    :param extractors: a features extractor for each network, or none.
    """

    def __init__(
        self, sizes: Sequence[int], activation_fn: type[nn.Module], n_networks: int, extractors: Sequence[nn.Module]
    ) -> None:
        super().__init__()
        self.n_networks = n_networks
        self.extractors = nn.ModuleList(extractors)
        self.mu = Mlp(sizes, activation_fn, n_networks if n_networks > 1 else None)
        _start_near_zero(self.mu[-1])

    def forward(self, observations: th.Tensor) -> th.Tensor:
        """(n, agents, *shape) -> the outputs before tanh, (n, agents, action values)."""
        return self._outputs(self.mu, _extract(self.extractors, observations))

    def in_numpy(self) -> Function | None:
        """`forward` for arrays, unless there are features extractors."""
        return None if self.extractors else partial(self._outputs, in_numpy(self.mu))

    def _outputs(self, mu: Callable[..., Any], features: Any) -> Any:
        return by_agent(mu(by_network(features, self.n_networks)), features.shape[1])


class Critic(nn.Module):
    """Q_i(x, a_1, ..., a_N), estimated `n_critics` times over by independent networks.

    :param sizes: of the features that one network reads, each hidden layer, and its outputs.
    :param activation_fn: the class of the activation.
    :param kind: "central" and "per_agent" networks read all agents, and a "local" one reads one agent at a time.
    :param n_networks: how many networks make up one estimate: 1, or one for each agent.
    :param n_critics: how many estimates there are.
    :param n_actions: how many action values one network reads.
    :param action_layer: the layer, counted from 0, at which they come in.
    :param layer_norm: standardise each hidden layer before its activation.
    :param extractors: one features extractor, which reads each agent's observation in turn, or none.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation_fn: type[nn.Module],
        kind: CriticKind,
        n_networks: int,
        n_critics: int,
        n_actions: int,
        action_layer: int,
        layer_norm: bool,
        extractors: Sequence[nn.Module],
    ) -> None:
        super().__init__()
        self.kind, self.n_networks, self.n_critics, self.n_outputs = kind, n_networks, n_critics, sizes[-1]
        self.extractors = nn.ModuleList(extractors)
        self.q = Mlp(sizes, activation_fn, n_critics * n_networks, layer_norm, joining=(action_layer, n_actions))
        _start_near_zero(self.q[-1])
        # Scaled by their own number, or a few actions would be lost among the many other inputs.
        action_weights = self.q.linear_layers()[action_layer].weight[..., -n_actions:]
        nn.init.uniform_(action_weights, -(n_actions**-0.5), n_actions**-0.5)

    def forward(self, observations: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """(n, agents, *shape) and (n, agents, action values) -> Q-values (critics, n, agents or 1).

        With a leading axis, `actions` gives each "per_agent" network a joint action of its own.
        """
        return self._q_values(self.q, _extract(self.extractors, observations), actions)

    def in_numpy(self) -> Function | None:
        """`forward` for arrays, unless there are features extractors."""
        return None if self.extractors else partial(self._q_values, in_numpy(self.q))

    def _q_values(self, q: Callable[..., Any], features: Any, actions: Any) -> Any:
        n = features.shape[0]
        if self.kind == "local":
            features, actions = by_network(features, self.n_networks), by_network(actions, self.n_networks)
        else:
            features, actions = features.reshape(n, -1), actions.reshape(*actions.shape[:-2], -1)
        q_values = q(self._for_each_critic(features), self._for_each_critic(actions))
        if self.n_networks > 1:
            return q_values.reshape(self.n_critics, -1, n).mT
        return q_values.reshape(self.n_critics, n, -1) if self.kind == "local" else q_values

    def _for_each_critic(self, inputs: Any) -> Any:
        """Repeat inputs that differ from agent to agent. The copies of `q` run by critic, and then by agent."""
        return inputs[list(range(self.n_networks)) * self.n_critics] if inputs.ndim == 3 else inputs

    def through_own_actions(self, observations: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """The same Q-values as `forward`, but each agent's has a gradient through that agent's action only."""
        if self.kind == "per_agent":
            return self(observations, own_action_only(actions))
        if self.n_outputs == 1:  # A local critic reads no other action, and a team's value is every agent's own.
            return self(observations, actions)
        q_values = self(th.cat([observations] * self.n_outputs), own_action_only(actions).flatten(0, 1))
        return q_values.unflatten(1, (self.n_outputs, -1)).diagonal(dim1=1, dim2=3)
