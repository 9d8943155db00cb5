"""The search distribution: an independent Gaussian for each weight."""

import numpy as np
import torch as th

# torch draws several times as fast as numpy, but takes as long to seed as numpy does for a small network.
MANY_WEIGHTS = 20_000


def draw(mean: np.ndarray, std: np.ndarray, n_candidates: int, rng: np.random.Generator) -> np.ndarray:
    """mean (w,), std (w,) -> candidates (n_candidates, w)."""
    if len(mean) < MANY_WEIGHTS:
        candidates = rng.standard_normal((n_candidates, len(mean)), np.float32)
    else:
        generator = th.Generator().manual_seed(int(rng.integers(2**32)))
        candidates = th.randn(n_candidates, len(mean), generator=generator, dtype=th.float32).numpy()
    candidates *= std
    candidates += mean
    return candidates


def refit(parents: np.ndarray, extra_std: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """parents (n_top, w), extra_std (w,) -> the next generation's mean (w,) and std (w,).

    A few parents always understate the spread, so without `extra_std` the search would freeze within generations.
    """
    return parents.mean(axis=0), np.sqrt(parents.var(axis=0) + extra_std**2)
