"""Playing a PettingZoo game, in its own spaces, with a model that sees one agent at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from sb3_arena.common.encoding import Decoder
from sb3_arena.common.labels import labels_of
from sb3_arena.common.masks import MASK_KEY
from sb3_arena.envs.players import as_player


class SharedPolicy:
    """Gives a model that learned through `AgentsAsSlots` or `SelfPlay` the `predict` of MADDPG, with no padding.

    :param model: of any algorithm, in training or loaded. It remembers the game's agents.
    :param seed: for sampling its actions. None, the default, picks one.
    """

    def __init__(self, model: Any, seed: int | None = None) -> None:
        labels = labels_of(model.action_space) if hasattr(model, "action_space") else {}
        if "shared_by" not in labels:
            raise ValueError(
                "SharedPolicy is for a model that learned through AgentsAsSlots or SelfPlay. Call model.predict."
            )
        self.model, self.roster = model, Decoder({}).decode(labels["shared_by"])
        self.rng = np.random.default_rng(seed)

    def predict(
        self,
        observations: Mapping[Any, Any],
        *,
        deterministic: bool = False,
        action_masks: Mapping[Any, Any] | None = None,
    ) -> tuple[dict[Any, Any], None]:
        """The agents' own actions by name, and None for SB3's `state`.

        :param observations: PettingZoo's dict of the agents' own, or any part of it.
        :param deterministic: True takes the likeliest actions. By default they are sampled.
        :param action_masks: each agent's own mask, or PettingZoo's `infos`. An observation's is found anyway.
        """
        if not isinstance(observations, Mapping) or not isinstance(action_masks, Mapping | None):
            raise ValueError("The observations, and any action_masks, must be dicts by the agents' names.")
        roster = self.roster
        infos = {name: x if isinstance(x, Mapping) else {MASK_KEY: x} for name, x in (action_masks or {}).items()}
        acting, mask = roster.flags(observations), roster.join_masks(observations, infos)
        # Made anew, since the model's statistics change while it trains.
        player = as_player(self.model, roster, self.rng, deterministic)
        joint = player.act(
            roster.join_observations(observations)[None], None if mask is None else mask[None], acting[None]
        )
        return roster.split_action(joint[0], acting.nonzero()[0].tolist(), mask), None
