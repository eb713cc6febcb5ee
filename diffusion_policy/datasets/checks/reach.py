"""How far each entry of a vector moves, and how noisy it is: a measure for it that needs no units."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

STILL = 0.02
"""A still entry stays within this share of its size."""
NOISE_WIDTH = 7
"""In standard deviations."""
MOST_NOISE = 0.1
"""Of an entry's reach. More may be rough motion."""
MOST_SAMPLES = 50_000


@dataclass(frozen=True)
class Entry:
    values: np.ndarray
    reach: float
    """Its range within an episode that uses it."""
    size: float
    """What to measure it by: its reach or, if it only trembles, that of the other entries."""
    tolerance: float
    """It is still while it stays within this."""
    only_noise: bool
    slight: bool
    """Beside the other entries of its vector."""
    switches: bool
    """Between two values."""


def entries_of(values: np.ndarray, spans: np.ndarray) -> Iterator[Entry]:
    """Of `values` (steps, n), whose episodes are `spans` (episodes, 2)."""
    ranges = np.maximum.reduceat(values, spans[:, 0]).astype(float) - np.minimum.reduceat(values, spans[:, 0])
    reaches = [float(np.quantile(each[each > 0], 0.75, method="lower")) if each.any() else 0.0 for each in ranges.T]
    common = float(np.quantile(reaches, 0.75, method="lower"))
    rows = np.flatnonzero(~np.isin(np.arange(len(values) - 2), [spans[:, 1] - 1, spans[:, 1] - 2]))
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:MOST_SAMPLES])
    for index, reach in enumerate(reaches):
        column = values[:, index].astype(float)
        moves = column[rows + 1] - column[rows]
        bends = np.abs(column[rows + 2] - column[rows + 1] - moves)
        # A joint that only trembles is held to the others' measure. One in smaller units differs by its short path.
        path = float(np.abs(moves).mean()) * len(values) / len(spans)
        size = max(reach, min(common, 25 * reach, 4 * path))
        # White noise of deviation 1 gives second differences whose lower quartile is 0.78, and whose mean is 1.95.
        noise = min(NOISE_WIDTH * float(np.quantile(bends, 0.25)) / 0.78, MOST_NOISE * reach)
        only_noise = NOISE_WIDTH * float(np.minimum(bends, 2 * reach).mean()) / 1.95 > reach > 0
        switches = reach > 0 and bool(((column == column.min()) | (column == column.max())).all())
        yield Entry(column, reach, size, max(STILL * size, noise), only_noise, reach < common / 4, switches)
