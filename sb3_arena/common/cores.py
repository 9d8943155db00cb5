"""How many cores this process may use, and how processes with several threads each share them."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_n_sharing = 1
_torch_is_passive = False


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share_of(n_cores: int) -> int:
    """This process's share of so many cores: all of them, unless it is one of several workers."""
    return max(n_cores // _n_sharing, 1)


def share_cores(n_processes: int) -> None:
    """Note that this is one of so many processes that work side by side."""
    global _n_sharing
    _n_sharing *= n_processes


def how_many_at_once(n_jobs: int) -> int:
    """One job for each core, or a few more if that spares a last round with idle cores: 3 of 3 jobs on 2 cores."""
    n_cores = usable_cores()
    even = (size for size in range(n_cores, 2 * n_cores) if not 0 < n_jobs % size < n_cores)
    return min(next(even, n_cores), n_jobs)


@contextmanager
def passive_threads() -> Iterator[None]:
    """In a torch that is loaded within this block, here or in a child, idle threads sleep and leave the core free.

    By default they spin, which slows down processes that share the cores many times over.
    """
    global _torch_is_passive
    was_passive, was_set = _torch_is_passive, "OMP_WAIT_POLICY" in os.environ
    _torch_is_passive = was_passive or "torch" not in sys.modules
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        yield
    finally:
        _torch_is_passive = was_passive
        if not was_set:
            del os.environ["OMP_WAIT_POLICY"]


def threads_can_be_forked() -> bool:
    """Whether torch was loaded within `passive_threads`. Any earlier one spins, or hangs in a fork once it has run."""
    return _torch_is_passive
