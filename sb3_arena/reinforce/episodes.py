"""Episodes in play, and the store of finished ones whose weights decay with age."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from sb3_arena.common.encoding import saved_as

Columns = dict[str, np.ndarray]


@saved_as("REINFORCE queue")
@dataclass
class Queue:
    """Named columns that grow at one end and are dropped from the other, in constant time for each row."""

    #: Views of the rows now held.
    columns: Columns = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._buffers = self.columns
        self._begin = 0
        self._end = self._capacity = len(next(iter(self.columns.values()), ()))

    def __len__(self) -> int:
        return self._end - self._begin

    def extend(self, rows: Columns) -> None:
        n_rows = len(next(iter(rows.values())))
        if self._end + n_rows > self._capacity:
            # Fresh memory is slow to touch, so the rows move up within the old if that frees enough of it.
            if 1.5 * (len(self) + n_rows) > self._capacity:
                size = self._capacity = 2 * (len(self) + n_rows)
                self._buffers = {name: np.empty((size, *new.shape[1:]), new.dtype) for name, new in rows.items()}
            for name, held in self.columns.items():
                self._buffers[name][: len(held)] = held
            self._begin, self._end = 0, len(self)
        for name, buffer in self._buffers.items():
            buffer[self._end : self._end + n_rows] = rows[name]
        self._hold(self._begin, self._end + n_rows)

    def drop(self, n_rows: int) -> None:
        self._hold(self._begin + n_rows, self._end)

    def _hold(self, begin: int, end: int) -> None:
        self._begin, self._end = begin, end
        self.columns = {name: buffer[begin:end] for name, buffer in self._buffers.items()}


@saved_as("REINFORCE episodes in play")
@dataclass
class EpisodesInPlay:
    """One row for each vector step, back to the start of the oldest unfinished episode."""

    steps: Queue
    starts: np.ndarray  # (slots,): the row at which each slot's episode began

    @classmethod
    def empty(cls, n_slots: int) -> Self:
        return cls(Queue(), np.zeros(n_slots, np.int64))

    def record(self, **step: np.ndarray) -> None:
        self.steps.extend({name: values[None] for name, values in step.items()})

    def take(self, slots: list[int]) -> list[Columns]:
        """Remove and return the episodes that have just ended in `slots`."""
        columns = self.steps.columns
        episodes = [{name: rows[self.starts[slot] :, slot].copy() for name, rows in columns.items()} for slot in slots]
        self.starts[slots] = len(self.steps)
        n_unneeded = int(self.starts.min())
        self.steps.drop(n_unneeded)
        self.starts -= n_unneeded
        return episodes


@saved_as("REINFORCE episode store")
@dataclass
class EpisodeStore:
    """Finished episodes, end to end, oldest first. Those added together share an age, counted in updates."""

    steps: Queue = field(default_factory=Queue)
    #: How many steps each `add` brought.
    sizes: list[int] = field(default_factory=list)

    def add(self, steps: Columns, decay: float, min_weight: float) -> None:
        """Age what is here by one update, and drop what then weighs less than `min_weight`."""
        while self.sizes and decay ** len(self.sizes) < min_weight:
            self.steps.drop(self.sizes.pop(0))
        self.steps.extend(steps)
        self.sizes.append(len(self.steps) - sum(self.sizes))

    def weights(self, decay: float) -> np.ndarray:
        """`decay ** age` for each step."""
        return np.repeat(decay ** np.arange(len(self.sizes))[::-1], self.sizes)


def least_batch_size(work_per_row: int) -> int:
    """Short episodes' batches are filled up from the store. That is nearly free with a small network, and only then."""
    return min(max(5_000_000 // work_per_row, 32), 256)


def minibatches(
    weights: np.ndarray, batch_size: int, n_batches: int, rng: np.random.Generator
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each batch's step numbers and their shares of the loss.

    If all steps fit in a batch, each counts by its weight. Otherwise they are drawn by weight and count alike,
    which gives the same gradient on average.
    """
    chances = weights / weights.sum()
    if len(weights) <= batch_size:
        return [(np.arange(len(weights)), chances.astype(np.float32))] * n_batches
    # Whole copies of each step by its expected count, spread evenly: less noise than independent draws.
    n_draws = n_batches * batch_size
    counts = np.diff(np.floor(np.cumsum(chances) * n_draws + rng.random()).astype(int), prepend=0)
    draws = rng.permutation(np.repeat(np.arange(len(weights)), counts))
    return [(steps, np.full(len(steps), 1 / len(steps), np.float32)) for steps in np.array_split(draws, n_batches)]


def pieces(n_rows: int, row_size: int) -> list[slice]:
    """Cut a long batch up, so that the network's work on it stays in the cache, and memory does not grow with it."""
    size = min(max(2**23 // row_size, 64), 4096)
    return [slice(begin, begin + size) for begin in range(0, n_rows, size)]
