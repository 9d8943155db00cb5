"""An agent without this package: an ONNX graph, and an actor's weights as a plain state dict."""

import inspect
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import ObservationWrapper, spaces
from gymnasium.wrappers import FrameStackObservation, NormalizeObservation
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize
from torch import nn

from sb3_arena.common.files import atomic_write
from sb3_arena.common.masks import MASK_KEY, MaskReader, mask_size, observed_masks
from sb3_arena.common.normalizer import CLIP, MEAN, SCALE
from sb3_arena.common.wrapper_statistics import WrapperStatistics, by_key
from sb3_arena.maddpg.policies import MlpPolicy as MaddpgPolicy
from sb3_arena.networks.layers import has_hooks
from sb3_arena.networks.mlp import Mlp
from sb3_arena.networks.pixels import PixelLayer
from sb3_arena.networks.policies import ArenaPolicy, DensePolicy
from sb3_arena.reinforce.pong_policy import PongPolicy
from sb3_arena.zoo.configs.classes import import_extra
from sb3_arena.zoo.runs.evaluation import seeded_play
from sb3_arena.zoo.runs.experiment import Experiment
from sb3_arena.zoo.runs.normalization import standardize_observations

# Rounding is usually near 1e-6. A graph that is really wrong is off by far more than this.
_MOST_ROUNDING = 1e-3
_N_CHECKED = 200
_MASKS_INPUT = "action_masks"


def _takes_masks(policy: BasePolicy) -> bool:
    return _MASKS_INPUT in inspect.signature(policy.predict).parameters


class _Actions(nn.Module):
    """A batch of the env's own observations, then any masks -> what ``predict(deterministic=True)`` gives."""

    def __init__(self, policy: BasePolicy, statistics: WrapperStatistics | None) -> None:
        super().__init__()
        self.policy, self.statistics, self.spaces = policy, statistics, by_key(policy.observation_space)

    def forward(self, *tensors: th.Tensor) -> th.Tensor:
        parts = dict(zip(self.spaces, tensors, strict=False))
        masks = tensors[-1] if len(tensors) > len(parts) else None
        if masks is None and _takes_masks(self.policy):
            masks = observed_masks(parts, mask_size(self.policy.action_space))
        # onnxruntime has few operators for narrow types.
        parts = {key: _widened(part, self.spaces[key]) for key, part in parts.items()}
        if self.statistics:
            parts.update(self.statistics.standardize_tensors(parts))
        return self._act(parts.get("", parts), {} if masks is None else {_MASKS_INPUT: masks})

    def _act(self, observations: Any, masks: dict[str, th.Tensor]) -> th.Tensor:
        if isinstance(self.policy, ArenaPolicy):
            return self.policy(observations, **masks)
        # SB3's policies leave these steps to `predict`, in numpy.
        space = self.policy.action_space
        actions = self.policy._predict(observations, deterministic=True, **masks).reshape(-1, *(space.shape or ()))
        if not isinstance(space, spaces.Box):
            return actions
        low, high = th.tensor(space.low), th.tensor(space.high)
        return low + (actions + 1) * (high - low) / 2 if self.policy.squash_output else actions.clamp(low, high)


def _widened(part: th.Tensor, space: spaces.Space) -> th.Tensor:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return part.long()
    return part.float() if part.element_size() <= 2 else part if part.is_floating_point() else part.double()


def _statistics(agent: Experiment, env: VecEnv) -> WrapperStatistics | None:
    """Those that go into the graph. It stands in for their wrapper, so none outside that may change observations."""
    kinds: list[Any] = [make.func for make in agent.config.env_wrappers]
    if NormalizeObservation in kinds:
        outer = kinds[kinds.index(NormalizeObservation) + 1 :]
        changes_them = any(issubclass(kind, ObservationWrapper | FrameStackObservation) for kind in outer)
        if changes_them or getattr(unwrap_vec_normalize(env), "norm_obs", False):
            raise ValueError(
                "A graph cannot hold NormalizeObservation's statistics while another wrapper changes observations "
                "after it. Train with it as the last such wrapper, or with `normalize` in its place."
            )
    return WrapperStatistics.of(env)


def _own_statistics(agent: Experiment) -> WrapperStatistics | None:
    """Those that the model applies itself, having been trained behind a wrapper that the config does not have."""
    model: Any = agent.model
    return model.wrapper_statistics if getattr(model, "takes_raw_observations", False) else None


def _before_standardizing(env: VecEnv, parts: dict[str, np.ndarray], statistics: WrapperStatistics) -> dict[str, Any]:
    """The newest frame of each standardised part, as the env gave it."""
    if (normalizer := unwrap_vec_normalize(env)) and normalizer.norm_obs:
        original = by_key(normalizer.get_original_obs())
        return {key: original[key] for key in statistics.means}
    mean, std = statistics.means[""], np.sqrt(statistics.variances[""] + statistics.epsilon)
    newest = parts[""][..., -mean.shape[-1] :] if mean.ndim else parts[""]
    return {"": (newest * std + mean).astype(np.float32)}  # Gymnasium's wrapper keeps no copy.


def _stacked(stack: np.ndarray, frame: np.ndarray, dones: np.ndarray) -> np.ndarray:
    """As `VecFrameStack` takes in a frame. A stack of one frame is just that frame."""
    if stack.shape == frame.shape:
        return frame
    older = stack[..., frame.shape[-1] :].astype(frame.dtype)
    older[dones] = 0
    return np.concatenate([older, frame], -1)


class _Recording(NamedTuple):
    """Observations that the agent really meets, before any standardising; their masks; and its actions on them."""

    parts: dict[str, np.ndarray]
    masks: np.ndarray | None
    actions: np.ndarray


def _record(agent: Experiment, env: VecEnv, statistics: WrapperStatistics | None) -> _Recording:
    seen: list[dict[str, np.ndarray]] = []
    all_masks, actions = [], []
    reader, takes_masks = MaskReader(env), _takes_masks(agent.model.policy)
    part_spaces = by_key(env.observation_space)
    with seeded_play(agent.model, env, 0):
        observations: Any = env.reset()
        infos, dones = None, np.ones(env.num_envs, bool)
        for _ in range(_N_CHECKED):
            parts = {key: part.astype(part_spaces[key].dtype) for key, part in by_key(observations).items()}
            frames = _before_standardizing(env, parts, statistics) if statistics else {}
            stacks = {key: _stacked((seen[-1] if seen else parts)[key], frame, dones) for key, frame in frames.items()}
            if any(stacks[key].shape != frame.shape for key, frame in frames.items()):
                _refuse_blank_frames(frames)
            seen.append(parts | stacks)
            masks = reader.read(observations, infos, dones) if takes_masks else None
            all_masks.append(masks)
            given: Any = {} if masks is None else {_MASKS_INPUT: masks}
            actions.append(agent.model.predict(observations, deterministic=True, **given)[0])
            observations, _, dones, infos = env.step(actions[-1])
    parts = {key: np.concatenate([step[key] for step in seen]) for key in part_spaces}
    if all(masks is None for masks in all_masks) or (MASK_KEY in parts and not reader.has_method):
        return _Recording(parts, None, np.concatenate(actions))
    everything = np.ones((env.num_envs, reader.size), bool)
    masks = np.concatenate([everything if masks is None else masks for masks in all_masks])
    return _Recording(parts, masks, np.concatenate(actions))


def _refuse_blank_frames(frames: dict[str, np.ndarray]) -> None:
    if not any(frame.any() for frame in frames.values()):
        raise ValueError(
            "This env has observations of all zeros, which a graph cannot tell from the zeros that fill a new frame "
            "stack. Train with VecFrameStack under vec_env_wrapper in place of frame_stack, and export that."
        )


def export_onnx(agent: Experiment, path: str | Path) -> float:
    """Write the graph, once onnxruntime has shown that it acts as ``predict`` does. Returns the largest difference."""
    if agent.config.algo == "ppo_lstm":
        raise ValueError("A recurrent policy cannot be exported: its action depends on more than the observation.")
    runtime, _ = import_extra("onnxruntime", "export"), import_extra("onnxscript", "export")
    env = agent.evaluation_env(1)
    statistics = _statistics(agent, env)
    parts, masks, expected = _record(agent, env, statistics)
    inputs = {key or "observation": part for key, part in parts.items()}
    if masks is not None:
        inputs[_unused_name(_MASKS_INPUT, inputs)] = masks
    graph = _trace(_Actions(agent.model.policy, statistics or _own_statistics(agent)).eval(), inputs)

    (actions,) = runtime.InferenceSession(graph, providers=["CPUExecutionProvider"]).run(None, inputs)
    difference = float(np.abs(actions.astype(float) - expected).max())
    if not difference <= _MOST_ROUNDING * max(np.abs(expected).max(), 1):
        raise RuntimeError(f"The graph's actions differ from predict's by up to {difference:.1e}. Nothing is written.")
    with atomic_write(path) as file:
        file.write(graph)
    return difference


def _unused_name(name: str, inputs: dict[str, np.ndarray]) -> str:
    """A Dict observation may have a key of that name, such as the last "action"."""
    return _unused_name(f"{name}_", inputs) if name in inputs else name


def _trace(module: nn.Module, inputs: dict[str, np.ndarray]) -> bytes:
    batch = th.export.Dim("batch")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists optional packages that are not installed.
    try:
        with warnings.catch_warnings(action="ignore"), _unchecked_distributions():
            program: Any = th.onnx.export(
                module,
                tuple(th.from_numpy(rows[:2]) for rows in inputs.values()),
                input_names=list(inputs),
                output_names=[_unused_name("action", inputs)],
                dynamic_shapes=(tuple({0: batch} for _ in inputs),),
                dynamo=True,
                verbose=False,
            )
    except th.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(
            f"torch cannot turn this policy into a graph ({cause:.200}). "
            "Its own code must keep to torch's operations, with no numpy and no branch on a value."
        ) from error
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with the paths of this machine.
    return program.model_proto.SerializeToString()


@contextmanager
def _unchecked_distributions() -> Iterator[None]:
    """Their argument checks branch on values, which a graph cannot do."""
    th.distributions.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        th.distributions.Distribution.set_default_validate_args(__debug__)  # Torch's default.


def _plain_actors(policy: BasePolicy) -> list[list[tuple[th.Tensor, th.Tensor]]] | None:
    """For each actor, each layer's weights and biases; or None if these do not tell what the policy plays."""
    if any(map(has_hooks, policy.modules())):
        return None
    if isinstance(policy, MaddpgPolicy):
        return None if policy.overrides("inputs", "act") else policy.plain_actors()
    if isinstance(policy, PongPolicy) and policy.is_stock:
        if (type(policy.hidden), type(policy.output)) != (PixelLayer, nn.Linear):
            return None
        return [[(policy.hidden_weights.T, policy.hidden_biases), (policy.output.weight, policy.output.bias)]]
    if isinstance(policy, DensePolicy) and policy.is_stock and type(policy.net) is Mlp:
        parts = policy.net.plain_parts()
        return parts and [list(zip(parts[0][::2], parts[0][1::2], strict=True))]
    return None


def _has_wrapper_statistics(agent: Experiment) -> bool:
    is_wrapped = any(issubclass(make.func, NormalizeObservation) for make in agent.config.env_wrappers)
    return is_wrapped or standardize_observations(agent.statistics()) or _own_statistics(agent) is not None


def actor_state_dicts(agent: Experiment) -> list[dict[str, th.Tensor]]:
    """One state dict for each actor: ``fc1.weight``, ``fc1.bias``, ... and the ``input_*`` standardisation."""
    policy: Any = agent.model.policy
    if not isinstance(agent.model.policy, ArenaPolicy):
        raise ValueError("Plain state dicts are for cem, reinforce and maddpg. Export this agent with --format onnx.")
    if (actors := _plain_actors(policy)) is None:
        raise ValueError("This policy computes more than its dense layers tell. Export it with --format onnx.")
    if _has_wrapper_statistics(agent):
        raise ValueError("A state dict cannot hold a wrapper's statistics. Export this agent with --format onnx.")

    n_inputs = actors[0][0][0].shape[1]
    if policy.normalizer is None:
        scale, clip = getattr(policy, "input_scale", 1.0), np.inf
        if isinstance(policy, PongPolicy):  # Any lit pixel counts as 1.
            clip = 1.0
        moments = [(np.zeros(n_inputs), np.full(n_inputs, scale))] * len(actors)
    else:
        means, scales = policy.normalizer.statistics[[MEAN, SCALE]].reshape(2, len(actors), n_inputs)
        moments, clip = list(zip(means, scales, strict=True)), CLIP
    return [
        {
            "input_mean": th.tensor(mean),
            "input_scale": th.tensor(scales),
            "input_clip": th.tensor(clip),
            **{
                f"fc{depth}.{name}": tensor.detach().cpu().clone(memory_format=th.contiguous_format)
                for depth, layer in enumerate(actor, 1)
                for name, tensor in zip(("weight", "bias"), layer, strict=True)
            },
        }
        for actor, (mean, scales) in zip(actors, moments, strict=True)
    ]


def export_actors(agent: Experiment, target: Path) -> list[Path]:
    """Write ``target`` or, where each agent has its own actor, that name with ``_0``, ``_1`` and so on."""
    state_dicts = actor_state_dicts(agent)
    suffixes = [""] if len(state_dicts) == 1 else [f"_{number}" for number in range(len(state_dicts))]
    paths = [target.with_stem(target.stem + suffix) for suffix in suffixes]
    for path, state_dict in zip(paths, state_dicts, strict=True):
        with atomic_write(path) as file:
            th.save(state_dict, file)
    return paths
