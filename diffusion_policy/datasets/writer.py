"""Streaming episodes into a replay-buffer zarr.

Format 2 is a few JSON headers and one file a chunk. Writing those directly fixes their order and their bytes,
which the zarr library's concurrent writes do not.
"""

import json
import math
import os
import zipfile
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any, Self

import numpy as np
from numcodecs import Zstd

from diffusion_policy.datasets.columns import image_shape, named_as_image
from diffusion_policy.datasets.pixels import pixel_range, to_uint8
from diffusion_policy.errors import DataError, OutputError
from diffusion_policy.runtime.instructions import MOST_CHARACTERS
from diffusion_policy.storage import move_into_place, scratch_path

THREADS = 2
CHUNK_BYTES = 8 * 2**20
MAX_CHUNK_ROWS = 4096
QUICK_LEVEL, THOROUGH_LEVEL = 3, 17
DRAWN_RATIO = 30
_COMPRESSOR = {"id": "zstd", "level": QUICK_LEVEL}  # decoding does not depend on the level

Put = Callable[[str, bytes], None]
Files = Iterator[tuple[str, bytes | np.ndarray]]
"""A stream of zarr files to write: (file name, a header's bytes or a chunk's uncompressed rows)."""


def write_episodes(
    path: str | os.PathLike[str],
    episodes: Iterable[Mapping[str, np.ndarray]],
    attributes: Mapping[str, Any],
    *,
    growing: bool = False,
) -> None:
    """Write episodes as a zarr folder, or as a zip if `path` ends in `.zip`. It appears whole or not at all.

    Each episode maps the same keys to arrays (steps, ...). `attributes` become the root group's and must suit JSON.
    With `growing`, even a short array gets chunks of full size, for the episodes that will be appended.
    """
    _write(Path(path).expanduser(), _episode_files(episodes, growing), attributes)


def write_columns(
    path: Path, columns: Mapping[str, Iterable[np.ndarray]], episode_ends: np.ndarray, attributes: Mapping[str, Any]
) -> None:
    """Like `write_episodes`, but takes each column in blocks of any size, so that no episode is ever held whole."""
    _write(path, _column_files(columns, episode_ends), attributes)


def _write(path: Path, files: Files, attributes: Mapping[str, Any]) -> None:
    try:
        root_attributes = to_json(dict(attributes))
    except (TypeError, ValueError) as error:
        raise DataError(f"The attributes cannot be saved ({error}). Use plain numbers, text and lists.") from error
    try:
        require_absent(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with scratch_path(path) as partial:
            with (_zip if path.suffix.lower() == ".zip" else _folder)(partial) as put:
                put(".zattrs", root_attributes)
                for name, content in _compressed(files):
                    put(name, content)
            require_absent(path)  # recording may have taken an hour
            move_into_place(partial, path)
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror or error}. Check space and permissions.") from error


def _episode_files(episodes: Iterable[Mapping[str, np.ndarray]], growing: bool) -> Files:
    arrays: dict[str, GrowingArray] = {}
    lengths = []
    for number, episode in enumerate(episodes):
        columns = episode_columns(episode, number, arrays or episode)
        arrays = arrays or {key: GrowingArray(f"data/{key}", rows) for key, rows in columns.items()}
        for key, rows in columns.items():
            yield from arrays[key].append(rows, number)
        lengths.append(len(next(iter(columns.values()))))
    if not lengths:
        raise DataError("There are no episodes to write. Record at least one.")
    for array in arrays.values():
        yield from array.finish(growing)
    yield from _closing_files(arrays, np.cumsum(lengths, dtype=np.int64), growing)


def _column_files(columns: Mapping[str, Iterable[np.ndarray]], ends: np.ndarray) -> Files:
    for key, blocks in columns.items():
        array = None
        for rows in blocks:
            array = array or GrowingArray(f"data/{key}", rows, verbatim=True)
            yield from array.append(rows, 0)
        if array:
            yield from array.finish(growing=False)
    yield from _closing_files(columns, ends, growing=False)


def _closing_files(keys: Iterable[str], ends: np.ndarray, growing: bool) -> Files:
    meta = GrowingArray("meta/episode_ends", ends)
    yield from meta.append(ends, 0)
    yield from meta.finish(growing)
    names = [meta.name, *(f"data/{key}" for key in keys)]
    for group in sorted({parent for name in names for parent in PurePosixPath(name).parents}):
        yield str(group / ".zgroup"), to_json({"zarr_format": 2})


def _compressed(files: Files) -> Iterator[tuple[str, bytes]]:
    """Compress the chunks among `files` a few at a time, and keep their order."""
    pending: deque[tuple[str, Future[bytes]]] = deque()
    with ThreadPoolExecutor(THREADS) as pool:
        for name, content in files:
            pending.append((name, pool.submit(encode, content)))
            if len(pending) > 2 * THREADS:
                name, oldest = pending.popleft()
                yield name, oldest.result()
        yield from ((name, future.result()) for name, future in pending)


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


def require_absent(path: Path) -> None:
    if os.path.lexists(path):
        raise OutputError(f"{path} already exists, and nothing is overwritten. Choose another path, or remove it.")


def episode_columns(episode: Mapping[str, np.ndarray], number: int, keys: Collection[str]) -> dict[str, np.ndarray]:
    """Return the episode's arrays, after checking that they have exactly `keys` and all have the same length."""
    columns = {key: np.asarray(episode[key]) for key in sorted(episode)}
    sizes = {key: len(rows) if rows.ndim else 0 for key, rows in columns.items()}
    if len(set(sizes.values())) != 1 or 0 in sizes.values():
        raise DataError(f"Episode {number} has the lengths {sizes}. Give every column the same, of at least 1.")
    if columns.keys() != set(keys):
        raise DataError(f"Episode {number} has the keys {list(columns)}. Give it the first one's: {list(keys)}.")
    return columns


def require_array_name(name: str) -> None:
    if any(not part or part.startswith(".") or "\\" in part or "\0" in part for part in name.split("/")):
        raise DataError(f"'{name}' cannot name an array. Use a key such as 'action' or 'obs/wrist'.")


def is_own_header(header: Mapping[str, Any]) -> bool:
    """Whether `GrowingArray` wrote this header, and so wrote every chunk. The zarr library adds further fields."""
    return header.get("compressor") == _COMPRESSOR and "dimension_separator" not in header


def conformed_frames(key: str, rows: np.ndarray, label: str, least_white: int = 1) -> np.ndarray:
    """Convert `rows` to uint8 (steps, H, W, 3). Raises if that would round a column that is not named as a camera."""
    if rows.dtype == np.uint8:
        return to_uint8(rows, 255, label)
    if not np.isfinite(rows).all():
        raise DataError(f"{label} holds NaN or infinity, which no pixel can be. Repair those frames.")
    found = pixel_range([rows])
    if not (found.exact or named_as_image(key, rows.shape[1:])):
        raise DataError(
            f"{label} would be rounded to the bytes of the earlier steps. Pass uint8, or start a new dataset."
        )
    return to_uint8(rows, max(found.white, least_white) if rows.dtype.kind == "f" else 255, label)


class GrowingArray:
    """Cuts a growing array into chunks along time. The first episode sets its type and its row shape.

    Values keep their dtype, except that camera frames become uint8 (H, W, 3) if that is lossless and not `verbatim`.
    """

    def __init__(self, name: str, first: np.ndarray, *, verbatim: bool = False) -> None:
        require_array_name(name)
        text = first.dtype.kind == "U" and first.ndim == 1
        if not (text or first.dtype.kind in "biuf") or not first.size:
            raise DataError(
                f"'{name}' holds {first.dtype} of shape {first.shape}. Only numbers, or a text a step, can be written."
            )
        self.name, dtype, shape = name, first.dtype, first.shape[1:]
        if text:  # A fixed width needs no object codec. The padding compresses to nothing.
            dtype = np.promote_types(dtype, f"<U{MOST_CHARACTERS}")
        self._white = 1  # White in float frames. Once it is 255, a dark episode is not mistaken for 0 to 1.
        if not verbatim and (image := image_shape(shape)) and _are_frames(name, first):
            dtype, shape = np.dtype(np.uint8), image
            self._white = pixel_range([first]).white if first.dtype.kind == "f" else 1
        chunk_rows = min(max(CHUNK_BYTES // (math.prod(shape) * dtype.itemsize), 1), MAX_CHUNK_ROWS)
        self._chunk = np.zeros((chunk_rows, *shape), dtype)
        self._rows = 0

    @classmethod
    def continuing(cls, name: str, first: np.ndarray, chunk_rows: int, length: int, tail: np.ndarray) -> Self:
        """Continue a stored array of `length` rows, whose unfinished last chunk holds `tail`."""
        array = cls(name, first, verbatim=True)
        array._chunk, array._rows = np.zeros((chunk_rows, *tail.shape[1:]), tail.dtype), length
        array._chunk[: len(tail)] = tail
        return array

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

    def finish(self, growing: bool = True) -> Iterator[tuple[str, bytes | np.ndarray]]:
        chunk = self._chunk if growing else self._chunk[: self._rows]  # A short array needs no padding.
        if self._rows % len(self._chunk):
            yield self._chunk_name(self._rows // len(self._chunk)), chunk
        header = {
            "zarr_format": 2,
            "shape": [self._rows, *chunk.shape[1:]],
            "chunks": chunk.shape,
            "dtype": chunk.dtype.str,
            "compressor": _COMPRESSOR,
            "filters": None,
            "fill_value": np.zeros((), chunk.dtype).item(),
            "order": "C",
        }
        yield f"{self.name}/.zarray", to_json(header)

    def _conformed(self, rows: np.ndarray, label: str) -> np.ndarray:
        shape = self._chunk.shape[1:]
        if self._chunk.dtype == np.uint8 and rows.dtype.kind in "iuf" and image_shape(rows.shape[1:]) == shape:
            return conformed_frames(self.name, rows, label, self._white)
        if rows.shape[1:] != shape:
            raise DataError(f"{label} has rows of shape {rows.shape[1:]}. Match the first episode's, {shape}.")
        rounds_only = rows.dtype.kind == self._chunk.dtype.kind == "f"
        alike = (rows.dtype.kind == "U") == (self._chunk.dtype.kind == "U")
        if not (rounds_only or (alike and np.can_cast(rows.dtype, self._chunk.dtype))):
            raise DataError(f"{label} holds {rows.dtype}. Match the first episode's {self._chunk.dtype}.")
        return rows

    def _chunk_name(self, index: int) -> str:
        return f"{self.name}/{index}" + ".0" * (self._chunk.ndim - 1)


def _are_frames(name: str, rows: np.ndarray) -> bool:
    if rows.dtype.kind == "b" or rows.dtype == np.uint8:
        return rows.dtype == np.uint8
    if not named_as_image(name, rows.shape[1:]):
        return False
    # 16 bits are chosen for their range, even if the first episode happens to be dark.
    return rows.dtype != np.uint16 and pixel_range([rows]).exact


def encode(content: bytes | np.ndarray) -> bytes:
    if isinstance(content, bytes):
        return content
    # The high level shrinks rendered frames by a third in seconds, but would take hours on noisy camera frames.
    quick = bytes(Zstd(QUICK_LEVEL).encode(content))
    return bytes(Zstd(THOROUGH_LEVEL).encode(content)) if content.nbytes > DRAWN_RATIO * len(quick) else quick


def to_json(value: Mapping[str, Any]) -> bytes:
    return json.dumps(value, indent=2, sort_keys=True, allow_nan=False).encode()
