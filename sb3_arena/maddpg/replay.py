"""Replay of whole matches' transitions. N-step returns are summed when sampling, and cost no memory."""

import os
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from sb3_arena.common.archive import Source, read_archive, write_archive
from sb3_arena.common.compiled import compiled
from sb3_arena.common.files import atomic_write
from sb3_arena.maddpg.turns import OUT, Situation

NO_ROW = -1
_FILE_KIND = "MADDPG replay buffer"


class Batch(NamedTuple):
    observations: np.ndarray  # (n, agents, values), as the env gave them
    actions: np.ndarray  # (n, agents, size), as `ActionLayout` has them
    rewards: np.ndarray  # (n, agents), summed with discounts over up to n_steps
    next_observations: np.ndarray  # after the last of those steps
    discounts: np.ndarray  # (n, 1), on the value from there on: 0 after a termination
    situation: Situation
    next_situation: Situation


@compiled
def _draw_rows(draws: np.ndarray, size: int, n_openings: int, ring: np.ndarray, first: int, end: int) -> np.ndarray:
    """Draws in [0, 1) -> rows. The first `n_openings` come from the places `first` to `end` of the ring."""
    rows = np.empty(len(draws), np.int64)
    for i, draw in enumerate(draws):
        rows[i] = ring[(first + int(draw * (end - first))) % len(ring)] if i < n_openings else int(draw * size)
    return rows


@compiled
def _look_ahead(
    rows: np.ndarray, successors: np.ndarray, rewards: np.ndarray, terminated: np.ndarray, n_steps: int, gamma: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Follow each row for `n_steps`, or as far as its episode is stored. Returns reward sums, last rows, discounts."""
    sums, last_rows = np.zeros((len(rows), rewards.shape[1]), np.float32), np.empty(len(rows), np.int64)
    discounts = np.empty(len(rows), np.float32)
    for i in range(len(rows)):
        row, discounts[i] = rows[i], 1
        for _ in range(n_steps):
            for agent in range(rewards.shape[1]):
                sums[i, agent] += discounts[i] * rewards[row, agent]
            discounts[i] *= 0.0 if terminated[row] else gamma
            last_rows[i], row = row, successors[row]
            if row == NO_ROW:
                break
    return sums, last_rows, discounts


@compiled
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    """`target[:] = source` would take seconds to compile."""
    for i in range(min(source.size, target.size)):
        target.flat[i] = source.flat[i]


@compiled
def _store(
    columns: Any, step: Any, dones: np.ndarray, n_added: int, tails: np.ndarray, ring: np.ndarray, ends: Any
) -> None:
    """Write one step of each env into the columns, and bring `tails` and the `ring` of openings up to date."""
    observations, actions, rewards, next_observations, terminated, in_opening, successors = columns
    for env, tail in enumerate(tails):
        # The episode goes on from its last row, unless the env was reset or swapped in between.
        if tail != NO_ROW and (next_observations[tail] == step[0][env]).all():
            successors[tail] = (n_added + env) % len(ring)
    for env, done in enumerate(dones):
        row = (n_added + env) % len(ring)
        ends[0] += in_opening[row]  # If an opening is overwritten, it is the oldest.
        _copy(step[0][env], observations[row])
        _copy(step[1][env], actions[row])
        _copy(step[2][env], rewards[row])
        _copy(step[3][env], next_observations[row])
        terminated[row], in_opening[row] = step[4][env], step[5][env]
        successors[row], tails[env] = NO_ROW, NO_ROW if done else row
        if in_opening[row]:
            ring[ends[1] % len(ring)] = row
            ends[1] += 1


class JointReplay:
    """A ring of transitions, each of which names the row of the next in its episode. The number of envs may change.

    :param buffer_size: how many transitions it holds. Memory is taken as it fills.
    :param n_agents: in a match.
    :param observation_size: of one agent.
    :param action_size: of one agent.
    :param dtype: of the stored observations.
    """

    _COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminated", "in_opening", "successors")
    #: The fields of the two situations. A column is made when it first has something other than zeros to hold.
    _OPTIONAL_COLUMNS = ("status", "forbidden", "next_status", "next_forbidden")

    def __init__(
        self, buffer_size: int, n_agents: int, observation_size: int, action_size: int, dtype: Any = np.float32
    ) -> None:
        self.buffer_size = buffer_size
        try:
            self.observations = np.zeros((buffer_size, n_agents, observation_size), dtype)
            self.next_observations = np.zeros(self.observations.shape, dtype)
            self.actions = np.zeros((buffer_size, n_agents, action_size), np.float32)
            self.rewards = np.zeros((buffer_size, n_agents), np.float32)
            self.terminated = np.zeros(buffer_size, bool)
            self.in_opening = np.zeros(buffer_size, bool)
            self.successors = np.zeros(buffer_size, np.int64)
            # The rows that are `in_opening`, oldest first, in a ring of their own.
            self._openings = np.zeros(buffer_size, np.int64)
        except MemoryError as error:
            raise ValueError(f"The replay buffer does not fit in memory ({error}). Lower buffer_size.") from error
        self.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle takes only the rows in use."""
        sizes = *self.observations.shape, self.actions.shape[-1], self.observations.dtype
        return JointReplay, sizes, self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.load_state_dict(state)

    def reset(self) -> None:
        """Forget all transitions."""
        self.n_added = 0
        self.in_opening[:] = False
        self.optional: dict[str, np.ndarray] = {}
        #: How many openings have been overwritten, and how many have been stored.
        self._opening_ends = np.zeros(2, np.int64)
        #: Each env's last row, while its episode goes on.
        self.tails = np.zeros(0, np.int64)

    def size(self) -> int:
        """How many transitions are stored."""
        return min(self.n_added, self.buffer_size)

    def has_endings(self) -> bool:
        """Whether an episode has terminated, or an agent has left one."""
        status = self.optional.get("next_status", np.zeros(0))
        return bool(self.terminated[: self.size()].any() or (status[: self.size()] == OUT).any())

    def add(
        self,
        observations: np.ndarray,
        actions: np.ndarray,
        rewards: np.ndarray,
        next_observations: np.ndarray,
        terminated: np.ndarray,
        dones: np.ndarray,
        in_opening: np.ndarray,
        situation: Situation = Situation(),  # noqa: B008
        next_situation: Situation = Situation(),  # noqa: B008
    ) -> None:
        """Store one transition for each env. Shapes are as in `Batch`, and the three flags are (envs,)."""
        if len(self.tails) != len(dones):
            self.tails = np.full(len(dones), NO_ROW)
        shape, dtype = (len(dones), *self.observations.shape[1:]), self.observations.dtype
        before, after = (np.ascontiguousarray(each, dtype).reshape(shape) for each in (observations, next_observations))
        columns = tuple(getattr(self, name) for name in self._COLUMNS)
        step = before, actions, rewards, after, terminated, in_opening
        _store(columns, step, dones, self.n_added, self.tails, self._openings, self._opening_ends)
        for name, values in zip(self._OPTIONAL_COLUMNS, (*situation, *next_situation), strict=True):
            if values is not None or name in self.optional:
                rows = np.arange(self.n_added, self.n_added + len(dones)) % self.buffer_size
                self._optional_column(name)[rows] = 0 if values is None else values
        self.n_added += len(dones)

    def _optional_column(self, name: str) -> np.ndarray:
        if name not in self.optional:
            self.optional[name] = np.zeros(
                (self.buffer_size, *self._row_shape(name)), np.int8 if "status" in name else bool
            )
        return self.optional[name]

    def _row_shape(self, name: str) -> tuple[int, ...]:
        like = name if name in self._COLUMNS else "rewards" if "status" in name else "actions"
        return getattr(self, like).shape[1:]

    def _situation(self, rows: np.ndarray, prefix: str = "") -> Situation:
        columns = (self.optional.get(prefix + field) for field in Situation._fields)
        return Situation(*(None if column is None else column.take(rows, 0) for column in columns))

    def sample(
        self, batch_size: int, opening_share: float, n_steps: int, gamma: float, rng: np.random.Generator
    ) -> Batch:
        """Draw `opening_share` of the batch from episodes' openings, if any are left, and the rest from all rows."""
        first, end = self._opening_ends.tolist()
        n_openings = round(batch_size * opening_share) if end > first else 0
        rows = _draw_rows(rng.random(batch_size), self.size(), n_openings, self._openings, first, end)
        rewards, last, discounts = _look_ahead(rows, self.successors, self.rewards, self.terminated, n_steps, gamma)
        observations, next_observations = self.observations.take(rows, 0), self.next_observations.take(last, 0)
        situations = self._situation(rows), self._situation(last, "next_")
        actions = self.actions.take(rows, 0)
        return Batch(observations, actions, rewards, next_observations, discounts[:, None], *situations)

    def save(self, path: Source) -> None:
        """Write the rows in use, under exactly the name given."""
        with atomic_write(path) if isinstance(path, str | os.PathLike) else nullcontext(path) as file:
            write_archive(file, _FILE_KIND, self.state_dict())

    def load(self, path: Source) -> None:
        """Take over the transitions that `save` wrote."""
        with open(path, "rb") if isinstance(path, str | os.PathLike) else nullcontext(path) as file:
            self.load_state_dict(read_archive(file, _FILE_KIND)[0])

    def state_dict(self) -> dict[str, Any]:
        """The rows in use."""
        columns = {name: getattr(self, name)[: self.size()] for name in self._COLUMNS}
        columns.update((name, column[: self.size()]) for name, column in self.optional.items())
        return {**columns, "n_added": self.n_added, "tails": self.tails}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over stored transitions. From a ring of another size, the newest that fit are kept."""
        size, n_added = len(state["rewards"]), state["n_added"]
        optional = [name for name in self._OPTIONAL_COLUMNS if name in state]
        for name in *self._COLUMNS, *optional:
            if state[name].shape != (size, *self._row_shape(name)):
                raise ValueError(
                    f"This replay buffer is from another env: its {name} have shape {state[name].shape[1:]}, "
                    f"not {self._row_shape(name)}."
                )
        # Compiled code follows these without checking them.
        if n_added < size or any(
            ((state[key] < NO_ROW) | (state[key] >= size)).any() for key in ("successors", "tails")
        ):
            raise ValueError("This replay buffer is damaged: it refers to rows that it lacks. Use another copy.")
        self.reset()
        if size == self.buffer_size:
            kept, self.n_added = np.arange(size), n_added
        else:
            kept = np.arange(n_added - size, n_added)[-self.buffer_size :] % max(size, 1)
            self.n_added = len(kept)
        new_rows = np.full(size + 1, NO_ROW)  # The spare last entry maps NO_ROW to itself.
        new_rows[kept] = np.arange(len(kept))
        for name in self._COLUMNS:
            getattr(self, name)[: len(kept)] = state[name][kept]
        for name in optional:
            self._optional_column(name)[: len(kept)] = state[name][kept]
        self.successors[: len(kept)], self.tails = new_rows[state["successors"][kept]], new_rows[state["tails"]]
        by_age = np.arange(self.n_added - self.size(), self.n_added) % self.buffer_size
        openings = by_age[self.in_opening[by_age]]
        self._openings[: len(openings)], self._opening_ends[1] = openings, len(openings)
