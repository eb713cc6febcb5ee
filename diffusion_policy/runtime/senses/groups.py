"""Taking from groups in turn."""

import numpy as np


def turns(groups: np.ndarray) -> np.ndarray:
    """For each member, how many of its group come before it. In this order, the groups alternate."""
    order, counts = np.argsort(groups, kind="stable"), np.empty(len(groups), np.int64)
    counts[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return counts
