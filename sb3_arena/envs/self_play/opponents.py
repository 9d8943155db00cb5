"""Who plays against the learner in each match, and what their results do to the ratings."""

from typing import Any

import numpy as np
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_arena.common.roster import Roster
from sb3_arena.envs.players import Player
from sb3_arena.envs.self_play.pool import Pool, elo_change

#: A player, and the matches in which it plays, as flags.
Lineup = list[tuple[Player, np.ndarray]]


class FixedOpponent:
    """One player in every match. Its rating stays where the learner's began."""

    def __init__(self, player: Player, initial_elo: float, elo_k: float) -> None:
        self.player, self.initial_elo, self.elo_k = player, initial_elo, elo_k
        self.elo = initial_elo

    def begin(self, match: int) -> None:
        """Choose the opponent of a new match."""

    def lineup(self, moving: np.ndarray) -> Lineup:
        """Who makes the next move in the matches that `moving` flags."""
        return [(self.player, moving)]

    def rate(self, match: int, result: float) -> None:
        self.elo += elo_change(self.elo, self.initial_elo, result, self.elo_k)

    def state_dict(self) -> dict[str, Any]:
        return {"elo": self.elo}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.elo = state.get("elo", self.elo)


class PastSelves:
    """A snapshot from the learner's pool in each match. See `SelfPlay` for the arguments."""

    def __init__(
        self,
        roster: Roster,
        n_matches: int,
        rng: np.random.Generator,
        window: int,
        latest_ratio: float,
        snapshot_freq: int,
        initial_elo: float,
        elo_k: float,
    ) -> None:
        self.roster, self.rng, self.window, self.snapshot_freq = roster, rng, window, snapshot_freq
        self.latest_ratio, self.initial_elo, self.elo_k = latest_ratio, initial_elo, elo_k
        self._pool: Pool | None = None
        self._players: dict[int, Player] = {}
        #: For each match, its opponent's number in the pool.
        self.numbers = np.zeros(n_matches, np.int64)
        self._older, self._n_begun = 0, 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None, "_players": {}}  # A copy does not drag the learner along.

    def connect(self, learner: BaseAlgorithm) -> None:
        if not (self._pool and self._pool.learner is learner and self._pool.state is learner.opponent_pool):  # type: ignore[attr-defined]
            self._pool, self._players = Pool(learner, self.window, self.initial_elo), {}

    @property
    def pool(self) -> Pool:
        if self._pool is None:
            raise ValueError(
                "SelfPlay does not know whose past selves to play. Call env.connect(model) once the model is made, "
                'or give it a fixed opponent, as in SelfPlay(game, opponent="random").'
            )
        return self._pool

    @property
    def elo(self) -> float:
        return self.initial_elo if self._pool is None else self._pool.state["elo"]

    def keep_up(self) -> None:
        """Take a snapshot if one is due. A match whose opponent leaves the pool goes on against the oldest."""
        if self.pool.add_snapshot_if_due(self.snapshot_freq):
            self._players = {number: player for number, player in self._players.items() if number in self.pool.numbers}
        self.numbers.clip(self.pool.numbers[0], self.pool.numbers[-1], out=self.numbers)

    def begin(self, match: int) -> None:
        kept = self.pool.numbers
        # Matches that begin at about the same time share the older snapshot, so that its moves come in one batch.
        if self._n_begun % len(self.numbers) == 0 or self._older not in kept:
            self._older = int(self.rng.integers(kept.start, max(kept[-1], kept.start + 1)))
        self._n_begun += 1
        self.numbers[match] = kept[-1] if self.rng.random() < self.latest_ratio else self._older

    def lineup(self, moving: np.ndarray) -> Lineup:
        lineup: Lineup = []
        for number in sorted(set(self.numbers[moving].tolist())):
            if number not in self._players:
                self._players[number] = self.pool.player(number, self.roster, self.rng)
            lineup.append((self._players[number], moving & (self.numbers == number)))
        return lineup

    def rate(self, match: int, result: float) -> None:
        snapshot = self.pool[self.numbers[match]]
        change = elo_change(self.elo, snapshot["elo"], result, self.elo_k)
        self.pool.state["elo"] += change
        snapshot["elo"] -= change

    def state_dict(self) -> dict[str, Any]:
        """The matches in play. The pool itself is saved with the learner."""
        return {"in_play": (self.numbers.copy(), self._older, self._n_begun)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "in_play" in state:
            self.numbers[:], self._older, self._n_begun = state["in_play"]
