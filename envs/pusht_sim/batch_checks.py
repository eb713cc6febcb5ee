"""Turn what a caller passes for many episodes into arrays that compiled code can trust, or say what is wrong."""

import reprlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pusht_sim.compiled.starts import SEEDS
from pusht_sim.geometry import state_bounds, state_fields

# Any other layout would have the kernels compiled again.
_LAYOUT: Any = ("C", "A", "W", "E")


def as_count(value: int, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a positive whole number; got {value!r}")
    return int(value)


def as_table(value: ArrayLike, name: str, shape: tuple[int, int]) -> NDArray[np.float64]:
    try:
        table = np.require(value, np.float64, _LAYOUT)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be numbers of shape {shape}; got {reprlib.repr(value)}") from None
    if table.shape != shape:
        raise ValueError(f"{name} must have shape {shape}; got shape {table.shape}")
    if not np.isfinite(table).all():
        row = np.isfinite(table).all(axis=1).argmin()
        raise ValueError(f"{name} must be finite; row {row} is {table[row].tolist()}")
    return table


def as_states(value: ArrayLike, count: int, pushers: int = 1) -> NDArray[np.float64]:
    """Check that the states lie within the observation space, except that any angle is allowed."""
    low, high = state_bounds(pushers)
    states = as_table(value, "state", (count, len(low)))
    outside = (states < low) | (states > high)
    if outside[:, :-1].any():
        row, column = np.argwhere(outside[:, :-1])[0]
        field = state_fields(pushers)[column]
        bounds = f"[{low[column]:g}, {high[column]:g}]"
        raise ValueError(f"state: {field} must be in {bounds}; row {row} has {states[row, column]}")
    return states


def as_seeds(value: Any, count: int) -> NDArray[np.int64]:
    """Check the seeds, and wrap them around at 2**32, as the reference simulator does."""
    seeds = np.asarray(value, dtype=None if isinstance(value, np.ndarray) else object)
    if seeds.shape != (count,):
        raise ValueError(f"there must be one seed for each of the {count} episodes; got shape {seeds.shape}")
    whole = seeds.dtype.kind in "iu" or all(isinstance(seed, int | np.integer) for seed in seeds)
    if not whole or (seeds < 0).any():
        raise ValueError(f"seeds must be whole numbers, 0 or more; got {reprlib.repr(value)}")
    if seeds.dtype == object:
        return np.array([int(seed) % SEEDS for seed in seeds], np.int64)
    return seeds.astype(np.int64) % SEEDS


def as_rows(value: ArrayLike, count: int, *, distinct: bool) -> NDArray[np.int64]:
    rows = np.asarray(value)
    if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise ValueError(f"rows must be a list of indices; got {rows.dtype} of shape {rows.shape}")
    rows = np.require(rows, np.int64, _LAYOUT)
    if rows.size and not 0 <= rows.min() <= rows.max() < count:
        raise ValueError(f"rows must be in [0, {count - 1}]; got {rows.min()} to {rows.max()}")
    if distinct and not (rows[1:] > rows[:-1]).all() and len(np.unique(rows)) < len(rows):
        raise ValueError(f"rows must not repeat; got {reprlib.repr(rows.tolist())}")
    return rows
