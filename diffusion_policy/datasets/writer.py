"""Streaming episodes into a replay-buffer zarr.

Format 2 is a few JSON headers and one file a chunk. Writing those directly fixes their order and their bytes,
which the zarr library's concurrent writes do not.
"""

import os
import zipfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from diffusion_policy.datasets.formats.zarr.chunks import GrowingArray, encode, episode_columns, to_json
from diffusion_policy.errors import DataError, OutputError
from diffusion_policy.storage import move_into_place, scratch_path

THREADS = 2

Put = Callable[[str, bytes], None]
Files = Iterator[tuple[str, bytes | np.ndarray]]
"""The name of each file, with a header's bytes or a chunk's rows."""


def write_episodes(
    path: str | os.PathLike[str],
    episodes: Iterable[Mapping[str, np.ndarray]],
    attributes: Mapping[str, Any],
    *,
    growing: bool = False,
) -> None:
    """Write a folder, or a zip if the name ends in `.zip`. It appears whole or not at all.

    Each episode maps the same keys to arrays (steps, ...). `attributes` become the root group's and must suit JSON.
    With `growing`, even a short array gets chunks of full size, for the episodes that will be appended.
    """
    _write(Path(path).expanduser(), _episode_files(episodes, growing), attributes)


def write_columns(
    path: Path, columns: Mapping[str, Iterable[np.ndarray]], episode_ends: np.ndarray, attributes: Mapping[str, Any]
) -> None:
    """As `write_episodes`, from each column's rows in blocks of any size, so that no episode is ever held whole."""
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
    """Compresses a few chunks at once, and keeps their order."""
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
