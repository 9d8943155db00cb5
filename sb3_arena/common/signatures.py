"""What a policy class, perhaps a user's subclass, takes and leaves as it is."""

import inspect
from typing import Any


def is_ours(function: Any) -> bool:
    """Whether it comes from this package or from SB3, and not from a user."""
    return getattr(function, "__module__", "").startswith(("sb3_arena.", "stable_baselines3."))


def default_arguments(policy_class: type) -> dict[str, Any]:
    """The defaults of our own constructors, as far as `policy_class` leaves them in force and passes arguments on."""
    defaults, taken = dict[str, Any](), set[str]()
    for constructor in filter(None, (vars(base).get("__init__") for base in policy_class.__mro__)):
        parameters = inspect.signature(constructor).parameters
        if is_ours(constructor):
            with_default = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
            defaults.update((name, value) for name, value in with_default.items() if name not in taken)
        taken |= parameters.keys()
        if all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
            break
    return defaults
