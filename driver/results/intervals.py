"""95% confidence intervals. SciPy would be the base install's largest part, for one quantile."""

import math
from statistics import NormalDist

import numpy as np

from ...core.specs import Array

Interval = tuple[float, float]

_Z = NormalDist().inv_cdf(0.975)


def rate_interval(successes: int, count: int) -> Interval:
    """Wilson's score interval, which stays honest near 0 and 1."""
    centre = (successes + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(successes * (count - successes) / count + _Z**2 / 4) / (count + _Z**2)
    return (0.0 if successes == 0 else centre - half, 1.0 if successes == count else centre + half)


def mean_interval(values: Array) -> Interval | None:
    """Student's t interval. One value has none."""
    if len(values) < 2:
        return None
    mean = float(np.mean(values))
    half = t_quantile(len(values) - 1) * float(np.std(values, ddof=1)) / math.sqrt(len(values))
    return mean - half, mean + half


def paired_rate_interval(gained: int, lost: int, count: int) -> Interval:
    """For a difference of two rates over `count` pairs, of which these changed outcome.

    Agresti and Min's: the Wald interval, after adding half a pair to each of the four outcomes.
    """
    total, changed, net = count + 2, gained + lost + 1, gained - lost
    half = _Z * math.sqrt(changed - net**2 / total) / total
    return max(net / total - half, -1.0), min(net / total + half, 1.0)


def t_quantile(freedom: int) -> float:
    """The 97.5th percentile of Student's t: exact for 1 and 2, then by its series in 1/freedom."""
    if freedom == 1:
        return math.tan(math.pi * 0.475)
    if freedom == 2:
        return 0.95 * math.sqrt(2 / (1 - 0.95**2))
    z = _Z
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return sum(term / freedom**power for power, term in enumerate(terms))
