"""Copying a dataset of any format into a replay-buffer zarr."""

import json
import logging
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from diffusion_policy.datasets.columns import Texts
from diffusion_policy.datasets.formats.zarr.source import to_attributes
from diffusion_policy.datasets.source import BLOCK_BYTES, EpisodeSource
from diffusion_policy.datasets.writer import write_columns
from diffusion_policy.errors import DataError, OutputError, SettingsError, some
from diffusion_policy.runtime.frame_sizes import resized, resized_intrinsics, shrunk_size
from diffusion_policy.spec import FRAMES, INSTRUCTION, SMALLEST_SIDE
from diffusion_policy.terminal import progress_bar

log = logging.getLogger(__name__)

_INTRINSICS = re.compile(r"intrinsic|camera_matrix", re.IGNORECASE)


def require_apart(source: Path, path: Path) -> None:
    """Refuse a copy that overlaps its source. Call this first, as other checks would advise removing `path`."""
    origin, copy = source.resolve(), path.resolve()
    if origin.exists() and (origin.is_relative_to(copy) or (copy.is_relative_to(origin) and copy.exists())):
        raise OutputError(f"{path} is the source, or overlaps it, and is left as it is. Give the copy a new path.")


def convert(source: EpisodeSource, path: Path, image_size: int | None = None) -> None:
    """Write every column of numbers or of text of `source` to `path`, a block at a time.

    Nothing is lost, unless `image_size` limits the longer side of images and depth.
    """
    require_apart(source.path, path)
    keys = [key for key in source.columns if source.holds_numbers(key)]
    texts = [key for key, column in source.columns.items() if column.kind == "text"]
    if not keys:
        raise DataError(f"{source.path} has no column of numbers to convert. Pass another dataset.")
    if skipped := [key for key in source.columns if key not in keys + texts]:
        log.warning("Skipping %s: only numbers, and one text a step, are converted.", some(skipped))
    # Other writers leave NaN in attributes, which strict JSON cannot express.
    attributes = json.loads(json.dumps(to_attributes(source, keys)), parse_constant=lambda _: None)
    blocks = {key: source.blocks(key) for key in keys}  # All first, so that an unreadable column stops it at once.
    sizes = {key: int(np.prod(source.columns[key].shape)) for key in keys}
    shrinker, done = _Shrinker(source, image_size), 0

    def copy(key: str) -> Iterator[np.ndarray]:
        nonlocal done
        for start, stop in blocks[key]:
            yield shrinker.read(key, start, stop)
            done += (stop - start) * sizes[key]
            update(done, "")

    columns = {key: copy(key) for key in keys} | {key: _text_blocks(source.read_text(key)) for key in texts}
    if source.parts[1:] and INSTRUCTION not in columns and (instructions := source.instructions()):
        columns[INSTRUCTION] = _text_blocks(instructions)  # Keeps each joined dataset's instruction.
    with progress_bar("Converting", source.steps * sum(sizes.values())) as update:
        write_columns(path, columns, source.episode_ends, attributes)


def _text_blocks(texts: Texts) -> Iterator[np.ndarray]:
    distinct = np.array(texts.distinct, str)
    size = max(1, BLOCK_BYTES // max(distinct.itemsize, 1))
    return (distinct[texts.numbers[start : start + size]] for start in range(0, len(texts.numbers), size))


class _Shrinker:
    """Reads a source's stored rows, with images and depth shrunk to `longest` pixels, and intrinsics to match."""

    def __init__(self, source: EpisodeSource, longest: int | None) -> None:
        self._source = source
        self._old = {
            key: (column.shape[0], column.shape[1]) for key, column in source.columns.items() if column.kind in FRAMES
        }
        self._new = {key: shrunk_size(size, longest) for key, size in self._old.items()}
        self._shrunk = [key for key in self._old if self._new[key] != self._old[key]]
        if longest is not None and not self._shrunk:
            log.warning("No frame of %s has a side over %d pixels, so none is resized.", source.path, longest)
        for key in self._shrunk:
            if min(self._new[key]) < SMALLEST_SIDE:
                raise SettingsError(f"{key!r} would have a side under {SMALLEST_SIDE} pixels. Raise --image-size.")
            log.info("Resizing %s from %s to %s.", key, self._old[key], self._new[key])
        named = filter(_INTRINSICS.search, source.columns) if self._shrunk else ()
        self._cameras = {key: camera for key in named if (camera := self._camera_of(key)) in self._shrunk}
        """The column of frames that each column of intrinsics describes."""
        for key in filter(_INTRINSICS.search, source.attributes) if self._shrunk else ():
            log.warning("The attribute %r is copied as it is, so it describes the frames at their old size.", key)

    def read(self, key: str, start: int, stop: int) -> np.ndarray:
        source = self._source
        if key in self._shrunk and source.columns[key].kind == "image":
            return resized(source.read(key, start, stop), self._new[key])
        rows = source.read_stored(key, start, stop)
        if key in self._shrunk:
            return resized(rows.reshape(len(rows), *self._old[key]), self._new[key])
        if camera := self._cameras.get(key):
            intrinsics = rows.reshape(len(rows), *((4,) if math.prod(rows.shape[1:]) == 4 else (3, 3)))
            intrinsics = resized_intrinsics(intrinsics, self._old[camera], self._new[camera])
            return intrinsics.reshape(rows.shape).astype(np.result_type(rows.dtype, np.float32))
        return rows

    def _camera_of(self, key: str) -> str | None:
        """The camera whose name has the most words in common with `key`. None if cameras of several sizes tie."""
        shared = {camera: len(_words(key) & _words(camera)) for camera in self._old}
        nearest = [camera for camera, count in shared.items() if count == max(shared.values())]
        if math.prod(self._source.columns[key].shape) in (4, 9) and len({self._old[each] for each in nearest}) == 1:
            return nearest[0]
        log.warning(
            "%r is copied as it is, so it describes the frames at their old size. Intrinsics are resized if they are "
            "a 3 x 3 matrix or fx, fy, cx and cy, and their name tells the camera.",
            key,
        )
        return None


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", name.lower()))
