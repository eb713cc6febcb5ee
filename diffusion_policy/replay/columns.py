"""The items of a buffer: named arrays with one row a slot."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.errors import DataError

Columns = dict[str, np.ndarray]


def as_batch(items: Mapping[str, ArrayLike], stored: Columns) -> Columns:
    """`items` as arrays of one length that fit the `stored` columns, if there are any yet."""
    if not isinstance(items, Mapping) or not items or not all(isinstance(name, str) for name in items):
        raise DataError("The items have no named columns. Pass a mapping such as {'reward': rewards}.")
    batch = {name: np.asarray(values) for name, values in items.items()}
    shapes = {name: values.shape for name, values in batch.items()}
    if () in shapes.values() or len({shape[0] for shape in shapes.values()}) > 1:
        raise DataError(f"The columns have shapes {shapes}. Give each one row an item, along its first axis.")
    if stored and batch.keys() != stored.keys():
        raise DataError(f"The items have the columns {list(batch)}. Pass those of the first add: {list(stored)}.")
    for name, values in batch.items():
        if values.dtype.kind not in "biufc":
            raise DataError(f"The column {name!r} has type {values.dtype}. Store numbers or booleans.")
        if stored and not _fits(values, stored[name]):
            raise DataError(
                f"The column {name!r} has {values.dtype} rows of shape {values.shape[1:]}, which do not fit. "
                f"Pass what the first add did: {stored[name].dtype} rows of shape {stored[name].shape[1:]}."
            )
    return batch


def _fits(values: np.ndarray, column: np.ndarray) -> bool:
    """Floats may be rounded to the column's precision; whole numbers must come through unchanged."""
    if values.shape[1:] != column.shape[1:] or not np.can_cast(values.dtype, column.dtype, "same_kind"):
        return False
    safe = column.dtype.kind in "fc" or np.can_cast(values.dtype, column.dtype)
    return safe or np.array_equal(values.astype(column.dtype), values)


def allocate(batch: Columns, capacity: int) -> Columns:
    try:
        return {name: np.zeros((capacity, *values.shape[1:]), values.dtype) for name, values in batch.items()}
    except MemoryError as error:
        raise DataError(f"{capacity:,} such items do not fit in memory ({error}). Lower the capacity.") from error
