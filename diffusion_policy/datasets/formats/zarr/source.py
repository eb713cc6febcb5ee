"""The replay-buffer zarr: arrays under `data/` that share their first axis, and `meta/episode_ends`."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from diffusion_policy.datasets.columns import Texts, range_data_by_shape
from diffusion_policy.datasets.files import MAX_STEPS, checked_episode_ends, valid_fps
from diffusion_policy.datasets.formats.zarr.array import StoredArray, read_header
from diffusion_policy.datasets.formats.zarr.files import APPENDING, LAYOUT, Files, find_root, open_files
from diffusion_policy.datasets.source import Column, EpisodeSource, Gap, column_for, text_column
from diffusion_policy.errors import DataError

_KEYS = ("fps", "names", "action_keys", "bookkeeping", "validation_episodes", "depth")
"""The root attributes that hold a zarr's metadata: frame rate, entry names, column roles and validation split."""

MAX_GROUP_DEPTH = 4
TEXT_ROWS = 4096


class ZarrSource(EpisodeSource):
    """A zarr of format 2 or 3, in a folder or a zip, opened read-only."""

    def __init__(self, path: Path) -> None:
        with ExitStack() as on_failure:
            try:
                self._files = open_files(path)
                on_failure.callback(self._files.close)
                root = self._root = find_root(self._files)
                appending = APPENDING in self._files.entries(root)
                ends = _episode_ends(self._files, root)
                self._arrays = dict(_arrays(self._files, f"{root}data/"))
                attributes = _attributes(self._files, root)
                appending |= APPENDING in self._files.entries(root)
            except OSError as error:
                raise DataError(f"Cannot read {path}: {error}. Check the path and its permissions.") from error
            columns = {
                key: text_column(array.shape[1:]) if array.is_text else column_for(array.dtype, array.shape[1:])
                for key, array in self._arrays.items()
            }
            columns, declared = _from_attributes(attributes, columns, ends.size, path)
            self._check_lengths(path, int(checked_episode_ends(ends, path)[-1]), appending)
            super().__init__(path, columns, ends, attributes, **declared)
            on_failure.pop_all()

    def holds_numbers(self, key: str) -> bool:
        return self._arrays[key].dtype is not None and super().holds_numbers(key)

    def gaps(self) -> list[Gap]:
        gaps = []
        for key, array in self._arrays.items():
            with suppress(DataError):  # Reading this column reports the error, and other columns stay usable.
                if lost := array.losses if array.dtype is not None else []:
                    spans = (self._by_episode(loss.start, min(loss.stop, self.steps)) for loss in lost)
                    episodes = sorted({episode for span in spans for episode, _, _ in span})
                    more = f" Chunks are lost in {len(lost) - 1:,} more places." * (len(lost) > 1)
                    gaps.append(Gap(key, tuple(episodes), f"{array.label} {lost[0].cause}{more}"))
        return gaps

    def close(self) -> None:
        self._files.close()

    def _read(self, key: str, start: int, stop: int) -> np.ndarray:
        return self._arrays[key].read(slice(start, stop))

    def _read_text(self, key: str) -> Texts:
        size = self._rows_stored_together(key)
        size *= max(1, TEXT_ROWS // size)
        blocks = (self._read(key, start, min(start + size, self.steps)) for start in range(0, self.steps, size))
        return Texts.of(text for block in blocks for text in block.ravel().tolist())

    def _rows_stored_together(self, key: str) -> int:
        return self._arrays[key].chunk_rows

    def _check_lengths(self, path: Path, steps: int, appending: bool) -> None:
        if not self._arrays:
            raise DataError(f"{path} has no arrays under data/. Pass {LAYOUT}.")
        lengths = {key: array.shape[0] if array.shape else 0 for key, array in self._arrays.items()}
        if appending:
            lengths = {key: min(length, steps) for key, length in lengths.items()}
        if len(set(lengths.values())) > 1:
            listing = ", ".join(f"{key} has {length}" for key, length in lengths.items())
            raise DataError(f"The arrays of {path} have unequal lengths: {listing}. Give each one row per step.")
        if (length := max(lengths.values())) != steps:
            raise DataError(
                f"The episode_ends of {path} finish at {steps}, but its arrays have {length} rows. "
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


def to_attributes(source: EpisodeSource, keys: list[str]) -> dict[str, Any]:
    """The attributes of a copy of `source` that has the columns `keys`."""
    declared = {
        "fps": source.fps,
        "names": {key: names for key in keys if (names := source.columns[key].names)} or None,
        "action_keys": source.action_keys,
        "bookkeeping": sorted(source.bookkeeping.intersection(keys)),
        "validation_episodes": source.validation_episodes,
        "depth": [key for key in keys if source.columns[key].kind == "depth"] or None,
    }
    others = {key: value for key, value in source.attributes.items() if key not in _KEYS}
    return others | {key: value for key, value in declared.items() if value is not None}


def _from_attributes(
    attributes: Mapping[str, Any], columns: Mapping[str, Column], episodes: int, path: Path
) -> tuple[dict[str, Column], dict[str, Any]]:
    """Apply a zarr's root attributes. Returns the updated columns, and keyword arguments for `EpisodeSource`."""
    vectors = {key: column.shape[0] for key, column in columns.items() if column.kind == "vector"}
    fps, names, actions, bookkeeping, validation, depth = (attributes.get(key) for key in _KEYS)
    fits = {
        "fps": valid_fps(fps) is not None,
        "names": isinstance(names, dict)
        and all(_list_of(str, each) and len(each) == vectors.get(key) for key, each in names.items()),
        "action_keys": _list_of(str, actions) and vectors.keys() >= set(actions or ()),
        "bookkeeping": _list_of(str, bookkeeping),
        "validation_episodes": _list_of(int, validation) and all(0 <= each < episodes for each in validation or ()),
        "depth": _list_of(str, depth)
        and all(key in columns and range_data_by_shape(columns[key].shape) for key in depth or ()),
    }
    declared = {key: attributes[key] for key in _KEYS if fits[key]}
    declared["warnings"] = [
        f"The attribute '{key}' of {path} does not fit its arrays, and is ignored. Correct it, or remove it."
        for key in _KEYS
        if not fits[key] and attributes.get(key) is not None
    ]
    named = {key: replace(columns[key], names=tuple(each)) for key, each in declared.pop("names", {}).items()}
    depths = {
        key: Column(*found) for key in declared.pop("depth", ()) if (found := range_data_by_shape(columns[key].shape))
    }
    return {**columns, **named, **depths}, declared


def _list_of(kind: type, value: object) -> bool:
    return isinstance(value, list) and all(type(each) is kind for each in value)
