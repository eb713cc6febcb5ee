"""Drawing slots in proportion to their values, in logarithmic time."""

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.errors import DataError
from diffusion_policy.replay.arguments import as_count, as_magnitudes, as_vector, require_below
from diffusion_policy.replay.jit import compiled

FAN = 8
"""A node's children fill one cache line, and a million slots are 7 levels deep rather than 20."""


class SumTree:
    """One non-negative value a slot. A slot whose value is 0 is empty: it is never found, and is not the minimum."""

    def __init__(self, capacity: int) -> None:
        self.capacity = as_count("capacity", capacity)
        widths: list[int] = []
        count = self.capacity
        while count > 1 or not widths:
            count = -(-count // FAN)
            widths.append(count * FAN)
        # Where each level starts in one flat array: the slots first, the root last.
        self._levels = np.cumsum([0, *widths], dtype=np.int64)
        self._sums = _aligned_zeros(self._levels[-1] + 1)
        self._minima = _aligned_zeros(self._levels[-1] + 1 - widths[0])  # The slots are their own minima.
        self._minima[:] = np.inf

    @property
    def total(self) -> float:
        return self._sums.item(-1)

    @property
    def minimum(self) -> float:
        """The smallest value among the filled slots, or infinity if there is none."""
        return self._minima.item(-1)

    @property
    def values(self) -> np.ndarray:
        """A read-only view, (capacity,)."""
        view = self._sums[: self.capacity]
        view.flags.writeable = False
        return view

    def update(self, slots: ArrayLike, values: ArrayLike) -> None:
        """Of a slot that is named more than once, the last value counts."""
        slots = as_vector("slots", slots, np.int64)
        require_below("slot", slots, self.capacity, "Make a tree of a larger capacity.")
        magnitudes = as_magnitudes("values", values, len(slots))
        if np.any(magnitudes != values):
            raise DataError("A sum tree cannot hold a negative value. Pass absolute values.")
        self._set(slots, magnitudes)

    def find(self, prefixes: ArrayLike) -> np.ndarray:
        """For each prefix, the first slot at which the running sum exceeds it; past either end, that end's slot."""
        prefixes = as_vector("prefixes", prefixes, np.float64)
        as_magnitudes("prefixes", prefixes)
        return self._find(prefixes.copy())

    def _set(self, slots: np.ndarray, values: np.ndarray) -> None:
        """For this package's buffers, whose arguments are already checked."""
        _set(self._sums, self._minima, self._levels, slots, values)

    def _find(self, prefixes: np.ndarray) -> np.ndarray:
        """As `_set`. Overwrites `prefixes`."""
        if not self.total:
            raise DataError("Every priority is 0, so nothing can be drawn. Set one above 0 first.")
        return _find(self._sums, self._levels, prefixes)


def _aligned_zeros(count: int) -> np.ndarray:
    spare = np.zeros(count + FAN)
    start = -spare.ctypes.data // spare.itemsize % FAN
    return spare[start : start + count]


@compiled
def _set(sums: np.ndarray, minima: np.ndarray, levels: np.ndarray, slots: np.ndarray, values: np.ndarray) -> None:
    """Each ancestor is added up anew from its children. Adding differences instead would let rounding pile up."""
    for row in range(len(slots)):
        sums[slots[row]] = values[row]
    nodes, count, first_inner = slots.copy(), len(slots), levels[1]
    for level in range(len(levels) - 1):
        kept = 0
        for row in range(count):
            parent = nodes[row] // FAN
            if kept and nodes[kept - 1] == parent:  # Draws come in order, so near the root most are repeats.
                continue
            nodes[kept] = parent
            kept += 1
            first, total, least = levels[level] + parent * FAN, 0.0, np.inf
            for offset in range(FAN):
                value = sums[np.uint64(first + offset)]  # Unsigned, or numba tests for a negative index.
                total += value
                if level:
                    least = min(least, minima[np.uint64(first + offset - first_inner)])
                else:
                    least = min(least, value if value > 0 else np.inf)
            sums[levels[level + 1] + parent] = total
            minima[levels[level + 1] + parent - first_inner] = least
        count = kept


@compiled
def _find(sums: np.ndarray, levels: np.ndarray, prefixes: np.ndarray) -> np.ndarray:
    """The whole batch goes down a level at a time, without branches, so that its waits for memory overlap."""
    nodes = np.zeros(len(prefixes), np.int64)
    before = np.zeros(FAN)
    for level in range(len(levels) - 2, -1, -1):
        for row in range(len(prefixes)):
            first, prefix = levels[level] + nodes[row] * FAN, max(prefixes[row], 0.0)
            child, running = 0, 0.0
            for offset in range(FAN - 1):
                running += sums[np.uint64(first + offset)]
                before[offset + 1] = running
                child += running <= prefix
            while sums[first + child] == 0:  # Rounding can carry a prefix past the last filled child.
                child -= 1
            nodes[row] = nodes[row] * FAN + child
            prefixes[row] = prefix - before[child]
    return nodes
