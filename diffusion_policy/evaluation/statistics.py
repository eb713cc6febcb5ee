"""95% intervals for a mean score, for a success rate, and for a ratio of mean errors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

RESAMPLES = 2000
FEWEST_EPISODES = 4
MARGIN = 1.25
"""The factor by which a ratio that has no confidence interval must pass a threshold to count as above or below it."""


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """Wilson's score interval, which stays meaningful at 0% and 100%."""
    from scipy.stats import binomtest

    low, high = binomtest(successes, trials).proportion_ci(method="wilson")
    return float(low), float(high)


def bootstrap_interval(scores: Sequence[float]) -> tuple[float, float]:
    """A percentile bootstrap of the mean. Scores pile up near 1 with a tail towards 0, so the interval is skewed."""
    if len(scores) < 2:
        return 0.0, 1.0  # One episode says nothing about the spread.
    values, generator = np.asarray(scores), np.random.default_rng(0)
    means = [values[generator.integers(len(values), size=len(values))].mean() for _ in range(RESAMPLES)]
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)


@dataclass(frozen=True)
class Ratio:
    """A ratio of two mean errors, with a 95% interval over episodes.

    Windows of one episode are alike, so the episodes are the samples. They are too few for a bootstrap, whose intervals
    would be too narrow, so the interval uses Student's t on the ratio's logarithm.
    """

    value: float
    interval: tuple[float, float] | None
    """The interval is None if there are too few episodes."""

    def above(self, limit: float) -> bool:
        return (self.interval[0] if self.interval else self.value / MARGIN) > limit

    def below(self, limit: float) -> bool:
        return (self.interval[1] if self.interval else self.value * MARGIN) < limit

    def __str__(self) -> str:
        return f"{self.value:.2f} times" + (" (95%: {:.2f} to {:.2f})".format(*self.interval) if self.interval else "")


def paired_ratio(top: np.ndarray, bottom: np.ndarray, episodes: np.ndarray) -> Ratio:
    """Divide the mean of `top` by that of `bottom`, two positive errors on the same windows. All are (windows,)."""
    influence = _fractions(top, episodes) - _fractions(bottom, episodes)
    return _ratio(float(top.mean() / bottom.mean()), [influence])


def unpaired_ratio(top: np.ndarray, top_episodes: np.ndarray, bottom: np.ndarray, bottom_episodes: np.ndarray) -> Ratio:
    """Divide the mean of `top` by that of `bottom`, two positive errors on windows from different episodes."""
    parts = [_fractions(top, top_episodes) - _fractions(np.ones(len(top)), top_episodes)]
    parts.append(_fractions(bottom, bottom_episodes) - _fractions(np.ones(len(bottom)), bottom_episodes))
    return _ratio(float(top.mean() / bottom.mean()), parts)


def _fractions(values: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """Return each episode's share of the sum of `values` (windows,), as (episodes,)."""
    return np.bincount(np.unique(episodes, return_inverse=True)[1], values) / values.sum(dtype=float)


def _ratio(value: float, influences: list[np.ndarray]) -> Ratio:
    """Attach a 95% interval to the ratio `value`.

    `influences` has one array (episodes,) for each independent sample, with each episode's effect on log(`value`).
    """
    from scipy.special import stdtrit  # The quantile function of Student's t.

    if (count := min(map(len, influences))) < FEWEST_EPISODES:
        return Ratio(value, None)
    variance = sum(float(each @ each) * len(each) / (len(each) - 1) for each in influences)
    factor = math.exp(stdtrit(count - 1, 0.975) * math.sqrt(variance))
    return Ratio(value, (value / factor, value * factor))
