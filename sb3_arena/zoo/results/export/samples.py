"""Observations on which to check an export: those that the agent meets in its env or, with no env, random ones."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecEnv, unwrap_vec_normalize

from sb3_arena.common.features import unflatten
from sb3_arena.common.masks import MASK_KEY, MaskReader, mask_size
from sb3_arena.common.wrapper_statistics import WrapperStatistics, by_key
from sb3_arena.envs.agent_slots import AgentsAsSlots
from sb3_arena.envs.players import fits, takes_masks
from sb3_arena.maddpg.policies import MlpPolicy as MaddpgPolicy
from sb3_arena.zoo.runs.agent_base import Agent
from sb3_arena.zoo.runs.evaluation import seeded_play

N_SAMPLES = 200


class Samples(NamedTuple):
    """Observations by key, before any standardising; masks that are not among them; and `predict`'s actions."""

    parts: dict[str, np.ndarray]
    masks: np.ndarray | None
    actions: np.ndarray
    are_real: bool = True


def take_samples(agent: Agent) -> Samples:
    if not agent.has_env:
        return _drawn(agent)
    model, env = agent.model, agent.evaluation_env(1)
    # A policy that learned by self-play is evaluated on the bare game, where it can play every agent.
    if not fits(model, env.observation_space, env.action_space) and agent.outer_statistics() is None:
        env = AgentsAsSlots(env)
    return _played(agent, env) if fits(model, env.observation_space, env.action_space) else _drawn(agent)


def predict(agent: Agent, raw_observations: Any, masks: np.ndarray | None) -> np.ndarray:
    """The deterministic actions for a batch that no wrapper has standardised. Masks go to a model that takes them."""
    model, statistics = agent.model, agent.outer_statistics()
    if statistics:
        raw_observations = statistics.standardize(raw_observations, model.observation_space)
    options: Any = {"action_masks": masks} if masks is not None and takes_masks(model) else {}
    return model.predict(raw_observations, deterministic=True, **options)[0]


def random_rows(agent: Agent, rng: np.random.Generator) -> np.ndarray:
    """Flattened raw observations, spread as in training where the model's statistics tell how that was."""
    space, statistics = agent.model.observation_space, agent.wrapper_statistics()
    centres, spreads = _own_moments(agent.model.policy) if statistics is None else (0.0, 1.0)
    values, columns = rng.normal(centres, spreads, (N_SAMPLES, spaces.flatdim(space))), []
    for key, part in by_key(space).items():
        own, values = np.split(values, [spaces.flatdim(part)], 1)
        if statistics and key in statistics.means:
            mean, variance = (_for_each_frame(each[key], part) for each in (statistics.means, statistics.variances))
            columns.append(mean + np.sqrt(variance) * own)
        elif isinstance(part, spaces.Box) and part.dtype.kind == "f":
            columns.append(own.clip(part.low.ravel(), part.high.ravel()))
        elif isinstance(part, spaces.Box):
            # Most of a picture may be background, so the share of values at the lower bound varies from row to row.
            low, high = part.low.ravel().clip(-255).astype(float), part.high.ravel().astype(float)
            steps = (np.minimum(high - low, 255) * rng.random(own.shape)).round()
            columns.append(np.minimum(low + steps * (rng.random(own.shape) < rng.random((N_SAMPLES, 1)) ** 3), high))
        elif isinstance(part, spaces.MultiBinary):
            columns.append(rng.integers(2, size=own.shape))
        else:
            sizes = np.ravel(part.n if isinstance(part, spaces.Discrete) else part.nvec)
            columns += [rng.integers(size, size=(N_SAMPLES, 1)) == np.arange(size) for size in sizes]
    return np.concatenate(columns, 1, dtype=np.float32)


def _own_moments(policy: Any) -> tuple[Any, Any]:
    """The mean and standard deviation by which one of our policies standardises each value of its observation."""
    if getattr(policy, "normalizer", None) is None:
        return 0.0, 1.0
    if not isinstance(policy, MaddpgPolicy):
        return policy.normalizer.moments()
    by_actor = zip(policy.input_moments() or (), policy.actor_agents.values(), strict=True)
    by_agent = {position: moments for moments, positions in by_actor for position in positions}
    means, stds = np.hstack([by_agent[position] for position in range(policy.n_agents)])
    return means, stds


def _for_each_frame(values: np.ndarray, part: spaces.Space) -> np.ndarray:
    return np.tile(values, spaces.flatdim(part) // values.size).ravel()


def random_masks(sizes: list[int] | tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    """(samples, options) for choices of these sizes. Each choice keeps an option, and every other row keeps all."""
    draws = [rng.random((N_SAMPLES, size)) for size in sizes]
    masks = np.hstack([(draw > 0.5) | (draw == draw.max(1, keepdims=True)) for draw in draws])
    masks[::2] = True
    return masks


def as_parts(rows: np.ndarray, space: spaces.Space) -> dict[str, np.ndarray]:
    """Flattened observations -> their parts by key, in the shapes and types that an env gives."""
    return {key: part.astype(by_key(space)[key].dtype) for key, part in by_key(unflatten(rows, space)).items()}


def _drawn(agent: Agent) -> Samples:
    model, rng, masks = agent.model, np.random.default_rng(0), None
    parts = as_parts(random_rows(agent, rng), model.observation_space)
    # Of SB3's algorithms, those that take masks at all cannot do without.
    if takes_masks(model) and getattr(model, "expects_masks", MASK_KEY not in parts):
        roster = getattr(model, "roster", None)
        n_options = roster.n_options if roster else mask_size(model.action_space)
        masks = random_masks([n_options], rng) if n_options else None
    return Samples(parts, masks, predict(agent, parts.get("", parts), masks), are_real=False)


def _played(agent: Agent, env: VecEnv) -> Samples:
    seen: list[dict[str, np.ndarray]] = []
    all_masks, actions = [], []
    reader, statistics, part_spaces = MaskReader(env), WrapperStatistics.of(env), by_key(env.observation_space)
    with seeded_play(agent.model, env, 0):
        observations: Any = env.reset()
        infos, dones = None, np.ones(env.num_envs, bool)
        for _ in range(-(-N_SAMPLES // env.num_envs)):
            parts = {key: part.astype(part_spaces[key].dtype) for key, part in by_key(observations).items()}
            frames = _before_standardizing(env, parts, statistics) if statistics else {}
            stacks = {key: _stacked((seen[-1] if seen else parts)[key], frame, dones) for key, frame in frames.items()}
            if any(stacks[key].shape != frame.shape for key, frame in frames.items()):
                _refuse_blank_frames(frames)
            seen.append(parts | stacks)
            masks = reader.read(observations, infos, dones) if takes_masks(agent.model) else None
            all_masks.append(masks)
            options: Any = {} if masks is None else {"action_masks": masks}
            actions.append(agent.model.predict(observations, deterministic=True, **options)[0])
            observations, _, dones, infos = env.step(actions[-1])
    parts = {key: np.concatenate([step[key] for step in seen]) for key in part_spaces}
    if all(masks is None for masks in all_masks) or (MASK_KEY in parts and not reader.has_method):
        return Samples(parts, None, np.concatenate(actions))
    everything = np.ones((env.num_envs, reader.size), bool)
    masks = np.concatenate([everything if masks is None else masks for masks in all_masks])
    return Samples(parts, masks, np.concatenate(actions))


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


def _refuse_blank_frames(frames: dict[str, np.ndarray]) -> None:
    if not any(frame.any() for frame in frames.values()):
        raise ValueError(
            "This env has observations of all zeros, which a graph cannot tell from the zeros that fill a new frame "
            "stack. Train with VecFrameStack under vec_env_wrapper in place of frame_stack, and export that."
        )
