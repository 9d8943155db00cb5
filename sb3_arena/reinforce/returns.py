"""What followed each step. Episodes lie end to end, and `is_last` marks each one's final step."""

import numpy as np

from sb3_arena.common.compiled import compiled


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
    """What a cut-off episode would still earn at its average reward. With no discount, over its own length again."""
    return float(rewards.mean()) * (len(rewards) if gamma == 1 else 1 / (1 - gamma))


def lambda_for(episode_length: float, share: float = 0.2, most_steps: float = 12) -> float:
    """The lambda whose returns hold about `1 / (1 - lambda)` real rewards: a share of an episode, within a limit.

    In a short episode, the luck of its ending would otherwise drown what each action did.
    """
    return 1 - 1 / min(max(share * episode_length, 1), most_steps)


def standardized(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    centred = values - np.average(values, weights=weights)
    return centred / (np.sqrt(np.average(centred**2, weights=weights)) or 1)


def alive_bonus(rewards: np.ndarray) -> float:
    """What a typical one of these steps is paid. 0 if that is all there is, as then it is the goal."""
    return max(float(np.median(rewards)), 0.0) if len(rewards) and rewards.min() < rewards.max() else 0.0


def novelties(one_hots: np.ndarray, visit_counts: np.ndarray) -> np.ndarray:
    """(n, inputs), (inputs,) -> (n,): 1 / sqrt(visits) (Strehl and Littman, 2008), as a mean over a step's inputs."""
    return one_hots @ np.maximum(visit_counts, 1) ** -0.5 / np.maximum(one_hots.sum(1), 1)


def without_absences(episode: dict[str, np.ndarray], gamma: float) -> dict[str, np.ndarray]:
    """Drop the steps in which an agent of a game did not act. What they paid goes to its last action before them."""
    if (has_acted := episode.pop("has_acted", None)) is None or has_acted.all():
        return episode
    steps = np.arange(len(has_acted))
    delays = steps - np.maximum.accumulate(np.where(has_acted, steps, 0))
    rewards = np.bincount(has_acted.cumsum(), episode["rewards"] * gamma**delays)[1:]
    return {name: column[has_acted] for name, column in episode.items()} | {"rewards": rewards}
