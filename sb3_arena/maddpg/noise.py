"""Exploration noise for all parallel envs at once."""

import math

import numpy as np

#: How much of the last step's noise carries over. Ornstein-Uhlenbeck's is 1 - theta, with the DDPG paper's theta.
PERSISTENCE = {"normal": 0.0, "ornstein-uhlenbeck": 0.85}


def next_noise(noise: np.ndarray, fresh: np.ndarray, persistence: float) -> np.ndarray:
    """Mix in a normal draw so that the variance stays 1. `noise_std` then means the same for each type."""
    return persistence * noise + math.sqrt(1 - persistence**2) * fresh if persistence else fresh


def decayed(std: float, floor: float, half_life: float | None, n_steps: int) -> float:
    """`std` after `n_steps`, having halved its distance to `floor` every `half_life` steps."""
    return std if half_life is None or std <= floor else floor + (std - floor) * 0.5 ** (n_steps / half_life)
