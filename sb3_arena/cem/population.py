"""Who plays in which slot, and who is winning.

A VecEnv steps all its slots or none, so a slot cannot wait for the generation's slowest game. Instead it takes a
further candidate, which is ranked in the generation in which it finishes. A generation ends only when all its own
`pop_size` *members* have finished: ending on the first `pop_size` results would favour short episodes.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from sb3_arena.common.encoding import saved_as


@saved_as("CEM generation")
@dataclass
class Generation:
    """The results so far. Only the weights of the best candidates, and of those tied with them, are kept."""

    parents: np.ndarray  # (n_top, w)
    parent_scores: np.ndarray  # (n_top,)
    members_to_start: int
    members_to_finish: int
    n_scored: int = 0
    score_sum: float = 0.0
    #: Further candidates that share the best score with every parent.
    equals: list[np.ndarray] = field(default_factory=list)

    @classmethod
    def empty(cls, pop_size: int, n_top: int, n_weights: int) -> Self:
        return cls(np.zeros((n_top, n_weights), np.float32), np.full(n_top, -np.inf), pop_size, pop_size)

    def enrol(self, n_candidates: int) -> np.ndarray:
        """Return which of the next `n_candidates` are members."""
        is_member = np.arange(n_candidates) < self.members_to_start
        self.members_to_start = max(self.members_to_start - n_candidates, 0)
        return is_member

    def rank(self, weights: np.ndarray, score: float, is_member: bool) -> None:
        self.n_scored += 1
        self.score_sum += score
        self.members_to_finish -= is_member
        weakest = self.parent_scores.argmin()
        if score > self.parent_scores[weakest]:
            self.parents[weakest], self.parent_scores[weakest] = weights, score
            self.equals.clear()
        elif score == self.parent_scores.max():
            self.equals.append(weights.copy())

    def best(self) -> np.ndarray:
        """The parents and their equals. At a ceiling, picking among equals would send the mean on a random walk."""
        return np.vstack([self.parents, *self.equals])


@saved_as("CEM players")
@dataclass
class Players:
    """The candidate in each slot. It stays there for all its episodes."""

    weights: np.ndarray  # (slots, w)
    is_member: np.ndarray  # (slots,)
    reward_sums: np.ndarray  # (slots,)
    n_episodes: np.ndarray  # (slots,)

    @classmethod
    def seated(cls, weights: np.ndarray, is_member: np.ndarray) -> Self:
        return cls(weights, is_member, np.zeros(len(weights)), np.zeros(len(weights), np.int64))

    def replace(self, slots: list[int], weights: np.ndarray, is_member: np.ndarray) -> None:
        self.weights[slots], self.is_member[slots] = weights, is_member
        self.reward_sums[slots] = self.n_episodes[slots] = 0
