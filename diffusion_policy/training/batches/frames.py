"""A sensor's frames at the size that the network reads: decoded once into a cache, and streamed if they are many."""

import bisect
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from diffusion_policy.datasets.frame_cache import CachedFrames, Resize, cached_frames, empty_rows, repeated_rows
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.layers.images import resize_array, resize_depth
from diffusion_policy.runtime.senses.clouds import thinned

BLOCK_ROWS = 100
SHRINKERS: dict[str, Resize] = {
    "image": resize_array,
    "depth": lambda frames, size: resize_depth(torch.from_numpy(frames), size).numpy(),
    "points": lambda clouds, size: thinned(clouds, size[0]),
}


class FrameFile:
    """The cached frames of each dataset, end to end. They are read, not mapped, so the process holds only the batch."""

    def __init__(self, parts: Sequence[CachedFrames]) -> None:
        self._parts, self._starts = parts, [0, *accumulate(part.shape[0] for part in parts)]
        self.shape = (self._starts[-1], *parts[0].shape[1:])
        self.ndim, self._dtype = len(self.shape), getattr(torch, parts[0].dtype.name)

    def __len__(self) -> int:
        return self.shape[0]

    def index_select(self, _axis: int, rows: Tensor) -> Tensor:
        frames = torch.empty((len(rows), *self.shape[1:]), dtype=self._dtype)
        for frame, (part, row) in zip(frames.numpy(), map(self._locate, rows.tolist()), strict=True):
            part.read(row, frame)
        return frames

    def to(self, device: torch.device) -> Tensor:
        """All frames on a device, copied a block at a time."""
        frames = torch.empty(self.shape, dtype=self._dtype, device=device)
        for start in range(0, len(self), BLOCK_ROWS):
            rows = torch.arange(start, min(start + BLOCK_ROWS, len(self)))
            frames[start : start + BLOCK_ROWS].copy_(self.index_select(0, rows))
        return frames

    def prefetch(self, rows: Tensor) -> None:
        """Have the system read these rows in the background, where it can."""
        for part, row in map(self._locate, rows.tolist()):
            part.prefetch(row)

    def _locate(self, row: int) -> tuple[CachedFrames, int]:
        place = bisect.bisect_right(self._starts, row) - 1
        return self._parts[place], row - self._starts[place]


@dataclass(frozen=True)
class Loaded:
    frames: Tensor | FrameFile
    mark: str
    """It changes with any frame, and is the same on every machine."""
    repeats: list[int]
    """The rows whose frame equals the one before."""
    empty: list[int]


def load_frames(source: EpisodeSource, key: str, size: tuple[int, int], *, in_memory: bool) -> Loaded:
    parts, column = source.parts, source.columns[key]
    shrink = SHRINKERS[column.kind]
    if in_memory and source.quick_to_read and all(part.columns[key].shape[:2] == size for part in parts):
        frames = source.read_all(key)
        pieces = np.split(frames, np.cumsum([part.steps for part in parts[:-1]], dtype=int))
        facts = " ".join(str(zlib.crc32(piece.data)) for piece in pieces), repeated_rows(frames), empty_rows(frames)
        for start in range(0, len(frames), BLOCK_ROWS) if column.kind == "points" else ():  # It also orders them.
            frames[start : start + BLOCK_ROWS] = shrink(frames[start : start + BLOCK_ROWS], size)
        return Loaded(torch.from_numpy(frames), *facts)
    cached = [cached_frames(part, key, size, shrink, [each.path for each in parts]) for part in parts]
    # Decoders may round differently on another machine, so what needs one is known by its files.
    marks = (
        str(each.survey.checksum) if part.quick_to_read else each.signature
        for part, each in zip(parts, cached, strict=True)
    )
    surveys = list(zip(accumulate((part.steps for part in parts), initial=0), cached, strict=False))
    return Loaded(
        FrameFile(cached).to(torch.device("cpu")) if in_memory else FrameFile(cached),
        " ".join(marks),
        [start + row for start, each in surveys for row in each.survey.repeats],
        [start + row for start, each in surveys for row in each.survey.empty],
    )
