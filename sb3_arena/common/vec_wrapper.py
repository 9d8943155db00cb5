"""The base of the wrappers that we put around an env unasked, and a way to copy an env with any wrappers."""

import inspect
from typing import Any

from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper


class TransparentWrapper(VecEnvWrapper):
    """Unlike SB3's wrappers, it shows the `reset_infos` of the env inside, and can be pickled and copied."""

    @property
    def reset_infos(self) -> list[dict[str, Any]]:
        return first_infos(self.venv)

    @reset_infos.setter
    def reset_infos(self, blanks: list[dict[str, Any]]) -> None:
        """SB3's constructor sets a list of the wrapper's own, which nothing ever fills."""

    def __getstate__(self) -> dict[str, Any]:
        return _state_of(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        _restored(self, state)


def layers(env: VecEnv) -> list[Any]:
    """The wrappers from the outside in, and then the env."""
    return [env, *layers(env.venv)] if isinstance(env, VecEnvWrapper) else [env]


def first_infos(env: VecEnv) -> list[dict[str, Any]]:
    """The info of each parallel env's latest reset. A wrapper that regroups the envs has a method of this name."""
    while isinstance(env, VecEnvWrapper):
        if hasattr(type(env), "first_infos"):
            return env.first_infos()
        env = env.venv
    return env.reset_infos


def copyable(env: VecEnv) -> Any:
    """What to pickle or deep-copy to get a copy of `env`. SB3's own wrappers refuse, or leave out the env inside."""
    return _StandIn(env) if isinstance(env, VecEnvWrapper) and not isinstance(env, TransparentWrapper) else env


class _StandIn:
    def __init__(self, original: VecEnvWrapper) -> None:
        self.original = original

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (type(self.original), _state_of(self.original))


def _state_of(wrapper: VecEnvWrapper) -> dict[str, Any]:
    return {**vars(wrapper), "venv": copyable(wrapper.venv), "class_attributes": None}


def _rebuilt(kind: type[VecEnvWrapper], state: dict[str, Any]) -> VecEnvWrapper:
    return _restored(kind.__new__(kind), state)


def _restored(wrapper: VecEnvWrapper, state: dict[str, Any]) -> VecEnvWrapper:
    vars(wrapper).update(state, class_attributes=dict(inspect.getmembers(type(wrapper))))
    return wrapper
