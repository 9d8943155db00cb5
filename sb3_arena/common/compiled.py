"""The one way in which this package compiles a function."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba


def compiled(function: Callable[..., Any], reorder_sums: bool = False) -> Any:
    """Compile with numba on first call, and keep the result on disk for later processes.

    Division follows numpy's rules, since Python's check for zero would stop loops from being vectorised.

    :param reorder_sums: let sums be taken in any order, without which they cannot be vectorised either.
    """
    dispatcher = numba.njit(error_model="numpy", fastmath={"reassoc"} if reorder_sums else False)(function)
    with suppress(RuntimeError):  # Raised when neither the install nor the home folder can be written to.
        dispatcher.enable_caching()
    return dispatcher
