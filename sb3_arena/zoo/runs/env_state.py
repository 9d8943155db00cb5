"""The state of a stack of VecEnv wrappers and of the simulator inside, as arrays and plain data."""

from collections.abc import Iterator
from typing import Any

from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import (
    VecEnv,
    VecEnvWrapper,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
    unwrap_vec_normalize,
)

from sb3_arena.common.monitor import EpisodeMonitor

Statistics = dict[str, dict[str, Any]]


def _running_statistics(env: VecEnv) -> dict[str, RunningMeanStd]:
    normalizer = unwrap_vec_normalize(env)
    if normalizer is None:
        return {}
    observations = normalizer.obs_rms if normalizer.norm_obs else {}
    by_key = observations if isinstance(observations, dict) else {"": observations}
    return {"returns": normalizer.ret_rms, **{f"observations/{key}": running for key, running in by_key.items()}}


def get_statistics(env: VecEnv) -> Statistics:
    """The means, variances and counts of the env's ``VecNormalize``; empty if it has none."""
    return {name: dict(vars(running.copy())) for name, running in _running_statistics(env).items()}


def set_statistics(env: VecEnv, statistics: Statistics) -> None:
    targets = _running_statistics(env)
    if targets.keys() - {"returns"} != statistics.keys() - {"returns"}:
        raise ValueError("The model and the config disagree on `normalize`. Set it as it was in the model's own run.")
    for name in targets.keys() & statistics.keys():
        vars(targets[name]).update({key: statistics[name][key] for key in ("mean", "var", "count")})


def _layers(env: VecEnv) -> Iterator[Any]:
    yield env
    if isinstance(env, VecEnvWrapper):
        yield from _layers(env.venv)


def _holders(layer: Any) -> list[tuple[Any, str]] | None:
    """Where one of SB3's wrappers keeps the episodes in play. None for any other layer."""
    if type(layer) is VecNormalize:
        return [(layer, "returns"), (layer, "old_obs")]
    if type(layer) is VecFrameStack:
        stacks = layer.stacked_obs
        by_key = getattr(stacks, "sub_stacked_observations", {"": stacks})
        return [(stack, "stacked_obs") for stack in by_key.values()]
    return [] if type(layer) is VecTransposeImage else None


def get_env_state(env: VecEnv) -> list[Any]:
    """One entry for each layer from the outside in, None where a layer cannot tell its state."""
    states: list[Any] = []
    for layer in _layers(env):
        if (holders := _holders(layer)) is not None:
            states.append([getattr(*holder) for holder in holders])
        else:
            # Asked of the class, because a wrapper forwards unknown attributes to the env inside it.
            states.append(layer.state_dict() if hasattr(type(layer), "state_dict") else None)
    return states


def is_complete(states: list[Any]) -> bool:
    """Whether these states are enough to carry on the episodes in play."""
    return all(state is not None for state in states)


def set_env_state(env: VecEnv, states: list[Any]) -> None:
    """Restore every layer or, if the states are not complete, only the episode log."""
    for layer, state in zip(_layers(env), states, strict=True):
        if not (is_complete(states) or isinstance(layer, EpisodeMonitor)):
            continue
        if (holders := _holders(layer)) is None:
            layer.load_state_dict(state)
        else:
            for (holder, name), value in zip(holders, state, strict=True):
                setattr(holder, name, value)
