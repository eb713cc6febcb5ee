"""The files of a folder or a zip behind one interface, and the search for the zarr among them."""

import json
import os
import shutil
import tempfile
import zipfile
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from zarr.abc.store import Store
from zarr.core.sync import sync
from zarr.storage import LocalStore, ZipStore

from diffusion_policy.errors import COPY_AGAIN, DataError, OutputError
from diffusion_policy.memory import raise_if_out_of_memory
from diffusion_policy.storage import LFS_POINTER, lfs_message, refuse_lfs_pointer

MAX_WRAPPING_FOLDERS = 2
MAX_HEADER_BYTES = 16 * 2**20
APPENDING = ".appending"
"""A marker file. While it exists, rows past the last episode's end belong to an episode that is still being saved."""
LAYOUT = "a replay-buffer zarr: a folder or zip with arrays under data/ and the episode ends in meta/episode_ends"
ANY_FORMAT = f"a LeRobot folder, a robomimic HDF5 file, a folder of ALOHA's episode_N.hdf5, or {LAYOUT}"


class Files(ABC):
    """A folder or a zip. Names are relative to `path`; a folder's name ends in a slash, and the top's is empty."""

    path: Path
    store: Store

    @abstractmethod
    def entries(self, folder: str) -> set[str]:
        """The names directly in a folder, or an empty set if there is no such folder."""

    @abstractmethod
    def _head(self, name: str, size: int) -> bytes:
        """The first `size` bytes of a file."""

    def subfolders(self, folder: str) -> list[str]:
        """The folders in `folder`, without those that file managers and archivers leave behind."""
        names = [name for name in self.entries(folder) if name.endswith("/")]
        return sorted(folder + name for name in names if not name.startswith((".", "__MACOSX")))

    def walk(self, folder: str) -> Iterator[str]:
        """Yield the name of every file under `folder`, relative to it."""
        for name in self.entries(folder):
            yield from (name + inner for inner in self.walk(folder + name)) if name.endswith("/") else [name]

    @contextmanager
    def on_disk(self, name: str) -> Iterator[Path]:
        """Yield a real path to a file, for a reader that needs one. A zip unpacks the file temporarily."""
        yield self.path / name

    def json(self, name: str) -> dict[str, Any]:
        try:
            value = json.loads(self._head(name, MAX_HEADER_BYTES))
        except Exception as error:  # each of zip's compression methods fails with its own class
            self.refuse_lfs_pointers([name])
            raise self._damaged(name, error) from error
        if not isinstance(value, dict):
            raise DataError(f"Cannot read {name} in {self.path}: it is damaged (not a JSON object). {COPY_AGAIN}")
        return value

    def refuse_lfs_pointers(self, names: Iterable[str]) -> None:
        """Raise if any of these files is a Git LFS pointer. A reader calls this before it reports them as damaged."""
        for name in names:
            head = b""
            with suppress(Exception):  # A file that cannot be read at all is damaged.
                head = self._head(name, len(LFS_POINTER))
            if head == LFS_POINTER:
                raise DataError(lfs_message(f"{name} in {self.path}"))

    def close(self) -> None:
        self.store.close()

    def _damaged(self, name: str, error: Exception) -> DataError:
        raise_if_out_of_memory(error, f"reading {name} in {self.path}")
        return DataError(f"Cannot read {name} in {self.path}: it is damaged ({error}). {COPY_AGAIN}")


class FolderFiles(Files):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.store = LocalStore(path.absolute(), read_only=True)

    def entries(self, folder: str) -> set[str]:
        try:
            with os.scandir(self.path / folder) as found:
                return {entry.name + "/" * entry.is_dir() for entry in found}
        except (FileNotFoundError, NotADirectoryError):
            return set()

    def _head(self, name: str, size: int) -> bytes:
        with (self.path / name).open("rb") as file:
            return file.read(size)


class ZipFiles(Files):
    def __init__(self, path: Path) -> None:
        self.path = path
        refuse_lfs_pointer(path, DataError)
        try:
            self._zip = zipfile.ZipFile(path)
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            with path.open("rb") as file:
                if file.read(2) == b"PK":
                    raise DataError(f"The zip {path} is truncated or corrupt. {COPY_AGAIN}") from error
            raise DataError(f"{path} is not a zarr: it is neither a folder nor a zip. Pass {ANY_FORMAT}.") from error
        self.store = sync(ZipStore.open(path, mode="r"))
        self._entries: dict[str, set[str]] = defaultdict(set)
        for name in self._zip.namelist():
            *folders, file_name = name.split("/")
            parent = ""
            for folder in folders:
                self._entries[parent].add(f"{folder}/")
                parent += f"{folder}/"
            if file_name:
                self._entries[parent].add(file_name)

    def entries(self, folder: str) -> set[str]:
        return self._entries.get(folder, set())

    def _head(self, name: str, size: int) -> bytes:
        with self._zip.open(name) as file:
            return file.read(size)

    @contextmanager
    def on_disk(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix=f"{self.path.name}-") as folder:
            path = Path(folder, "-".join(name.split("/")[-3:]))
            try:
                with self._zip.open(name) as packed, path.open("wb") as file:
                    shutil.copyfileobj(packed, file)
            except OSError as error:
                raise OutputError(f"Cannot unpack {name} into {folder} ({error}). Unzip {self.path} first.") from error
            except Exception as error:
                raise self._damaged(name, error) from error
            yield path

    def close(self) -> None:
        super().close()
        self._zip.close()


def open_files(path: Path) -> Files:
    if path.is_dir():
        return FolderFiles(path)
    if path.is_file():
        return ZipFiles(path)
    raise DataError(f"The dataset {path} does not exist. Check the path: it should name {ANY_FORMAT}.")


def find_root(files: Files) -> str:
    """Find the shallowest folder in `files` that is a zarr. Raises if there is none, or several at that depth."""
    folders = [""]
    for _ in range(MAX_WRAPPING_FOLDERS + 1):
        roots = [folder for folder in folders if _is_zarr(files, folder)]
        if len(roots) == 1:
            return roots[0]
        if roots:
            names = ", ".join(root.rstrip("/") for root in roots[:5]) + ", ..." * (len(roots) > 5)
            remedy = "Unzip it and pass" if isinstance(files, ZipFiles) else "Pass"
            raise DataError(f"{files.path} holds several zarrs: {names}. {remedy} the path of one of them.")
        folders = [child for folder in folders for child in files.subfolders(folder)]
    raise DataError(f"{files.path} is not a zarr, and none lies within two folders of it. Pass {ANY_FORMAT}.")


def _is_zarr(files: Files, folder: str) -> bool:
    marked = files.entries(folder) & {".zgroup", ".zarray", "zarr.json"}
    # A copy that skipped hidden files has no marker, and deserves a better message than "not a zarr".
    return bool(marked) or "episode_ends/" in files.entries(f"{folder}meta/")
