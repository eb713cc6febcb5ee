"""95% intervals for a score and for a success rate."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

Z_95 = NormalDist().inv_cdf(0.975)
RESAMPLES = 2000


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """Wilson's score interval, which stays meaningful at 0% and 100%."""
    centre = (successes + Z_95**2 / 2) / (trials + Z_95**2)
    margin = Z_95 * math.sqrt(successes * (trials - successes) / trials + Z_95**2 / 4) / (trials + Z_95**2)
    return (centre - margin if successes else 0.0), (centre + margin if successes < trials else 1.0)


def bootstrap_interval(scores: Sequence[float]) -> tuple[float, float]:
    """A percentile bootstrap of the mean. Scores pile up near 1 with a tail towards 0, so it is not symmetric."""
    if len(scores) < 2:
        return 0.0, 1.0  # One episode says nothing about the spread.
    values, generator = np.asarray(scores), np.random.default_rng(0)
    means = [values[generator.integers(len(values), size=len(values))].mean() for _ in range(RESAMPLES)]
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)
