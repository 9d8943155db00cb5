"""How far a mean can be trusted."""

import math

import numpy as np

_STUDENTS_T = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262)


def t_95(degrees: int) -> float:
    """Student's t for a 95% interval with that many degrees of freedom. Beyond the table it is within 0.01."""
    return _STUDENTS_T[degrees - 1] if degrees <= len(_STUDENTS_T) else 1.96 + 2.4 / degrees + 3 / degrees**2


def margin_of_error(values: np.ndarray) -> float:
    """Half the width of the 95% interval of the values' mean. It is infinite for a single value."""
    count = len(values)
    return t_95(count - 1) * float(values.std(ddof=1)) / math.sqrt(count) if count > 1 else math.inf
