"""Identifying data by its content, wherever it is stored: episodes' rows, duplicate episodes, and hashes of files."""

import hashlib
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from diffusion_policy.errors import DataError, OutputError, some
from diffusion_policy.storage import LOCK_FILE, cache_folder, write_bytes

SHORTEST_PART = 16
"""An episode with fewer steps than this may match part of a longer one by chance."""

MIN_CACHED_BYTES = 2**25
"""Less data than this is hashed in under a tenth of a second, so its hash is not cached."""
MAX_CACHED_HASHES = 256
SETTLED_S = 2
"""File timestamps can be this coarse, in seconds, so a newer file could change unnoticed and its hash is not cached."""
_NOT_DATA = {".git", ".cache", ".DS_Store", LOCK_FILE}


def episode_spans(episode_ends: np.ndarray) -> np.ndarray:
    """The start row and the stop row of each episode, (episodes, 2)."""
    return np.stack([np.concatenate([[0], episode_ends[:-1]]), episode_ends], axis=1)


def segments_within(segments: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Cut `segments` (n, 2) down to their unbroken runs of `kept` rows. Returns (runs, 2) of start and stop."""
    edges = (start + np.flatnonzero(np.diff(kept[start:stop], prepend=False, append=False)) for start, stop in segments)
    return np.concatenate([np.empty(0, np.int64), *edges]).reshape(-1, 2)


def episode_hash(actions: np.ndarray) -> str:
    """A short hash of an episode's actions, which identifies the episode in any file or format."""
    return hashlib.sha256(actions.astype("<f4").tobytes()).hexdigest()[:12]


def find_copies(columns: Sequence[np.ndarray], episode_ends: np.ndarray) -> dict[int, tuple[int, int]]:
    """Map the index of each episode that copies all or a contiguous part of another to (original's index, offset).

    `columns` are (steps, n). The original is the longest, or the first of equal ones, and is never itself a copy.
    """
    rows = np.zeros(int(episode_ends[-1]), np.uint64)
    for column in columns:
        for entry in (column.astype(np.float32) + 0.0).view(np.uint32).T:  # Adding 0 makes -0 the same as 0.
            rows = (rows ^ (rows >> np.uint64(29)) ^ entry) * np.uint64(0x9E3779B97F4A7C15)
    _, row_ids, counts = np.unique(rows, return_inverse=True, return_counts=True)
    by_id, id_ends = np.argsort(row_ids, kind="stable"), np.cumsum(counts)
    starts, stops = episode_spans(episode_ends).T
    lengths, copies = stops - starts, {}
    is_original = np.zeros(len(starts), bool)
    for episode in np.argsort(-lengths, kind="stable").tolist():
        own = row_ids[starts[episode] : stops[episode]]
        rarest = int(counts[own].argmin())  # Only where that row recurs can the episode recur.
        firsts = by_id[id_ends[own[rarest]] - counts[own[rarest]] : id_ends[own[rarest]]] - rarest
        hosts = np.searchsorted(episode_ends, firsts, side="right")
        fits = is_original[hosts] & (firsts >= 0) & (firsts + len(own) <= stops[hosts])
        firsts = firsts[fits & ((lengths[hosts] == len(own)) | (len(own) >= SHORTEST_PART))]
        for step, row_id in enumerate(own):
            if not len(firsts := firsts[row_ids[firsts + step] == row_id]):
                is_original[episode] = True
                break
        else:
            host = int(np.searchsorted(episode_ends, firsts[0], side="right"))
            copies[episode] = host, int(firsts[0] - starts[host])
    return dict(sorted(copies.items()))


def describe_copies(copies: Mapping[int, tuple[int, int]], episode_numbers: np.ndarray) -> str:
    repeats, originals = episode_numbers[list(copies)], episode_numbers[[original for original, _ in copies.values()]]
    return (
        f"Episodes {some(repeats.tolist())} repeat the actions and states of {some(originals.tolist())}, whole or in "
        "part. Each is trained on only where its original is, so that nothing held out is also trained on."
    )


def signature(*paths: Path) -> str:
    """A hash of the content of every file at or under these paths, and of its name relative to the path."""
    try:
        files = [(file, file.relative_to(path).as_posix()) for path in paths for file in _files(path, set())]
        cached = _cache_file(files)
        with suppress(OSError):
            if cached and len(known := cached.read_text("ascii", "replace")) == 64:
                return known
        checksum = hashlib.sha256()
        for file, name in files:
            with file.open("rb") as opened:
                checksum.update(os.fsencode(f"{name}\0") + hashlib.file_digest(opened, "sha256").digest())
    except OSError as error:
        raise DataError(f"Cannot read {error.filename or paths[0]}: {error}. Check its permissions.") from error
    if cached:
        with suppress(OSError, OutputError):  # Without the cache, the next call is only slower.
            cached.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(cached, checksum.hexdigest().encode())
            for old in sorted(cached.parent.iterdir(), key=lambda each: each.stat().st_mtime)[:-MAX_CACHED_HASHES]:
                old.unlink()
    return checksum.hexdigest()


def _cache_file(files: list[tuple[Path, str]]) -> Path | None:
    """The file that caches the hash of `files` until one of them is touched, or None if it is not to be cached.

    Copying tools restore a file's modification time, but none can restore its change time. Python does not give that
    time on Windows, so nothing is cached there.
    """
    stats = [file.stat() for file, _ in files]
    if os.name == "nt" or sum(each.st_size for each in stats) < MIN_CACHED_BYTES:
        return None
    if any(each.st_ctime > time.time() - SETTLED_S for each in stats):
        return None
    state = [
        (os.fspath(file.absolute()), name, each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns)
        for (file, name), each in zip(files, stats, strict=True)
    ]
    return cache_folder() / "signatures" / hashlib.sha256(ascii(state).encode()).hexdigest()[:32]


def _files(path: Path, visited: set[Path]) -> Iterator[Path]:
    """Yield the data files at or under `path`. Links are followed, as readers do, but never into a folder twice."""
    if path.is_file():
        yield path
    elif path.is_dir() and path.resolve() not in visited:
        visited.add(path.resolve())
        for name in sorted({child.name for child in path.iterdir()} - _NOT_DATA):
            yield from _files(path / name, visited)
