"""An agent without this package: an ONNX graph, and an actor's weights as a plain state dict."""

import contextlib
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize
from torch import nn

from sb3_arena.common.files import atomic_write
from sb3_arena.common.normalizer import CLIP, MEAN, SCALE
from sb3_arena.maddpg.policies import MlpPolicy as MaddpgPolicy
from sb3_arena.networks.policies import DensePolicy
from sb3_arena.reinforce.pong_policy import PongPolicy
from sb3_arena.zoo.configs.classes import import_extra
from sb3_arena.zoo.runs.evaluation import seeded_play
from sb3_arena.zoo.runs.experiment import Experiment

# Rounding is usually near 1e-6. A graph that is really wrong is off by far more than this.
_MOST_ROUNDING = 1e-3
_N_CHECKED = 200

Inputs = dict[str, np.ndarray]
_SINGLE_INPUT = "observation"


def _as_inputs(observations: Any) -> Inputs:
    return observations if isinstance(observations, dict) else {_SINGLE_INPUT: observations}


class _Actions(nn.Module):
    """A batch of the env's own observations -> what ``predict(deterministic=True)`` gives after ``VecNormalize``."""

    def __init__(self, agent: Experiment, env: VecEnv) -> None:
        super().__init__()
        self.policy, self.is_own = agent.model.policy, agent.is_own
        self.is_dict = isinstance(env.observation_space, spaces.Dict)
        parts = dict(env.observation_space) if self.is_dict else {_SINGLE_INPUT: env.observation_space}  # type: ignore[call-overload]
        self.names = list(parts)
        self.moments, self.clip = {}, 0.0
        if normalizer := _observation_normalizer(env):
            if agent.config.frame_stack:
                raise ValueError("An agent with both `normalize` and `frame_stack` cannot be exported.")
            self.clip = normalizer.clip_obs
            statistics: dict[str, Any] = _as_inputs(normalizer.obs_rms)
            for name, running in statistics.items():
                self.moments[name] = th.tensor(running.mean), th.tensor(np.sqrt(running.var + normalizer.epsilon))

    def forward(self, *tensors: th.Tensor) -> th.Tensor:
        inputs = dict(zip(self.names, tensors, strict=True))
        for name, (mean, deviation) in self.moments.items():
            inputs[name] = ((inputs[name] - mean) / deviation).float().clamp(-self.clip, self.clip)
        observations = inputs if self.is_dict else inputs[_SINGLE_INPUT]
        if self.is_own:
            return self.policy(observations)
        space = self.policy.action_space
        actions = self.policy._predict(observations, deterministic=True).reshape(-1, *(space.shape or ()))
        if not isinstance(space, spaces.Box):
            return actions
        low, high = th.tensor(space.low), th.tensor(space.high)
        return low + (actions + 1) * (high - low) / 2 if self.policy.squash_output else actions.clamp(low, high)


def _observation_normalizer(env: VecEnv) -> VecNormalize | None:
    normalizer = unwrap_vec_normalize(env)
    return normalizer if normalizer and normalizer.norm_obs else None


def _recording(agent: Experiment, env: VecEnv) -> tuple[Inputs, np.ndarray]:
    """Observations that the agent really meets, before normalisation, and its actions on them."""
    normalizer, seen, chosen = _observation_normalizer(env), [], []
    with seeded_play(agent.model, env, 0):
        observations: Any = env.reset()
        for _ in range(_N_CHECKED):
            raw = _as_inputs(normalizer.get_original_obs() if normalizer else observations)
            seen.append({name: part.copy() for name, part in raw.items()})
            chosen.append(agent.model.predict(observations, deterministic=True)[0])
            observations = env.step(chosen[-1])[0]
    return {name: np.concatenate([step[name] for step in seen]) for name in seen[0]}, np.concatenate(chosen)


def export_onnx(agent: Experiment, path: str | Path) -> float:
    """Write the graph, once onnxruntime has shown that it acts as ``predict`` does. Returns the largest difference."""
    if agent.config.algo == "ppo_lstm":
        raise ValueError("A recurrent policy cannot be exported: its action depends on more than the observation.")
    runtime, _ = import_extra("onnxruntime", "export"), import_extra("onnxscript", "export")
    env = agent.evaluation_env(1)
    module = _Actions(agent, env).eval()
    inputs, expected = _recording(agent, env)

    batch = th.export.Dim("batch")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It lists optional packages that are not installed.
    with warnings.catch_warnings(action="ignore"), _unchecked_distributions():
        program: Any = th.onnx.export(
            module,
            tuple(th.from_numpy(inputs[name][:2]) for name in module.names),
            input_names=module.names,
            output_names=["action"],
            dynamic_shapes=(tuple({0: batch} for _ in module.names),),
            dynamo=True,
            verbose=False,
        )
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with the paths of this machine.
    graph = program.model_proto.SerializeToString()

    (actions,) = runtime.InferenceSession(graph, providers=["CPUExecutionProvider"]).run(None, inputs)
    difference = float(np.abs(actions.astype(float) - expected).max())
    if not difference <= _MOST_ROUNDING * max(np.abs(expected).max(), 1):
        raise RuntimeError(f"The graph's actions differ from predict's by up to {difference:.1e}. Nothing is written.")
    with atomic_write(path) as file:
        file.write(graph)
    return difference


@contextlib.contextmanager
def _unchecked_distributions() -> Any:
    """Their argument checks branch on values, which a graph cannot do."""
    before = th.distributions.Distribution._validate_args
    th.distributions.Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        th.distributions.Distribution.set_default_validate_args(before)


def actor_state_dicts(agent: Experiment) -> list[dict[str, th.Tensor]]:
    """One state dict for each actor: ``fc1.weight``, ``fc1.bias``, ... and the ``input_*`` standardisation."""
    policy: Any = agent.model.policy
    if isinstance(policy, MaddpgPolicy):
        layers = policy.actor.split(policy.actor.weights)
        actors = [[(weights[i].T, biases[i, 0]) for weights, biases in layers] for i in range(policy.actor.copies)]
    elif isinstance(policy, PongPolicy):
        actors = [[(policy.hidden_weights.T, policy.hidden_biases), (policy.output.weight, policy.output.bias)]]
    elif isinstance(policy, DensePolicy):
        actors = [[(layer.weight, layer.bias) for layer in policy.net if isinstance(layer, nn.Linear)]]
    else:
        raise ValueError("Plain state dicts are for cem, reinforce and maddpg. Export this agent with --format onnx.")
    if any(name.startswith("observations") for name in agent.statistics()):
        raise ValueError("A state dict cannot hold the config's `normalize`. Export this agent with --format onnx.")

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
