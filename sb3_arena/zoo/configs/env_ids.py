"""What an env id implies: its folder name, its config section, and how to evaluate on it."""

import re
from collections.abc import Iterable
from pathlib import PurePath
from typing import TYPE_CHECKING

from sb3_arena.zoo.configs.classes import import_module

if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec

#: Ids that start with one of these and a colon belong to an adapter, not to Gymnasium's registry.
ADAPTERS = ("unity", "pettingzoo", "envpool")
UNITY_EDITOR = "unity:"


def is_unity(env_id: str) -> bool:
    """For these ids, ``n_envs`` counts player processes, each of which has parallel envs of its own."""
    return env_id.startswith("unity:")


def is_turn_based(env_id: str) -> bool:
    from sb3_arena.envs.turn_based import turn_based_maker

    return turn_based_maker(env_id) is not None


def _short_id(env_id: str) -> str:
    prefix, _, rest = env_id.partition(":")
    if prefix == "unity":
        return f"unity:{PurePath(rest).stem or 'editor'}"
    return env_id if prefix in ADAPTERS else env_id.rpartition(":")[2]


def folder_name(env_id: str) -> str:
    """``sb3_arena/Pong-v0`` -> ``sb3_arena-Pong-v0``, as in the zoo."""
    return re.sub(r"[^\w.-]", "-", _short_id(env_id))


def env_spec(env_id: str) -> "EnvSpec | None":
    """Gymnasium's entry for the id, or None for an adapter's. An unknown id is an error."""
    from sb3_arena.envs.make import find_spec

    module, colon, _ = env_id.partition(":")
    if colon and module in ADAPTERS:
        return None
    if colon:
        import_module(module, f"env {env_id}")
    return find_spec(env_id)


def full_id(env_id: str) -> str:
    """The id with its version: ``CartPole`` -> ``CartPole-v1``."""
    spec = env_spec(env_id)
    module, colon, _ = env_id.rpartition(":")
    return module + colon + spec.id if spec else env_id


def _entry_point(env_id: str) -> str:
    spec = env_spec(env_id)
    return str(spec.entry_point) if spec else ""


def is_atari(env_id: str) -> bool:
    return "AtariEnv" in _entry_point(env_id)


def section_names(env_id: str) -> list[str]:
    """The config sections that can serve this env, best first."""
    family = [prefix for prefix in ADAPTERS if env_id.startswith(f"{prefix}:")]
    if is_atari(env_id):
        family = ["atari"]
    elif is_turn_based(env_id):
        family = ["turn_based", *family]
    elif is_unity(env_id) and env_id != UNITY_EDITOR:
        from sb3_arena.envs.unity.process import build_names

        family = [*(f"unity:{name}" for name in build_names(env_id.removeprefix("unity:")) if name), *family]
    # envpool plays the same tasks as Gymnasium, under the same names.
    return [env_id, _short_id(env_id), env_id.removeprefix("envpool:"), *family, "default"]


def other_versions(env_id: str, sections: Iterable[object]) -> list[str]:
    """The sections that name this env but for its version, or its capitals: Hopper-v4 for Hopper-v5."""

    def task(name: str) -> str:
        return re.sub(r"[-_]v\d+$", "", _short_id(name).removeprefix("envpool:").lower())

    wanted = task(env_id)
    return [name for name in sections if isinstance(name, str) and task(name) == wanted]


def plays_deterministically(env_id: str) -> bool:
    """As in the zoo, Atari and MiniGrid agents sample their actions, since greedy ones get stuck in loops there."""
    return not re.search("AtariEnv|minigrid", _entry_point(env_id))
