"""The ring buffer that every kind of replay shares, and its file format. The kinds differ in how they draw from it."""

import json
import os
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.errors import CheckpointError, DataError, NonFiniteError, SettingsError
from diffusion_policy.replay.arguments import HUGE, as_count, as_magnitudes, as_number, as_vector, require_below
from diffusion_policy.storage import atomic_file

Columns = dict[str, np.ndarray]
"""The items of a buffer: named arrays with one row for each slot."""
FORMAT_VERSION = 1
HEADER, PRIORITIES, ITEMS = "header", "priorities", "items/"
_READ_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


class Sample(NamedTuple):
    items: dict[str, np.ndarray]
    """A copy of each column at the drawn items, (count, ...)."""
    ids: np.ndarray
    """int64 (count,): the items' ids, for `update`."""
    weights: np.ndarray
    """float32 (count,): the importance-sampling weights, at most 1. Multiply each item's loss by its weight."""


class Buffer(ABC):
    """Holds the latest `capacity` items. An item's id is the number of items that were added before it."""

    _KIND: str

    def __init__(self, capacity: int, *, seed: int | None = None) -> None:
        self.capacity = as_count("capacity", capacity)
        try:
            self._generator = np.random.Generator(np.random.PCG64(seed))
        except (TypeError, ValueError) as error:
            raise SettingsError(f"seed is {seed!r}. Use None, or a whole number from 0 up.") from error
        self._columns: Columns = {}
        self._added = 0
        self._largest_error: float | None = None

    def __len__(self) -> int:
        return min(self._added, self.capacity)

    def add(self, items: Mapping[str, ArrayLike], errors: ArrayLike | None = None) -> np.ndarray:
        """Store a batch, along axis 0, and return its ids. Without `errors` it gets the largest priority so far."""
        batch = _as_batch(items, self._columns)
        count = len(next(iter(batch.values())))
        if errors is None:
            errors = np.full(count, 1.0 if self._largest_error is None else self._largest_error)
        errors = as_magnitudes("errors", errors, count)
        ids = np.arange(self._added, self._added + count, dtype=np.int64)
        if count:
            self._columns = self._columns or _allocate(batch, self.capacity)
            kept = slice(-self.capacity, None)  # A batch larger than the ring overwrites its own start.
            slots = ids[kept] % self.capacity
            for name, values in batch.items():
                self._columns[name][slots] = values[kept]
            self._added += count
            self._record_errors(ids[kept], errors[kept])
        return ids

    def sample(self, count: int, progress: float = 0.0) -> Sample:
        """Draw `count` items by stratified sampling: one from each equal slice of the cumulative probability, in order.

        `progress`, from 0 to 1, anneals the importance-sampling exponent beta to 1, where it then stays.
        """
        count, progress = as_count("count", count), min(as_number("progress", progress, 0, np.inf), 1.0)
        if not self._added:
            raise DataError("The buffer is empty, so nothing can be sampled. Add items first.")
        quantiles = self._generator.random(count)
        quantiles += np.arange(count)
        quantiles /= count
        slots, weights = self._draw(quantiles, progress)
        items = {name: column.take(slots, axis=0) for name, column in self._columns.items()}
        return Sample(items, self._ids_in(slots, self._added), weights)

    def update(self, ids: ArrayLike, errors: ArrayLike) -> None:
        """Set priorities from new errors, of either sign. Items that have since been overwritten are skipped."""
        ids = as_vector("ids", ids, np.int64)
        errors = as_magnitudes("errors", errors, len(ids))
        require_below("item", ids, self._added, "Pass ids that this buffer's add or sample returned.")
        if self._added > self.capacity:
            present = ids >= self._added - self.capacity
            ids, errors = ids[present], errors[present]
        if len(ids):
            self._record_errors(ids, errors)

    def state(self) -> dict[str, np.ndarray]:
        """A copy of everything that `restore` needs, as arrays of numbers."""
        return {name: array.copy() for name, array in self._state().items()}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        """Load the result of `state()`, which must come from a buffer of the same kind, capacity and settings."""
        self._restore(state, "The state")

    def save(self, path: str | os.PathLike) -> None:
        _write_arrays(Path(path), self._state())

    def load(self, path: str | os.PathLike) -> None:
        """Restore the buffer from a file that `save` wrote. After an error the buffer is as it was."""
        self._restore(_read_arrays(Path(path)), path)

    @abstractmethod
    def _draw(self, quantiles: np.ndarray, progress: float) -> tuple[np.ndarray, np.ndarray]:
        """The slots at these `quantiles` of the sampling distribution, and their importance-sampling weights."""

    @abstractmethod
    def _prioritize(self, ids: np.ndarray, errors: np.ndarray) -> None:
        """Set the priorities of `ids`, which are all in the buffer. If an id repeats, its last error counts."""

    @abstractmethod
    def _priorities(self) -> np.ndarray:
        """The priorities to save: float64, one for each filled slot, or none at all."""

    @abstractmethod
    def _reset_priorities(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        """Replace all priorities by `priorities`, which `_priorities` returned for the items `ids`."""

    def _settings(self) -> dict[str, Any]:
        return {"kind": self._KIND, "capacity": self.capacity}

    def _record_errors(self, ids: np.ndarray, errors: np.ndarray) -> None:
        self._largest_error = max(self._largest_error or 0.0, float(errors.max()))
        self._prioritize(ids, errors)

    def _ids_in(self, slots: np.ndarray, added: int) -> np.ndarray:
        if added <= self.capacity:
            return slots
        next_slot = added % self.capacity
        return slots + np.where(slots < next_slot, added - next_slot, added - next_slot - self.capacity)

    def _state(self) -> dict[str, np.ndarray]:
        header = {
            "settings": self._settings(),
            "columns": list(self._columns),
            "added": self._added,
            "largest_error": self._largest_error,
            "generator": self._generator.bit_generator.state,
        }
        items = {f"{ITEMS}{number}": column[: len(self)] for number, column in enumerate(self._columns.values())}
        return {HEADER: _encode_header(header), PRIORITIES: self._priorities(), **items}

    def _restore(self, state: Mapping[str, np.ndarray], source: object) -> None:
        header = _decode_header(state, source)
        if header.get("settings", self._settings()) != self._settings():
            raise CheckpointError(
                f"{source} is of a buffer with {header['settings']}, and this one has {self._settings()}. "
                "Make the buffer as the saved one was made."
            )
        try:
            added, largest, bits = header["added"], header["largest_error"], np.random.PCG64()
            bits.state = header["generator"]
            batch = {name: state[f"{ITEMS}{number}"] for number, name in enumerate(header["columns"])}
            batch = _as_batch(batch, {}) if added else {}
            filled = min(added, self.capacity)
            if not isinstance(added, int) or any(len(values) != filled for values in batch.values()):
                raise ValueError(f"its columns should have {filled} rows")
            largest = None if largest is None else as_number("its largest error", largest, 0, HUGE)
            priorities = as_magnitudes("priorities", state[PRIORITIES], filled * (self._KIND != "uniform"))
        except KeyError as error:
            raise _damaged(source, f"it lacks {error}") from error
        except (NonFiniteError, OverflowError, TypeError, ValueError) as error:
            raise _damaged(source, "its parts do not fit together") from error
        columns = _allocate(batch, self.capacity)
        for name, values in batch.items():
            columns[name][:filled] = values
        self._reset_priorities(self._ids_in(np.arange(filled, dtype=np.int64), added), priorities)
        self._columns, self._added, self._largest_error = columns, added, largest
        self._generator = np.random.Generator(bits)


class UniformBuffer(Buffer):
    """A replay buffer that samples uniformly. TD errors are validated, but do not affect the sampling."""

    _KIND = "uniform"

    def _draw(self, quantiles: np.ndarray, progress: float) -> tuple[np.ndarray, np.ndarray]:
        slots = np.minimum((quantiles * len(self)).astype(np.int64), len(self) - 1)
        return slots, np.ones(len(slots), np.float32)

    def _prioritize(self, ids: np.ndarray, errors: np.ndarray) -> None:
        pass

    def _priorities(self) -> np.ndarray:
        return np.empty(0)

    def _reset_priorities(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        pass


def _as_batch(items: Mapping[str, ArrayLike], stored: Columns) -> Columns:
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
    """Whether `column` can hold `values`. Floats may be rounded, but whole numbers must come through unchanged."""
    if values.shape[1:] != column.shape[1:] or not np.can_cast(values.dtype, column.dtype, "same_kind"):
        return False
    safe = column.dtype.kind in "fc" or np.can_cast(values.dtype, column.dtype)
    return safe or np.array_equal(values.astype(column.dtype), values)


def _allocate(batch: Columns, capacity: int) -> Columns:
    try:
        return {name: np.zeros((capacity, *values.shape[1:]), values.dtype) for name, values in batch.items()}
    except MemoryError as error:
        raise DataError(f"{capacity:,} such items do not fit in memory ({error}). Lower the capacity.") from error


def _damaged(source: object, cause: object) -> CheckpointError:
    return CheckpointError(
        f"{source} is damaged, or is not a replay buffer ({cause}). Copy it again from where it was made."
    )


def _encode_header(fields: dict[str, Any]) -> np.ndarray:
    """Encode `fields` as the bytes of JSON, which any container of arrays can hold."""
    return np.frombuffer(json.dumps({"format_version": FORMAT_VERSION, **fields}).encode(), np.uint8).copy()


def _decode_header(state: Mapping[str, np.ndarray], source: object) -> dict[str, Any]:
    try:
        header = json.loads(np.asarray(state[HEADER]).tobytes())
        newer = header["format_version"] > FORMAT_VERSION
    except (KeyError, TypeError, ValueError) as error:
        raise _damaged(source, "it has no readable header") from error
    if newer:
        raise CheckpointError(
            f"{source} has format {header['format_version']}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade it."
        )
    return header


def _write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    with atomic_file(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    if not path.is_file():
        raise CheckpointError(f"There is no file {path}. Pass the path that the buffer was saved to.")
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            # Checksums first: a damaged shape could ask for any amount of memory, or stop a read short of the check.
            if wrong := archive.testzip():
                raise zipfile.BadZipFile(f"{wrong!r} fails its checksum")
            for name in archive.namelist():
                with archive.open(name) as member:
                    arrays[name.removesuffix(".npy")] = np.lib.format.read_array(member, allow_pickle=False)
    except _READ_ERRORS as error:
        raise _damaged(path, error) from error
    return arrays
