"""The networks of all agents. Those of one shape run side by side, as copies in one `Mlp`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_arena.maddpg.credit import CriticKind
from sb3_arena.maddpg.losses import own_action_only
from sb3_arena.maddpg.sharing import Networks, Sharing
from sb3_arena.networks.layers import Function, in_numpy
from sb3_arena.networks.mlp import Mlp

_ALL_SHARE = Sharing(1)


def _extract(extractors: nn.ModuleList, observations: th.Tensor, sharing: Sharing = _ALL_SHARE) -> th.Tensor:
    """(n, agents, *shape) -> (n, agents, features), by one extractor for each network, if there are any."""
    if len(extractors) == 0:
        return observations
    inputs = sharing.by_network(observations).reshape(len(extractors), -1, *observations.shape[2:])
    features = th.stack([extractor(inputs[index]) for index, extractor in enumerate(extractors)])
    return sharing.by_agent(features, observations.shape[0])


class ChannelsFirst(nn.Module):
    """Hands a features extractor images as torch's convolutions read them.

    :param extractor: reads (n, channels, height, width).
    """

    def __init__(self, extractor: nn.Module) -> None:
        super().__init__()
        self.extractor = extractor

    def forward(self, images: th.Tensor) -> th.Tensor:
        return self.extractor(images.permute(0, 3, 1, 2))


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

    :param sizes: of one agent's features, each hidden layer, and one agent's outputs.
    :param activation_fn: the class of the activation.
    :param n_networks: 1 if all agents share the network, or their number; or the agents that each network plays.
    :param extractors: a features extractor for each network, or none.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation_fn: type[nn.Module],
        n_networks: Networks,
        extractors: Sequence[nn.Module],
    ) -> None:
        super().__init__()
        self.sharing = Sharing(n_networks)
        self.n_networks = self.sharing.n_networks
        self.extractors = nn.ModuleList(extractors)
        self.mu = Mlp(sizes, activation_fn, self.n_networks if self.n_networks > 1 else None)
        _start_near_zero(self.mu[-1])

    def forward(self, observations: th.Tensor) -> th.Tensor:
        """(n, agents, *shape) -> (n, agents, outputs): continuous values before tanh, and then logits."""
        return self._outputs(self.mu, _extract(self.extractors, observations, self.sharing))

    def in_numpy(self) -> Function | None:
        """`forward` for arrays, unless there are features extractors."""
        return None if self.extractors else partial(self._outputs, in_numpy(self.mu))

    def _outputs(self, mu: Callable[..., Any], features: Any) -> Any:
        return self.sharing.by_agent(mu(self.sharing.by_network(features)), features.shape[0])


class Critic(nn.Module):
    """Q_i(x, a_1, ..., a_N), estimated `n_critics` times over by independent networks.

    :param sizes: of the features that one network reads, each hidden layer, and its outputs.
    :param activation_fn: the class of the activation.
    :param kind: "central" and "per_agent" networks read all agents, and a "local" one reads one agent at a time.
    :param n_networks: how many networks make up one estimate: 1, or one for each agent; or the agents of each.
    :param n_critics: how many estimates there are.
    :param n_actions: how many action values one network reads.
    :param action_layer: the layer, counted from 0, at which they come in.
    :param layer_norm: standardise each hidden layer before its activation.
    :param extractors: one features extractor, which reads each agent's observation in turn, or none.
    :param owners: the agents whose actions each value steers. By default each agent has a value, or all have one.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation_fn: type[nn.Module],
        kind: CriticKind,
        n_networks: Networks,
        n_critics: int,
        n_actions: int,
        action_layer: int,
        layer_norm: bool,
        extractors: Sequence[nn.Module],
        owners: Sequence[Sequence[int]] | None = None,
    ) -> None:
        super().__init__()
        self.kind, self.n_critics, self.n_outputs, self.owners = kind, n_critics, sizes[-1], owners
        self.sharing = Sharing(n_networks)
        self.n_networks = self.sharing.n_networks
        self.extractors = nn.ModuleList(extractors)
        self.q = Mlp(sizes, activation_fn, n_critics * self.n_networks, layer_norm, joining=(action_layer, n_actions))
        _start_near_zero(self.q[-1])
        # Scaled by their own number, or a few actions would be lost among the many other inputs.
        action_weights = self.q.linear_layers()[action_layer].weight[..., -n_actions:]
        nn.init.uniform_(action_weights, -(n_actions**-0.5), n_actions**-0.5)

    def forward(self, observations: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """(n, agents, *shape) and (n, agents, action values) -> Q-values (critics, n, values).

        With a leading axis, `actions` gives each "per_agent" network a joint action of its own.
        """
        return self._q_values(self.q, _extract(self.extractors, observations), actions)

    def in_numpy(self) -> Function | None:
        """`forward` for arrays, unless there are features extractors."""
        return None if self.extractors else partial(self._q_values, in_numpy(self.q))

    def _q_values(self, q: Callable[..., Any], features: Any, actions: Any) -> Any:
        n, sharing = features.shape[0], self.sharing
        if self.kind == "local":
            features, actions = sharing.by_network(features), sharing.by_network(actions)
        else:
            features, actions = features.reshape(n, -1), actions.reshape(*actions.shape[:-2], -1)
        q_values = q(self._for_each_critic(features), self._for_each_critic(actions))
        if self.kind == "central":
            return q_values
        # With the critics on the last axis, each network's rows are as `by_agent` takes them.
        by_agent = sharing.by_agent(q_values.reshape(self.n_critics, -1).T, n)
        return by_agent.reshape(-1, self.n_critics).T.reshape(self.n_critics, n, -1)

    def _for_each_critic(self, inputs: Any) -> Any:
        """Repeat inputs that differ from agent to agent. The copies of `q` run by critic, and then by agent."""
        return inputs[list(range(self.n_networks)) * self.n_critics] if inputs.ndim == 3 else inputs

    def through_own_actions(self, observations: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """The same Q-values as `forward`, but each has a gradient through its own agents' actions only."""
        n_agents, n_values = actions.shape[1], self.n_outputs if self.kind == "central" else self.n_networks
        owners = self.owners or np.arange(n_agents).reshape(n_values, -1).tolist()
        if self.kind == "local" or len(owners[0]) == n_agents:  # There is no other action to read.
            return self(observations, actions)
        owns = th.tensor([[agent in own for agent in range(n_agents)] for own in owners], device=actions.device)
        if self.kind == "per_agent":
            return self(observations, own_action_only(actions, owns))
        # One pass forwards serves all the values. Each then has its own pass back, for its slope in each action.
        trial = actions.detach().requires_grad_()
        q_values = self(observations, trial)
        slopes = th.zeros_like(trial)
        for own, selector in zip(owns, th.eye(n_values, device=actions.device) / self.n_critics, strict=True):
            slope = th.autograd.grad(q_values, trial, selector.expand_as(q_values), retain_graph=True)[0]
            slopes.addcmul_(slope, own[:, None])
        return q_values.detach() + (slopes * (actions - actions.detach())).sum(2) @ owns.T.float()


class TeamCritics(nn.ModuleList):
    """A `Critic` for each kind that some team has. Their values stand side by side."""

    def forward(self, observations: th.Tensor, actions: th.Tensor) -> th.Tensor:
        return th.cat([critic(observations, actions) for critic in self], 2)

    def in_numpy(self) -> Function:
        """`forward` for arrays."""
        critics = [in_numpy(critic) for critic in self]
        return lambda *inputs: np.concatenate([critic(*inputs) for critic in critics], 2)

    def through_own_actions(self, observations: th.Tensor, actions: th.Tensor) -> th.Tensor:
        """As a `Critic`'s."""
        critics: list[Any] = list(self)
        return th.cat([critic.through_own_actions(observations, actions) for critic in critics], 2)
