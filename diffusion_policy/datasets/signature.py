"""Noticing that a dataset has changed, without reading it."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from diffusion_policy.errors import DataError
from diffusion_policy.storage import LOCK_FILE

_NOT_DATA = {".git", ".cache", LOCK_FILE}


def signature(path: Path) -> str:
    """A hash of the resolved path, and of the name, size and modification time of each file at or under it."""
    checksum = hashlib.sha256()
    try:
        for file in _files(path.resolve(), set()):
            status = file.stat()
            checksum.update(os.fsencode(f"{file}\0{status.st_size}\0{status.st_mtime_ns}\0"))
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error}. Check the path and its permissions.") from error
    return checksum.hexdigest()


def _files(path: Path, visited: set[Path]) -> Iterator[Path]:
    """Links are followed, as the readers follow them, but never into a folder twice."""
    if path.is_file():
        yield path
    elif path.is_dir() and path.resolve() not in visited:
        visited.add(path.resolve())
        for name in sorted({child.name for child in path.iterdir()} - _NOT_DATA):
            yield from _files(path / name, visited)
