"""Checks on what users pass in, and the limits on sizes. Each error names the cause and the remedy."""

import math
import reprlib
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from difflib import get_close_matches
from itertools import pairwise
from numbers import Integral, Real
from typing import Any

import numpy as np

# The limits lie far above real use. They turn a slip or a damaged file into an error before memory is taken.
MAX_DEPTH = 32
MAX_LAYERS = 100
MAX_WEIGHTS = 100_000_000
MAX_ARRAY_VALUES = 250_000_000
#: The largest value of each setting that sizes something, wherever it is given: in Python, a config or a model file.
SIZE_LIMITS = {
    name: limit
    for limit, names in {
        100: ("n_critics", "n_lstm_layers"),
        256: ("n_workers", "n_processes", "n_players"),
        1_000: ("frame_stack", "n_stack", "stack_size"),
        16_384: ("n_envs", "n_eval_envs"),
        100_000: ("pop_size", "n_top", "n_delta", "n_quantiles", "gradient_steps"),
        1_000_000: ("n_episodes", "n_eval_episodes", "stats_window_size"),
        10_000_000: ("batch_size", "n_steps"),
        1_000_000_000: ("buffer_size",),
    }.items()
    for name in names
}


def unknown_name(kind: str, name: object, valid: Iterable[object], remedy: str = "") -> ValueError:
    """Build the error for a name that is not valid. It gives the nearest, or else the remedy, or else the choices."""
    names = {str(option).lower(): str(option) for option in valid}
    name = name[:200] if isinstance(name, str) else name
    nearest = get_close_matches(str(name).lower(), names, n=1)
    if nearest:
        return ValueError(f"Unknown {kind} {name!r}. Did you mean {names[nearest[0]]!r}?")
    options = sorted(names.values())
    remedy = remedy or f"Choose from: {', '.join(options[:30])}{', ...' * (len(options) > 30)}"
    return ValueError(f"Unknown {kind} {name!r}. {remedy}")


def check_choice(name: str, value: object, valid: Iterable[object]) -> None:
    options = list(valid)
    if value not in options:
        raise unknown_name(name, value, options)


def check_count(name: str, value: Any, least: int = 1, most: int | None = None) -> None:
    """Refuse anything but a whole number in the range. `most` defaults to the name's entry in `SIZE_LIMITS`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {reprlib.repr(value)}.")
    most = SIZE_LIMITS.get(name) if most is None else most
    if most is not None and int(value) > most:
        raise _over_limit(name, int(value), most)


def _over_limit(name: str, value: float, most: int) -> ValueError:
    shown = f"{value:,.0f}" if value < 1e15 else f"{Decimal(value):.0e}"  # A float cannot hold every whole number.
    return ValueError(f"{name} is {shown}, and the limit is {most:,}. Lower it.")


def check_sizes(settings: Mapping[Any, Any]) -> None:
    """Hold each setting that `SIZE_LIMITS` names to its limit, whether or not anything else checks it."""
    for name, value in settings.items():
        if name in SIZE_LIMITS and isinstance(value, int | float) and value > SIZE_LIMITS[name]:
            raise _over_limit(name, value, SIZE_LIMITS[name])


def check_array_size(what: str, *shape: int) -> None:
    """Call it before filling an array whose shape comes from settings. `what` names them: "pop_size x weights"."""
    if (n_values := math.prod(map(int, shape))) > MAX_ARRAY_VALUES:
        raise ValueError(f"{what} makes {n_values:,} values, and the limit is {MAX_ARRAY_VALUES:,}. Lower one of them.")


def count_weights(sizes: Sequence[int]) -> int:
    """The weights and biases of dense layers from `sizes[0]` inputs to `sizes[-1]` outputs."""
    return sum((int(n_inputs) + 1) * int(n_outputs) for n_inputs, n_outputs in pairwise(sizes))


def check_layers(sizes: Sequence[int], copies: int = 1) -> None:
    """Call it before building `copies` networks from `sizes[0]` inputs to `sizes[-1]` outputs."""
    if len(sizes) - 2 > MAX_LAYERS:
        raise ValueError(f"net_arch has {len(sizes) - 2:,} layers, and the limit is {MAX_LAYERS}.")
    for size in sizes:
        check_count("Each size in net_arch", size)
    if copies * count_weights(sizes) > MAX_WEIGHTS:
        raise _too_many_weights()


def hidden_layers(net_arch: Any) -> dict[str, list[int]]:
    """Any of SB3's forms of `net_arch`, checked: the sizes under each network's name, or under "" for a plain list."""
    if isinstance(net_arch, list | tuple) and len(net_arch) == 1 and isinstance(net_arch[0], Mapping):
        net_arch = net_arch[0]  # The form from before SB3 1.8, which it still takes.
    networks = dict(net_arch) if isinstance(net_arch, Mapping) else {"": net_arch}
    for sizes in networks.values():
        if not isinstance(sizes, list | tuple) or any(isinstance(size, Mapping) for size in sizes):
            raise ValueError(
                "net_arch must be a list of layer sizes, such as [64, 64], or one for each network, such as "
                f"dict(pi=[32], vf=[64]), not {reprlib.repr(net_arch)}."
            )
        check_layers([1, *sizes, 1])
    return {name: list(sizes) for name, sizes in networks.items()}


@contextmanager
def limited_weights() -> Iterator[None]:
    """Hold the modules built inside to `MAX_WEIGHTS` in all, for networks whose sizes only their own code knows.

    Torch's layers register a weight before they fill it, so the memory of one that is refused is never touched.
    """
    from torch.nn.modules.module import register_module_parameter_registration_hook

    n_weights, thread = 0, threading.get_ident()

    def count(module: Any, name: str, parameter: Any) -> None:
        nonlocal n_weights
        if threading.get_ident() == thread:
            n_weights += parameter.data.numel()
            if n_weights > MAX_WEIGHTS:
                raise _too_many_weights()

    try:
        with register_module_parameter_registration_hook(count):
            yield
    except RuntimeError as error:
        if "DefaultCPUAllocator" not in str(error):  # Torch has no exception of its own for a lack of main memory.
            raise
        raise ValueError("The networks do not fit in memory. Use smaller layers or observations.") from error


def _too_many_weights() -> ValueError:
    return ValueError(
        f"The networks would have more than {MAX_WEIGHTS:,} weights, which is the limit. "
        "Use a smaller net_arch, or smaller observations."
    )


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
