"""Reading the rows of any HDF5 layout that has a group, or a file, for each episode.

HDF5 links and external storage can name any other file on the machine, so nothing here follows them out of the file.
"""

import math
import threading
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from diffusion_policy.datasets.columns import Texts, find_action_keys
from diffusion_policy.datasets.files import MAX_STEPS, require_memory, require_plausible_row
from diffusion_policy.datasets.source import Column, EpisodeSource, column_for, text_column
from diffusion_policy.datasets.video import decode_picture, is_picture
from diffusion_policy.errors import COPY_AGAIN, DataError, UserError, require, some
from diffusion_policy.memory import raise_if_out_of_memory
from diffusion_policy.storage import refuse_lfs_pointer

MAX_KEY_PARTS = 4
MAX_ENTRIES = 1000
MAX_LINK_HOPS = 8
MAX_COMPRESSION = 10_000
SMALL_BYTES = 64 * 2**20

SUFFIXES = (".hdf5", ".h5")
MAX_BLOCK_BYTES = 32 * 2**20
_MAGIC = b"\x89HDF\r\n\x1a\n"

_NOT_STEPS = frozenset({"next_obs", "initial_state", "compress_len"})
_SHORTEST_PICTURE_BYTES = 64


def is_hdf5(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() in SUFFIXES or file.read(len(_MAGIC)) == _MAGIC


def open_file(path: Path) -> Any:
    refuse_lfs_pointer(path, DataError)
    return require("h5py", "hdf5").File(path, "r")


@dataclass(frozen=True)
class Demo:
    """One episode of an HDF5 dataset, and the columns that it holds."""

    name: str
    number: int
    length: int
    shapes: dict[str, tuple[int, ...] | None]
    """The shape of one row of each dataset; None if it does not have one row a step, or some were never written."""
    dtypes: dict[str, np.dtype]
    pictures: frozenset[str]
    """The datasets whose rows are JPEG or PNG files. Their shapes and types are those of the decoded frames."""
    failed: bool = False
    """Whether the file marks the episode as unsuccessful."""


class Hdf5Source(EpisodeSource):
    """The base of the HDF5 readers. A subclass describes its layout's demos, and implements `_group`."""

    def __init__(
        self, path: Path, demos: list[Demo], layout: str, *, fps: float | None, warnings: Iterable[str] = ()
    ) -> None:
        self._demos, keys, left_out = _usable_demos(demos, path, layout)
        self._shapes = {key: self._demos[0].shapes[key] or () for key in keys}
        self._dtypes = {key: _common_dtype({demo.dtypes[key] for demo in self._demos}) for key in keys}
        self._lock = threading.Lock()
        super().__init__(
            path,
            {key: self._column_of(key) for key in keys},
            np.cumsum([demo.length for demo in self._demos]),
            {},
            fps=fps,
            warnings=[*warnings, *left_out],
            episode_numbers=[demo.number for demo in self._demos],
        )
        self.next_number = demos[-1].number + 1
        self.quick_to_read = not any(demo.pictures for demo in self._demos)
        self.bookkeeping |= {key for key in keys if not is_observation(key) and key not in self.action_keys}

    def holds_numbers(self, key: str) -> bool:
        return self._dtypes[key] is not None and super().holds_numbers(key)

    @abstractmethod
    def _group(self, demo: Demo) -> Any:
        """The HDF5 group that holds a demo's datasets. It needs to stay open only until the next call."""

    def _column_of(self, key: str) -> Column:
        text = all(require("h5py", "hdf5").check_string_dtype(demo.dtypes[key]) for demo in self._demos)
        return text_column(self._shapes[key]) if text else column_for(self._dtypes[key], self._shapes[key])

    def _read_text(self, key: str) -> Texts:
        with self._lock, as_data_error(f"'{key}' of {self.path}"):
            return Texts.of(text for demo in self._demos for text in self._dataset(demo, key)[:].ravel().tolist())

    def _read(self, key: str, start: int, stop: int) -> np.ndarray:
        shape, dtype = (stop - start, *self._shapes[key]), self._dtypes[key]
        if dtype is None:
            raise DataError(
                f"'{key}' of {self.path} holds objects, which are never decoded. Save it as numbers or as text."
            )
        require_memory(math.prod(shape) * dtype.itemsize, f"Column '{key}' of {self.path}")
        rows = np.empty(shape, dtype)
        for episode, step, part in self._by_episode(start, stop):
            demo = self._demos[episode]
            label = f"{demo.name}/{key} in {self.path}"
            with self._lock, as_data_error(label):
                stored = self._dataset(demo, key)[step : step + part.stop - part.start]
            if key not in demo.pictures:
                rows[part] = stored
                continue
            for row, content in enumerate(stored):
                where = f"{label}, at step {step + row},"
                if (frame := _frame_of(content, where)).shape != shape[1:]:
                    raise DataError(f"A picture of {where} has shape {frame.shape}. Store all as {shape[1:]}.")
                rows[part.start + row] = frame
        return rows

    def _rows_stored_together(self, key: str) -> int:
        # An HDF5 chunk is often a small tile of many frames. The full frames could be huge, so the rows are capped.
        with self._lock, as_data_error(str(self.path)):
            chunk_rows = (self._dataset(self._demos[0], key).chunks or (1,))[0]
        return max(min(chunk_rows, MAX_BLOCK_BYTES // max(self._row_bytes(key), 1)), 1)

    def _dataset(self, demo: Demo, key: str) -> Any:
        return reduce(child, key.split("/"), self._group(demo))


def _common_dtype(dtypes: set[np.dtype]) -> np.dtype | None:
    return np.result_type(*dtypes) if all(dtype.kind in "biuf" for dtype in dtypes) else None


@contextmanager
def as_data_error(label: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except BlockingIOError as error:
        raise DataError(f"{label} is locked by a program that is writing it. Wait until that has ended.") from error
    except (KeyError, MemoryError, OSError, RuntimeError, TypeError, ValueError) as error:
        raise_if_out_of_memory(error, f"reading {label}")
        raise DataError(
            f"Cannot read {label}: it is truncated, corrupt, or compressed by a plugin ({error}). {COPY_AGAIN}"
        ) from error


def child(group: Any, name: str, hops: int = 0) -> Any:
    """The group or dataset `name` directly in `group`, or None. Raises if it refers to another file."""
    h5py = require("h5py", "hdf5")
    link = group.get(name, getlink=True) if isinstance(group, h5py.Group) else None
    if isinstance(link, h5py.SoftLink):  # One part at a time, as the library would follow an external link on the way.
        found = group.file if link.path.startswith("/") else group
        for part in filter(None, link.path.split("/")):
            found = child(found, part, hops + 1) if hops < MAX_LINK_HOPS else None
        return found
    if link is None:
        return None
    found = group[name] if isinstance(link, h5py.HardLink) else None
    if found is None or (isinstance(found, h5py.Dataset) and (found.is_virtual or found.external)):
        raise DataError(
            f"{group.name.rstrip('/')}/{name} in {group.file.filename} refers to another file, which is never "
            "followed. Copy the values into this file."
        )
    return found


def is_group(entry: Any) -> bool:
    return isinstance(entry, require("h5py", "hdf5").Group)


def _datasets(group: Any, ignored: frozenset[str]) -> Iterator[tuple[str, Any]]:
    """Every dataset with at least one axis under `group`, with a key such as `obs/policy/joints`."""
    pending = [(name, group) for name in group if name not in ignored]
    for key, parent in pending:
        if len(pending) > MAX_ENTRIES:  # Groups can contain each other.
            raise DataError(f"{group.name} in {group.file.filename} has over {MAX_ENTRIES} entries. Remove the unused.")
        entry = child(parent, key.rpartition("/")[2])
        if is_group(entry):
            pending += [(f"{key}/{name}", entry) for name in entry if key.count("/") + 1 < MAX_KEY_PARTS]
        elif getattr(entry, "shape", None):
            yield key, checked_size(entry)


def _is_written(dataset: Any) -> bool:
    """Whether a dataset was filled completely. Recorders allocate first, and unwritten rows would read as zeros."""
    if dataset.chunks is None:
        return not dataset.size or dataset.id.get_storage_size() > 0
    grid = (-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True))
    return bool(dataset.id.get_num_chunks() >= math.prod(grid))


def checked_size(dataset: Any) -> Any:
    """Return `dataset` if its size is plausible. Unwritten values take no room, so a tiny file can claim terabytes."""
    size_bytes = math.prod(dataset.shape) * dataset.dtype.itemsize
    if size_bytes > SMALL_BYTES:
        label = f"{dataset.name} in {dataset.file.filename}"
        require_plausible_row(dataset.shape[1:], label)
        if dataset.shape[0] > MAX_STEPS or size_bytes > MAX_COMPRESSION * dataset.id.get_storage_size():
            raise DataError(f"{label} claims shape {dataset.shape}, far more than it holds. {COPY_AGAIN}")
        require_memory(math.prod(dataset.chunks or ()) * dataset.dtype.itemsize, f"One chunk of {label}")
    return dataset


def is_observation(key: str) -> bool:
    """Whether `key` is under `obs` or `observations`, or is `obs` itself, where Isaac Lab may concatenate them all."""
    return key.partition("/")[0] in ("obs", "observations")


def describe_demo(
    name: str, number: int, group: Any, *, ignored: frozenset[str] = frozenset(), final_observation: bool = False
) -> Demo:
    """Describe an episode's group. With `final_observation`, observations may have a row after the last action."""
    found = dict(_datasets(group, _NOT_STEPS | ignored))
    length_keys = find_action_keys(found) or [key for key in found if is_observation(key)]
    length = len(found[length_keys[0]]) if length_keys else 0
    shapes, dtypes, pictures = {}, {}, set()
    for key, dataset in found.items():
        spare = final_observation and is_observation(key)
        whole = length <= len(dataset) <= length + spare and _is_written(dataset)
        shapes[key], dtypes[key] = dataset.shape[1:] if whole else None, dataset.dtype
        if whole and length and is_observation(key) and (frame := _first_picture(dataset)) is not None:
            shapes[key], dtypes[key] = frame.shape, frame.dtype
            pictures.add(key)
    success = np.ravel(group.attrs.get("success", True))
    failed = success.dtype.kind in "biuf" and success.tolist() == [0]
    return Demo(name, number, length, shapes, dtypes, frozenset(pictures), failed)


def _usable_demos(demos: list[Demo], path: Path, layout: str) -> tuple[list[Demo], list[str], list[str]]:
    """Select the complete, successful demos. Returns them, the keys they all have, and warnings of what is left out."""
    failed, warnings = [demo.name for demo in demos if demo.failed], []
    if failed and not (demos := [demo for demo in demos if not demo.failed]):
        raise DataError(
            f"Every demo of {path} is marked as failed, and a policy would learn to fail. Pass those that succeeded. "
            "If the marks are wrong, as where the task had no test of success, delete each demo's `success` in a copy."
        )
    if failed:
        warnings.append(f"{some(failed)} of {path} are left out: they are marked as failed.")
    recorded = [demo for demo in demos if demo.length]
    # If most demos lack a column, the column is dropped. If a few lack an action or observation, they are dropped.
    votes = Counter((key, shape) for demo in recorded for key, shape in demo.shapes.items() if shape is not None)
    usual = {key: shape for (key, shape), count in votes.most_common()[::-1] if 2 * count >= len(recorded)}
    needed = [key for key in usual if is_observation(key) or find_action_keys([key])]
    whole = [demo for demo in recorded if all(demo.shapes.get(key) == usual[key] for key in needed)]
    keys = [key for key in sorted(usual) if all(demo.shapes.get(key) == usual[key] for demo in whole)]
    if not (whole and keys):
        raise DataError(f"{path} has no usable demo: they are empty, or their columns differ. Pass {layout}.")
    kept = {demo.name for demo in whole}
    if lost := [demo.name for demo in demos if demo.name not in kept]:
        warnings.append(
            f"{some(lost)} of {path} are left out: they are empty, or lack rows or columns that the rest have, "
            "or those were never written."
        )
    # robomimic asks for an empty or dummy `states` where there is no simulator.
    if uneven := sorted({key for demo in whole for key in demo.shapes} - {*keys, "states"}):
        warnings.append(
            f"{some(uneven)} of {path} are left out: they lack one written row a step, of one shape, in some demo."
        )
    return whole, keys, warnings


def _frame_of(row: Any, label: str) -> np.ndarray:
    """Decode a picture and swap red and blue, since recorders pass RGB frames to OpenCV, which takes them for BGR."""
    frame = decode_picture(bytes(row), label)
    return frame[..., ::-1] if frame.ndim == 3 else frame


def _first_picture(dataset: Any) -> np.ndarray | None:
    """Decode the first row if it is a picture, or return None. The rows' bytes may be padded to one length or not."""
    padded = dataset.dtype == np.uint8 and dataset.ndim == 2 and dataset.shape[1] >= _SHORTEST_PICTURE_BYTES
    if not (padded or (dataset.ndim == 1 and dataset.dtype.kind in "SVO")):
        return None
    row = dataset[0]
    if not is_picture(row if isinstance(row, bytes) else np.asarray(row).tobytes()):
        return None
    return _frame_of(row, f"{dataset.name} in {dataset.file.filename}")
