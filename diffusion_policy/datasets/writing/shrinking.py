"""Making a dataset's frames and depth smaller as it is copied, with the cameras' intrinsics to match."""

import logging
import math
import re

import numpy as np

from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import SettingsError
from diffusion_policy.runtime.frame_sizes import resized, resized_intrinsics, shrunk_size
from diffusion_policy.spec import FRAMES, SMALLEST_SIDE

logger = logging.getLogger(__name__)

_INTRINSICS = re.compile(r"intrinsic|camera_matrix", re.IGNORECASE)


class Shrinker:
    """Reads a source's rows as they are stored, except that no side of an image or of depth is over `longest`."""

    def __init__(self, source: EpisodeSource, longest: int | None) -> None:
        self._source = source
        self._old = {
            key: (column.shape[0], column.shape[1]) for key, column in source.columns.items() if column.kind in FRAMES
        }
        self._new = {key: shrunk_size(size, longest) for key, size in self._old.items()}
        self._shrunk = [key for key in self._old if self._new[key] != self._old[key]]
        if longest is not None and not self._shrunk:
            logger.warning("No frame of %s has a side over %d pixels, so none is resized.", source.path, longest)
        for key in self._shrunk:
            if min(self._new[key]) < SMALLEST_SIDE:
                raise SettingsError(f"{key!r} would have a side under {SMALLEST_SIDE} pixels. Raise --image-size.")
            logger.info("Resizing %s from %s to %s.", key, self._old[key], self._new[key])
        named = filter(_INTRINSICS.search, source.columns) if self._shrunk else ()
        self._cameras = {key: camera for key in named if (camera := self._camera_of(key)) in self._shrunk}
        """For each column of intrinsics, the column of frames that it describes."""
        for key in filter(_INTRINSICS.search, source.attributes) if self._shrunk else ():
            logger.warning("The attribute %r is copied as it is, so it describes the frames at their old size.", key)

    def read(self, key: str, start: int, stop: int) -> np.ndarray:
        source = self._source
        if key in self._shrunk and source.columns[key].kind == "image":
            return resized(source.read(key, start, stop), self._new[key])
        rows = source.read_stored(key, start, stop)
        if key in self._shrunk:
            return resized(rows.reshape(len(rows), *self._old[key]), self._new[key])
        if camera := self._cameras.get(key):
            lenses = rows.reshape(len(rows), *((4,) if math.prod(rows.shape[1:]) == 4 else (3, 3)))
            lenses = resized_intrinsics(lenses, self._old[camera], self._new[camera])
            return lenses.reshape(rows.shape).astype(np.result_type(rows.dtype, np.float32))
        return rows

    def _camera_of(self, key: str) -> str | None:
        """The column whose name shares the most words with that of the intrinsics, unless several sizes tie."""
        shared = {camera: len(_words(key) & _words(camera)) for camera in self._old}
        nearest = [camera for camera, count in shared.items() if count == max(shared.values())]
        if math.prod(self._source.columns[key].shape) in (4, 9) and len({self._old[each] for each in nearest}) == 1:
            return nearest[0]
        logger.warning(
            "%r is copied as it is, so it describes the frames at their old size. Intrinsics are resized if they are "
            "a 3 x 3 matrix or fx, fy, cx and cy, and their name tells the camera.",
            key,
        )
        return None


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z]+|\d+", name.lower()))
