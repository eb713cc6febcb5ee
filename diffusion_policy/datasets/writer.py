"""Streaming episodes into a replay-buffer zarr.

Format 2 is a few JSON headers and one file a chunk. Writing those directly fixes their order and their bytes,
which the zarr library's concurrent writes do not.
"""

import json
import math
import os
import tempfile
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numcodecs import Zstd

from diffusion_policy.datasets import pixels
from diffusion_policy.errors import DataError, OutputError
from diffusion_policy.storage import PARTIAL_SUFFIX

CHUNK_BYTES = 8 * 2**20
MAX_CHUNK_ROWS = 4096
QUICK_LEVEL, THOROUGH_LEVEL = 3, 17
DRAWN_RATIO = 30
THREADS = 2

Put = Callable[[str, bytes], None]


def write_episodes(
    path: str | os.PathLike[str], episodes: Iterable[Mapping[str, np.ndarray]], attributes: Mapping[str, Any]
) -> None:
    """Write a folder, or a zip if the name ends in `.zip`. It appears whole or not at all.

    Each episode maps the same keys to arrays (steps, ...). `attributes` become the root group's and must suit JSON.
    """
    path = Path(path).expanduser()
    try:
        root_attributes = _json(dict(attributes))
    except (TypeError, ValueError) as error:
        raise DataError(f"The attributes cannot be saved ({error}). Use plain numbers, text and lists.") from error
    try:
        _require_absent(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", suffix=PARTIAL_SUFFIX, dir=path.parent) as scratch:
            partial = Path(scratch, path.name)
            with (_zip if path.suffix.lower() == ".zip" else _folder)(partial) as put:
                put(".zattrs", root_attributes)
                for name, content in _compressed(_files(episodes)):
                    put(name, content)
            _require_absent(path)  # recording may have taken an hour
            partial.rename(path)
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror or error}. Check space and permissions.") from error


def _files(episodes: Iterable[Mapping[str, np.ndarray]]) -> Iterator[tuple[str, bytes | np.ndarray]]:
    """The name of each file, with a header's bytes or a chunk's rows."""
    arrays: dict[str, _Array] = {}
    lengths = []
    for number, episode in enumerate(episodes):
        columns = {key: np.asarray(episode[key]) for key in sorted(episode)}
        sizes = {key: len(rows) if rows.ndim else 0 for key, rows in columns.items()}
        if len(set(sizes.values())) != 1 or 0 in sizes.values():
            raise DataError(f"Episode {number} has the lengths {sizes}. Give every column the same, of at least 1.")
        arrays = arrays or {key: _Array(f"data/{key}", rows) for key, rows in columns.items()}
        if columns.keys() != arrays.keys():
            raise DataError(f"Episode {number} has the keys {list(columns)}. Give it the first one's: {list(arrays)}.")
        for key, rows in columns.items():
            yield from arrays[key].append(rows, number)
        lengths.append(max(sizes.values()))
    if not lengths:
        raise DataError("There are no episodes to write. Record at least one.")
    ends = np.cumsum(lengths, dtype=np.int64)
    meta = _Array("meta/episode_ends", ends)
    yield from meta.append(ends, 0)
    everything = [*arrays.values(), meta]
    for array in everything:
        yield from array.finish()
    for group in sorted({parent for array in everything for parent in PurePosixPath(array.name).parents}):
        yield str(group / ".zgroup"), _json({"zarr_format": 2})


class _Array:
    """Cuts a growing array into chunks along time. The first episode sets its type and its row shape."""

    def __init__(self, name: str, first: np.ndarray) -> None:
        if any(not part or part.startswith(".") or "\\" in part for part in name.split("/")):
            raise DataError(f"'{name}' cannot name an array. Use a key such as 'action' or 'obs/wrist'.")
        if first.dtype.kind not in "biuf" or not first.size:
            raise DataError(f"'{name}' holds {first.dtype} of shape {first.shape}. Only numbers can be written.")
        self.name, self._given_shape = name, first.shape[1:]
        image = pixels.image_shape(self._given_shape) if first.dtype.kind != "b" else None
        self._white = None if image is None else pixels.white_level([first]) if first.dtype.kind == "f" else 255
        dtype, shape = (np.dtype(np.uint8), image) if image else (first.dtype, self._given_shape)
        chunk_rows = min(max(CHUNK_BYTES // (math.prod(shape) * dtype.itemsize), 1), MAX_CHUNK_ROWS)
        self._chunk = np.zeros((chunk_rows, *shape), dtype)
        self._rows = 0

    def append(self, rows: np.ndarray, episode: int) -> Iterator[tuple[str, np.ndarray]]:
        rows = self._conformed(rows, f"'{self.name}' in episode {episode}")
        while len(rows):
            index, filled = divmod(self._rows, len(self._chunk))
            count = min(len(rows), len(self._chunk) - filled)
            self._chunk[filled : filled + count], rows = rows[:count], rows[count:]
            self._rows += count
            if filled + count == len(self._chunk):
                yield self._chunk_name(index), self._chunk
                self._chunk = np.zeros_like(self._chunk)

    def finish(self) -> Iterator[tuple[str, bytes | np.ndarray]]:
        chunk = self._chunk[: self._rows]  # an array shorter than one chunk needs no padding
        if self._rows % len(self._chunk):
            yield self._chunk_name(self._rows // len(self._chunk)), chunk
        header = {
            "zarr_format": 2,
            "shape": [self._rows, *chunk.shape[1:]],
            "chunks": chunk.shape,
            "dtype": chunk.dtype.str,
            "compressor": {"id": "zstd", "level": QUICK_LEVEL},  # decoding does not depend on the level
            "filters": None,
            "fill_value": chunk.dtype.type(0).item(),
            "order": "C",
        }
        yield f"{self.name}/.zarray", _json(header)

    def _conformed(self, rows: np.ndarray, label: str) -> np.ndarray:
        if rows.shape[1:] != self._given_shape:
            raise DataError(f"{label} has rows of shape {rows.shape[1:]}. Match the first's, {self._given_shape}.")
        if self._white is not None and rows.dtype.kind in "iuf":
            if rows.dtype.kind == "f" and not np.isfinite(rows).all():
                raise DataError(f"{label} holds NaN or infinity, which no pixel can be. Repair those frames.")
            white = self._white if rows.dtype.kind == "f" else 255
            return pixels.to_bytes(rows if rows.dtype == np.uint8 else rows.astype(np.float32), white, label)
        rounds_only = rows.dtype.kind == self._chunk.dtype.kind == "f"
        if not (rounds_only or np.can_cast(rows.dtype, self._chunk.dtype)):
            raise DataError(f"{label} holds {rows.dtype}. Match the first episode's {self._chunk.dtype}.")
        return rows

    def _chunk_name(self, index: int) -> str:
        return f"{self.name}/{index}" + ".0" * (self._chunk.ndim - 1)


def _compressed(files: Iterable[tuple[str, bytes | np.ndarray]]) -> Iterator[tuple[str, bytes]]:
    """Compresses a few chunks at once, and keeps their order."""
    pending: deque[tuple[str, Future[bytes]]] = deque()
    with ThreadPoolExecutor(THREADS) as pool:
        for name, content in files:
            pending.append((name, pool.submit(_encode, content)))
            if len(pending) > 2 * THREADS:
                name, oldest = pending.popleft()
                yield name, oldest.result()
        yield from ((name, future.result()) for name, future in pending)


def _encode(content: bytes | np.ndarray) -> bytes:
    if isinstance(content, bytes):
        return content
    # The thorough level takes a third off drawn frames in seconds, but would spend hours on a camera's noise.
    quick = bytes(Zstd(QUICK_LEVEL).encode(content))
    return bytes(Zstd(THOROUGH_LEVEL).encode(content)) if content.nbytes > DRAWN_RATIO * len(quick) else quick


@contextmanager
def _zip(path: Path) -> Iterator[Put]:
    def put(name: str, content: bytes) -> None:
        entry = zipfile.ZipInfo(name)  # dated 1980, whenever it is written
        entry.create_system, entry.external_attr = 3, 0o100644 << 16  # a plain Unix file, wherever it is written
        archive.writestr(entry, content)

    with path.open("wb") as file:
        with zipfile.ZipFile(file, "w") as archive:
            yield put
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _folder(path: Path) -> Iterator[Put]:
    def put(name: str, content: bytes) -> None:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content)

    yield put


def _require_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise OutputError(f"{path} already exists, and nothing is overwritten. Choose another path, or remove it.")


def _json(value: Mapping[str, Any]) -> bytes:
    return json.dumps(value, indent=2, sort_keys=True, allow_nan=False).encode()
