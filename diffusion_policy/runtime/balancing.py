"""Balancing a vector's entries, and groups to sample from, so that no entry or group dominates.

Units are unknown, so an entry is measured by its spread, which is its range or its standard deviation. Dividing by an
idle joint's spread would magnify its noise, so the other entries of its vector set a floor.
"""

from typing import Literal

import numpy as np


def entry_scales(
    spreads: np.ndarray, quantile: float = 0.75, *, fraction: float = 1.0, method: Literal["linear", "lower"] = "linear"
) -> np.ndarray:
    """Each entry's scale, (size,): its spread, but at least `fraction` times the `quantile` of all the `spreads`."""
    return spreads.clip(min=fraction * np.quantile(spreads, quantile, method=method)) if len(spreads) else spreads


def typical_spread(spreads: np.ndarray) -> float:
    """The largest spread, capped at 4 times the upper quartile of the non-zero spreads. It is 1 if all are zero."""
    moving = spreads[spreads > 0] if spreads.any() else np.ones(1)
    return float(min(moving.max(), 4 * np.quantile(moving, 0.75, method="lower")))


def rank_in_group(groups: np.ndarray) -> np.ndarray:
    """Each item's rank within its group, from 0. Sorting by it takes from the groups in turn."""
    order, counts = np.argsort(groups, kind="stable"), np.empty(len(groups), np.int64)
    counts[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return counts
