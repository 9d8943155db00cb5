"""Tuple and nested observations as the one flat Dict that SB3 can hold."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

from gymnasium import spaces


def is_nested(space: spaces.Space) -> bool:
    """Whether the space is a Tuple, or a Dict with a Tuple or a Dict inside."""
    if isinstance(space, spaces.Dict):
        return any(isinstance(part, spaces.Dict | spaces.Tuple) for part in space.values())
    return isinstance(space, spaces.Tuple)


def leaves(observation: Any, keys: Container[str] | None = None) -> dict[str, Any]:
    """Return the parts of a nested observation by their paths, such as "0" or "arm/joints".

    :param observation: tuples and dicts within each other. A batch of them or their space will do too.
    :param keys: the paths, if they are known. Then a list may stand for a tuple, and a tuple for an array.
    """
    parts = list(_walk(observation, "", keys))
    flat = dict(parts)
    if len(flat) < len(parts):
        raise ValueError("Two parts of the observation have the same path. Rename the key that has a '/' in it.")
    return flat


def _walk(branch: Any, prefix: str, keys: Container[str] | None) -> Iterator[tuple[str, Any]]:
    for name, part in branch.items() if isinstance(branch, Mapping) else enumerate(branch):
        path = f"{prefix}{name}"
        is_branch = isinstance(part, Mapping | tuple | spaces.Tuple) or (keys is not None and isinstance(part, list))
        if is_branch and path not in (keys or ()):
            yield from _walk(part, f"{path}/", keys)
        else:
            yield path, part


def flat_space(space: spaces.Space) -> spaces.Space:
    """Return the Dict of a nested space's leaves, or any other space as it is. Each leaf must fit in an array."""
    for part in leaves((space,)).values():
        if part.shape is None:
            raise ValueError(
                f"Observations of {type(part).__name__} have no fixed shape. Turn them into arrays with a wrapper."
            )
    return spaces.Dict(leaves(space)) if is_nested(space) else space
