"""Keeping thread pools out of the way of small updates."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch as th
from threadpoolctl import ThreadpoolController

#: In multiplications for one pass of a batch. Below this, handing work to a second thread takes as long as doing it.
LEAST_SHARED_WORK = 20_000_000


def threads_for(work: int) -> int:
    """How many threads repay their cost on `work` multiplications: one, or as many as torch has been given."""
    return th.get_num_threads() if work >= LEAST_SHARED_WORK else 1


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Idle threads are not free: they spin on cores that the env could use."""
    before = th.get_num_threads()
    th.set_num_threads(count)
    try:
        yield
    finally:
        th.set_num_threads(before)


@cache
def _blas_libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@contextmanager
def blas_threads(count: int) -> Iterator[None]:
    """The threads of numpy's products, whose rounding depends on how many there are."""
    before = [(blas, blas.get_num_threads()) for blas in _blas_libraries()]
    try:
        for blas, _ in before:
            blas.set_num_threads(count)
        yield
    finally:
        for blas, old_count in before:
            blas.set_num_threads(old_count)


@contextmanager
def threads_sized_for(work: int) -> Iterator[None]:
    """Both torch's threads and numpy's, for an update whose forward pass makes `work` multiplications."""
    count = threads_for(work)
    with torch_threads(count), blas_threads(count):
        yield
