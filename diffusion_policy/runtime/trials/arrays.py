"""Arrays in zarr format 2 that grow a row at a time, and can be read whole after a kill at any moment."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from diffusion_policy.errors import require
from diffusion_policy.spec import DEFAULT_SIDE, Feature
from diffusion_policy.storage import PARTIAL_SUFFIX, move_into_place

CHUNK_BYTES, MOST_CHUNK_ROWS = 2**18, 1024
"""The last chunk is written again whenever it has grown, so chunks are small."""
ZSTD = {"id": "zstd", "level": 3}
JPEG = {"id": "imagecodecs_jpeg"}
JPEG_QUALITY = 95


def is_stored_as_jpeg(feature: Feature) -> bool:
    """Whether frames are stored lossily, as large ones are: two cameras of 480 x 640 would fill 100 GB an hour."""
    return feature.kind == "image" and math.prod(feature.shape[:2]) > DEFAULT_SIDE**2


def as_jpeg(frame: np.ndarray) -> bytes:
    """Encode an RGB frame (height, width, 3). Unlike Pillow, OpenCV lets other threads run meanwhile."""
    cv2 = require("cv2", "all")
    bgr = cv2.cvtColor(frame, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, JPEG_QUALITY])[1].tobytes()


def replace_file(path: Path, content: bytes) -> None:
    """Replace a file atomically. It does not wait for the disk, which would take longer than the loop allows."""
    partial = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    partial.write_bytes(content)
    move_into_place(partial, path)


def replace_json(path: Path, value: Any) -> None:
    replace_file(path, json.dumps(value, allow_nan=False).encode())


def stored_rows(folder: Path) -> int:
    """The length of the array in `folder`, or 0 if there is none."""
    return json.loads(header.read_bytes())["shape"][0] if (header := folder / ".zarray").is_file() else 0


class RowArray:
    """Continues the array in `folder` after its first `rows` rows. New rows become visible at `commit`."""

    def __init__(
        self, folder: Path, shape: tuple[int, ...], dtype: DTypeLike, rows: int, *, jpeg: bool = False
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        fitting = CHUNK_BYTES // (math.prod(shape) * np.dtype(dtype).itemsize)
        self._folder, self._jpeg, self._codec = folder, jpeg, require("numcodecs", "all").Zstd(ZSTD["level"])
        self._chunk = np.zeros((1 if jpeg else min(max(fitting, 1), MOST_CHUNK_ROWS), *shape), dtype)
        self._committed: int | None = None
        self.keep(rows)

    def keep(self, rows: int) -> None:
        """Truncate the array to its first `rows` rows. Call it only before the first `append`."""
        self.rows, self._unwritten = rows, False
        if rows % len(self._chunk):
            self._chunk[:] = self._read_chunk(rows // len(self._chunk))

    def read(self) -> np.ndarray:
        """Read all stored rows. Call it only before the first `append`."""
        chunks = map(self._read_chunk, range(math.ceil(self.rows / len(self._chunk))))
        return np.concatenate([self._chunk[:0], *chunks])[: self.rows]

    def append(self, row: ArrayLike | bytes) -> None:
        """Add one row. A frame that is stored as JPEG comes already encoded."""
        if self._jpeg:
            assert isinstance(row, bytes)
            self._chunk_file(self.rows).write_bytes(row)
            self.rows += 1
            return
        if self._unwritten and self.rows % len(self._chunk) == 0:
            self._write_last_chunk()
        self.rows += 1
        self.set_last(row)

    def set_last(self, row: ArrayLike) -> None:
        self._chunk[(self.rows - 1) % len(self._chunk)], self._unwritten = row, True

    def commit(self) -> None:
        if self._unwritten:
            self._write_last_chunk()
        if self._committed == self.rows:
            return
        header = {
            "zarr_format": 2,
            "shape": [self.rows, *self._chunk.shape[1:]],
            "chunks": self._chunk.shape,
            "dtype": self._chunk.dtype.str,
            "compressor": JPEG if self._jpeg else ZSTD,
            "filters": None,
            "fill_value": np.zeros((), self._chunk.dtype).item(),
            "order": "C",
        }
        replace_json(self._folder / ".zarray", header)
        self._committed = self.rows

    def _write_last_chunk(self) -> None:
        replace_file(self._chunk_file((self.rows - 1) // len(self._chunk)), self._codec.encode(self._chunk))
        self._unwritten = False

    def _read_chunk(self, index: int) -> np.ndarray:
        return self._codec.decode(self._chunk_file(index).read_bytes(), np.empty_like(self._chunk))

    def _chunk_file(self, index: int) -> Path:
        return self._folder / (str(index) + ".0" * (self._chunk.ndim - 1))
