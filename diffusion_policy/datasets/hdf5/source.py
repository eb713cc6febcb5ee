"""Reading the rows of any HDF5 layout that has a group, or a file, for each episode."""

import math
import threading
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from diffusion_policy.datasets.columns.texts import Texts
from diffusion_policy.datasets.hdf5.demos import Demo, frame_of, is_observation, usable_demos
from diffusion_policy.datasets.hdf5.tree import child
from diffusion_policy.datasets.messages import COPY_AGAIN
from diffusion_policy.datasets.plausible import require_memory
from diffusion_policy.datasets.source import Column, EpisodeSource, column_for, text_column
from diffusion_policy.errors import DataError, UserError
from diffusion_policy.extras import require
from diffusion_policy.memory import raise_if_out_of_memory
from diffusion_policy.storage import refuse_lfs_pointer

SUFFIXES = (".hdf5", ".h5")
MAX_BLOCK_BYTES = 32 * 2**20
_MAGIC = b"\x89HDF\r\n\x1a\n"


def is_hdf5(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() in SUFFIXES or file.read(len(_MAGIC)) == _MAGIC


def open_file(path: Path) -> Any:
    refuse_lfs_pointer(path, DataError)
    return require("h5py", "hdf5").File(path, "r")


class Hdf5Source(EpisodeSource):
    """A layout describes its demos, and implements `_group`."""

    def __init__(
        self, path: Path, demos: list[Demo], layout: str, *, fps: float | None, warnings: Iterable[str] = ()
    ) -> None:
        self._demos, keys, left_out = usable_demos(demos, path, layout)
        self._shapes = {key: self._demos[0].shapes[key] or () for key in keys}
        self._dtypes = {key: _common_dtype({demo.dtypes[key] for demo in self._demos}) for key in keys}
        self._lock = threading.Lock()
        super().__init__(
            path,
            {key: self._column_of(key) for key in keys},
            np.cumsum([demo.length for demo in self._demos]),
            {},
            fps=fps,
            warnings=[*warnings, *left_out],
            episode_numbers=[demo.number for demo in self._demos],
        )
        self.next_number = demos[-1].number + 1
        self.quick_to_read = not any(demo.pictures for demo in self._demos)
        self.bookkeeping |= {key for key in keys if not is_observation(key) and key not in self.action_keys}

    def holds_numbers(self, key: str) -> bool:
        return self._dtypes[key] is not None and super().holds_numbers(key)

    @abstractmethod
    def _group(self, demo: Demo) -> Any:
        """The group that holds a demo's datasets. It need stay open only until the next call."""

    def _column_of(self, key: str) -> Column:
        text = all(require("h5py", "hdf5").check_string_dtype(demo.dtypes[key]) for demo in self._demos)
        return text_column(self._shapes[key]) if text else column_for(self._dtypes[key], self._shapes[key])

    def _read_text(self, key: str) -> Texts:
        with self._lock, blaming(f"'{key}' of {self.path}"):
            return Texts.of(text for demo in self._demos for text in self._dataset(demo, key)[:].ravel().tolist())

    def _read(self, key: str, start: int, stop: int) -> np.ndarray:
        shape, dtype = (stop - start, *self._shapes[key]), self._dtypes[key]
        if dtype is None:
            raise DataError(
                f"'{key}' of {self.path} holds objects, which are never decoded. Save it as numbers or as text."
            )
        require_memory(math.prod(shape) * dtype.itemsize, f"Column '{key}' of {self.path}")
        rows = np.empty(shape, dtype)
        for episode, step, part in self._by_episode(start, stop):
            demo = self._demos[episode]
            label = f"{demo.name}/{key} in {self.path}"
            with self._lock, blaming(label):
                stored = self._dataset(demo, key)[step : step + part.stop - part.start]
            if key not in demo.pictures:
                rows[part] = stored
                continue
            for row, content in enumerate(stored):
                where = f"{label}, at step {step + row},"
                if (frame := frame_of(content, where)).shape != shape[1:]:
                    raise DataError(f"A picture of {where} has shape {frame.shape}. Store all as {shape[1:]}.")
                rows[part.start + row] = frame
        return rows

    def _rows_stored_together(self, key: str) -> int:
        # A chunk is often a small tile of many frames, so that all the tiles of those frames would be too much.
        with self._lock, blaming(str(self.path)):
            chunk_rows = (self._dataset(self._demos[0], key).chunks or (1,))[0]
        return max(min(chunk_rows, MAX_BLOCK_BYTES // max(self._row_bytes(key), 1)), 1)

    def _dataset(self, demo: Demo, key: str) -> Any:
        return reduce(child, key.split("/"), self._group(demo))


def _common_dtype(dtypes: set[np.dtype]) -> np.dtype | None:
    return np.result_type(*dtypes) if all(dtype.kind in "biuf" for dtype in dtypes) else None


@contextmanager
def blaming(label: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except BlockingIOError as error:
        raise DataError(f"{label} is locked by a program that is writing it. Wait until that has ended.") from error
    except (KeyError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise_if_out_of_memory(error, f"reading {label}")
        raise DataError(
            f"Cannot read {label}: it is truncated, corrupt, or compressed by a plugin ({error}). {COPY_AGAIN}"
        ) from error
