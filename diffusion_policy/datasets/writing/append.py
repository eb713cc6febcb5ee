"""Adding an episode to a zarr folder so that a kill at any moment loses no earlier one.

Chunks go first: rows past an array's length are invisible. Then each array's header, and last that of `episode_ends`,
which commits the episode. In between, the arrays are longer than the episodes, and a marker file tells readers why.
"""

import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from diffusion_policy.datasets.writer import write_episodes
from diffusion_policy.datasets.zarr.array import StoredArray
from diffusion_policy.datasets.zarr.chunks import GrowingArray, encode, episode_columns
from diffusion_policy.datasets.zarr.files import APPENDING, FolderFiles
from diffusion_policy.datasets.zarr.source import ZarrSource
from diffusion_policy.errors import DataError, OutputError
from diffusion_policy.storage import LOCK_FILE, write_bytes

ENDS = "meta/episode_ends"


def appendable_episodes(path: Path, attributes: Mapping[str, Any]) -> int:
    """How many episodes `path` holds, if more with these attributes may join them. 0 if it does not exist."""
    if path.suffix.lower() == ".zip":
        raise OutputError(f"Episodes cannot be added to a zip, {path}. Name a folder, such as {path.stem}.")
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return 0
    try:
        with ZarrSource(path) as source:
            for name in [ENDS, *(f"data/{key}" for key in source.columns)]:
                _own_header(path, name)
            for key, value in attributes.items():
                if source.attributes.get(key) != value:
                    raise DataError(f"Its {key} is {source.attributes.get(key)!r}, and the new episodes' is {value!r}.")
            return len(source.episode_ends)
    except DataError as error:
        raise OutputError(f"{path} exists, and episodes cannot be added to it: choose another path. {error}") from error


def first_step(path: Path) -> dict[str, np.ndarray]:
    """One row of each column of an appendable zarr, just as it is stored."""
    with ZarrSource(path) as source:
        return {key: _stored(path, f"data/{key}").read(slice(1))[0, ...] for key in source.columns}


def append_episode(path: Path, episode: Mapping[str, np.ndarray], attributes: Mapping[str, Any]) -> None:
    """Add `episode`, key -> (steps, ...), to the zarr folder `path`, which is made with `attributes` if it is new."""
    if not appendable_episodes(path, attributes):
        with suppress(OSError):
            path.rmdir()  # An empty folder makes way.
        write_episodes(path, [episode], attributes, growing=True)
        return
    try:
        with FileLock(path / LOCK_FILE):
            _append(path, episode)
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror or error}. Check space and permissions.") from error


def _append(path: Path, episode: Mapping[str, np.ndarray]) -> None:
    with ZarrSource(path) as source:
        count, steps = len(source.episode_ends), source.steps
        columns = episode_columns(episode, count, source.columns)
    additions = {f"data/{key}": (steps, rows) for key, rows in columns.items()}
    additions[ENDS] = count, np.array([steps + len(next(iter(columns.values())))], np.int64)
    chunks: dict[str, bytes] = {}
    headers: dict[str, bytes] = {}
    for name, (length, rows) in additions.items():  # All in memory first, so that a refusal changes nothing.
        stored = _stored(path, name)
        tail = stored.read(slice(length - length % stored.chunk_rows, length))
        array = GrowingArray.continuing(name, rows, stored.chunk_rows, length, tail)
        for file, content in [*array.append(rows, count), *array.finish()]:
            (headers if isinstance(content, bytes) else chunks)[file] = encode(content)
    for file, content in [(APPENDING, b""), *chunks.items(), *headers.items()]:
        write_bytes(path / file, content)
    (path / APPENDING).unlink()


def _stored(path: Path, name: str) -> StoredArray:
    return StoredArray(FolderFiles(path), f"{name}/", _own_header(path, name))


def _own_header(path: Path, name: str) -> dict[str, Any]:
    files = FolderFiles(path)
    header = files.json(f"{name}/.zarray") if ".zarray" in files.entries(f"{name}/") else {}
    plain = header.get("order") == "C" and not header.get("filters") and header.get("dimension_separator", ".") == "."
    if not (plain and (header.get("compressor") or {}).get("id") == "zstd" and _whole_rows(header)):
        raise DataError(f"{name} is not stored the way this package writes it.")
    return header


def _whole_rows(header: dict[str, Any]) -> bool:
    return header["chunks"][1:] == header["shape"][1:] and math.prod(header["shape"]) > 0
