"""The agents' actors and critics, their slowly following copies, and the way from observations to the env's actions."""

import math
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space_channels_first
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.vec_env import VecTransposeImage
from torch import nn

from sb3_arena.common.checks import check_count, check_finite, check_flag, check_number
from sb3_arena.common.encoding import saved_as
from sb3_arena.common.features import as_batch, count_one_hots
from sb3_arena.common.heads import UNBOUNDED_FROM
from sb3_arena.common.masks import as_masks, observed_masks
from sb3_arena.common.multi_agent import implied_roster
from sb3_arena.common.roster import Roster
from sb3_arena.common.threads import blas_threads, threads_for, torch_threads
from sb3_arena.maddpg.actions import ActionLayout
from sb3_arena.maddpg.actor_critic import Actor, ChannelsFirst, Critic, FromRows, TeamCritics
from sb3_arena.maddpg.credit import Credit, CriticKind, CriticKinds
from sb3_arena.maddpg.observations import ActorNormalizers, ObservationLayout
from sb3_arena.maddpg.sharing import actor_agents
from sb3_arena.networks.layers import has_hooks, in_numpy, in_pieces
from sb3_arena.networks.mlp import Mlp, NetArch, StackedLinear, hidden_sizes
from sb3_arena.networks.policies import ArenaPolicy

_SAME_IN_ANY_MODE = {
    Actor,
    Critic,
    TeamCritics,
    ActorNormalizers,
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

    `MADDPG` supplies the first seven arguments, and `policy_kwargs` the rest. To change a network, override
    `make_actor` or `make_critic`: what the new module computes is trained, played and exported.

    :param observation_space: the match's.
    :param action_space: the match's.
    :param shared_actor: one actor for all agents of a role.
    :param critic_kind: "central", "per_agent" or "local"; or one of those for each team.
    :param team_reward: the agents of a team raise the sum of their rewards.
    :param averaged: keep `actor_average`, and play that in place of `actor`.
    :param roster: the agents. By default, those that the spaces imply.
    :param net_arch: the hidden layers of both networks, or `dict(pi=[...], qf=[...])` for actor and critic.
    :param activation_fn: the class of the activation.
    :param action_layer: the critic's layer, counted from 0, at which the joint action comes in.
    :param n_critics: how many independent estimates of each value there are. Targets lean to the lowest.
    :param layer_norm: standardise the critic's hidden layers, which bounds its values for actions not yet tried.
    :param normalize_observations: standardise each input by the running mean and standard deviation seen in training.
    :param unbounded_from: an action whose bounds are this far from their middle is neither squashed nor scaled.
    :param features_extractor_class: reads one agent's observation. Each actor has its own, and the critics share one.
    :param features_extractor_kwargs: its arguments.
    :param normalize_images: divide images by 255. They are never standardised.
    :param optimizer_class: for actors and critics.
    :param optimizer_kwargs: its arguments, but for the learning rate.
    :param max_image_values: images are shrunk until all agents' together have no more values. None keeps their size.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        shared_actor: bool = False,
        critic_kind: CriticKinds = "central",
        team_reward: bool = False,
        averaged: bool = False,
        roster: Roster | None = None,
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
        max_image_values: int | None = 2**15,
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
        self.max_image_values = max_image_values
        self.actor_layers, self.critic_layers = hidden_sizes(net_arch, "pi", "qf", default=(64, 64))
        self._check_settings()

        self.roster = roster = roster or implied_roster(observation_space, action_space)
        #: The positions of the agents that each actor plays, under the name of their role or of the one agent.
        self.actor_agents = actor_agents(roster, shared_actor)
        self.n_agents, self.n_actors = len(roster), len(self.actor_agents)
        self.observations = ObservationLayout(observation_space, roster, max_image_values)
        self.actions = ActionLayout(action_space, roster, unbounded_from)
        self.credit = Credit(roster, critic_kind, team_reward)
        self.agent_space, self.action_size = self.observations.agent_space, self.actions.size
        self.input_scale = 1 / 255 if self.observations.is_image and normalize_images else 1.0
        # Standardising would blow up the pixels and one-hot values that seldom change.
        is_plain = not (self.observations.is_image or all(map(count_one_hots, roster.observation_spaces)))
        self.normalizer = None
        if normalize_observations and is_plain:
            self.normalizer = ActorNormalizers(self.observations.size, self.actor_agents.values())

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
        if self.max_image_values is not None:
            check_count("max_image_values", self.max_image_values)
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
        space: Any = self.agent_space if isinstance(self.observation_space, spaces.Box) else self.observation_space
        # SB3 transposes an env's image, but not a stack of agents' images.
        is_nature_cnn = self.features_extractor_class is NatureCNN and self.observations.is_image
        transposes = is_nature_cnn and not is_image_space_channels_first(space)
        space = VecTransposeImage.transpose_space(space) if transposes else space
        extractors: list[Any] = [
            self.features_extractor_class(space, **self.features_extractor_kwargs) for _ in range(count)
        ]
        n_features = extractors[0].features_dim
        if isinstance(space, spaces.Dict):
            extractors = [FromRows(extractor, space) for extractor in extractors]
        return [ChannelsFirst(each) if transposes else each for each in extractors], n_features

    def make_actor(self) -> nn.Module:
        """Inputs (n, agents, *shape) -> (n, agents, `action_size`): continuous values before tanh, and then logits."""
        extractors, n_features = self._make_extractors(self.n_actors)
        sizes = [n_features, *self.actor_layers, self.action_size]
        return Actor(sizes, self.activation_fn, list(self.actor_agents.values()), extractors)

    def make_critic(self) -> Critic | TeamCritics:
        """Inputs and actions -> Q-values (critics, n, values), with the values in the order of `credit.owners`."""
        critics = [self._critic_of(kind, owners) for kind, owners in self.credit.owners.items()]
        return critics[0] if len(critics) == 1 else TeamCritics(critics)

    def _critic_of(self, kind: CriticKind, owners: list[tuple[int, ...]]) -> Critic:
        extractors, n_features = self._make_extractors(1)
        n_seen = 1 if kind == "local" else self.n_agents
        by_actor = [agents for agents in self.actor_agents.values() if agents[:1] in owners]
        return Critic(
            sizes=[n_seen * n_features, *self.critic_layers, len(owners) if kind == "central" else 1],
            activation_fn=self.activation_fn,
            kind=kind,
            n_networks=by_actor if kind == "local" else len(owners) if kind == "per_agent" else 1,
            n_critics=self.n_critics,
            n_actions=n_seen * self.action_size,
            action_layer=self.action_layer,
            layer_norm=self.layer_norm,
            extractors=extractors,
            owners=owners,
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
        if has_hooks(actor) or self.observations.shrinking > 1 or (parts := actor.mu.plain_parts()) is None:
            return None
        actors = []
        for index, (agent, *_) in enumerate(self.actor_agents.values()):
            tensors = [each[index] if actor.n_networks > 1 else each for each in parts[0]]
            tensors[0] = tensors[0][:, : self.observations.sizes[agent]]
            tensors[-2:] = [each[self.actions.is_real[agent]] for each in tensors[-2:]]
            actors.append(list(zip(tensors[::2], tensors[1::2], strict=True)))
        return actors

    def input_moments(self) -> list[tuple[np.ndarray, np.ndarray]] | None:
        """For each actor, the mean and standard deviation that standardise its inputs; or None if nothing does."""
        if self.normalizer is None:
            return None
        sizes = [self.observations.sizes[agents[0]] for agents in self.actor_agents.values()]
        moments = [each.moments() for each in self.normalizer.normalizers]
        return [(mean[:size], std[:size]) for (mean, std), size in zip(moments, sizes, strict=True)]

    def agent_actor(self, name: Hashable) -> nn.Module:
        """One agent's played actor: its raw observations, as rows or images -> its values before tanh, then logits."""
        return _AgentActor(self, self.roster.position(name))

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
        return self.observations.rows(observations)

    def observe(self, rows: np.ndarray, acting: np.ndarray | None = None) -> None:
        """Take rows met in training into the statistics, for the agents that are `acting` (n, agents), or for all."""
        if (normalizer := self.normalizer) is not None:
            normalizer.update(rows.reshape(len(rows), self.n_agents, -1), acting)

    def inputs(self, rows: Any) -> Any:
        """n rows, as an array or a tensor -> what the networks read, (n, agents, *shape), as the same."""
        normalizer, rows = self.normalizer, rows.reshape(-1, self.n_agents, self.observations.size)
        if normalizer is not None:
            rows = normalizer.standardize(rows) if isinstance(rows, np.ndarray) else normalizer(rows)
        elif isinstance(rows, np.ndarray):
            rows = np.multiply(rows, self.input_scale, dtype=np.float32)
        else:
            rows = rows.float() * self.input_scale
        return rows.reshape(-1, self.n_agents, *self.agent_space.shape)

    def forward(self, observations: PyTorchObs, action_masks: th.Tensor | None = None) -> th.Tensor:
        """Observations, and any masks (n, options) -> the env's actions, wholly in torch."""
        outputs = self.played_actor(self.inputs(self.observations.rows(observations, th)))
        n_options = self.roster.n_options
        masks = observed_masks(observations, n_options) if action_masks is None else action_masks != 0
        return self.actions.played(outputs, self.actions.forbidden(masks, th), th)

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> th.Tensor:
        return self(observation)

    def outputs(self, rows: np.ndarray, actor: nn.Module) -> np.ndarray:
        """n rows -> the actor's outputs (n, agents, `action_size`), in numpy."""
        outputs = in_numpy(actor)(self.inputs(rows))
        check_finite("the actor's actions", outputs, "Check the observations, or lower learning_rate")
        return outputs

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """The env's action. As with SB3's DDPG, there is no noise outside training.

        :param observation: a match's, or a batch of them.
        :param state: returned as it is.
        :param episode_start: not used.
        :param deterministic: not used.
        :param action_masks: true where an option is allowed. By default, the observation's `action_mask`.
        """
        if self.training:
            self.set_training_mode(False)
        observations, was_batch = as_batch(observation, self.observation_space)
        outputs = in_pieces(lambda rows: self.outputs(rows, self.played_actor), self.rows(observations))
        if action_masks is None:
            masks = observed_masks(observations, self.roster.n_options)
        else:
            masks = as_masks(action_masks, len(outputs), self.roster.n_options)
        actions = self.actions.played(outputs, self.actions.forbidden(masks))
        return (actions if was_batch else actions[0]), state


class _AgentActor(nn.Module):
    def __init__(self, policy: MlpPolicy, agent: int) -> None:
        super().__init__()
        self.policy, self.agent = policy, agent

    def forward(self, observations: th.Tensor) -> th.Tensor:
        policy, layout = self.policy, self.policy.observations
        rows = (layout.shrunk(observations, th) if layout.shrinking > 1 else observations).flatten(1)
        rows = nn.functional.pad(rows, (0, layout.size - layout.sizes[self.agent])) if layout.is_padded else rows
        # An actor of the user's own can only be run for all agents at once.
        outputs = policy.played_actor(policy.inputs(rows.tile(1, policy.n_agents)))
        return outputs[:, self.agent, policy.actions.is_real[self.agent].nonzero()[0].tolist()]


@saved_as("maddpg.CnnPolicy")
class CnnPolicy(MlpPolicy):
    """`MlpPolicy` for images. It takes the same arguments, of which two have other defaults.

    :param features_extractor_class: reads one agent's image.
    :param max_image_values: images are shrunk until all agents' together have no more values. None keeps their size.
    """

    def __init__(
        self,
        *args: Any,
        features_extractor_class: type[BaseFeaturesExtractor] = NatureCNN,
        max_image_values: int | None = 2**19,
        **kwargs: Any,
    ) -> None:
        kwargs.update(features_extractor_class=features_extractor_class, max_image_values=max_image_values)
        super().__init__(*args, **kwargs)


def _follower(network: Any) -> Any:
    """A copy that is moved by averaging, never by gradients."""
    return deepcopy(network).requires_grad_(False).eval()
