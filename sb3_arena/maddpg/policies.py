"""The agents' actors, their critics, and a slowly following copy of each."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_arena.common.checks import check_choice, check_count, check_finite, check_flag
from sb3_arena.common.encoding import saved_as
from sb3_arena.common.features import as_batch
from sb3_arena.common.multi_agent import joint_shapes
from sb3_arena.common.normalizer import Normalizer
from sb3_arena.maddpg.networks import Array, Network, library
from sb3_arena.networks.layers import in_pieces
from sb3_arena.networks.policies import ArenaPolicy


@saved_as("maddpg.MlpPolicy")
class MlpPolicy(ArenaPolicy):
    """An actor reads its own agent's observation alone. A critic, unless local, reads all observations and actions.

    `MADDPG` supplies the first five arguments, and `policy_kwargs` the rest.

    :param net_arch: the hidden layers of both networks, or `dict(pi=[...], qf=[...])` for actor and critic.
    :param action_layer: the critic's layer, counted from 0, at which the joint action comes in.
    :param normalize_observations: standardise each input by the running mean and deviation seen in training.
    """

    action_space: spaces.Box

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        shared_actor: bool = False,
        critic_kind: str = "central",
        team_reward: bool = False,
        net_arch: Sequence[int] | Mapping[str, Sequence[int]] = (128, 128),
        activation_fn: type[nn.Module] = nn.ReLU,
        action_layer: int = 1,
        normalize_observations: bool = True,
    ) -> None:
        super().__init__(observation_space, action_space, squash_output=True)
        self.n_agents, observation_size, self.action_size = joint_shapes(observation_space, action_space)
        actor_sizes, critic_sizes = _hidden_sizes(net_arch)
        check_count("action_layer", action_layer, least=0)
        if action_layer >= max(len(critic_sizes), 1):
            raise ValueError(
                f"action_layer={action_layer} leaves no hidden layer after the actions in a critic of {critic_sizes}, "
                "so the best action could not depend on the observation. Add a layer or lower action_layer."
            )
        check_flag("normalize_observations", normalize_observations)
        self.shared_actor, self.critic_kind, self.team_reward = shared_actor, critic_kind, team_reward
        self.net_arch, self.activation_fn = net_arch, activation_fn
        self.action_layer, self.normalize_observations = action_layer, normalize_observations

        n_actors = 1 if shared_actor else self.n_agents
        n_critics = {"central": 1, "per_agent": self.n_agents, "local": n_actors}[critic_kind]
        n_seen = 1 if critic_kind == "local" else self.n_agents
        n_outputs = self.n_agents if critic_kind == "central" and not team_reward else 1
        # Agents that share an actor must share its statistics, or one observation would mean two things.
        self.n_inputs = n_actors * observation_size
        self.normalizer = Normalizer(self.n_inputs) if normalize_observations else None
        self.actor = Network([observation_size, *actor_sizes, self.action_size], activation_fn, n_actors)
        critic_sizes = [n_seen * observation_size, *critic_sizes, n_outputs]
        self.critic = Network(critic_sizes, activation_fn, n_critics, n_seen * self.action_size, action_layer)
        self.actor_target, self.critic_target = deepcopy(self.actor), deepcopy(self.critic)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = (
            "observation_space action_space shared_actor critic_kind team_reward "
            "net_arch activation_fn action_layer normalize_observations"
        )
        return {name: getattr(self, name) for name in names.split()}

    def features(self, observations: np.ndarray, learn: bool = False) -> Array:
        """n observations -> (n, agents, values) on the networks' device. `learn` shows them to the normaliser first."""
        rows = observations.reshape(-1, self.n_inputs)
        rows = rows.astype(np.float32) if rows.dtype == np.float16 else rows  # Numba has no half precision.
        if self.normalizer is not None and learn:
            self.normalizer.update(rows)
        rows = rows.astype(np.float32) if self.normalizer is None else self.normalizer.standardize(rows)
        return self.on_device(rows.reshape(len(observations), self.n_agents, -1))

    def on_device(self, array: np.ndarray) -> Array:
        weights = self.actor.weights
        return array if weights.is_cpu else th.as_tensor(array, device=weights.device)

    def by_actor(self, values: Array) -> Array:
        """(n, agents, size) -> (actors, rows, size)."""
        return values.reshape(1, -1, values.shape[-1]) if self.shared_actor else values.swapaxes(0, 1)

    def by_match(self, values: Array) -> Array:
        """Undo `by_actor`."""
        return values.reshape(-1, self.n_agents, values.shape[-1]) if self.shared_actor else values.swapaxes(0, 1)

    def by_critic(self, values: Array) -> Array:
        """(n, agents, size) -> what critics read: unless they are local, a row a match, in a fixed order."""
        return self.by_actor(values) if self.critic_kind == "local" else values.reshape(1, len(values), -1)

    def act(self, features: Array, target: bool = False) -> Array:
        """(n, agents, values) -> actions (n, agents, values) in [-1, 1]."""
        outputs = (self.actor_target if target else self.actor).forward(self.by_actor(features))
        return self.by_match(library(outputs).tanh(outputs))

    def scaled_actions(self, observations: np.ndarray, learn: bool = False) -> np.ndarray:
        """`act`, from and to the host."""
        actions = self.act(self.features(observations, learn))
        actions = actions if isinstance(actions, np.ndarray) else actions.numpy(force=True)
        check_finite("the actor's actions", actions, "Check the observations, or lower learning_rate")
        return actions

    def to_env(self, actions: Array) -> Array:
        """(n, agents, values) in [-1, 1] -> n of the env's actions."""
        low: Array = self.action_space.low
        high: Array = self.action_space.high
        if not isinstance(actions, np.ndarray):
            low, high = th.tensor(low, device=actions.device), th.tensor(high, device=actions.device)
        return (low + (actions.reshape(-1, *low.shape) + 1) * (high - low) / 2).clip(low, high)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        """Observations -> actions, wholly in torch, for export."""
        rows = observations.reshape(-1, self.n_inputs)
        rows = rows.float() if self.normalizer is None else self.normalizer(rows)
        return self.to_env(self.act(rows.reshape(-1, self.n_agents, self.actor.sizes[0])))

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        return self(observation)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As with SB3's DDPG, there is no noise outside training, whatever `deterministic` is."""
        observations, was_batch = as_batch(observation, self.observation_space)
        actions = self.to_env(in_pieces(self.scaled_actions, observations))
        return (actions if was_batch else actions[0]), state


def _hidden_sizes(net_arch: Any) -> tuple[list[int], list[int]]:
    by_network = net_arch if isinstance(net_arch, Mapping) else {"pi": net_arch, "qf": net_arch}
    for name, sizes in by_network.items():
        check_choice("net_arch entry", name, ["pi", "qf"])
        if not isinstance(sizes, list | tuple):
            raise ValueError(f"net_arch must list layer sizes, such as [128, 128], not {sizes!r}.")
        for size in sizes:
            check_count("Each size in net_arch", size)
    return list(by_network.get("pi", (128, 128))), list(by_network.get("qf", (128, 128)))
