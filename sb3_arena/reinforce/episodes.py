"""Episodes in play, and the store of finished ones whose weights decay with age."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch as th

from sb3_arena.common.encoding import saved_as

Columns = dict[str, np.ndarray]


@saved_as("REINFORCE queue")
@dataclass(init=False)
class Queue:
    """Named columns that grow at one end and are dropped from the other, in constant time for each row."""

    columns: Columns

    def __init__(self, columns: Columns | None = None) -> None:
        self._buffers = columns or {}
        self._begin = 0
        self._end = self._capacity = len(next(iter(self._buffers.values()), ()))

    @property  # type: ignore[no-redef]
    def columns(self) -> Columns:
        """Views of the rows now held."""
        return {name: buffer[self._begin : self._end] for name, buffer in self._buffers.items()}

    def __len__(self) -> int:
        return self._end - self._begin

    def append(self, row: Columns) -> None:
        if self._end == self._capacity or row.keys() != self._buffers.keys():
            return self.extend({name: value[None] for name, value in row.items()})
        for name, buffer in self._buffers.items():
            buffer[self._end] = row[name]
        self._end += 1

    def extend(self, rows: Columns) -> None:
        """Where some rows have a column that others lack, those others hold ones: an action mask that allows all."""
        n_rows, held = len(next(iter(rows.values()))), self.columns
        if self._end + n_rows > self._capacity or rows.keys() - held.keys():
            # Fresh memory is slow to touch, so the rows move up within the old if that frees enough of it.
            if 1.5 * (len(self) + n_rows) > self._capacity or rows.keys() - held.keys():
                size = self._capacity = 2 * (len(self) + n_rows)
                self._buffers = {name: np.empty((size, *x.shape[1:]), x.dtype) for name, x in (held | rows).items()}
            for name, buffer in self._buffers.items():
                buffer[: len(self)] = held.get(name, 1)
            self._begin, self._end = 0, len(self)
        for name, buffer in self._buffers.items():
            buffer[self._end : self._end + n_rows] = rows.get(name, 1)
        self._end += n_rows

    def drop(self, n_rows: int) -> None:
        self._begin += n_rows


@saved_as("REINFORCE episodes in play")
@dataclass
class EpisodesInPlay:
    """One row for each vector step, back to the start of the oldest unfinished episode."""

    steps: Queue
    starts: np.ndarray  # (envs,): the row at which each env's episode began

    @classmethod
    def empty(cls, n_envs: int) -> Self:
        return cls(Queue(), np.zeros(n_envs, np.int64))

    def lengths(self) -> np.ndarray:
        return len(self.steps) - self.starts

    def take(self, envs: list[int]) -> list[Columns]:
        """Remove and return the episodes that have just ended in `envs`."""
        columns = self.steps.columns
        episodes = [{name: rows[self.starts[env] :, env].copy() for name, rows in columns.items()} for env in envs]
        self.starts[envs] = len(self.steps)
        n_unneeded = int(self.starts.min())
        self.steps.drop(n_unneeded)
        self.starts -= n_unneeded
        return episodes


@saved_as("REINFORCE new episodes")
@dataclass
class NewEpisodes:
    """The episodes that wait for the next update, end to end. `is_last` marks each one's final step."""

    steps: Queue = field(default_factory=Queue)
    count: int = 0

    def add(self, episode: Columns) -> None:
        if not len(episode["rewards"]):
            return
        is_last = np.zeros(len(episode["rewards"]), bool)
        is_last[-1] = True
        self.steps.extend({**episode, "is_last": is_last})
        self.count += 1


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


def tensors(columns: Columns, names: Iterable[str], steps: np.ndarray, device: th.device) -> dict[str, th.Tensor]:
    """These steps of the named columns, as far as there are such columns."""
    return {name: th.from_numpy(columns[name].take(steps, 0)).to(device) for name in names if name in columns}
