"""Keeping each update's change of the policy near a given KL divergence, whatever the size of the network."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch as th

from sb3_arena.common.encoding import saved_as
from sb3_arena.networks.layers import in_pieces
from sb3_arena.reinforce.episodes import Columns
from sb3_arena.reinforce.losses import approx_kl
from sb3_arena.reinforce.policies import ReinforcePolicy


def _log_probs(policy: ReinforcePolicy, steps: Columns) -> th.Tensor:
    outputs = policy.head.masked(in_pieces(policy.actor(), steps["rows"]), steps.get("masks"))
    return policy.head.log_prob(th.from_numpy(outputs), th.from_numpy(steps["choices"]))


@saved_as("REINFORCE trust region")
@dataclass
class TrustRegion:
    """The divergence grows with the square of a step, so `sqrt(target / divergence)` is how far off the step was."""

    #: Multiplies the learning rate of the policy, but not of its value.
    lr_factor: float = 1.0
    last_kl: float = 0.0

    def set_learning_rate(self, optimizer: th.optim.Optimizer, learning_rate: float) -> None:
        for group in optimizer.param_groups:
            group["lr"] = learning_rate * group.get("lr_scale", 1) * (1 if group.get("is_value") else self.lr_factor)

    @contextmanager
    def around(self, policy: ReinforcePolicy, new_steps: Columns, target_kl: float) -> Iterator[None]:
        """Halve the update made inside while it is more than twice too long, and adjust the next one's rate."""
        if target_kl == math.inf:
            yield
            return
        groups = [group for group in policy.optimizer.param_groups if not group.get("is_value")]
        before = [(parameter, parameter.detach().clone()) for group in groups for parameter in group["params"]]
        old_log_probs = _log_probs(policy, new_steps)
        yield
        for _ in range(20):
            self.last_kl = approx_kl(_log_probs(policy, new_steps), old_log_probs).mean().item()
            if self.last_kl <= 4 * target_kl:
                break
            self.lr_factor /= 2
            for parameter, old in before:
                parameter.detach().lerp_(old, 0.5)
        change = math.sqrt(target_kl / max(self.last_kl, 1e-12))
        # The rate rises slowly, since one quiet update says little.
        self.lr_factor = min(self.lr_factor * min(change, 1.25), 1.0)
