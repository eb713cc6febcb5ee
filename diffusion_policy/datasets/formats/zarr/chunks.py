"""The chunks and the header of one array in zarr format 2, as episodes arrive."""

import json
import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Self

import numpy as np
from numcodecs import Zstd

from diffusion_policy.datasets import columns as pixels
from diffusion_policy.errors import DataError
from diffusion_policy.runtime.instructions import MOST_CHARACTERS

CHUNK_BYTES = 8 * 2**20
MAX_CHUNK_ROWS = 4096
QUICK_LEVEL, THOROUGH_LEVEL = 3, 17
DRAWN_RATIO = 30
_COMPRESSOR = {"id": "zstd", "level": QUICK_LEVEL}  # decoding does not depend on the level


def episode_columns(episode: Mapping[str, np.ndarray], number: int, keys: Collection[str]) -> dict[str, np.ndarray]:
    """The episode's arrays, which must have these keys and one length."""
    columns = {key: np.asarray(episode[key]) for key in sorted(episode)}
    sizes = {key: len(rows) if rows.ndim else 0 for key, rows in columns.items()}
    if len(set(sizes.values())) != 1 or 0 in sizes.values():
        raise DataError(f"Episode {number} has the lengths {sizes}. Give every column the same, of at least 1.")
    if columns.keys() != set(keys):
        raise DataError(f"Episode {number} has the keys {list(columns)}. Give it the first one's: {list(keys)}.")
    return columns


def require_array_name(name: str) -> None:
    if any(not part or part.startswith(".") or "\\" in part or "\0" in part for part in name.split("/")):
        raise DataError(f"'{name}' cannot name an array. Use a key such as 'action' or 'obs/wrist'.")


def is_own_header(header: Mapping[str, Any]) -> bool:
    """Whether `GrowingArray` wrote it, and so wrote every chunk. The zarr library adds further fields."""
    return header.get("compressor") == _COMPRESSOR and "dimension_separator" not in header


def conformed_frames(key: str, rows: np.ndarray, label: str, least_white: int = 1) -> np.ndarray:
    """`rows` as uint8 (steps, H, W, 3), for a column that is stored so. Only a camera's are ever rounded."""
    if rows.dtype == np.uint8:
        return pixels.to_bytes(rows, 255, label)
    if not np.isfinite(rows).all():
        raise DataError(f"{label} holds NaN or infinity, which no pixel can be. Repair those frames.")
    levels = pixels.levels_of([rows])
    if not (levels.exact or pixels.named_as_image(key, rows.shape[1:])):
        raise DataError(
            f"{label} would be rounded to the bytes of the earlier steps. Pass uint8, or start a new dataset."
        )
    return pixels.to_bytes(rows, max(levels.white, least_white) if rows.dtype.kind == "f" else 255, label)


class GrowingArray:
    """Cuts a growing array into chunks along time. The first episode sets its type and its row shape.

    Values are stored as they are given, apart from a camera's frames that bytes hold without loss.
    """

    def __init__(self, name: str, first: np.ndarray, *, verbatim: bool = False) -> None:
        require_array_name(name)
        text = first.dtype.kind == "U" and first.ndim == 1
        if not (text or first.dtype.kind in "biuf") or not first.size:
            raise DataError(
                f"'{name}' holds {first.dtype} of shape {first.shape}. Only numbers, or a text a step, can be written."
            )
        self.name, dtype, shape = name, first.dtype, first.shape[1:]
        if text:  # Of one width, which needs no codec of objects. The padding compresses to nothing.
            dtype = np.promote_types(dtype, f"<U{MOST_CHARACTERS}")
        self._white = 1  # Of float frames. Once it is known to be 255, a dark episode is not taken for 0 to 1.
        if not verbatim and (image := pixels.image_shape(shape)) and _are_frames(name, first):
            dtype, shape = np.dtype(np.uint8), image
            self._white = pixels.levels_of([first]).white if first.dtype.kind == "f" else 1
        chunk_rows = min(max(CHUNK_BYTES // (math.prod(shape) * dtype.itemsize), 1), MAX_CHUNK_ROWS)
        self._chunk = np.zeros((chunk_rows, *shape), dtype)
        self._rows = 0

    @classmethod
    def continuing(cls, name: str, first: np.ndarray, chunk_rows: int, length: int, tail: np.ndarray) -> Self:
        """Go on with a stored array of `length` rows, whose unfinished chunk holds `tail`."""
        array = cls(name, first, verbatim=True)
        array._chunk, array._rows = np.zeros((chunk_rows, *tail.shape[1:]), tail.dtype), length
        array._chunk[: len(tail)] = tail
        return array

    def append(self, rows: np.ndarray, episode: int) -> Iterator[tuple[str, np.ndarray]]:
        rows = self._conformed(rows, f"'{self.name}' in episode {episode}")
        while len(rows):
            index, filled = divmod(self._rows, len(self._chunk))
            count = min(len(rows), len(self._chunk) - filled)
            self._chunk[filled : filled + count], rows = rows[:count], rows[count:]
            self._rows += count
            if filled + count == len(self._chunk):
                yield self._chunk_name(index), self._chunk
                self._chunk = np.zeros_like(self._chunk)

    def finish(self, growing: bool = True) -> Iterator[tuple[str, bytes | np.ndarray]]:
        chunk = self._chunk if growing else self._chunk[: self._rows]  # A short array needs no padding.
        if self._rows % len(self._chunk):
            yield self._chunk_name(self._rows // len(self._chunk)), chunk
        header = {
            "zarr_format": 2,
            "shape": [self._rows, *chunk.shape[1:]],
            "chunks": chunk.shape,
            "dtype": chunk.dtype.str,
            "compressor": _COMPRESSOR,
            "filters": None,
            "fill_value": np.zeros((), chunk.dtype).item(),
            "order": "C",
        }
        yield f"{self.name}/.zarray", to_json(header)

    def _conformed(self, rows: np.ndarray, label: str) -> np.ndarray:
        shape = self._chunk.shape[1:]
        if self._chunk.dtype == np.uint8 and rows.dtype.kind in "iuf" and pixels.image_shape(rows.shape[1:]) == shape:
            return conformed_frames(self.name, rows, label, self._white)
        if rows.shape[1:] != shape:
            raise DataError(f"{label} has rows of shape {rows.shape[1:]}. Match the first episode's, {shape}.")
        rounds_only = rows.dtype.kind == self._chunk.dtype.kind == "f"
        alike = (rows.dtype.kind == "U") == (self._chunk.dtype.kind == "U")
        if not (rounds_only or (alike and np.can_cast(rows.dtype, self._chunk.dtype))):
            raise DataError(f"{label} holds {rows.dtype}. Match the first episode's {self._chunk.dtype}.")
        return rows

    def _chunk_name(self, index: int) -> str:
        return f"{self.name}/{index}" + ".0" * (self._chunk.ndim - 1)


def _are_frames(name: str, rows: np.ndarray) -> bool:
    if rows.dtype.kind == "b" or rows.dtype == np.uint8:
        return rows.dtype == np.uint8
    if not pixels.named_as_image(name, rows.shape[1:]):
        return False
    # 16 bits are chosen for their range, even if the first episode happens to be dark.
    return rows.dtype != np.uint16 and pixels.levels_of([rows]).exact


def encode(content: bytes | np.ndarray) -> bytes:
    if isinstance(content, bytes):
        return content
    # The thorough level takes a third off drawn frames in seconds, but would spend hours on a camera's noise.
    quick = bytes(Zstd(QUICK_LEVEL).encode(content))
    return bytes(Zstd(THOROUGH_LEVEL).encode(content)) if content.nbytes > DRAWN_RATIO * len(quick) else quick


def to_json(value: Mapping[str, Any]) -> bytes:
    return json.dumps(value, indent=2, sort_keys=True, allow_nan=False).encode()
