"""Parquet tables, read one column at a time and a few rows at once."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from diffusion_policy.datasets.messages import COPY_AGAIN
from diffusion_policy.datasets.plausible import MAX_STEPS
from diffusion_policy.errors import DataError, UserError
from diffusion_policy.extras import require
from diffusion_policy.memory import raise_if_out_of_memory
from diffusion_policy.storage import refuse_lfs_pointer

BUFFER_BYTES = 2**20


@dataclass(frozen=True)
class Footer:
    rows: int
    dtypes: dict[str, np.dtype | None]
    """Of the numbers in each column, however deep in lists; None if it holds anything else."""
    texts: frozenset[str]
    """The columns of strings."""


def read_footer(file: Path) -> Footer:
    with _blaming(file), _open(file) as table:
        types = {field.name: field.type for field in table.schema_arrow}
        texts = (name for name, kind in types.items() if _types().is_string(kind) or _types().is_large_string(kind))
        return Footer(table.metadata.num_rows, {name: _dtype(kind) for name, kind in types.items()}, frozenset(texts))


def read_records(file: Path, wanted: re.Pattern[str], most_rows: int) -> Iterator[dict[str, Any]]:
    with _blaming(file), _open(file, most_rows) as table:
        columns = [name for name in table.schema_arrow.names if wanted.fullmatch(name)]
        for batch in table.iter_batches(1024, columns=columns, use_threads=False):
            yield from batch.to_pylist()


def read_columns(file: Path, keys: list[str]) -> dict[str, Any]:
    """Whole, as Arrow arrays."""
    with _blaming(file), _open(file) as table:
        whole = table.read(keys, use_threads=False)
        return {key: whole[key].combine_chunks() for key in keys}


def as_numbers(values: Any, file: Path, key: str) -> np.ndarray:
    """An Arrow array of numbers, or of lists of equal lengths, as (rows, ...). A missing float becomes NaN."""
    shape = [len(values)]
    values = getattr(values, "storage", values)  # An extension type, such as a tensor, wraps plain lists.
    while hasattr(values.type, "value_type") and hasattr(values, "flatten"):
        sizes = {values.type.list_size} if hasattr(values.type, "list_size") else set(values.value_lengths().tolist())
        if values.null_count or len(sizes) > 1:
            raise DataError(f"'{key}' in {file} has rows that are missing or of unequal sizes. Repair that table.")
        shape.append(sizes.pop() if sizes else 0)
        values = values.flatten()
    if values.null_count and not _types().is_floating(values.type):
        raise DataError(f"'{key}' in {file} has missing values. Repair that table.")
    return values.to_numpy(zero_copy_only=False).reshape(shape)


class ColumnCursor:
    """Keeps its place, as a row group can only be read from its start and may hold a whole file's pictures."""

    def __init__(self, file: Path, key: str, batch_rows: int) -> None:
        self.file, self._key, self._batch_rows = file, key, batch_rows
        with _blaming(file):
            self._table = _open(file)
            groups = [self._table.metadata.row_group(group).num_rows for group in range(self._table.num_row_groups)]
        self._group_starts = np.cumsum([0, *groups])
        self._batches: Iterator[Any] | None = None
        self._batch: Any = ()
        self._row = 0  # the first of `_batch`

    def read(self, start: int, stop: int) -> Iterator[Any]:
        """Arrow arrays that together hold these rows."""
        group = int(np.searchsorted(self._group_starts, start, side="right")) - 1
        with _blaming(self.file):
            if self._batches is None or start < self._row or self._group_starts[group] > self._row + len(self._batch):
                groups = range(group, self._table.num_row_groups)
                self._batches = self._table.iter_batches(self._batch_rows, groups, [self._key], use_threads=False)
                self._batch, self._row = (), int(self._group_starts[group])
            while start < stop:
                if start >= self._row + len(self._batch):
                    self._row += len(self._batch)
                    self._batch = next(self._batches).column(self._key)
                    continue
                piece = self._batch[start - self._row : stop - self._row]
                start += len(piece)
                yield piece

    def close(self) -> None:
        self._batches, self._batch = None, ()
        self._table.close()


def _open(file: Path, most_rows: int = MAX_STEPS) -> Any:
    refuse_lfs_pointer(file, DataError)
    table = require("pyarrow.parquet", "lerobot").ParquetFile(
        file.absolute(), buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
    )
    if (rows := table.metadata.num_rows) > most_rows:
        table.close()
        raise DataError(f"{file} claims {rows:,} rows, past the limit of {most_rows:,}. {COPY_AGAIN}")
    return table


@contextmanager
def _blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Arrow's classes derive from several of Python's.
        raise_if_out_of_memory(error, f"reading {file}")
        detail = " ".join(str(error).split()) or "it ends early"
        raise DataError(f"The table {file} is truncated or corrupt ({detail}). {COPY_AGAIN}") from error


def _types() -> Any:
    return require("pyarrow.types", "lerobot")


def _dtype(kind: Any) -> np.dtype | None:
    types, kind = _types(), getattr(kind, "storage_type", kind)
    while types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        kind = kind.value_type
    if types.is_boolean(kind):
        return np.dtype(bool)
    tests = {"f": types.is_floating, "i": types.is_signed_integer, "u": types.is_unsigned_integer}
    return next((np.dtype(f"{code}{kind.bit_width // 8}") for code, test in tests.items() if test(kind)), None)
