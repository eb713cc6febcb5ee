"""The two trees behind prioritized replay, which find a slot by cumulative priority or by rank in logarithmic time."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.errors import DataError
from diffusion_policy.replay.arguments import as_count, as_magnitudes, as_vector, require_below

FAN = 8
"""The number of children of a `SumTree` node. They fill a cache line, and a million slots take 7 levels, not 20."""
AHEAD, BEHIND, SIZE, HEIGHT = range(4)
"""The fields of a `RankTree` node. The first two are its children."""
NONE, TOP = -1, -2
"""The indices of `RankTree`'s two sentinel nodes: the empty subtree, and the node whose first child is the root."""


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile with numba, cached on disk if possible. The cache tracks one file, so callees must be in that file."""
    try:
        return numba.njit(cache=True, error_model="numpy")(function)
    except RuntimeError:  # No folder that numba knows of can be written.
        return numba.njit(error_model="numpy")(function)


class SumTree:
    """Holds a non-negative value for each slot. A slot with 0 is empty: it is never found, and is not the minimum."""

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
        """A read-only view of the slots' values, (capacity,)."""
        view = self._sums[: self.capacity]
        view.flags.writeable = False
        return view

    def update(self, slots: ArrayLike, values: ArrayLike) -> None:
        """Set the values of `slots`. If a slot is named more than once, its last value counts."""
        slots = as_vector("slots", slots, np.int64)
        require_below("slot", slots, self.capacity, "Make a tree of a larger capacity.")
        magnitudes = as_magnitudes("values", values, len(slots))
        if np.any(magnitudes != values):
            raise DataError("A sum tree cannot hold a negative value. Pass absolute values.")
        self._set(slots, magnitudes)

    def find(self, prefixes: ArrayLike) -> np.ndarray:
        """Find the first slot whose cumulative sum exceeds each prefix. One out of range gives the nearest end slot."""
        prefixes = as_vector("prefixes", prefixes, np.float64)
        as_magnitudes("prefixes", prefixes)
        return self._find(prefixes.copy())

    def _set(self, slots: np.ndarray, values: np.ndarray) -> None:
        """`update` without its checks, for this package's buffers, whose arguments are already checked."""
        _set(self._sums, self._minima, self._levels, slots, values)

    def _find(self, prefixes: np.ndarray) -> np.ndarray:
        """`find` without its checks. It overwrites `prefixes`."""
        if not self.total:
            raise DataError("Every priority is 0, so nothing can be drawn. Set one above 0 first.")
        return _find(self._sums, self._levels, prefixes)


def _aligned_zeros(count: int) -> np.ndarray:
    spare = np.zeros(count + FAN)
    start = -spare.ctypes.data // spare.itemsize % FAN
    return spare[start : start + count]


@compiled
def _set(sums: np.ndarray, minima: np.ndarray, levels: np.ndarray, slots: np.ndarray, values: np.ndarray) -> None:
    """Set `slots` to `values`, and recompute each ancestor's sum. Adding differences would accumulate rounding."""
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
    """Find each prefix's slot. The batch descends a level at a time, without branches, so cache misses overlap."""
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


class RankTree:
    """Keeps slots in order of their keys. The largest key has rank 0, and among equal keys the larger id is ahead.

    It is a treap: a search tree that a fixed random height for each slot keeps balanced. Nodes know their subtree's
    size.
    """

    def __init__(self, capacity: int) -> None:
        self.keys, self._ids = np.zeros(capacity), np.zeros(capacity, np.int64)
        self._nodes = np.zeros((capacity + 2, 4), np.int32)
        self._nodes[:, [AHEAD, BEHIND]] = NONE
        self._nodes[:capacity, HEIGHT] = np.random.default_rng(0).integers(1, 2**31, capacity)

    def update(self, ids: np.ndarray, keys: np.ndarray) -> None:
        """Insert each of `ids` with its key into the slot `id % capacity`, in place of what was there."""
        _update(self._nodes, self.keys, self._ids, ids, keys)

    def find(self, ranks: np.ndarray) -> np.ndarray:
        """The slots at `ranks`, which must be below the number of filled slots."""
        return _find_rank(self._nodes, ranks)


@compiled
def _side(keys: np.ndarray, ids: np.ndarray, slot: int, node: int) -> int:
    """The side of `node`, AHEAD or BEHIND, on which `slot` belongs."""
    return int(keys[slot] < keys[node] or (keys[slot] == keys[node] and ids[slot] < ids[node]))


@compiled
def _remove(nodes: np.ndarray, keys: np.ndarray, ids: np.ndarray, slot: int) -> None:
    parent, side = TOP, AHEAD
    while nodes[parent, side] != slot:
        parent = nodes[parent, side]
        side = _side(keys, ids, slot, parent)
        nodes[parent, SIZE] -= 1
    # Zip its two subtrees together, the higher node first.
    ahead, behind = nodes[slot, AHEAD], nodes[slot, BEHIND]
    while ahead != NONE and behind != NONE:
        size = nodes[ahead, SIZE] + nodes[behind, SIZE]
        if nodes[ahead, HEIGHT] > nodes[behind, HEIGHT]:
            nodes[parent, side] = ahead
            parent, side, ahead = ahead, BEHIND, nodes[ahead, BEHIND]
        else:
            nodes[parent, side] = behind
            parent, side, behind = behind, AHEAD, nodes[behind, AHEAD]
        nodes[parent, SIZE] = size
    nodes[parent, side] = behind if ahead == NONE else ahead


@compiled
def _insert(nodes: np.ndarray, keys: np.ndarray, ids: np.ndarray, slot: int) -> None:
    parent, side = TOP, AHEAD
    while nodes[nodes[parent, side], HEIGHT] > nodes[slot, HEIGHT]:
        parent = nodes[parent, side]
        side = _side(keys, ids, slot, parent)
        nodes[parent, SIZE] += 1
    displaced = nodes[parent, side]
    nodes[parent, side], nodes[slot, SIZE] = slot, nodes[displaced, SIZE] + 1
    # Unzip the displaced subtree into the slot's two. Counting first gives their sizes on the way down.
    node, count_ahead = displaced, 0
    while node != NONE:
        side = _side(keys, ids, slot, node)
        count_ahead += side * (nodes[nodes[node, AHEAD], SIZE] + 1)
        node = nodes[node, side]
    node, count_behind = displaced, nodes[displaced, SIZE] - count_ahead
    ahead, ahead_side, behind, behind_side = slot, AHEAD, slot, BEHIND
    while node != NONE:
        if _side(keys, ids, slot, node) == BEHIND:
            nodes[ahead, ahead_side], nodes[node, SIZE] = node, count_ahead
            count_ahead -= nodes[nodes[node, AHEAD], SIZE] + 1
            ahead, ahead_side, node = node, BEHIND, nodes[node, BEHIND]
        else:
            nodes[behind, behind_side], nodes[node, SIZE] = node, count_behind
            count_behind -= nodes[nodes[node, BEHIND], SIZE] + 1
            behind, behind_side, node = node, AHEAD, nodes[node, AHEAD]
    nodes[ahead, ahead_side] = nodes[behind, behind_side] = NONE


@compiled
def _update(nodes: np.ndarray, keys: np.ndarray, ids: np.ndarray, new_ids: np.ndarray, new_keys: np.ndarray) -> None:
    for row in range(len(new_ids)):
        slot = new_ids[row] % len(keys)
        if nodes[slot, SIZE]:
            _remove(nodes, keys, ids, slot)
        keys[slot], ids[slot] = new_keys[row], new_ids[row]
        _insert(nodes, keys, ids, slot)


@compiled
def _find_rank(nodes: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    slots = np.empty(len(ranks), np.int64)
    for row in range(len(ranks)):
        node, rank = nodes[TOP, AHEAD], ranks[row]
        while True:
            ahead = nodes[nodes[node, AHEAD], SIZE]
            if rank == ahead:
                break
            if rank < ahead:
                node = nodes[node, AHEAD]
            else:
                node, rank = nodes[node, BEHIND], rank - ahead - 1
        slots[row] = node
    return slots
