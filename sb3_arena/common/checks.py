"""Checks on what users pass in. Each error names the cause and the remedy."""

import math
from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

import numpy as np


def unknown_name(kind: str, name: object, valid: Iterable[object]) -> ValueError:
    """Build the error for a name that is not among the valid ones, pointing to the nearest."""
    names = {str(option).lower(): str(option) for option in valid}
    nearest = get_close_matches(str(name).lower(), names, n=1)
    if nearest:
        return ValueError(f"Unknown {kind} {name!r}. Did you mean {names[nearest[0]]!r}?")
    options = sorted(names.values())
    return ValueError(f"Unknown {kind} {name!r}. Choose from: {', '.join(options[:30])}{', ...' * (len(options) > 30)}")


def check_choice(name: str, value: object, valid: Iterable[object]) -> None:
    options = list(valid)
    if value not in options:
        raise unknown_name(name, value, options)


def check_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_number(
    name: str,
    value: Any,
    least: float = -math.inf,
    most: float = math.inf,
    *,
    above: float = -math.inf,
    below: float = math.inf,
) -> None:
    """Refuse anything but a finite number in the range; `above` and `below` exclude their bound."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and least <= value <= most and above < value < below):
        bounds = {"at least": least, "above": above, "at most": most, "below": below}
        rule = " and ".join(f"{words} {bound:g}" for words, bound in bounds.items() if math.isfinite(bound))
        raise ValueError(f"{name} must be {f'a number {rule}' if rule else 'a finite number'}, not {value!r}.")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r}.")


def check_finite(source: str, values: Any, remedy: str = "Check the env for a division by zero or an overflow") -> None:
    """Stop before a NaN or an infinity spreads into the model."""
    if not np.isfinite(values).all():
        raise FloatingPointError(f"NaN or infinity in {source}. {remedy}.")
