"""Facts about an env that a saved model must keep, such as the shapes of Unity's sensors.

They ride on the action space: every algorithm saves that, SB3's included, and observation wrappers pass it on
untouched. They are plain data, so SB3 opens such a model without this package, and they do not affect equality.
"""

import copy
from typing import Any, TypeVar

from gymnasium import spaces

Space = TypeVar("Space", bound=spaces.Space)


def labels_of(space: spaces.Space) -> dict[str, Any]:
    return getattr(space, "labels", {})


def labelled(space: Space, **labels: Any) -> Space:
    """A copy of `space` with these labels added to its own. Each is made of dicts, lists, strings and numbers."""
    if not labels:
        return space
    twin: Any = copy.deepcopy(space)
    twin.labels = {**labels_of(space), **labels}
    return twin
