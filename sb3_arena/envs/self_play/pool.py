"""The learner's past selves, and their Elo ratings."""

from typing import Any

import cloudpickle
import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_arena.common.roster import Roster
from sb3_arena.common.wrapper_statistics import WrapperStatistics
from sb3_arena.envs.players import ModelPlayer


def elo_change(rating: float, opponent_rating: float, result: float, k: float) -> float:
    """What a player gains, and its opponent loses, by a `result` of 1 for a win, 0.5 for a draw or 0 for a loss."""
    expected = 1 / (1 + 10 ** ((opponent_rating - rating) / 400))
    return k * (result - expected)


class Pool:
    """The last `window` snapshots, numbered from the first that was ever taken.

    What it knows is the learner's `opponent_pool`, as arrays and plain data, so every saved model has its pool.

    :param learner: the model in training.
    :param window: how many snapshots are kept.
    :param initial_elo: a new learner's rating.
    """

    def __init__(self, learner: BaseAlgorithm, window: int, initial_elo: float) -> None:
        self.learner, self.window = learner, window
        new = {"elo": initial_elo, "snapshots": [], "n_snapshots": 0}
        self.state: dict[str, Any] = getattr(learner, "opponent_pool", None) or new
        learner.opponent_pool = self.state  # type: ignore[attr-defined]
        self._pickled_policy = cloudpickle.dumps(learner.policy)  # `deepcopy` refuses SB3's last distribution.

    @property
    def numbers(self) -> range:
        """Those of the snapshots now kept, oldest first."""
        return range(self.state["n_snapshots"] - len(self.state["snapshots"]), self.state["n_snapshots"])

    def __getitem__(self, number: int) -> dict[str, Any]:
        return self.state["snapshots"][number - self.numbers.start]

    def add_snapshot_if_due(self, snapshot_freq: int) -> bool:
        learner, snapshots = self.learner, self.state["snapshots"]
        # A further call of `learn` may count from 0 again.
        if snapshots and 0 <= learner.num_timesteps - snapshots[-1]["timesteps"] < snapshot_freq:
            return False
        statistics = learner.env and WrapperStatistics.of(learner.env)
        weights = {name: tensor.numpy(force=True).copy() for name, tensor in learner.policy.state_dict().items()}
        about = {"timesteps": learner.num_timesteps, "elo": self.state["elo"]}
        snapshots.append({**about, "weights": weights, "statistics": statistics and vars(statistics)})
        del snapshots[: -self.window]
        self.state["n_snapshots"] += 1
        return True

    def player(self, number: int, roster: Roster, rng: np.random.Generator) -> ModelPlayer:
        """The snapshot, ready to play. It standardises observations as the learner's env then did."""
        policy, kept = cloudpickle.loads(self._pickled_policy), self[number]
        policy.load_state_dict({name: th.from_numpy(array) for name, array in kept["weights"].items()})
        return ModelPlayer(
            roster, policy, rng, statistics=kept["statistics"] and WrapperStatistics(**kept["statistics"])
        )
