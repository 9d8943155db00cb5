"""Keeping torch's thread pool out of the way of small updates."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch as th


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Small operations gain nothing from more threads, and idle ones spin on cores that the env could use."""
    before = th.get_num_threads()
    th.set_num_threads(1)
    try:
        yield
    finally:
        th.set_num_threads(before)
