"""What a reader of any format provides, and the checks that all formats share."""

import math
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

from diffusion_policy.errors import DataError

MAX_STEPS = 100_000_000
BLOCK_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Column:
    """One row as it is read: an image is (H, W, 3), a vector (n,), and anything else keeps its stored shape."""

    kind: Literal["image", "vector", "other"]
    shape: tuple[int, ...]


class EpisodeSource(ABC):
    """Episodes laid end to end, read by key and by rows. A format implements `_read`."""

    def __init__(
        self, path: Path, columns: Mapping[str, Column], episode_ends: np.ndarray, attributes: Mapping[str, Any]
    ) -> None:
        self.path = path
        self.columns = columns
        self.episode_ends = checked_episode_ends(episode_ends, path)
        self.attributes = attributes
        self.steps = int(self.episode_ends[-1])

    def read(self, key: str, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop`, exclusive: images as uint8 (rows, H, W, 3) in RGB, vectors as float32 (rows, n)."""
        column = self._column(key)
        if not 0 <= start <= stop <= self.steps:
            raise IndexError(f"Rows {start} to {stop} are not within the {self.steps} steps of {self.path}.")
        self._require_room(key, stop - start)
        rows = self._read(key, int(start), int(stop))
        if column.kind == "vector":
            with np.errstate(over="ignore"):  # what float32 cannot hold becomes infinite, and is reported below
                rows = rows.astype(np.float32, copy=False).reshape(stop - start, *column.shape)
        self._require_finite(key, rows, start)
        return rows

    def read_all(self, key: str) -> np.ndarray:
        """A whole column, (steps, *shape), converted block by block so that only the result is ever held whole."""
        column = self._column(key)
        self._require_room(key, self.steps)
        whole = np.empty((self.steps, *column.shape), self._dtype(key))

        def fill(block: tuple[int, int]) -> None:
            whole[slice(*block)] = self.read(key, *block)

        # Decompression and conversion both release the interpreter lock; each further thread would hold another block.
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(fill, self.blocks(key)))
        return whole

    def blocks(self, key: str) -> Iterator[tuple[int, int]]:
        """(start, stop) pairs that cover a column in pieces of a few megabytes, cut where the storage is cut."""
        row_bytes, together = max(self._row_bytes(key), 1), self._rows_stored_together(key)
        rows = together * max(BLOCK_BYTES // (row_bytes * together), 1)
        return ((start, min(start + rows, self.steps)) for start in range(0, self.steps, rows))

    @abstractmethod
    def close(self) -> None:
        """Release any open file. Closing twice is harmless."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def _read(self, key: str, start: int, stop: int) -> np.ndarray:
        """Images as uint8 (rows, H, W, 3), other columns as stored. Called from several threads at once."""

    def _rows_stored_together(self, key: str) -> int:
        return 1

    def _dtype(self, key: str) -> np.dtype:
        kind = self._column(key).kind
        if kind == "other":
            return self._read(key, 0, 0).dtype
        return np.dtype(np.uint8 if kind == "image" else np.float32)

    def _row_bytes(self, key: str) -> int:
        return math.prod(self._column(key).shape) * self._dtype(key).itemsize

    def _column(self, key: str) -> Column:
        if key not in self.columns:
            raise DataError(f"{self.path} has no column '{key}'. Use one of: {', '.join(self.columns)}.")
        return self.columns[key]

    def _require_room(self, key: str, rows: int) -> None:
        require_memory(rows * self._row_bytes(key), f"Column '{key}' of {self.path}")

    def _require_finite(self, key: str, rows: np.ndarray, start: int) -> None:
        if rows.dtype.kind != "f" or np.isfinite(rows).all():
            return
        row = start + int(np.isfinite(rows).reshape(len(rows), -1).all(axis=1).argmin())
        episode = int(np.searchsorted(self.episode_ends, row, side="right"))
        step = row - (int(self.episode_ends[episode - 1]) if episode else 0)
        raise DataError(
            f"Column '{key}' of {self.path} holds NaN or infinity in episode {episode}, row {row} "
            f"(step {step} of that episode, counting from 0). Repair the row or drop the episode."
        )


def checked_episode_ends(ends: np.ndarray, path: Path) -> np.ndarray:
    """`ends` as int64 (episodes,), or a DataError that says what is wrong with them."""
    if ends.size == 0:
        raise DataError(f"{path} is empty: it holds no episodes. Record some, or pass another dataset.")
    if ends.ndim != 1:
        fault = f"have shape {ends.shape}, not one axis"
    elif ends.dtype.kind not in "iuf" or not np.isfinite(ends).all() or (ends != np.floor(ends)).any():
        fault = "are not all whole numbers"
    elif ends.min() < 0:
        fault = f"include the negative number {ends.min()}"
    elif int(ends.max()) > MAX_STEPS:
        fault = f"claim {int(ends.max()):,} steps, past the limit of {MAX_STEPS:,}"
    elif (lengths := np.diff(ends.astype(np.int64), prepend=0)).min() <= 0:
        episode = int((lengths <= 0).argmax())
        fault = f"are not increasing: episode {episode} would have {lengths[episode]} steps"
    else:
        return ends.astype(np.int64)
    raise DataError(
        f"The episode_ends of {path} {fault}. Store the running total of the episode lengths, such as [120, 250, 365]."
    )


def memory_bytes() -> int:
    """The machine's memory; 1 TiB where the system does not tell."""
    if sys.platform == "win32":
        return 2**40
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def require_memory(size_bytes: int, what: str) -> None:
    if size_bytes > (limit := memory_bytes()):
        raise DataError(
            f"{what} would take {size_bytes // 10**6:,} MB, more than this machine's {limit // 10**6:,} MB of memory. "
            "If that size is right, use fewer episodes, smaller images or smaller chunks; if not, the file is damaged."
        )
