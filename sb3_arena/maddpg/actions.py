"""The range of the agents' actions. Networks and replay hold them on a scale where bounds are -1 and 1."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_arena.common.heads import Gaussian, action_scale


class ActionRange:
    """Actions are (n, agents, values). `xp` names their library, `torch` or `numpy`.

    :param space: the env's action space.
    :param n_agents: how many agents act in it.
    :param unbounded_from: a value whose bounds are this far from their middle is neither squashed nor scaled.
    """

    def __init__(self, space: spaces.Box, n_agents: int, unbounded_from: float) -> None:
        #: Actions -> the env's own, within its bounds.
        self.to_env = Gaussian(space, unbounded_from).to_action
        centre, _, self.is_bounded = (each.reshape(n_agents, -1) for each in action_scale(space, unbounded_from))
        self.all_bounded = bool(self.is_bounded.all())
        with np.errstate(over="ignore"):  # The largest float64 stands for infinity anyway.
            self.low, self.high = (
                np.where(self.is_bounded, end, bound.reshape(centre.shape) - centre).astype(np.float32)
                for end, bound in ((-1, space.low), (1, space.high))
            )

    def squash(self, outputs: Any, xp: Any = th) -> Any:
        """An actor's outputs -> its actions."""
        if self.all_bounded:
            return xp.tanh(outputs)
        return xp.where(xp.asarray(self.is_bounded, device=outputs.device), xp.tanh(outputs), outputs)

    def saturation(self, outputs: th.Tensor) -> th.Tensor:
        """What the actors' penalty squares. An unbounded action may have to be large, so it counts by its logarithm."""
        if self.all_bounded:
            return outputs
        return th.where(th.as_tensor(self.is_bounded, device=outputs.device), outputs, outputs.asinh())

    def clip(self, actions: np.ndarray) -> np.ndarray:
        """Bring actions with noise back within their bounds."""
        return np.minimum(np.maximum(actions, self.low), self.high)
