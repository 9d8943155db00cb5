"""The state of a stack of VecEnv wrappers and of the simulator inside, as arrays and plain data."""

from typing import Any

from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize, VecTransposeImage

from sb3_arena.common.monitor import VecOuterEnds
from sb3_arena.common.vec_wrapper import layers


def _holders(layer: Any) -> list[tuple[Any, str]] | None:
    """Where one of SB3's wrappers keeps the episodes in play. None for any other layer."""
    if type(layer) is VecNormalize:
        return [(layer, "returns"), (layer, "old_obs")]
    if type(layer) is VecFrameStack:
        stacks = layer.stacked_obs
        by_key = getattr(stacks, "sub_stacked_observations", {"": stacks})
        return [(stack, "stacked_obs") for stack in by_key.values()]
    return [] if type(layer) is VecTransposeImage else None


def _layers_with_state(env: VecEnv) -> list[Any]:
    return [layer for layer in layers(env) if type(layer) is not VecOuterEnds]


def get_env_state(env: VecEnv) -> list[Any]:
    """One entry for each layer from the outside in, None where a layer cannot tell its state."""
    states: list[Any] = []
    for layer in _layers_with_state(env):
        if (holders := _holders(layer)) is not None:
            states.append([getattr(*holder, None) for holder in holders])
        else:
            # Asked of the class, because a wrapper forwards unknown attributes to the env inside it.
            states.append(layer.state_dict() if hasattr(type(layer), "state_dict") else None)
    return states


def can_carry_on(env: VecEnv, states: list[Any]) -> bool:
    """Whether these states are enough to carry on the episodes in play."""
    return len(states) == len(_layers_with_state(env)) and all(state is not None for state in states)


def set_env_state(env: VecEnv, states: list[Any]) -> None:
    for layer, state in zip(_layers_with_state(env), states, strict=True):
        if (holders := _holders(layer)) is None:
            layer.load_state_dict(state)
        else:
            for (holder, name), value in zip(holders, state, strict=True):
                setattr(holder, name, value)
