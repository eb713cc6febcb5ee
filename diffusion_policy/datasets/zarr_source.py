"""The replay-buffer zarr: arrays under `data/` that share their first axis, and `meta/episode_ends`."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from diffusion_policy.datasets import pixels
from diffusion_policy.datasets.source import MAX_STEPS, Column, EpisodeSource
from diffusion_policy.datasets.zarr_array import StoredArray, read_header
from diffusion_policy.datasets.zarr_files import APPENDING, LAYOUT, Files, find_root, open_files
from diffusion_policy.errors import DataError

MAX_GROUP_DEPTH = 4
RANGE_SAMPLES = 16


class ZarrSource(EpisodeSource):
    """Format 2 or 3, a folder or a zip, opened read-only."""

    def __init__(self, path: Path) -> None:
        with ExitStack() as on_failure:
            try:
                self._files = open_files(path)
                on_failure.callback(self._files.close)
                root = find_root(self._files)
                appending = APPENDING in self._files.entries(root)
                ends = _episode_ends(self._files, root)
                self._arrays = dict(_arrays(self._files, f"{root}data/"))
                attributes = _attributes(self._files, root)
                appending |= APPENDING in self._files.entries(root)
            except OSError as error:
                raise DataError(f"Cannot read {path}: {error}. Check the path and its permissions.") from error
            super().__init__(path, {key: _column(array) for key, array in self._arrays.items()}, ends, attributes)
            self._check_lengths(appending)
            on_failure.pop_all()
        self._white_levels: dict[str, int] = {}
        self._sampling = threading.Lock()

    def close(self) -> None:
        self._files.close()

    def _read(self, key: str, start: int, stop: int) -> np.ndarray:
        array = self._arrays[key]
        rows = array.read(slice(start, stop))
        if self.columns[key].kind != "image":
            return rows
        self._require_finite(key, rows, start)
        return pixels.to_bytes(rows, self._white_level(key) if rows.dtype.kind == "f" else 255, array.label)

    def _rows_stored_together(self, key: str) -> int:
        return self._arrays[key].chunk_rows

    def _white_level(self, key: str) -> int:
        """Decided once, from frames all along the array, so that a dark stretch is scaled like the rest."""
        with self._sampling:
            if key not in self._white_levels:
                array = self._arrays[key]
                size = array.chunk_rows
                starts = np.unique(np.linspace(0, self.steps - 1, RANGE_SAMPLES).astype(int) // size * size).tolist()
                self._white_levels[key] = pixels.white_level(array.read(slice(row, row + size)) for row in starts)
            return self._white_levels[key]

    def _check_lengths(self, appending: bool) -> None:
        if not self._arrays:
            raise DataError(f"{self.path} has no arrays under data/. Pass {LAYOUT}.")
        lengths = {key: array.shape[0] if array.shape else 0 for key, array in self._arrays.items()}
        if appending:
            lengths = {key: min(length, self.steps) for key, length in lengths.items()}
        if len(set(lengths.values())) > 1:
            listing = ", ".join(f"{key} has {length}" for key, length in lengths.items())
            raise DataError(f"The arrays of {self.path} have unequal lengths: {listing}. Give each one row per step.")
        if (length := max(lengths.values())) != self.steps:
            raise DataError(
                f"The episode_ends of {self.path} finish at {self.steps}, but its arrays have {length} rows. "
                "Store the running total of the episode lengths, so that the last equals the number of rows."
            )


def _episode_ends(files: Files, root: str) -> np.ndarray:
    folder = f"{root}meta/episode_ends/"
    header = read_header(files, folder)
    if header is None and files.entries(folder):
        raise DataError(
            f"meta/episode_ends in {files.path} has no header (.zarray or zarr.json). "
            "Copy the dataset again, hidden files included."
        )
    if header is None:
        raise DataError(f"{files.path} has no meta/episode_ends. Pass {LAYOUT}.")
    array = StoredArray(files, folder, header)
    if any(size > MAX_STEPS for size in array.shape):
        raise DataError(f"{array.label} claims shape {array.shape}, past the limit of {MAX_STEPS:,}. Write it again.")
    return array.read()


def _arrays(files: Files, group: str, prefix: str = "") -> Iterator[tuple[str, StoredArray]]:
    """Every array under a group. One inside a further group gets a key such as `obs/wrist`."""
    for folder in files.subfolders(group):
        key = prefix + folder.removeprefix(group)
        if (header := read_header(files, folder)) is not None:
            yield key.rstrip("/"), StoredArray(files, folder, header)
        elif any(name[0].isdigit() and not name.endswith("/") for name in files.entries(folder)):
            raise DataError(
                f"{folder} in {files.path} has chunks but no header. Copy the dataset again, hidden files included."
            )
        elif key.count("/") < MAX_GROUP_DEPTH:
            yield from _arrays(files, folder, key)


def _attributes(files: Files, root: str) -> dict[str, Any]:
    entries = files.entries(root)
    if "zarr.json" in entries:
        attributes = files.json(f"{root}zarr.json").get("attributes")
        return attributes if isinstance(attributes, dict) else {}
    return files.json(f"{root}.zattrs") if ".zattrs" in entries else {}


def _column(array: StoredArray) -> Column:
    shape = array.shape[1:]
    if array.dtype is None or 0 in shape:
        return Column("other", shape)
    if len(shape) <= 1:
        return Column("vector", shape or (1,))
    if array.dtype.kind != "b" and (image := pixels.image_shape(shape)):
        return Column("image", image)
    return Column("other", shape)
