"""Replay of whole matches' transitions. N-step returns and mirror images are made when sampling, and cost no memory."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sb3_arena.common.compiled import compiled
from sb3_arena.common.symmetry import Symmetry

NO_ROW = -1


class Batch(NamedTuple):
    observations: np.ndarray  # (n, agents, values), as the env gave them
    actions: np.ndarray  # (n, agents, values) in [-1, 1]
    rewards: np.ndarray  # (n, agents), summed with discounts over up to n_steps
    next_observations: np.ndarray  # after the last of those steps
    discounts: np.ndarray  # (n,), on the value from there on: 0 after a termination


def flip_at_random(
    symmetries: Sequence[Symmetry],
    rng: np.random.Generator,
    observations: Sequence[np.ndarray],
    actions: np.ndarray,
    rewards: np.ndarray | None = None,
) -> None:
    """Replace transitions by their mirror images, in place. Each symmetry takes each one with chance one half."""
    for symmetry in symmetries:
        rows = (rng.random(len(actions)) < 0.5).nonzero()[0]
        for values in observations:
            values[rows] = symmetry.flip_observations(values.take(rows, 0))
        actions[rows] = symmetry.flip_actions(actions.take(rows, 0))
        if rewards is not None:
            rewards[rows] = symmetry.flip_rewards(rewards.take(rows, 0))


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
def _link(
    successors: np.ndarray, tails: np.ndarray, next_observations: np.ndarray, rows: np.ndarray, observations: np.ndarray
) -> None:
    """Make each slot's new row the successor of its last one, unless the env was reset or swapped between them."""
    for slot, tail in enumerate(tails):
        if tail != NO_ROW and (next_observations[tail] == observations[slot]).all():
            successors[tail] = rows[slot]
    for row in rows:
        successors[row] = NO_ROW


class JointReplay:
    """A ring of transitions, each of which names the row of the next in its episode. Slots may come and go."""

    _COLUMNS = ("observations", "actions", "rewards", "next_observations", "terminated", "in_opening", "successors")

    def __init__(self, buffer_size: int, n_agents: int, observation_size: int, action_size: int) -> None:
        self.buffer_size = buffer_size
        self.observations = np.zeros((buffer_size, n_agents, observation_size), np.float32)
        self.next_observations = np.zeros(self.observations.shape, np.float32)
        self.actions = np.zeros((buffer_size, n_agents, action_size), np.float32)
        self.rewards = np.zeros((buffer_size, n_agents), np.float32)
        self.terminated = np.zeros(buffer_size, bool)
        self.in_opening = np.zeros(buffer_size, bool)
        self.successors = np.zeros(buffer_size, np.int64)
        # The rows that are `in_opening`, oldest first, in a ring of their own.
        self._openings = np.zeros(buffer_size, np.int64)
        self.reset()

    def reset(self) -> None:
        self.n_added = self._first_opening = self._n_openings = 0
        self.in_opening[:] = False
        #: Each slot's last row, while its episode goes on.
        self.tails = np.zeros(0, np.int64)

    def size(self) -> int:
        return min(self.n_added, self.buffer_size)

    def add(
        self,
        observations: np.ndarray,
        actions: np.ndarray,
        rewards: np.ndarray,
        next_observations: np.ndarray,
        terminated: np.ndarray,
        dones: np.ndarray,
        in_opening: np.ndarray,
    ) -> None:
        """Store one transition for each slot."""
        rows = np.arange(self.n_added, self.n_added + len(dones)) % self.buffer_size
        shape = len(rows), *self.observations.shape[1:]
        observations = np.ascontiguousarray(observations, np.float32).reshape(shape)
        tails = self.tails if len(self.tails) == len(rows) else self.tails[:0]
        _link(self.successors, tails, self.next_observations, rows, observations)
        self.observations[rows], self.next_observations[rows] = observations, next_observations.reshape(shape)
        self.actions[rows], self.rewards[rows], self.terminated[rows] = actions, rewards, terminated
        self._list_openings(rows, in_opening)
        self.n_added += len(rows)
        rows[dones] = NO_ROW
        self.tails = rows

    def _list_openings(self, rows: np.ndarray, in_opening: np.ndarray) -> None:
        n_overwritten, new = int(np.count_nonzero(self.in_opening[rows])), rows[in_opening]
        self.in_opening[rows] = in_opening
        self._openings[(self._first_opening + self._n_openings + np.arange(len(new))) % self.buffer_size] = new
        self._first_opening += n_overwritten
        self._n_openings += len(new) - n_overwritten

    def sample(
        self, batch_size: int, opening_share: float, n_steps: int, gamma: float, rng: np.random.Generator
    ) -> Batch:
        """Draw `opening_share` of the batch from episodes' openings, if any are left, and the rest from all rows."""
        rows = rng.integers(self.size(), size=batch_size)
        if self._n_openings:
            places = self._first_opening + rng.integers(self._n_openings, size=round(batch_size * opening_share))
            rows[: len(places)] = self._openings[places % self.buffer_size]
        rewards, last, discounts = _look_ahead(rows, self.successors, self.rewards, self.terminated, n_steps, gamma)
        observations, next_observations = self.observations.take(rows, 0), self.next_observations.take(last, 0)
        return Batch(observations, self.actions.take(rows, 0), rewards, next_observations, discounts)

    def state_dict(self) -> dict[str, Any]:
        columns = {name: getattr(self, name)[: self.size()] for name in self._COLUMNS}
        return {**columns, "n_added": self.n_added, "tails": self.tails}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over stored transitions. From a ring of another size, the newest that fit are kept."""
        size, n_added = len(state["rewards"]), state["n_added"]
        for name in self._COLUMNS:
            if state[name].shape != (size, *getattr(self, name).shape[1:]):
                raise ValueError(
                    f"This replay buffer is from another env: its {name} have shape {state[name].shape[1:]}, "
                    f"not {getattr(self, name).shape[1:]}."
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
        self.successors[: len(kept)], self.tails = new_rows[state["successors"][kept]], new_rows[state["tails"]]
        by_age = np.arange(self.n_added - self.size(), self.n_added) % self.buffer_size
        openings = by_age[self.in_opening[by_age]]
        self._openings[: len(openings)], self._n_openings = openings, len(openings)
