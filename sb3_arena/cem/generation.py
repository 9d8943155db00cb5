"""A generation: who plays when, from which start, and what they have scored.

A VecEnv resets all its envs or none, so candidates play in *rounds*, with one candidate in each parallel env.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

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


@saved_as("CEM round in play")
@dataclass
class InPlay:
    """All that a round needs to go on from where it is."""

    observations: Any
    masks: np.ndarray | None
    rng: np.random.Generator
    #: The reward so far and the first step of each env's present episode.
    returns: np.ndarray
    starts: np.ndarray
    tally: np.ndarray
    n_steps: int = 0
    is_over: bool = False
    #: (envs, inputs): the sum over the steps of the square of each input to the first layer.
    activity: np.ndarray | None = None
    #: (steps, envs, outputs): for sampling actions, drawn ahead.
    noise: np.ndarray | None = None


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
    #: (candidates, inputs): as in `InPlay`, over all of a candidate's rounds.
    activity: Any = None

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

    @property
    def scores(self) -> np.ndarray:
        return self.tally[REWARDS] / self.tally[EPISODES]

    @property
    def lengths(self) -> np.ndarray:
        return self.tally[STEPS] / self.tally[EPISODES]

    @property
    def n_best_at_horizon(self) -> int:
        """How many of the candidates with the best score were cut."""
        scores = self.scores
        return int(np.count_nonzero((scores == scores.max()) & (self.tally[CUTS] > 0)))

    def gives_no_lead(self, random_score: float) -> bool:
        """Whether the best tie with nothing gained: they do no better than random play, or were cut with no reward."""
        second, best = np.sort(self.scores)[-2:]
        return bool(second == best <= random_score or (self.n_best_at_horizon > 1 and best <= 0))

    def _players(self, number: int) -> slice:
        first = number // self.round_seeds.shape[1] * self.n_envs
        return slice(first, first + self.n_envs)

    def round(self, number: int) -> Round:
        return Round(
            self.candidates[self._players(number)], self.round_seeds.item(number), self.horizon, self.temperature
        )

    def add(self, tally: np.ndarray, activity: Any) -> None:
        """Take the tally (4, envs) and the activity (envs, inputs) of the next round."""
        if self.activity is None:
            self.activity = np.zeros((self.size, activity.shape[1]), np.float32)
        players = self._players(self.n_rounds_played)
        self.tally[:, players] += tally
        self.activity[players] += activity
        self.n_rounds_played, self.n_steps_counted = self.n_rounds_played + 1, 0
