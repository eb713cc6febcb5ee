"""Checks of what a file of any format claims about its size and rate, made before its rows are read."""

import hashlib
import math
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from diffusion_policy.errors import COPY_AGAIN, DataError, OutputError
from diffusion_policy.memory import memory_bytes
from diffusion_policy.storage import LOCK_FILE, cache_folder, write_bytes

MAX_STEPS = 100_000_000
MAX_ROW_VALUES = 2**27


def valid_fps(value: Any) -> float | None:
    """`value` if it can be a number of steps a second."""
    number = isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)
    return float(value) if number and 0 < value < 1e6 else None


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


def require_plausible_row(shape: tuple[int, ...], what: str) -> None:
    if math.prod(shape) > MAX_ROW_VALUES:
        raise DataError(
            f"{what} claims shape {shape}, past the limit of {MAX_ROW_VALUES:,} values a step. {COPY_AGAIN}"
        )


def require_memory(size_bytes: int, what: str) -> None:
    if size_bytes > (limit := memory_bytes()):
        raise DataError(
            f"{what} would take {size_bytes // 10**6:,} MB, more than this machine's {limit // 10**6:,} MB of memory. "
            "If that size is right, use fewer episodes, smaller images or smaller chunks; if not, the file is damaged."
        )


# MERGED Recognising files by their content, wherever they lie and whatever their times say.


REMEMBERED_BYTES = 2**25
"""Less than this is hashed in under a tenth of a second, and so every time."""
MOST_REMEMBERED = 256
SETTLED_S = 2
"""A file system's clock can be this coarse, so a newer file may change again and keep its times."""
_NOT_DATA = {".git", ".cache", ".DS_Store", LOCK_FILE}


def signature(*paths: Path) -> str:
    """A hash of every file at or under these paths, and of its name below the path."""
    try:
        files = [(file, file.relative_to(path).as_posix()) for path in paths for file in _files(path, set())]
        note = _note_for(files)
        with suppress(OSError):
            if note and len(known := note.read_text("ascii", "replace")) == 64:
                return known
        checksum = hashlib.sha256()
        for file, name in files:
            with file.open("rb") as opened:
                checksum.update(os.fsencode(f"{name}\0") + hashlib.file_digest(opened, "sha256").digest())
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or paths[0]}: {error}. Check its permissions.") from error
    if note:
        with suppress(OSError, OutputError):  # Without the note it is only slower.
            note.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(note, checksum.hexdigest().encode())
            for old in sorted(note.parent.iterdir(), key=lambda each: each.stat().st_mtime)[:-MOST_REMEMBERED]:
                old.unlink()
    return checksum.hexdigest()


def _note_for(files: list[tuple[Path, str]]) -> Path | None:
    """Where the hash of these files is remembered for as long as none of them is touched.

    Copying tools restore a file's modification time, but none can restore its change time. Python does not give that
    time on Windows, so nothing is remembered there.
    """
    stats = [file.stat() for file, _ in files]
    if os.name == "nt" or sum(each.st_size for each in stats) < REMEMBERED_BYTES:
        return None
    if any(each.st_ctime > time.time() - SETTLED_S for each in stats):
        return None
    state = [
        (os.fspath(file.absolute()), name, each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns)
        for (file, name), each in zip(files, stats, strict=True)
    ]
    return cache_folder() / "signatures" / hashlib.sha256(ascii(state).encode()).hexdigest()[:32]


def _files(path: Path, visited: set[Path]) -> Iterator[Path]:
    """Links are followed, as the readers follow them, but never into a folder twice."""
    if path.is_file():
        yield path
    elif path.is_dir() and path.resolve() not in visited:
        visited.add(path.resolve())
        for name in sorted({child.name for child in path.iterdir()} - _NOT_DATA):
            yield from _files(path / name, visited)
