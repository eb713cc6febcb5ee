"""A camera's frames, decoded and shrunk once, and kept under their content's signature in a cache of bounded size."""

import hashlib
import logging
import math
import os
import re
import shutil
import weakref
import zlib
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
from filelock import FileLock

from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import OutputError, SettingsError
from diffusion_policy.storage import CACHE_VARIABLE, atomic_file, cache_folder, make_folder, write_bytes
from diffusion_policy.terminal import progress_bar

log = logging.getLogger(__name__)

LIMIT_VARIABLE, LIMIT_GB = "DIFFUSION_POLICY_CACHE_GB", 20
_ENTRY = re.compile(r"\.?([0-9a-f]{32})\.(bytes|lock)")
"""The cache may be a folder that already has a `frames` of the user's own, so no other name is ever removed."""

Resize = Callable[[np.ndarray, tuple[int, int]], np.ndarray]


class Survey(msgspec.Struct):
    """What one pass over a camera's frames, at their full size, shows."""

    low: int | float
    high: int | float
    repeats: list[int]
    """The rows whose frame equals the one before."""
    checksum: int
    warnings: list[str] = []
    """Those that the reader gave meanwhile. They are given again whenever the frames are reused."""
    empty: list[int] = []
    """The rows of depth or points that hold nothing."""


class _Note(msgspec.Struct):
    """Lies beside the frames. Its modification time is that of their last use."""

    dataset: str
    key: str
    size: tuple[int, int]
    survey: Survey


class CachedFrames:
    """Raw frames. The file is held open, so that it stays readable if another process prunes it."""

    def __init__(self, path: Path, shape: tuple[int, ...], dtype: np.dtype, signature: str) -> None:
        self.path, self.shape, self.dtype = path, shape, dtype
        self._row_bytes = math.prod(shape[1:]) * dtype.itemsize
        self.survey, self.signature = _note_of(path).survey, signature
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        if path.stat().st_size != math.prod(shape) * dtype.itemsize:
            self._file.close()
            raise ValueError(f"{path} was cut short")

    def read(self, row: int, out: np.ndarray) -> None:
        self._file.seek(row * self._row_bytes)
        if self._file.readinto(out.data) != self._row_bytes:
            raise OutputError(f"The cache file {self.path} was cut short. Delete it, and go on with --resume.")

    def prefetch(self, row: int) -> None:
        """Have the system read a row in the background, where it can."""
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), row * self._row_bytes, self._row_bytes, os.POSIX_FADV_WILLNEED)


def repeated_rows(frames: np.ndarray, previous: np.ndarray | None = None) -> list[int]:
    """Those whose frame equals the one before, which for the first is `previous`."""
    rows, middle = [], frames.shape[1] // 2
    for row, frame in enumerate(frames):
        # A glance at one line settles nearly every pair.
        if previous is not None and (frame[middle] == previous[middle]).all() and (frame == previous).all():
            rows.append(row)
        previous = frame
    return rows


def empty_rows(frames: np.ndarray) -> list[int]:
    """Of depth or points. A black picture is still a picture."""
    return np.flatnonzero(~frames.any((1, 2))).tolist() if frames.ndim == 3 else []


def survey(source: EpisodeSource, key: str, keep: Callable[[np.ndarray], object] | None = None) -> Survey:
    """Reads every frame once, and hands each block of them to `keep`."""
    found, previous = Survey(math.inf, -math.inf, [], 0), None
    warned = len(source.warnings)
    with progress_bar("Decoding", source.steps) as bar:
        for start, stop in source.blocks(key):
            frames = np.ascontiguousarray(source.read(key, start, stop))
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


def cached_frames(
    source: EpisodeSource, key: str, size: tuple[int, int], resize: Resize, beside: Collection[Path] = ()
) -> CachedFrames:
    """Room is never made at the cost of the source's other cameras, nor of the datasets `beside`."""
    coloured, signature = source.columns[key].kind == "image", source.signature(key)
    shape, dtype = (source.steps, *size, *(3,) * coloured), np.dtype(np.uint8 if coloured else np.float32)
    name = hashlib.sha256(f"{signature} {key} {shape}".encode(errors="replace")).hexdigest()[:32]
    path = cache_folder() / "frames" / f"{name}.bytes"
    try:
        make_folder(path.parent)
        with FileLock(path.with_suffix(".lock")):  # Of several processes, one decodes and the others wait.
            with suppress(FileNotFoundError, ValueError, msgspec.MsgspecError):
                frames = CachedFrames(path, shape, dtype, signature)
                path.with_suffix(".json").touch()
                for text in frames.survey.warnings:
                    if text not in source.warnings:
                        source.warn(text)
                return frames
            note = _Note(_place(source.path), key, size, Survey(0, 0, [], 0))
            _make_room(
                path,
                note,
                needed := math.prod(shape) * dtype.itemsize,
                {_place(each) for each in beside} - {note.dataset},
            )
            log.info(
                "Decoding %s at %d x %d into %s (%.0f MB). This happens once.",
                *(key, size[1], size[0], path, needed / 1e6),
            )
            with atomic_file(path) as partial, partial.open("wb") as file:
                note.survey = survey(source, key, lambda frames: file.write(resize(frames, size).tobytes()))
            write_bytes(path.with_suffix(".json"), msgspec.json.encode(note))
            return CachedFrames(path, shape, dtype, signature)
    except (OSError, OutputError) as error:
        raise OutputError(
            f"Cannot cache the frames of {key!r} in {path.parent} ({error}). Set {CACHE_VARIABLE} to another folder."
        ) from error


def _make_room(path: Path, new: _Note, needed: int, spared: set[str]) -> None:
    """Remove what is unfinished or is replaced by `new`, and then the least recently used until `new` fits."""
    folder, removable = path.parent, []
    for name in {entry[1] for file in folder.iterdir() if (entry := _ENTRY.match(file.name))} - {path.stem}:
        old = folder / f"{name}.bytes"
        try:
            note, used = _note_of(old), old.with_suffix(".json").stat().st_mtime
        except (OSError, msgspec.MsgspecError):
            _remove(old)
            continue
        if (note.dataset, note.key, note.size) == (new.dataset, new.key, new.size):
            _remove(old)
        elif note.dataset not in spared and (note.dataset != new.dataset or note.key == new.key):
            removable.append((used, old))
    limit = _limit_bytes()
    for _, old in sorted(removable):
        if _bytes_in(folder) + needed <= limit and needed <= shutil.disk_usage(folder).free:
            break
        _remove(old)
    if needed > (free := shutil.disk_usage(folder).free):
        raise OSError(f"they take {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")


def _remove(path: Path) -> None:
    """Unless it is being written or, on Windows, read."""
    lock = path.with_suffix(".lock")
    with suppress(OSError), FileLock(lock, timeout=0):
        for file in (path, path.with_suffix(".json"), *path.parent.glob(f".{path.stem}.*"), lock):
            file.unlink(missing_ok=True)


def _bytes_in(folder: Path) -> int:
    total = 0
    for file in filter(lambda file: _ENTRY.match(file.name), folder.iterdir()):
        with suppress(FileNotFoundError):  # Another process may be pruning too.
            total += file.stat().st_size
    return total


def _limit_bytes() -> float:
    given = os.environ.get(LIMIT_VARIABLE) or LIMIT_GB
    with suppress(ValueError):
        if float(given) >= 0:
            return 1e9 * float(given)
    raise SettingsError(f"{LIMIT_VARIABLE} is {given!r}. Set it to a number of gigabytes, such as {LIMIT_GB}.")


def _note_of(path: Path) -> _Note:
    return msgspec.json.decode(path.with_suffix(".json").read_bytes(), type=_Note)


def _place(dataset: Path) -> str:
    return ascii(os.fspath(dataset.resolve()))
