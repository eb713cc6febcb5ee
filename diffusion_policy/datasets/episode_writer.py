"""Recording a dataset from the user's own control loop, one timestep at a time."""

import logging
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock

from diffusion_policy.datasets.columns import image_shape, named_as_image, range_data_by_name
from diffusion_policy.datasets.files import valid_fps
from diffusion_policy.datasets.formats.zarr.array import StoredArray
from diffusion_policy.datasets.formats.zarr.files import APPENDING, FolderFiles
from diffusion_policy.datasets.formats.zarr.source import ZarrSource
from diffusion_policy.datasets.pixels import to_uint8
from diffusion_policy.datasets.writer import (
    GrowingArray,
    conformed_frames,
    encode,
    episode_columns,
    require_array_name,
    write_episodes,
)
from diffusion_policy.errors import DataError, OutputError, SettingsError
from diffusion_policy.runtime.instructions import fault_of
from diffusion_policy.storage import LOCK_FILE, require_writable, write_bytes

log = logging.getLogger(__name__)

ENDS = "meta/episode_ends"


class EpisodeWriter:
    """Appends episodes to the zarr folder `path`, which the first save creates. `source` labels the data's origin.

    An episode stays in memory until `end_episode` saves it, so a kill or an exception loses only that one.
    """

    def __init__(self, path: str | os.PathLike[str], *, fps: float | None = None, source: str | None = None) -> None:
        if fps is not None and valid_fps(fps) is None:
            raise SettingsError(f"fps is {fps!r}. Give the steps a second as a positive number, or None.")
        self.path = Path(path).expanduser().absolute()
        self._attributes = {key: value for key, value in [("fps", valid_fps(fps)), ("source", source)] if value}
        self.episodes = appendable_episodes(self.path, {"source": None} | self._attributes)
        """The number of saved episodes, including those of earlier recordings."""
        try:
            require_writable(self.path)
        except OutputError as error:
            raise OutputError(f"Cannot write {self.path}: its folder is not writable. Choose another path.") from error
        self._saved = _first_step(self.path) if self.episodes else {}  # Later steps must match its shapes and types.
        self._steps: list[dict[str, np.ndarray]] = []
        self._closed = False

    def add(self, step: Mapping[str, Any]) -> None:
        """Copy one step: the observations, and the action taken after them. A refused step changes nothing.

        An image is (H, W, 3) or (3, H, W) in RGB, as integers from 0 to 255 or floats from 0 to 1. Other
        numbers of that shape are stored as they are. Depth and point clouds, known by their names, may hold NaN. A
        cloud may have fewer points than the first, and is padded with zeros. A string is stored as text.
        """
        if self._closed:
            raise OutputError(f"The writer of {self.path} is closed. Make a new one to add episodes.")
        where = f"step {len(self._steps)} of episode {self.episodes}"
        if not isinstance(step, Mapping) or not step or not all(isinstance(key, str) for key in step):
            raise DataError(f"Cannot add {where}. Pass a dictionary of named values, such as {{'action': [0.5, 1]}}.")
        template = self._saved or (self._steps[0] if self._steps else {})
        if template and step.keys() != template.keys():
            raise DataError(f"The keys of {where} are {sorted(step)}. Give it those of the others: {sorted(template)}.")
        if not template:
            for key in step:
                require_array_name(key)
                if any(other.startswith(f"{key}/") for other in step):
                    raise DataError(f"'{key}' names both a value and a group of values. Rename one of them.")
        self._steps.append({key: _copied(key, value, template.get(key), where) for key, value in step.items()})

    def end_episode(self) -> None:
        """Save the steps added since the last episode. If writing fails, they are kept so that it can be retried."""
        if not self._steps:
            raise DataError(f"Episode {self.episodes} has no steps to save. Call add() before end_episode().")
        episode = {key: np.stack([step[key] for step in self._steps]) for key in self._steps[0]}
        append_episode(self.path, episode, self._attributes)
        self._steps = []
        self.episodes += 1
        self._saved = self._saved or _first_step(self.path)

    def discard_episode(self) -> None:
        """Forget the steps added since the last episode."""
        self._steps = []

    def close(self) -> None:
        """Stop recording. An unfinished episode is discarded: half a demonstration would teach the policy to stop."""
        if self._steps:
            log.warning("Discarding %d steps for %s: end_episode() was not called.", len(self._steps), self.path)
        self._steps, self._closed = [], True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _copied(key: str, value: Any, template: np.ndarray | None, where: str) -> np.ndarray:
    """Copy `value` into a new array, with the shape and the type of `template` if there is one."""
    label = f"'{key}' in {where}"
    if isinstance(value, str) and (template is None or template.dtype.kind == "U"):
        if fault := fault_of(value):
            raise DataError(f"{label} {fault}. Pass a short instruction.")
        return np.array(value)
    if template is not None and template.dtype.kind == "U":
        raise DataError(f"{label} is a {type(value).__name__}, and the earlier steps' is text. Pass a string.")
    try:
        row = np.asarray(value).copy()
    except (RuntimeError, TypeError, ValueError) as error:
        raise DataError(f"{label} is not an array ({error}). Pass numbers, or a NumPy array.") from error
    range_data = range_data_by_name(key, row.shape if template is None else template.shape)
    if range_data and range_data[0] == "points" and template is not None and row.shape[1:] == template.shape[1:]:
        if len(row) > len(template):
            raise DataError(
                f"{label} has {len(row):,} points, and the dataset holds {len(template):,} a step. Sample each cloud "
                "to that many, as points_from_depth does."
            )
        row = np.pad(row, [(0, len(template) - len(row)), (0, 0)])
    if row.dtype.kind not in "biuf" or not row.size:
        raise DataError(f"{label} holds {row.dtype} of shape {row.shape}. Pass numbers, or a NumPy array.")
    if not (range_data or np.isfinite(row).all()):
        raise DataError(f"{label} holds NaN or infinity. Check the sensor, then skip the step or discard the episode.")
    camera = named_as_image(key, row.shape)
    if row.dtype.kind != "b" and (image := image_shape(row.shape)):
        if camera and row.dtype.kind == "f":
            to_uint8(row[None], 1, label)  # Refuses another range now, rather than in training.
        if (row if template is None else template).dtype == np.uint8:
            row = conformed_frames(key, row[None], label)[0]
        elif camera and template is not None and template.dtype.kind == "f" and row.dtype.kind != "f":
            row = to_uint8(row[None], 255, label)[0] / 255
            row = row if template.shape == image else np.moveaxis(row, -1, 0)
    whole = row.dtype.kind == "i" and not hasattr(value, "dtype") and np.abs(row).max() < 2**53
    if whole and template is None and not camera:
        row = row.astype(np.float64)  # A first step of Python ints, such as [0, 0], is usually followed by floats.
    if template is None:
        return row
    if row.shape != template.shape and not row.size == template.size == 1:
        raise DataError(f"{label} has shape {row.shape}. Match the earlier steps' {template.shape}.")
    with np.errstate(over="ignore", invalid="ignore"):
        cast = row.astype(template.dtype, copy=False)
    if not (np.isfinite(cast) == np.isfinite(row) if cast.dtype.kind == "f" else cast == row).all():
        raise DataError(f"{label} has values that the earlier steps' {template.dtype} cannot hold. Keep to one type.")
    return cast.reshape(template.shape)


def appendable_episodes(path: Path, attributes: Mapping[str, Any]) -> int:
    """The number of episodes in `path`, or 0 if it is new. Raises if episodes with `attributes` cannot be added."""
    if path.suffix.lower() == ".zip":
        raise OutputError(f"Episodes cannot be added to a zip, {path}. Name a folder, such as {path.stem}.")
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return 0
    try:
        with ZarrSource(path) as source:
            for name in [ENDS, *(f"data/{key}" for key in source.columns)]:
                _own_header(path, name)
            for key, value in attributes.items():
                if source.attributes.get(key) != value:
                    raise DataError(f"Its {key} is {source.attributes.get(key)!r}, and the new episodes' is {value!r}.")
            return len(source.episode_ends)
    except DataError as error:
        raise OutputError(f"{path} exists, and episodes cannot be added to it: choose another path. {error}") from error


def _first_step(path: Path) -> dict[str, np.ndarray]:
    """One row of each column of an appendable zarr, just as it is stored."""
    with ZarrSource(path) as source:
        return {key: _stored(path, f"data/{key}").read(slice(1))[0, ...] for key in source.columns}


def append_episode(path: Path, episode: Mapping[str, np.ndarray], attributes: Mapping[str, Any]) -> None:
    """Add `episode`, key -> (steps, ...), to the zarr folder `path`, which is made with `attributes` if it is new.

    A kill at any moment loses no earlier episode. Chunks are written first, since rows past an array's length are
    invisible. Each array's header follows, and last that of `episode_ends`, which commits the episode. In between, the
    arrays are longer than the episodes, and a marker file tells readers why.
    """
    if not appendable_episodes(path, attributes):
        with suppress(OSError):
            path.rmdir()  # Remove an empty folder, since `write_episodes` needs a path that does not exist.
        write_episodes(path, [episode], attributes, growing=True)
        return
    try:
        with FileLock(path / LOCK_FILE):
            _append(path, episode)
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror or error}. Check space and permissions.") from error


def _append(path: Path, episode: Mapping[str, np.ndarray]) -> None:
    with ZarrSource(path) as source:
        count, steps = len(source.episode_ends), source.steps
        columns = episode_columns(episode, count, source.columns)
    additions = {f"data/{key}": (steps, rows) for key, rows in columns.items()}
    additions[ENDS] = count, np.array([steps + len(next(iter(columns.values())))], np.int64)
    chunks: dict[str, bytes] = {}
    headers: dict[str, bytes] = {}
    for name, (length, rows) in additions.items():  # All in memory first, so that a refusal changes nothing.
        stored = _stored(path, name)
        tail = stored.read(slice(length - length % stored.chunk_rows, length))
        array = GrowingArray.continuing(name, rows, stored.chunk_rows, length, tail)
        for file, content in [*array.append(rows, count), *array.finish()]:
            (headers if isinstance(content, bytes) else chunks)[file] = encode(content)
    for file, content in [(APPENDING, b""), *chunks.items(), *headers.items()]:
        write_bytes(path / file, content)
    (path / APPENDING).unlink()


def _stored(path: Path, name: str) -> StoredArray:
    return StoredArray(FolderFiles(path), f"{name}/", _own_header(path, name))


def _own_header(path: Path, name: str) -> dict[str, Any]:
    files = FolderFiles(path)
    header = files.json(f"{name}/.zarray") if ".zarray" in files.entries(f"{name}/") else {}
    plain = header.get("order") == "C" and not header.get("filters") and header.get("dimension_separator", ".") == "."
    if not (plain and (header.get("compressor") or {}).get("id") == "zstd" and _whole_rows(header)):
        raise DataError(f"{name} is not stored the way this package writes it.")
    return header


def _whole_rows(header: dict[str, Any]) -> bool:
    return header["chunks"][1:] == header["shape"][1:] and math.prod(header["shape"]) > 0
