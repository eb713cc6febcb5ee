"""Files and folders: atomic writes, which a kill never leaves half done, and checks on input and output paths."""

import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from diffusion_policy.errors import CheckpointError, OutputError, UserError

PARTIAL_SUFFIX = ".partial"
CACHE_VARIABLE = "DIFFUSION_POLICY_CACHE"
LOCK_FILE = ".lock"
IN_USE = (5, 32)
"""Windows's codes for a file that is open elsewhere: access denied, and a sharing violation."""
PATIENCE_S, RETRY_S = 10.0, 0.05
LFS_POINTER = b"version https://git-lfs"
"""The first bytes of the pointer that a clone without Git LFS has in place of each large file."""


def move_into_place(partial: Path, path: Path) -> None:
    """Rename a file or a folder, which this process must have closed, over `path`.

    Windows refuses while any program has either open. Virus scanners, indexers and an `eval` of a run in progress
    all do that for a moment, which is no reason to end the run.
    """
    deadline = time.monotonic() + PATIENCE_S
    while True:
        try:
            partial.replace(path)
            return
        except PermissionError as error:
            if getattr(error, "winerror", None) not in IN_USE:
                raise
            if time.monotonic() > deadline:
                raise OutputError(
                    f"Cannot write {path}: it is read-only, or another program has it open. Close that, and try again."
                ) from error
        time.sleep(RETRY_S)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write; it takes the place of `path` once the block has ended without an error."""
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        move_into_place(partial, path)
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror or error}. Check space and permissions.") from error
    finally:
        with suppress(OSError):  # A leftover does no harm, and must not hide the error that caused it.
            partial.unlink()


@contextmanager
def scratch_path(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path at which to build `path`, after deleting those that killed processes left."""
    from filelock import FileLock

    for stale in path.parent.glob(f".*{PARTIAL_SUFFIX}"):
        with suppress(OSError):  # It is a file, or someone else's, or its lock shows it to be in use.
            names = {entry.name for entry in stale.iterdir()}
            if names == {path.name} or (LOCK_FILE in names and len(names) == 2):
                with FileLock(stale / LOCK_FILE, timeout=0):
                    pass
                shutil.rmtree(stale)
    with (
        tempfile.TemporaryDirectory(prefix=".", suffix=PARTIAL_SUFFIX, dir=path.parent) as folder,
        FileLock(Path(folder, LOCK_FILE)),
    ):
        yield Path(folder, path.name)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_file(path) as partial:
        partial.write_bytes(content)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2, allow_nan=False) + "\n").encode())


def is_lfs_pointer(path: Path) -> bool:
    with suppress(OSError):  # The code that reads the file reports an unreadable one.
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(LFS_POINTER)) == LFS_POINTER
    return False


def lfs_message(label: object) -> str:
    return f"{label} is a Git LFS pointer, and not the file itself. Install Git LFS, and in the clone run: git lfs pull"


def refuse_lfs_pointer(path: Path, error: type[UserError]) -> None:
    if is_lfs_pointer(path):
        raise error(lfs_message(path))


def read_versioned_json(path: Path, newest: int) -> dict:
    refuse_lfs_pointer(path, CheckpointError)
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CheckpointError(
            f"{path} is truncated or damaged ({error}). Copy it again from where it was made."
        ) from error
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int) or version < 1:
        raise CheckpointError(f"{path} has no format_version, so this package did not write it. Check the path.")
    if version > newest:
        raise CheckpointError(f"{path} has format {version}, and this release reads up to {newest}. Upgrade it.")
    return content


def require_unused(folder: Path, remedy: str = "Choose another with --out.") -> None:
    """Refuse a path that holds anything but the leftovers of an unfinished write."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise OutputError(f"The output folder {folder} already exists as a file. Choose another with --out.")
    if any(not entry.name.endswith(PARTIAL_SUFFIX) and entry.name != LOCK_FILE for entry in folder.iterdir()):
        raise OutputError(f"The output folder {folder} is not empty, and nothing is overwritten. {remedy}")


def require_writable(folder: Path) -> None:
    """Raise `OutputError` if `folder` cannot be created or written, so that a command fails before its work."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise OutputError(f"Cannot write {folder}: {nearest} is not a writable folder. Choose another with --out.")


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OutputError(f"Cannot create {folder}: {error.strerror}. Choose another folder with --out.") from error


def cache_folder() -> Path:
    """The folder for downloads and decoded frames. Anything in it can be deleted between runs."""
    import pooch

    return Path(os.environ.get(CACHE_VARIABLE) or pooch.os_cache("diffusion-policy")).expanduser()


def numbered_folder(parent: Path, stem: str) -> Path:
    """The first of `stem`, `stem-2`, `stem-3`, ... that does not exist under `parent`."""
    folder, number = parent / stem, 1
    while folder.exists():
        number += 1
        folder = parent / f"{stem}-{number}"
    return folder
