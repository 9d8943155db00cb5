"""A policy as nothing but dense layers, and the folding of its input scaling into the first of them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import nn

from sb3_arena.common.features import flatten
from sb3_arena.common.normalizer import CLIP, MEAN, SCALE
from sb3_arena.common.wrapper_statistics import by_key
from sb3_arena.maddpg.policies import MlpPolicy as MaddpgPolicy
from sb3_arena.networks.layers import has_hooks
from sb3_arena.networks.mlp import Mlp
from sb3_arena.networks.pixels import PixelLayer
from sb3_arena.networks.policies import DensePolicy, StochasticPolicy
from sb3_arena.reinforce.pong_policy import PongPolicy
from sb3_arena.zoo.results.export.samples import take_samples
from sb3_arena.zoo.runs.agent_base import Agent

#: Weights (outputs, inputs) and biases.
Layer = tuple[th.Tensor, th.Tensor]

# An input that varies by less than this share of its mean only flickers with rounding.
_FLICKER = 1e-5
# Folded layers may give other actions, by more than this much, for up to this share of the observations.
_TOLERANCE, _MOST_DIFFERING = 0.05, 0.05


class Scaling(NamedTuple):
    """`clip((rows - mean) * scale, -clip, clip)`, with a float64 entry for each input in each field."""

    mean: np.ndarray
    scale: np.ndarray
    clip: np.ndarray
    #: Any value but 0 counts as 255 first, as a lit pixel does for `PongPolicy`.
    lights_up: bool = False

    @classmethod
    def of(cls, size: int, mean: Any = 0.0, scale: Any = 1.0, clip: Any = np.inf) -> Self:
        return cls(np.full(size, mean, float), np.full(size, scale, float), np.full(size, clip, float))

    def part(self, columns: slice) -> Self:
        return type(self)(self.mean[columns], self.scale[columns], self.clip[columns], self.lights_up)

    def apply(self, rows: th.Tensor) -> th.Tensor:
        rows = 255.0 * (rows != 0) if self.lights_up else rows
        rows = ((rows.double() - th.tensor(self.mean)) * th.tensor(self.scale)).float()
        if (self.clip == self.clip[0]).all():
            return rows if np.isinf(self.clip[0]) else rows.clamp(-self.clip[0], self.clip[0])
        return rows.maximum(-th.tensor(self.clip).float()).minimum(th.tensor(self.clip).float())


class PlainNetwork(nn.Module):
    """Scalings of the input, one after another, and then dense layers with an activation between each two.

    :param scalings: a wrapper's and the policy's own.
    :param layers: from first to last.
    :param activation: a module with no weights.
    :param columns: where its inputs lie in the model's flattened observation.
    """

    def __init__(
        self, scalings: Sequence[Scaling], layers: Sequence[Layer], activation: nn.Module, columns: slice = slice(None)
    ) -> None:
        super().__init__()
        self.scalings, self.activation, self.columns = list(scalings), activation, columns
        self.layers = [(_own_copy(weight), _own_copy(bias)) for weight, bias in layers]

    def forward(self, rows: th.Tensor) -> th.Tensor:
        for scaling in self.scalings:
            rows = scaling.apply(rows)
        return self.run(rows.float(), self.layers)

    def run(self, values: th.Tensor, layers: Sequence[Layer]) -> th.Tensor:
        for depth, layer in enumerate(layers):
            values = nn.functional.linear(self.activation(values) if depth else values, *layer)
        return values

    def whole_scaling(self) -> Scaling:
        """The one that does the work of all, with the tightest of their clips."""
        mean, scale, clip, _ = Scaling.of(self.layers[0][0].shape[1])
        for each in self.scalings:
            mean = mean + each.mean / np.where(scale, scale, np.inf)
            scale, clip = scale * each.scale, np.minimum(clip * np.where(each.scale, each.scale, 1), each.clip)
        return Scaling(mean, scale, clip)

    def folded(self) -> list[Layer]:
        """Layers that read raw inputs. They cannot clip, and they take an input that only flickers for its mean."""
        (weight, bias), (mean, scale, *_) = self.layers[0], self.whole_scaling()
        # Such an input's weights would be so large that float32 could not cancel its mean.
        weight = weight.double() * th.tensor(np.where(self._flickers(), 0, scale))
        return [(weight.float(), (bias - weight @ th.tensor(mean)).float()), *self.layers[1:]]

    def _flickers(self) -> np.ndarray:
        mean, scale, *_ = self.whole_scaling()
        return _FLICKER * abs(mean) * scale > 1

    def share_changed_by_folding(self, rows: np.ndarray, act: Callable[[th.Tensor], th.Tensor]) -> float:
        """Of these flattened observations of the model, the share on which the folded layers `act` otherwise."""
        own = rows[:, self.columns]
        steady = np.where(self._flickers(), self.whole_scaling().mean, own)
        actions, folded = act(self(th.tensor(steady).double())), act(self.run(th.tensor(own), self.folded()))
        return 1 - th.isclose(folded, actions, _TOLERANCE, _TOLERANCE).all(1).float().mean().item()


def _own_copy(tensor: th.Tensor) -> th.Tensor:
    """A view would take the whole of its storage into a file."""
    return tensor.detach().cpu().clone(memory_format=th.contiguous_format)


def state_dict(layers: Sequence[Layer], first_name: str = "fc1") -> dict[str, th.Tensor]:
    """That of a module whose `nn.Linear` layers are `fc1`, `fc2` and so on."""
    names = [first_name, *(f"fc{depth}" for depth in range(2, len(layers) + 1))]
    return {
        f"{name}.{part}": tensor
        for name, layer in zip(names, layers, strict=True)
        for part, tensor in zip(("weight", "bias"), layer, strict=True)
    }


def layer_sizes(layers: Sequence[Layer]) -> str:
    return ", ".join(f"Linear({weight.shape[1]}, {weight.shape[0]})" for weight, _ in layers)


def check_folding(agent: Agent, actors: Sequence[PlainNetwork]) -> str:
    """Refuse actors that would play differently once folded. Returns a sentence on how alike they play."""
    parts, *_, are_real = take_samples(agent)
    if not are_real:
        return "With no env to play, nothing has shown that the model's clipping of far-out inputs can be left out."
    rows = flatten(parts.get("", parts), agent.model.observation_space).astype(np.float32)
    share = max(actor.share_changed_by_folding(rows, partial(_as_actions, agent.model.policy)) for actor in actors)
    if share > _MOST_DIFFERING:
        raise ValueError(
            f"Plain layers would not play as this model does: they cannot clip its inputs, which matters in "
            f"{share:.0%} of the observations that it meets. Train it for longer, or export it with --format onnx."
        )
    return f"The layers act as the model does in {1 - share:.1%} of {len(rows)} observations that it met."


def _as_actions(policy: BasePolicy, outputs: th.Tensor) -> th.Tensor:
    """Drop what cannot change the action: by how much the best option leads, or how far a value overshoots."""
    space = policy.action_space
    if isinstance(space, spaces.Discrete):
        return (outputs > 0 if outputs.shape[1] == 1 else outputs == outputs.amax(1, keepdim=True)).float()
    if not isinstance(space, spaces.Box) or not space.is_bounded():
        return outputs
    if isinstance(policy, StochasticPolicy):
        return outputs.clamp(-1, 1)
    return outputs.tanh() if policy.squash_output else outputs


def wrapper_scalings(agent: Agent) -> list[Scaling] | None:
    """A normalising wrapper's, if any, over the flattened observation. None if blank stacked frames escape it."""
    if (statistics := agent.wrapper_statistics()) is None:
        return []
    parts = []
    for key, space in by_key(agent.model.observation_space).items():
        size = spaces.flatdim(space)
        if key not in statistics.means:
            parts.append(Scaling.of(size))
        elif statistics.means[key].size == size:
            scale = (statistics.variances[key].ravel() + statistics.epsilon) ** -0.5
            parts.append(Scaling.of(size, statistics.means[key].ravel(), scale, statistics.clip))
        else:
            return None
    return [joined(parts)]


def joined(scalings: Sequence[Scaling]) -> Scaling:
    """The scaling of their inputs end to end."""
    means, scales, clips, _ = zip(*scalings, strict=True)
    return Scaling(np.concatenate(means), np.concatenate(scales), np.concatenate(clips))


def own_scaling(policy: Any, size: int, actor: int = 0) -> Scaling:
    """What one of our policies does to the inputs of that actor."""
    if policy.normalizer is None:
        is_pong = isinstance(policy, PongPolicy)
        return Scaling.of(size, scale=1 / 255 if is_pong else policy.input_scale)._replace(lights_up=is_pong)
    by_actor = policy.normalizer.statistics.reshape(4, getattr(policy, "n_actors", 1), -1)
    return Scaling.of(size, by_actor[MEAN, actor, :size], by_actor[SCALE, actor, :size], CLIP)


def distinct_actors(agent: Agent) -> list[tuple[str, int, Sequence[int]]]:
    """For each of MADDPG's: a name, the number of its network, and the positions of the agents that it plays.

    A wrapper has statistics for each agent, so behind one, agents that share a network still act differently.
    """
    policy: Any = agent.model.policy
    actors = [(str(name), number, agents) for number, (name, agents) in enumerate(policy.actor_agents.items())]
    if agent.wrapper_statistics() is None:
        return actors
    return [(str(policy.roster.names[own]), number, [own]) for _, number, agents in actors for own in agents]


def plain_actors(agent: Agent) -> list[PlainNetwork] | None:
    """One for each distinct actor; or None if layers alone do not tell what the policy plays."""
    policy, outer = agent.model.policy, wrapper_scalings(agent)
    if outer is None or any(map(has_hooks, policy.modules())):
        return None
    if isinstance(policy, MaddpgPolicy):
        return _maddpg_actors(agent, policy, outer)
    if (parts := _layers_of(policy)) is None:
        return None
    size = parts[0][0][0].shape[1]
    own = [own_scaling(policy, size)] if hasattr(policy, "normalizer") else []
    return [PlainNetwork([*outer, *own], *parts)]


def _maddpg_actors(agent: Agent, policy: MaddpgPolicy, outer: list[Scaling]) -> list[PlainNetwork] | None:
    if policy.overrides("inputs", "outputs") or (networks := policy.plain_actors()) is None:
        return None
    actors, activation = [], policy.played_actor.mu.plain_parts()[1]  # type: ignore[union-attr,operator]
    for _, number, (position, *_) in distinct_actors(agent):
        columns = policy.roster.observation_slices[position]
        scalings = [*(each.part(columns) for each in outer), own_scaling(policy, columns.stop - columns.start, number)]
        actors.append(PlainNetwork(scalings, networks[number], activation, columns))
    return actors


def _layers_of(policy: BasePolicy) -> tuple[list[Layer], nn.Module] | None:
    if isinstance(policy, PongPolicy):
        if not policy.is_stock or (type(policy.hidden), type(policy.output)) != (PixelLayer, nn.Linear):
            return None
        layers = [(policy.hidden_weights.T, policy.hidden_biases), (policy.output.weight, policy.output.bias)]
        return layers, policy.hidden_activation
    if isinstance(policy, DensePolicy):
        parts = policy.net.plain_parts() if policy.is_stock and type(policy.net) is Mlp else None
        return parts and (list(zip(parts[0][::2], parts[0][1::2], strict=True)), parts[1])
    modules = _sb3_modules(policy)
    linears, activations = modules[::2], modules[1::2] or [nn.ReLU()]
    is_plain = len(modules) % 2 and all(type(layer) is nn.Linear and layer.bias is not None for layer in linears)
    if not is_plain or len(set(map(repr, activations))) > 1 or activations[0].state_dict():
        return None
    return [(layer.weight, layer.bias) for layer in linears], activations[0]


def _sb3_modules(policy: Any) -> list[Any]:
    """Those from the flattened observation to the logits, or to the actions before any tanh. Empty for a subclass."""
    if policy.features_extractor_class is not FlattenExtractor or is_image_space(policy.observation_space):
        return []
    if type(policy) is TD3Policy:
        return list(policy.actor.mu)[:-1]
    if type(policy) is SACPolicy:
        return [*policy.actor.latent_pi, policy.actor.mu]
    if type(policy) is DQNPolicy:
        return list(policy.q_net.q_net)
    if type(policy) is ActorCriticPolicy or type(policy).__name__ == "MaskableActorCriticPolicy":
        return [*policy.mlp_extractor.policy_net, policy.action_net]
    return []
