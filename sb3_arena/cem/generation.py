"""A generation: who plays when, from which start, and what they have scored.

A VecEnv resets all its envs or none, so candidates play in *rounds*, with one candidate in each parallel env.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from sb3_arena.cem.distribution import draw
from sb3_arena.common.encoding import saved_as

#: The rows of a tally, which has a column for each candidate.
REWARDS, STEPS, EPISODES, CUTS = range(4)


class Round(NamedTuple):
    """One episode for each of some candidates."""

    candidates: np.ndarray  # (envs, weights)
    seed: int
    horizon: int
    temperature: float = 1.0


def rounded_size(pop_size: int, n_envs: int, mirrored: bool) -> int:
    """The fewest candidates from `pop_size` up that fill whole rounds. A mirror image plays in its twin's env."""
    return pop_size + -pop_size % (n_envs * (1 + mirrored))


@saved_as("CEM rounds")
@dataclass
class Generation:
    """The candidates follow from `seed`, so a saved model need not hold them."""

    mean: np.ndarray  # (weights,)
    std: np.ndarray  # (weights,)
    seed: int
    mirrored: bool
    horizon: int
    round_seeds: np.ndarray  # (groups of candidates that play side by side, episodes of each)
    tally: np.ndarray  # (4, candidates)
    temperature: float = 1.0
    n_rounds_played: int = 0
    #: For workers: the observation statistics that each round starts from, and how much of the next one is counted.
    statistics: np.ndarray | None = None
    n_steps_counted: int = 0

    @classmethod
    def drawn(
        cls,
        mean: np.ndarray,
        std: np.ndarray,
        rng: np.random.Generator,
        size: int,
        n_envs: int,
        n_episodes: int,
        mirrored: bool,
        horizon: int,
        temperature: float,
    ) -> Self:
        """If `mirrored`, the second half are the first half's mirror images, and get the same seeds."""
        seeds = rng.integers(2**30, size=(size // n_envs // (1 + mirrored), n_episodes))
        seeds = np.tile(seeds, (1 + mirrored, 1))
        return cls(mean, std, int(rng.integers(2**62)), mirrored, horizon, seeds, np.zeros((4, size)), temperature)

    @cached_property
    def candidates(self) -> np.ndarray:
        return draw(self.mean, self.std, self.size, np.random.default_rng(self.seed), self.mirrored)

    @property
    def size(self) -> int:
        return self.tally.shape[1]

    @property
    def n_envs(self) -> int:
        return self.size // len(self.round_seeds)

    @property
    def is_scored(self) -> bool:
        return self.n_rounds_played == self.round_seeds.size

    def _players(self, number: int) -> slice:
        first = number // self.round_seeds.shape[1] * self.n_envs
        return slice(first, first + self.n_envs)

    def round(self, number: int) -> Round:
        return Round(
            self.candidates[self._players(number)], self.round_seeds.item(number), self.horizon, self.temperature
        )

    def add(self, tally: np.ndarray) -> None:
        """Take the tally (4, envs) of the next round."""
        self.tally[:, self._players(self.n_rounds_played)] += tally
        self.n_rounds_played, self.n_steps_counted = self.n_rounds_played + 1, 0
