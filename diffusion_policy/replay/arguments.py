"""Checks of the replay buffers' arguments. Compiled code checks no bounds, so nothing reaches it unchecked."""

from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.errors import DataError, NonFiniteError, SettingsError

MAX_COUNT = 2**31 - 3
"""The largest capacity or count, because slots are linked by 32-bit numbers."""
HUGE = 1e100
"""The largest accepted magnitude. Sums of numbers up to this size cannot overflow."""


def as_count(name: str, value: int) -> int:
    if not isinstance(value, int | np.integer) or not 1 <= value <= MAX_COUNT:
        raise SettingsError(f"{name} is {value!r}. Use a whole number from 1 to {MAX_COUNT:,}.")
    return int(value)


def as_number(name: str, value: float, low: float = 0, high: float = 1) -> float:
    if not isinstance(value, float | Real) or not low <= value <= high:
        raise SettingsError(f"{name} is {value!r}. Use a number from {low:g} to {high:g}.")
    return float(value)


def as_vector(name: str, values: ArrayLike, dtype: type, length: int | None = None) -> np.ndarray:
    """Convert `values` to a contiguous 1-D array of `dtype`. Only NumPy's "same_kind" casts are allowed."""
    array = np.asarray(values)
    if array.ndim != 1 or (length is not None and len(array) != length):
        wanted = "count" if length is None else length
        raise DataError(f"The {name} have shape {array.shape}. Pass an array of shape ({wanted},).")
    if array.dtype != dtype and array.size and not np.can_cast(array.dtype, dtype, "same_kind"):
        raise DataError(f"The {name} have type {array.dtype}. Pass them as {np.dtype(dtype)}.")
    return np.ascontiguousarray(array, dtype)


def as_magnitudes(name: str, values: ArrayLike, length: int | None = None) -> np.ndarray:
    """The absolute values of a vector, as float64. NaN and magnitudes beyond `HUGE` are refused."""
    magnitudes = np.abs(as_vector(name, values, np.float64, length))
    if not magnitudes.max(initial=0) <= HUGE:
        raise NonFiniteError(
            f"The {name} hold NaN, infinity or a number beyond {HUGE:g}, so none was used. "
            "Check what computes them: a learner that diverges needs a lower learning rate."
        )
    return magnitudes


def require_below(name: str, indices: np.ndarray, stop: int, remedy: str) -> None:
    """Check that int64 `indices` are in [0, stop). Read as unsigned, a negative one is huge, so one pass suffices."""
    if len(indices) and indices.view(np.uint64).max() >= stop:
        wrong = indices[(indices < 0) | (indices >= stop)][0]
        raise DataError(f"There is no {name} {wrong}: there are {stop}, numbered from 0. {remedy}")
