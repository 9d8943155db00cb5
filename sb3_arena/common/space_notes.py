"""Facts about an env that a model should remember, kept on the env's action space.

Every SB3 algorithm takes that space from its env and saves it whole, so notes reach the files of models that know
nothing of us. They are plain JSON data, so those files still open where this package is not installed.
"""

from typing import Any, TypeVar

from gymnasium import spaces

Space = TypeVar("Space", bound=spaces.Space)

_ATTRIBUTE = "sb3_arena_notes"


def notes_of(space: spaces.Space) -> dict[str, Any]:
    """The notes on `space`, by subject. Empty if it has none."""
    return getattr(space, _ATTRIBUTE, {})


def with_notes(space: Space, notes: dict[str, Any]) -> Space:
    """Put `notes` on `space`, and return it. A wrapper that makes a new action space passes the old one's on."""
    if notes:
        setattr(space, _ATTRIBUTE, notes)
    return space
