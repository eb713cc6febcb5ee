"""`geometry.sample_start(RandomState(seed))` for many seeds, without building a generator for each.

Output k of a freshly seeded Mersenne Twister depends only on words k, k + 1 and k + 397 of its seeding sequence, as
long as k < 227. A start takes about a dozen outputs, so two cursors into that sequence replace the 624-word state.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pusht_sim.compiled.jit import inlined, kernel

SEEDS = 2**32

_LAG = 397
_WORD = SEEDS - 1

# k, word k and word k + 397.
Cursor = tuple[Any, Any, Any]


@kernel
def sample_starts(seeds: NDArray[np.int64], starts: NDArray[np.float64]) -> None:
    """Fill `starts`, (n, 5) or for two pushers (n, 7), from n seeds below `SEEDS`."""
    for row in range(len(seeds)):
        ahead = seeds[row]
        for index in range(_LAG):
            ahead = _word_after(ahead, index)
        cursor = (np.int64(0), seeds[row], ahead)

        block = starts.shape[1] - 3
        for column in range(2):
            starts[row, column], cursor = _between(50, 450, cursor)
        for column in range(block, block + 2):
            starts[row, column], cursor = _between(100, 400, cursor)

        v = square = 0.0
        while not 0.0 < square < 1.0:  # Marsaglia's polar method.
            u, cursor = _signed_uniform(cursor)
            v, cursor = _signed_uniform(cursor)
            square = u * u + v * v
        starts[row, -1] = math.sqrt(-2.0 * math.log(square) / square) * v * 2 * math.pi - math.pi
        for column in range(2, block):
            starts[row, column], cursor = _between(50, 450, cursor)


@inlined
def _between(low: int, high: int, cursor: Cursor) -> tuple[int, Cursor]:
    offset = high
    while offset >= high - low:  # NumPy keeps the nine bits that either range needs, and rejects the excess.
        bits, cursor = _output(cursor)
        offset = bits & 511
    return low + offset, cursor


@inlined
def _word_after(word: int, index: int) -> int:
    return (1812433253 * (word ^ (word >> 30)) + index + 1) & _WORD


@inlined
def _output(cursor: Cursor) -> tuple[int, Cursor]:
    index, word, ahead = cursor
    following = _word_after(word, index)
    bits = ahead ^ (((word & 0x80000000) | (following & 0x7FFFFFFF)) >> 1) ^ ((following & 1) * 0x9908B0DF)
    bits ^= bits >> 11
    bits ^= (bits << 7) & 0x9D2C5680
    bits ^= (bits << 15) & 0xEFC60000
    return bits ^ (bits >> 18), (index + 1, following, _word_after(ahead, index + _LAG))


@inlined
def _signed_uniform(cursor: Cursor) -> tuple[float, Cursor]:
    """A number in [-1, 1) from 53 random bits."""
    high, cursor = _output(cursor)
    low, cursor = _output(cursor)
    return (((high >> 5) << 26) | (low >> 6)) / 2.0**52 - 1.0, cursor
