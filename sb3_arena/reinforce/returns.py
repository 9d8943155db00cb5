"""The arithmetic of the policy gradient. Episodes lie end to end, and `is_last` marks each one's final step."""

import numpy as np
import torch as th

from sb3_arena.common.compiled import compiled

MAX_RATIO = 3.0


@compiled
def discounted_sums(terms: np.ndarray, is_last: np.ndarray, discount: float) -> np.ndarray:
    """(n,) -> (n,): each step's term, plus `discount` times the sum for the next step of its episode."""
    sums = np.empty(len(terms), np.float64)
    later = 0.0
    for step in range(len(terms) - 1, -1, -1):
        later = terms[step] + (0.0 if is_last[step] else discount * later)
        sums[step] = later
    return sums


def lambda_returns(
    rewards: np.ndarray, values: np.ndarray, is_last: np.ndarray, gamma: float, gae_lambda: float
) -> np.ndarray:
    """Returns (n,) in which `values` stand in for distant rewards. Less `values`, they are the GAE advantages."""
    next_values = np.where(is_last, 0, np.roll(values, -1))
    return discounted_sums(rewards + gamma * (1 - gae_lambda) * next_values, is_last, gamma * gae_lambda)


def steady_tail(rewards: np.ndarray, gamma: float) -> float:
    """What a cut-off episode would still earn at its average reward, over the discount's horizon or its own length."""
    horizon = len(rewards) if gamma == 1 else min(1 / (1 - gamma), len(rewards))
    return float(rewards.mean()) * horizon


def gradient_weights(
    advantages: th.Tensor, log_probs: th.Tensor, behaviour_log_probs: th.Tensor, clip_range: float
) -> th.Tensor:
    """What multiplies each step's gradient of log-probability: its advantage times its importance ratio.

    A step whose ratio has already moved more than `clip_range` the way its advantage pushes counts for nothing, as in
    PPO. The other way, the ratio is capped, so that one very old step cannot outweigh a batch.
    """
    ratios = (log_probs.detach() - behaviour_log_probs).exp()
    within_clip = (ratios - 1) * advantages.sign() <= clip_range
    return advantages * ratios.clamp(max=max(MAX_RATIO, 1 + clip_range)) * within_clip
