"""The plain ONNX file: a batch of the env's observations -> the actions of `predict(deterministic=True)`."""

from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from torch import nn

from sb3_arena.common.masks import mask_size, observed_masks
from sb3_arena.common.wrapper_statistics import WrapperStatistics, by_key
from sb3_arena.envs.players import takes_masks
from sb3_arena.networks.policies import ArenaPolicy
from sb3_arena.zoo.results.export.samples import take_samples
from sb3_arena.zoo.results.export.tracing import (
    Inputs,
    UntraceableError,
    analyse_graph,
    checked_difference,
    record_graph,
    run_graph,
)
from sb3_arena.zoo.runs.agent_base import Agent

_OPSET = 18


def within_bounds(actions: th.Tensor, policy: BasePolicy) -> th.Tensor:
    """The last step of the `predict` of SB3's policies, which they take in numpy."""
    space: Any = policy.action_space
    low, high = (th.tensor(bound, dtype=th.float32).reshape(actions.shape[1:]) for bound in (space.low, space.high))
    return low + (actions + 1) * ((high - low) / 2) if policy.squash_output else actions.maximum(low).minimum(high)


class _Actions(nn.Module):
    """The parts of a batch of observations, then any masks -> actions."""

    def __init__(self, policy: BasePolicy, statistics: WrapperStatistics | None) -> None:
        super().__init__()
        self.policy, self.statistics, self.spaces = policy, statistics, by_key(policy.observation_space)

    def forward(self, *tensors: th.Tensor) -> th.Tensor:
        parts = dict(zip(self.spaces, tensors, strict=False))
        masks = tensors[-1] if len(tensors) > len(parts) else None
        if masks is None and takes_masks(self.policy):
            masks = observed_masks(parts, mask_size(self.policy.action_space))
        # onnxruntime has few operators for narrow types.
        parts = {key: _widened(part, self.spaces[key]) for key, part in parts.items()}
        if self.statistics:
            parts.update(self.statistics.standardize_tensors(parts))
        return self._act(parts.get("", parts), {} if masks is None else {"action_masks": masks})

    def _act(self, observations: Any, masks: dict[str, th.Tensor]) -> th.Tensor:
        if isinstance(self.policy, ArenaPolicy):
            return self.policy(observations, **masks)
        space = self.policy.action_space
        actions = self.policy._predict(observations, deterministic=True, **masks).reshape(-1, *(space.shape or ()))
        return within_bounds(actions, self.policy) if isinstance(space, spaces.Box) else actions


def _widened(part: th.Tensor, space: spaces.Space) -> th.Tensor:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return part.long()
    return part.float() if part.element_size() <= 2 else part if part.is_floating_point() else part.double()


def onnx_graph(agent: Agent) -> tuple[bytes, float]:
    """The graph, once onnxruntime has shown that it acts as `predict` does; and the largest difference."""
    parts, masks, expected, _ = take_samples(agent)
    inputs = {key or "observation": part for key, part in parts.items()}
    if masks is not None:
        inputs[_unused_name("action_masks", inputs)] = masks
    module, output = _Actions(agent.model.policy, agent.wrapper_statistics()).eval(), _unused_name("action", inputs)

    def checked(model: Any) -> tuple[bytes, float]:
        if [each.name for each in model.graph.input] != list(inputs):
            raise UntraceableError("an input was lost")
        graph = model.SerializeToString()
        return graph, checked_difference(run_graph(graph, inputs)[output], expected)

    try:
        return checked(record_graph(module, inputs, [output], _OPSET))
    except UntraceableError:
        return checked(analyse_graph(module, inputs, [output]))


def _unused_name(name: str, inputs: Inputs) -> str:
    """A Dict observation may have a key of that name, such as the last "action"."""
    return _unused_name(f"{name}_", inputs) if name in inputs else name
