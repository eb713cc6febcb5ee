"""A disk cache of bounded size for decoded and resized frames, keyed by a hash of the dataset's content."""

import hashlib
import logging
import math
import os
import re
import shutil
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from io import FileIO
from itertools import islice
from pathlib import Path

import cv2
import msgspec
import numpy as np
from filelock import BaseFileLock, FileLock

from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import OutputError, SettingsError
from diffusion_policy.runtime.frame_sizes import shrunk_size
from diffusion_policy.storage import CACHE_VARIABLE, atomic_file, cache_folder, make_folder, write_bytes
from diffusion_policy.terminal import progress_bar

log = logging.getLogger(__name__)

LIMIT_VARIABLE, LIMIT_GB = "DIFFUSION_POLICY_CACHE_GB", 20
KEPT_SIDE = 192
"""The longer side, in pixels, at which `inspect` caches frames. The default recipe uses this size from about 25 to 500
episodes, and smaller sizes are made from it as they are read."""
_ENTRY = re.compile(r"\.?([0-9a-f]{32})\.(bytes|lock)")
"""The file names of cache entries. No other file is ever removed, as the `frames` folder may hold the user's own."""

Resize = Callable[[np.ndarray, tuple[int, int]], np.ndarray]


class Survey(msgspec.Struct):
    """A summary of one camera's frames at their full size, gathered in one pass."""

    low: int | float
    high: int | float
    repeats: list[int]
    """The rows whose frame equals the one before."""
    checksum: int
    warnings: list[str] = []
    """The reader's warnings during the pass. They are repeated whenever the cached frames are reused."""
    empty: list[int] = []
    """The rows whose depth map or point cloud is all zeros."""


class Metadata(msgspec.Struct):
    """The JSON file beside an entry's frames. Its modification time is the time of their last use."""

    dataset: str
    key: str
    size: tuple[int, int]
    survey: Survey
    rows: bytes = b""
    """Each row's packed ready flag, value range and checksum, if `decoding.VideoFrames` fills the entry gradually."""


class CachedFrames:
    """A complete cache entry. Its file is held open, so that it stays readable if another process evicts it."""

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: np.dtype, signature: str) -> None:
        self.path, self.shape, self.dtype = path, shape, dtype
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize
        self.survey, self.signature = use_metadata(path).survey, signature
        self._file, self._access = path.open("rb", buffering=0), threading.Lock()
        weakref.finalize(self, self._file.close)
        if path.stat().st_size != math.prod(shape) * dtype.itemsize:
            self._file.close()
            raise ValueError(f"{path} was cut short")

    def ready(self) -> np.ndarray:
        """bool (steps,): the rows that can be read without waiting, which is all of them."""
        return np.ones(self.shape[0], bool)

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        with self._access:
            read_rows(self._file, rows, out)

    def prefetch(self, rows: np.ndarray) -> None:
        prefetch_rows(self._file, rows, self._row_bytes)


def read_rows(file: FileIO, rows: np.ndarray, out: np.ndarray) -> None:
    for row, frame in zip(rows.tolist(), out, strict=True):
        file.seek(row * frame.nbytes)
        if file.readinto(frame.data) != frame.nbytes:
            raise OutputError(f"The cache file {file.name} was cut short. Delete it, and go on with --resume.")


def prefetch_rows(file: FileIO, rows: np.ndarray, row_bytes: int) -> None:
    """Have the system read these rows in the background, where it can."""
    for row in rows.tolist() if hasattr(os, "posix_fadvise") else ():
        os.posix_fadvise(file.fileno(), row * row_bytes, row_bytes, os.POSIX_FADV_WILLNEED)


def kept_size(shape: tuple[int, ...], wanted: tuple[int, int] = (0, 0)) -> tuple[int, int]:
    """The (height, width) at which to cache slowly decoded frames of `shape`: the default, or `wanted` if larger."""
    default = shrunk_size(shape, KEPT_SIDE)
    return default if max(wanted) <= max(default) else wanted


def repeated_rows(frames: np.ndarray, previous: np.ndarray | None = None) -> list[int]:
    """The rows whose frame equals the one before. The first frame is compared with `previous`."""
    rows, middle = [], frames.shape[1] // 2
    for row, frame in enumerate(frames):
        # Comparing one line of pixels first rules out nearly every pair cheaply.
        if previous is not None and (frame[middle] == previous[middle]).all() and (frame == previous).all():
            rows.append(row)
        previous = frame
    return rows


def empty_rows(frames: np.ndarray) -> list[int]:
    """The rows of depth or points that are all zero. Images have none, since a black image is valid."""
    return np.flatnonzero(~frames.any((1, 2))).tolist() if frames.ndim == 3 else []


def survey(source: EpisodeSource, key: str, keep: Callable[[np.ndarray], object] | None = None) -> Survey:
    """Read and summarise every frame of a column, and pass each block of frames to `keep`."""
    found, previous = Survey(math.inf, -math.inf, [], 0), None
    warned = len(source.warnings)
    with progress_bar("Decoding", source.steps) as bar:
        for start, stop, frames in _read_ahead(source, key):
            if (seen := frames[frames > 0] if source.columns[key].kind == "depth" else frames).size:
                found.low, found.high = min(found.low, seen.min().item()), max(found.high, seen.max().item())
            found.empty += [start + row for row in empty_rows(frames)]
            found.checksum = zlib.crc32(frames.data, found.checksum)
            found.repeats += [start + row for row in repeated_rows(frames, previous)]
            previous = frames[-1]
            if keep:
                keep(frames)
            bar(stop, f"{stop:,} of {source.steps:,} frames")
    if found.low > found.high:
        found.low = found.high = 0
    found.warnings = source.warnings[warned:]
    return found


def _read_ahead(source: EpisodeSource, key: str) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield (start, stop, frames) for each block, while other threads read the next few blocks."""

    def read(start: int, stop: int) -> tuple[int, int, np.ndarray]:
        return start, stop, np.ascontiguousarray(source.read(key, start, stop))

    threads = min(source.reading_threads, cv2.getNumberOfCPUs())
    with ThreadPoolExecutor(threads) as pool:
        reads = (pool.submit(read, *block) for block in source.blocks(key))
        ahead = deque(islice(reads, threads))
        while ahead:
            block = ahead.popleft().result()
            ahead.extend(islice(reads, 1))
            yield block


def cached_frames(
    source: EpisodeSource, key: str, size: tuple[int, int], resize: Resize, beside: Collection[Path] = ()
) -> CachedFrames:
    """Cache a column's frames at `size`, unless already cached. Entries of the datasets in `beside` are not evicted."""
    coloured, signature = source.columns[key].kind == "image", source.signature(key)
    shape, dtype = (source.steps, *size, *(3,) * coloured), np.dtype(np.uint8 if coloured else np.float32)
    path = entry_path(f"{signature} {key} {shape}")
    with as_cache_error(key), lock_of(path):  # Of several processes, one decodes and the others wait.
        with suppress(FileNotFoundError, ValueError, msgspec.MsgspecError):
            frames = CachedFrames(path, shape, dtype, signature)
            warn_again(source, frames.survey)
            return frames
        metadata = Metadata(dataset_id(source.path), key, size, Survey(0, 0, [], 0))
        make_room(path, metadata, needed := math.prod(shape) * dtype.itemsize, beside)
        announce(path, metadata, needed)
        with atomic_file(path) as partial, partial.open("wb") as file:
            metadata.survey = survey(source, key, lambda frames: file.write(resize(frames, size).tobytes()))
        write_metadata(path, metadata)
        return CachedFrames(path, shape, dtype, signature)


def entry_path(identity: str) -> Path:
    name = hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:32]
    return cache_folder() / "frames" / f"{name}.bytes"


def lock_of(path: Path) -> BaseFileLock:
    """The lock that an entry's writer holds. A locked entry is never evicted."""
    make_folder(path.parent)
    return FileLock(path.with_suffix(".lock"), thread_local=False)


@contextmanager
def as_cache_error(key: str) -> Iterator[None]:
    try:
        yield
    except (OSError, OutputError) as error:
        raise OutputError(
            f"Cannot cache the frames of {key!r} in {cache_folder() / 'frames'} ({error}). Set {CACHE_VARIABLE} to "
            "another folder."
        ) from error


def announce(path: Path, metadata: Metadata, size_bytes: int) -> None:
    log.info(
        "Decoding %s at %d x %d into %s (%.0f MB). This happens once.",
        *(metadata.key, metadata.size[1], metadata.size[0], path, size_bytes / 1e6),
    )


def warn_again(source: EpisodeSource, found: Survey) -> None:
    for text in found.warnings:
        if text not in source.warnings:
            source.warn(text)


def make_room(path: Path, new: Metadata, needed: int, beside: Collection[Path]) -> None:
    """Evict unfinished entries and those that `new` replaces, then the least recently used until `needed` bytes fit.

    The other cameras of the same dataset are kept, and so are the entries of the datasets `beside`.
    """
    protected = {dataset_id(each) for each in beside} - {new.dataset}
    folder, removable = path.parent, []
    for name in {entry[1] for file in folder.iterdir() if (entry := _ENTRY.match(file.name))} - {path.stem}:
        old = folder / f"{name}.bytes"
        try:
            metadata, used = _read_metadata(old), old.with_suffix(".json").stat().st_mtime
        except (OSError, msgspec.MsgspecError):
            _remove(old)
            continue
        if (metadata.dataset, metadata.key, metadata.size) == (new.dataset, new.key, new.size):
            _remove(old)
        elif metadata.dataset not in protected and (metadata.dataset != new.dataset or metadata.key == new.key):
            removable.append((used, old))
    limit = _limit_bytes()
    for _, old in sorted(removable):
        if _bytes_in(folder) + needed <= limit and needed <= shutil.disk_usage(folder).free:
            break
        _remove(old)
    if needed > (free := shutil.disk_usage(folder).free):
        raise OSError(f"they take {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")


def _remove(path: Path) -> None:
    """Delete an entry, unless it is being written or, on Windows, read."""
    lock = path.with_suffix(".lock")
    with suppress(OSError), FileLock(lock, timeout=0):
        for file in (path, path.with_suffix(".json"), *path.parent.glob(f".{path.stem}.*"), lock):
            file.unlink(missing_ok=True)


def _bytes_in(folder: Path) -> int:
    total = 0
    for file in filter(lambda file: _ENTRY.match(file.name), folder.iterdir()):
        with suppress(FileNotFoundError):  # Another process may be pruning too.
            status = file.stat()  # Rows that were never decoded take no room, where the system tells.
            total += min(status.st_size, 512 * getattr(status, "st_blocks", status.st_size))
    return total


def _limit_bytes() -> float:
    given = os.environ.get(LIMIT_VARIABLE) or LIMIT_GB
    with suppress(ValueError):
        if float(given) >= 0:
            return 1e9 * float(given)
    raise SettingsError(f"{LIMIT_VARIABLE} is {given!r}. Set it to a number of gigabytes, such as {LIMIT_GB}.")


def write_metadata(path: Path, metadata: Metadata) -> None:
    write_bytes(path.with_suffix(".json"), msgspec.json.encode(metadata))


def use_metadata(path: Path) -> Metadata:
    """Read an entry's metadata, and mark the entry as the most recently used."""
    metadata = _read_metadata(path)
    path.with_suffix(".json").touch()
    return metadata


def _read_metadata(path: Path) -> Metadata:
    return msgspec.json.decode(path.with_suffix(".json").read_bytes(), type=Metadata)


def dataset_id(dataset: Path) -> str:
    return ascii(os.fspath(dataset.resolve()))
