"""The agents' actors and critics, their slowly following copies, and the way from observations to the env's actions."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import nn

from sb3_arena.common.checks import check_count, check_finite, check_flag, check_number
from sb3_arena.common.encoding import saved_as
from sb3_arena.common.features import as_batch, count_one_hots, flatten
from sb3_arena.common.heads import UNBOUNDED_FROM
from sb3_arena.common.multi_agent import agent_observation_space, joint_shapes
from sb3_arena.common.normalizer import Normalizer
from sb3_arena.common.threads import blas_threads, threads_for, torch_threads
from sb3_arena.maddpg.actions import ActionRange
from sb3_arena.maddpg.actor_critic import Actor, Critic, CriticKind, FromRows
from sb3_arena.networks.layers import has_hooks, in_numpy, in_pieces
from sb3_arena.networks.mlp import Mlp, NetArch, StackedLinear, hidden_sizes
from sb3_arena.networks.policies import ArenaPolicy

_SAME_IN_ANY_MODE = {
    Actor,
    Critic,
    Normalizer,
    Mlp,
    StackedLinear,
    nn.Linear,
    nn.LayerNorm,
    nn.ModuleList,
    nn.ReLU,
    nn.Tanh,
}


@saved_as("maddpg.MlpPolicy")
class MlpPolicy(ArenaPolicy):
    """An actor reads its own agent's observation alone. A critic, unless local, reads all observations and actions.

    `MADDPG` supplies the first six arguments, and `policy_kwargs` the rest. To change a network, override `make_actor`
    or `make_critic`: what the new module computes is trained, played and exported.

    :param observation_space: a Box of (agents, ...), or one agent's, which may be a Dict.
    :param action_space: a Box of (agents, values), or one agent's.
    :param shared_actor: one actor for all agents.
    :param critic_kind: "central", "per_agent" or "local".
    :param team_reward: all agents raise the sum of their rewards.
    :param averaged: keep `actor_average`, and play that in place of `actor`.
    :param net_arch: the hidden layers of both networks, or `dict(pi=[...], qf=[...])` for actor and critic.
    :param activation_fn: the class of the activation.
    :param action_layer: the critic's layer, counted from 0, at which the joint action comes in.
    :param n_critics: how many independent estimates of each value there are. Targets take the lowest.
    :param layer_norm: standardise the critic's hidden layers, which bounds its values for actions not yet tried.
    :param normalize_observations: standardise each input by the running mean and deviation seen in training.
    :param unbounded_from: an action whose bounds are this far from their middle is neither squashed nor scaled.
    :param features_extractor_class: reads one agent's observation. Each actor has its own, and the critics share one.
    :param features_extractor_kwargs: its arguments.
    :param normalize_images: divide images by 255. They are never standardised.
    :param optimizer_class: for actors and critics.
    :param optimizer_kwargs: its arguments, but for the learning rate.
    """

    action_space: spaces.Box

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        shared_actor: bool = False,
        critic_kind: CriticKind = "central",
        team_reward: bool = False,
        averaged: bool = False,
        net_arch: NetArch = (64, 64),
        activation_fn: type[nn.Module] = nn.ReLU,
        action_layer: int = 0,
        n_critics: int = 2,
        layer_norm: bool = True,
        normalize_observations: bool = True,
        unbounded_from: float = UNBOUNDED_FROM,
        features_extractor_class: type[BaseFeaturesExtractor] = FlattenExtractor,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[th.optim.Optimizer] = th.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            features_extractor_class,
            dict(features_extractor_kwargs or {}),
            normalize_images=normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
            squash_output=True,
        )
        self.shared_actor, self.critic_kind, self.team_reward = shared_actor, critic_kind, team_reward
        self.averaged, self.net_arch, self.activation_fn = averaged, net_arch, activation_fn
        self.action_layer, self.n_critics, self.layer_norm = action_layer, n_critics, layer_norm
        self.normalize_observations, self.unbounded_from = normalize_observations, unbounded_from
        self.actor_layers, self.critic_layers = hidden_sizes(net_arch, "pi", "qf", default=(64, 64))
        self._check_settings()

        self.n_agents, observation_size, self.action_size = joint_shapes(observation_space, action_space)
        self.n_actors = 1 if shared_actor else self.n_agents
        self.agent_space = agent_observation_space(observation_space, action_space)
        self.actions = ActionRange(action_space, self.n_agents, unbounded_from)
        self.reads_images = is_image_space(self.agent_space)
        self.input_scale = 1 / 255 if self.reads_images and normalize_images else 1.0
        # Agents that share an actor must share its statistics, or one observation would mean two things.
        self.n_inputs = self.n_actors * observation_size
        # Standardising would blow up the pixels and one-hot values that seldom change.
        is_standardized = normalize_observations and not (self.reads_images or count_one_hots(observation_space))
        self.normalizer = Normalizer(self.n_inputs) if is_standardized else None

        self.actor, self.critic = self.make_actor(), self.make_critic()
        self.actor_target, self.critic_target = _follower(self.actor), _follower(self.critic)
        self.actor_average = _follower(self.actor) if averaged else None
        # Only such layers as dropout and batch norm care, and switching the mode takes a tenth of a small update.
        self._heeds_mode = not all(type(module) in _SAME_IN_ANY_MODE for module in list(self.modules())[1:])

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, nn.Module) or name in vars(self):  # torch is slow to look up submodules.
            vars(self)[name] = value

    def _check_settings(self) -> None:
        if self.overrides("forward", "_predict"):
            raise ValueError(
                f"{type(self).__name__} overrides forward() or _predict(), which training does not go through. "
                "Override make_actor(): what its module computes is trained, played and exported."
            )
        for name in "layer_norm", "normalize_observations", "normalize_images":
            check_flag(name, getattr(self, name))
        if self.unbounded_from != math.inf:
            check_number("unbounded_from", self.unbounded_from, above=0)
        check_count("n_critics", self.n_critics)
        check_count("action_layer", self.action_layer, least=0)
        if self.action_layer >= max(len(self.critic_layers), 1):
            raise ValueError(
                f"action_layer={self.action_layer} leaves no hidden layer after the actions in a critic of "
                f"{self.critic_layers}, so the best action could not depend on the observation. "
                "Add a layer or lower action_layer."
            )

    def _make_extractors(self, count: int) -> tuple[list[nn.Module], int]:
        """`count` features extractors, or none if they would only flatten; and the number of one agent's features."""
        if self.features_extractor_class is FlattenExtractor and not self.features_extractor_kwargs:
            return [], math.prod(self.agent_space.shape)
        space = self.agent_space if self.n_agents > 1 else self.observation_space
        extractors: list[Any] = [
            self.features_extractor_class(space, **self.features_extractor_kwargs) for _ in range(count)
        ]
        n_features = extractors[0].features_dim
        if isinstance(space, spaces.Dict):
            extractors = [FromRows(extractor, space) for extractor in extractors]
        return extractors, n_features

    def make_actor(self) -> nn.Module:
        """Inputs (n, agents, *shape) -> outputs before tanh (n, agents, action values)."""
        extractors, n_features = self._make_extractors(self.n_actors)
        return Actor([n_features, *self.actor_layers, self.action_size], self.activation_fn, self.n_actors, extractors)

    def make_critic(self) -> Critic:
        """Inputs and actions -> Q-values (critics, n, agents or 1)."""
        extractors, n_features = self._make_extractors(1)
        n_seen = 1 if self.critic_kind == "local" else self.n_agents
        n_outputs = self.n_agents if self.critic_kind == "central" and not self.team_reward else 1
        return Critic(
            sizes=[n_seen * n_features, *self.critic_layers, n_outputs],
            activation_fn=self.activation_fn,
            kind=self.critic_kind,
            n_networks={"central": 1, "per_agent": self.n_agents, "local": self.n_actors}[self.critic_kind],
            n_critics=self.n_critics,
            n_actions=n_seen * self.action_size,
            action_layer=self.action_layer,
            layer_norm=self.layer_norm,
            extractors=extractors,
        )

    @property
    def played_actor(self) -> nn.Module:
        """The actor behind `predict` and export."""
        return self.actor_average if self.averaged else self.actor  # type: ignore[return-value]

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """As torch's, but averaging may have been turned on or off. A new average starts from the actor."""
        if self.averaged:
            actor = {key.removeprefix("actor."): value for key, value in state_dict.items() if key.startswith("actor.")}
            state_dict = {**{f"actor_average.{key}": value for key, value in actor.items()}, **state_dict}
        else:
            state_dict = {key: value for key, value in state_dict.items() if not key.startswith("actor_average.")}
        return super().load_state_dict(state_dict, *args, **kwargs)

    def plain_actors(self) -> list[list[tuple[th.Tensor, th.Tensor]]] | None:
        """For each played actor, each layer's weights and biases; or None if these do not tell what is played."""
        actor = self.played_actor
        if type(actor) is not Actor or actor.extractors or type(actor.mu) is not Mlp:
            return None
        if has_hooks(actor) or (parts := actor.mu.plain_parts()) is None:
            return None
        by_actor = zip(*parts[0], strict=True) if self.n_actors > 1 else [parts[0]]
        return [list(zip(tensors[::2], tensors[1::2], strict=True)) for tensors in by_actor]

    @contextmanager
    def updating(self, work: int) -> Iterator[None]:
        """Training mode, and as many threads as repay their cost on `work` multiplications."""
        n_threads = threads_for(work)
        # numpy's and torch's threads would compete, so they go to the library that takes the products.
        with blas_threads(1 if self._heeds_mode else n_threads), torch_threads(n_threads if self._heeds_mode else 1):
            self._set_learners_mode(True)
            try:
                yield
            finally:
                self._set_learners_mode(False)

    def _set_learners_mode(self, training: bool) -> None:
        if self._heeds_mode:
            self.actor.train(training)
            self.critic.train(training)

    def rows(self, observations: Any) -> np.ndarray:
        """n observations -> one row each, unscaled, which is the form to store them in."""
        if isinstance(self.observation_space, spaces.Box) and observations.dtype == np.float32:
            return observations.reshape(len(observations), -1)  # VecNormalize gives floats for a Box of integers.
        return flatten(observations, self.observation_space)

    def observe(self, rows: np.ndarray) -> None:
        """Take rows met in training into the normaliser's statistics."""
        if (normalizer := self.normalizer) is not None:
            normalizer.update(rows.reshape(-1, self.n_inputs))

    def inputs(self, rows: Any) -> Any:
        """n rows, as an array or a tensor -> what the networks read, (n, agents, *shape), as the same."""
        normalizer, rows = self.normalizer, rows.reshape(-1, self.n_inputs)
        if isinstance(rows, np.ndarray):
            rows = rows.astype(np.float32) * self.input_scale if normalizer is None else normalizer.standardize(rows)
        else:
            rows = rows.float() * self.input_scale if normalizer is None else normalizer(rows)
        return rows.reshape(-1, self.n_agents, *self.agent_space.shape)

    def forward(self, observations: PyTorchObs, action_masks: None = None) -> th.Tensor:
        """Observations -> the env's actions, wholly in torch. Continuous actions have no masks."""
        inputs = self.inputs(flatten(observations, self.observation_space, th))
        return self.actions.to_env(self.actions.squash(self.played_actor(inputs)), th)

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        return self(observation)

    def act(self, rows: np.ndarray, actor: nn.Module) -> np.ndarray:
        """n rows -> the actor's actions (n, agents, values), on the scale where bounds are -1 and 1."""
        actions = self.actions.squash(in_numpy(actor)(self.inputs(rows)), np)
        check_finite("the actor's actions", actions, "Check the observations, or lower learning_rate")
        return actions

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As with SB3's DDPG, there is no noise outside training, whatever `deterministic` is."""
        if self.training:
            self.set_training_mode(False)
        observations, was_batch = as_batch(observation, self.observation_space)
        actions = self.actions.to_env(
            in_pieces(lambda rows: self.act(rows, self.played_actor), self.rows(observations))
        )
        return (actions if was_batch else actions[0]), state


@saved_as("maddpg.CnnPolicy")
class CnnPolicy(MlpPolicy):
    """`MlpPolicy` for images, which SB3's `NatureCNN` reads unless `features_extractor_class` names another."""

    def __init__(
        self, *args: Any, features_extractor_class: type[BaseFeaturesExtractor] = NatureCNN, **kwargs: Any
    ) -> None:
        super().__init__(*args, features_extractor_class=features_extractor_class, **kwargs)  # type: ignore[misc]


def _follower(network: Any) -> Any:
    """A copy that is moved by averaging, never by gradients."""
    return deepcopy(network).requires_grad_(False).eval()
