"""A model as Unity runs it: one agent's sensors and masks in, and that agent's actions out."""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from torch import nn

from sb3_arena.common.action_parts import ActionParts
from sb3_arena.common.encoding import Decoder
from sb3_arena.common.heads import Gaussian, action_scale
from sb3_arena.common.labels import labels_of
from sb3_arena.common.roster import Roster
from sb3_arena.common.shared_view import SharedView
from sb3_arena.common.wrapper_statistics import by_key
from sb3_arena.envs.players import takes_masks
from sb3_arena.envs.unity.description import UnityAgent, unity_agents
from sb3_arena.maddpg.policies import MlpPolicy as MaddpgPolicy
from sb3_arena.zoo.configs.env_ids import is_unity
from sb3_arena.zoo.results.export.layers import distinct_actors, plain_actors, wrapper_scalings
from sb3_arena.zoo.results.export.scores import Scores, action_scores
from sb3_arena.zoo.runs.agent_base import Agent

_FORBIDDEN = 1e30


@dataclass(frozen=True)
class Actor:
    """What becomes one file.

    :param label: tells it from the model's other actors: a role, or an agent's name.
    :param agents: those in Unity that it plays, as their Behavior Parameters describe them. All are alike.
    :param space: what one of them observes.
    :param network: their flattened observations -> `Scores`, continuous values first.
    :param roster: the match, if the model was made for several agents.
    :param position: that of one of its agents in the roster.
    """

    label: str
    agents: list[UnityAgent]
    space: spaces.Space
    network: nn.Module
    roster: Roster | None = None
    position: int = 0


def find_actors(agent: Agent) -> list[Actor]:
    """One for each distinct actor of the model."""
    model, labels = agent.model, labels_of(agent.model.action_space)
    described = unity_agents(model)
    if not described and agent.has_env and (agent.env_id is None or is_unity(agent.env_id)):
        described = unity_agents(agent.evaluation_env(1))  # The model may have been saved with no description.
    if isinstance(model.policy, MaddpgPolicy):
        actors = _maddpg_actors(agent, described)
    elif "shared_by" in labels:
        actors = _shared_actors(agent, Decoder({}).decode(labels["shared_by"]), labels.get("team"), described)
    else:
        agents = described or [_with_one_sensor(model.observation_space, ActionParts(model.action_space))]
        actors = [Actor("", agents, model.observation_space, _OnePolicy(agent, model.observation_space))]
        first, n_actions = agents[0], spaces.flatdim(model.action_space)
        if len(agents) > 1 and n_actions != first.n_continuous + sum(first.branches):
            raise ValueError(
                "This model sees a whole match and moves all its agents at once, but in Unity each agent decides "
                "alone. Train with maddpg, or share one policy with AgentsAsSlots or SelfPlay."
            )
    for actor in actors:
        if (n_sensed := sum(map(math.prod, actor.agents[0].sensor_shapes))) != spaces.flatdim(actor.space):
            raise _wrapped_error(n_sensed, spaces.flatdim(actor.space))
    return actors


def _wrapped_error(n_sensed: int, n_read: int) -> ValueError:
    return ValueError(
        f"The model reads {n_read} values, and an agent's sensors give {n_sensed}, so a wrapper lay between them that "
        "Unity will not have. Train without it. To stack frames, set Stacked Vectors in the Behavior Parameters."
    )


def _with_one_sensor(space: Any, actions: ActionParts) -> UnityAgent:
    """The agent to build in Unity for a model that was trained elsewhere."""
    agent = UnityAgent("", "", ((spaces.flatdim(space),),), actions.n_values, tuple(actions.sizes))
    if not is_image_space(space):
        return agent
    shape = space.shape if is_image_space_channels_first(space) else (space.shape[2], *space.shape[:2])
    return replace(agent, sensor_shapes=(shape,), byte_sensors=(0,))


def _in_roster(roster: Roster, described: list[UnityAgent]) -> list[UnityAgent]:
    if len(described) == len(roster):
        return described
    return [_with_one_sensor(*own) for own in zip(roster.observation_spaces, roster.action_parts, strict=True)]


def _maddpg_actors(agent: Agent, described: list[UnityAgent]) -> list[Actor]:
    policy: Any = agent.model.policy
    roster, plain, outer = policy.roster, plain_actors(agent), wrapper_scalings(agent)
    if outer is None:
        raise ValueError("This model's wrapper standardised frames before they were stacked. Use --format onnx.")
    agents, actors = _in_roster(roster, described), []
    for number, (label, _, positions) in enumerate(distinct_actors(agent)):
        first = positions[0]
        if plain:  # Its graph then holds no other actor's weights.
            network: nn.Module = plain[number]
        else:
            scalings = [each.part(roster.observation_slices[first]) for each in outer]
            network = _Scaled(scalings, policy.agent_actor(roster.names[first]))
        network = _Squashed(network, roster.action_parts[first], policy.unbounded_from)
        own = [agents[position] for position in positions]
        actors.append(Actor(label, own, roster.observation_spaces[first], network, roster, first))
    return actors


def _shared_actors(agent: Agent, roster: Roster, team: str | None, described: list[UnityAgent]) -> list[Actor]:
    view, agents = SharedView(roster), _in_roster(roster, described)
    n_read = spaces.flatdim(agent.model.observation_space)
    if n_read != spaces.flatdim(view.observation_space):
        raise _wrapped_error(spaces.flatdim(view.observation_space), n_read)
    # What the view makes of a match of zeros is all that it adds: padding, and the role.
    blanks = view.observations(np.zeros((1, *roster.observation_space.shape), np.float32)).reshape(len(roster), -1)
    groups: dict[Any, list[int]] = {}
    for position in roster.teams[team] if team else range(len(roster)):
        sensors = agents[position].sensor_shapes, agents[position].byte_sensors
        groups.setdefault((blanks[position].tobytes(), sensors), []).append(position)
    actors = []
    for positions in groups.values():
        first, space = positions[0], roster.observation_spaces[positions[0]]
        padding = blanks[first, spaces.flatdim(space) :]
        network = _Shared(_OnePolicy(agent, space), view, first, padding, takes_masks(agent.model))
        role = next(name for name, members in roster.roles.items() if first in members)
        actors.append(Actor(str(role), [agents[position] for position in positions], space, network, roster, first))
    return actors


class _OnePolicy(nn.Module):
    """Flattened raw observations -> the scores of a policy that plays one agent at a time."""

    def __init__(self, agent: Agent, own_space: spaces.Space) -> None:
        super().__init__()
        self.policy, self.statistics = agent.model.policy, agent.wrapper_statistics()
        self.own_spaces = by_key(own_space)

    def forward(self, rows: th.Tensor) -> Scores:
        part_spaces = by_key(self.policy.observation_space)
        pieces = _split(rows, [spaces.flatdim(space) for space in part_spaces.values()])
        parts = {
            key: _unflattened(piece, space, getattr(self.own_spaces.get(key), "shape", None))
            for (key, space), piece in zip(part_spaces.items(), pieces, strict=True)
        }
        if self.statistics:
            parts.update(self.statistics.standardize_tensors(parts))
        return action_scores(self.policy, parts.get("", parts))


def _split(rows: th.Tensor, sizes: Any) -> list[th.Tensor]:
    ends = np.cumsum(sizes).tolist()
    return [rows] if len(ends) == 1 else [rows[:, end - size : end] for end, size in zip(ends, sizes, strict=True)]


def _unflattened(rows: th.Tensor, space: Any, own_shape: tuple[int, ...] | None) -> th.Tensor:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        choices = _best_options(rows, np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist())
        return (choices + th.tensor(np.ravel(space.start)).long()).reshape(-1, *(space.shape or ()))
    if len(space.shape) == 3 and space.shape != own_shape == (*space.shape[1:], space.shape[0]):
        # SB3 has moved the channels to the front.
        return rows.reshape(-1, *space.shape[1:], space.shape[0]).permute(0, 3, 1, 2)
    return rows if len(space.shape) == 1 else rows.reshape(-1, *space.shape)


def _best_options(scores: th.Tensor, sizes: Any) -> th.Tensor:
    return th.cat([branch.argmax(1, keepdim=True) for branch in _split(scores, sizes)], 1)


class _Shared(nn.Module):
    """One agent's use of a shared policy, as `SharedView` lays that out."""

    def __init__(self, policy: nn.Module, view: SharedView, position: int, padding: np.ndarray, masked: bool) -> None:
        super().__init__()
        self.policy, self.padding, roster = policy, th.tensor(padding)[None], view.roster
        if roster.is_discrete:
            sizes = ActionParts(view.action_space).sizes
            self.options, self.stretch = _own_options(sizes, roster.action_parts[position].sizes, masked), None
        else:  # The view's own function shows how it stretches the agent's values.
            own, shape = roster.action_slices[position], (1, len(roster), spaces.flatdim(view.action_space))
            low, high = (view.joint_actions(np.full(shape, end, np.float32)).ravel()[own] for end in (-1, 1))
            self.stretch = th.tensor((high - low) / 2), th.tensor((high + low) / 2)

    def forward(self, rows: th.Tensor) -> Scores:
        if self.padding.numel():
            rows = th.cat([rows, 0 * rows[:, :1] + self.padding], 1)
        best, drawn = map(self._own, self.policy(rows))
        return best, drawn

    def _own(self, scores: th.Tensor) -> th.Tensor:
        if self.stretch is None:
            return reduce(th.maximum, [scores.index_select(1, columns) for columns in self.options])
        reach, centre = self.stretch
        return centre + reach * scores[:, : reach.numel()]


def _own_options(shared_sizes: list[int], own_sizes: list[int], masked: bool) -> list[th.Tensor]:
    """Lists of the shared policy's columns, in each of which the nth stands for the agent's nth option.

    A policy that obeys masks needs one list. Any other may choose an option that the agent lacks, which wraps round.
    """
    firsts = np.cumsum(shared_sizes) - shared_sizes
    columns = [
        range(first + option, first + (own if masked else shared), own)
        for first, shared, own in zip(firsts, shared_sizes, own_sizes, strict=False)
        for option in range(own)
    ]
    return [th.tensor([each[lap % len(each)] for each in columns]) for lap in range(max(map(len, columns)))]


class _Scaled(nn.Module):
    def __init__(self, scalings: list[Any], network: nn.Module) -> None:
        super().__init__()
        self.scalings, self.network = scalings, network

    def forward(self, rows: th.Tensor) -> th.Tensor:
        for scaling in self.scalings:
            rows = scaling.apply(rows)
        return self.network(rows)


class _Squashed(nn.Module):
    """One of MADDPG's actors, with its continuous values brought within their bounds. It has no noise."""

    def __init__(self, network: nn.Module, actions: ActionParts, unbounded_from: float) -> None:
        super().__init__()
        self.network, self.actions, space = network, actions, spaces.Box(actions.low, actions.high)
        self.head, self.is_bounded = Gaussian(space, unbounded_from), action_scale(space, unbounded_from)[2]

    def forward(self, rows: th.Tensor) -> Scores:
        scores, n_values = self.network(rows), self.actions.n_values
        if n_values:
            values, is_bounded = scores[:, :n_values], th.tensor(self.is_bounded)
            values = values.tanh() if self.is_bounded.all() else th.where(is_bounded, values.tanh(), values)
            values = self.head.to_action(values, th)
            scores = th.cat([values, scores[:, n_values:]], 1) if self.actions.sizes else values
        return scores, scores


class UnityModule(nn.Module):
    """A tensor for each sensor, and then any masks -> the actions, in the order of `output_names`.

    :param actor: what plays.
    """

    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.network, self.agent, self.channels_last = actor.network, actor.agents[0], has_channels_last(actor)
        kinds = ["continuous"] * bool(self.agent.n_continuous) + ["discrete"] * bool(self.agent.branches)
        self.output_names = [f"{prefix}{kind}_actions" for kind in kinds for prefix in ("deterministic_", "")]

    def forward(self, *tensors: th.Tensor) -> tuple[th.Tensor, ...]:
        agent, outputs = self.agent, []
        pieces = [self._flattened(tensors[sensor], sensor) for part in agent.parts.values() for sensor in part]
        scores = self.network(th.cat(pieces, 1) if len(pieces) > 1 else pieces[0])
        if agent.n_continuous:
            outputs += [each[:, : agent.n_continuous] if agent.branches else each for each in scores]
        if agent.branches:
            penalties = (tensors[-1] - 1) * _FORBIDDEN
            options = [each[:, agent.n_continuous :] if agent.n_continuous else each for each in scores]
            outputs += [_best_options(each + penalties, agent.branches) for each in options]
        return tuple(outputs)

    def _flattened(self, values: th.Tensor, sensor: int) -> th.Tensor:
        if sensor in self.agent.byte_sensors:
            values = (255 * values + 0.5).floor()
        values = values.permute(0, 2, 3, 1) if self.channels_last else values
        return values.flatten(1) if values.ndim > 2 else values


def has_channels_last(actor: Actor) -> bool:
    """Whether the model's own env, which is not Unity then, gave pictures the other way round."""
    agent = actor.agents[0]
    return not agent.name and bool(agent.byte_sensors) and agent.sensor_shapes[0] != actor.space.shape
