"""The search distribution, an independent Gaussian for each weight, and how scores move it."""

import numpy as np


def draw(mean: np.ndarray, std: np.ndarray, size: int, rng: np.random.Generator, mirrored: bool) -> np.ndarray:
    """mean (w,), std (w,) -> candidates (size, w). If `mirrored`, the second half reflects the first in the mean."""
    candidates = np.empty((size, len(mean)), np.float32)
    n_drawn = size // (1 + mirrored)
    rng.standard_normal(dtype=np.float32, out=candidates[:n_drawn])
    np.negative(candidates[: size - n_drawn], out=candidates[n_drawn:])
    candidates *= std
    candidates += mean
    return candidates


def twins(values: np.ndarray) -> np.ndarray:
    """For each mirrored candidate, the value of its mirror image."""
    return np.roll(values, len(values) // 2)


def correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Pearson's, or 0 if either is constant."""
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def alive_bonus(scores: np.ndarray, lengths: np.ndarray) -> float:
    """From the episodes of random candidates: the reward for a step that takes no skill, if merely lasting pays.

    It is what the best tenth earn in a step, and not the average, which their falls drag down.
    """
    lasting_pays = correlation(scores, lengths) > 0.5
    return max(float(np.quantile(scores / lengths, 0.9)), 0.0) if lasting_pays else 0.0


def ranks_with_novelty(scores: np.ndarray, activity: np.ndarray, total_activity: np.ndarray) -> np.ndarray:
    """scores (n,), activity (n, inputs), all activity so far (inputs,) -> ranks (n,), from 0 for the worst.

    Among equal scores, the candidate that met the rarer observations ranks higher. A visit to a discrete state counts
    as 1 / all visits to it, and a standardised value as its square.
    """
    novelty = activity @ (1 / np.where(total_activity > 0, total_activity, np.inf))
    return np.unique(np.stack([scores, novelty], 1), axis=0, return_inverse=True)[1].ravel()


def parent_shares(scores: np.ndarray, n_top: int, weighted: bool) -> np.ndarray:
    """scores (n,) -> each candidate's share in the next generation (n,), which is 0 for all but the parents.

    Equal scores get equal shares. At a ceiling, picking among equals would send the mean on a random walk.
    """
    by_rank = np.zeros(len(scores))
    by_rank[:n_top] = np.log((n_top + 0.5) / np.arange(1, n_top + 1)) if weighted else 1
    _, groups, sizes = np.unique(-scores, return_inverse=True, return_counts=True)
    by_group = np.add.reduceat(by_rank, sizes.cumsum() - sizes) / sizes
    return by_group[groups] / by_rank.sum()


def refit(
    candidates: np.ndarray, shares: np.ndarray, std: np.ndarray, extra_std: np.ndarray, smoothing: float
) -> tuple[np.ndarray, np.ndarray]:
    """candidates (n, w), shares (n,), std (w,), extra_std (w,) -> the next generation's mean (w,) and std (w,).

    A few parents always understate the spread, so without `extra_std` the search would freeze within generations.
    """
    parents, shares = candidates[shares > 0], shares[shares > 0].astype(np.float32)
    mean = shares @ parents
    parents -= mean
    variance = shares @ np.square(parents, out=parents) + extra_std**2
    return mean, np.sqrt(smoothing * std**2 + (1 - smoothing) * variance)


def refit_table(tables: np.ndarray, old: np.ndarray, shares: np.ndarray, is_visited: np.ndarray) -> np.ndarray:
    """tables (n, outputs, states), their old mean, shares (n,), is_visited (n, states) -> their new mean.

    A candidate's weights for a state that it never visited took no part in its score, so they would only add noise.
    Dividing by the root of the visitors' share gives a rare state as large a random step as a common one.
    """
    visitors = (shares[:, None] * is_visited).astype(np.float32)
    return old + np.einsum("ns,nos->os", visitors, tables - old) / np.sqrt(visitors.sum(0).clip(1e-30))
