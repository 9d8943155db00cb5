"""How far a mean can be trusted."""

import math

import numpy as np

N_RESAMPLES = 4000
_STUDENTS_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)


def t_95(degrees: int) -> float:
    """Student's t for a 95% interval with that many degrees of freedom. Beyond the table it is within 0.01."""
    return _STUDENTS_T[degrees - 1] if degrees <= len(_STUDENTS_T) else 1.96 + 2.4 / degrees + 3 / degrees**2


def margin_of_error(values: np.ndarray) -> float:
    """Half the width of the 95% interval of the values' mean. It is infinite for a single value."""
    count = len(values)
    return t_95(count - 1) * float(values.std(ddof=1)) / math.sqrt(count) if count > 1 else math.inf


def bootstrap_interval(values: np.ndarray) -> np.ndarray:
    """(n, ...) -> (2, ...): the 95% percentile bootstrap interval of the mean. It never leaves the values' range."""
    count = len(values)
    times_drawn = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), N_RESAMPLES)
    interval = np.quantile(times_drawn @ values / count, [0.025, 0.975], axis=0)
    return interval.clip(values.min(0), values.max(0))  # Rounding could pass them.


def interquartile_mean(values: np.ndarray) -> float:
    """The mean without the lowest and highest quarter, rounded down (Agarwal et al., 2021, arXiv:2108.13264)."""
    n_dropped = len(values) // 4
    return float(np.sort(values)[n_dropped : len(values) - n_dropped].mean())
