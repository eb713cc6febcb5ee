"""A sensor's frames at the size that the network reads: decoded once into a cache, and streamed if they are many."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from diffusion_policy.datasets.decoding import Decoder, VideoFrames
from diffusion_policy.datasets.frame_cache import (
    CachedFrames,
    Resize,
    cached_frames,
    empty_rows,
    kept_size,
    repeated_rows,
)
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.models.layers.images import resize, resize_array, resize_depth
from diffusion_policy.runtime.clouds import thinned

BLOCK_ROWS = 100
SHRINKERS: dict[str, Resize] = {
    "image": resize_array,
    "depth": lambda frames, size: resize_depth(torch.from_numpy(frames), size).numpy(),
    "points": lambda clouds, size: thinned(clouds, size[0]),
}


class FrameFile:
    """The datasets' cached frames, concatenated. They are read, not memory-mapped, so only a batch is in memory.

    Images that the cache keeps at another size than `size` are resized as they are read.
    """

    def __init__(self, parts: Sequence[CachedFrames | VideoFrames], size: tuple[int, int]) -> None:
        self._parts, self._size = parts, size
        self._starts = np.array([0, *accumulate(part.shape[0] for part in parts)])
        self.shape = (int(self._starts[-1]), *size, *parts[0].shape[3:])
        self.ndim, self._dtype = len(self.shape), getattr(torch, parts[0].dtype.name)

    def __len__(self) -> int:
        return self.shape[0]

    def index_select(self, _axis: int, rows: Tensor) -> Tensor:
        pieces = []
        for part, own, places in self._by_part(rows):
            part.read(own, stored := np.empty((len(own), *part.shape[1:]), part.dtype))
            pieces.append((places, resize(torch.from_numpy(stored), self._size)))
        if len(pieces) == 1:
            return pieces[0][1].contiguous()
        frames = torch.empty((len(rows), *self.shape[1:]), dtype=self._dtype)
        for places, piece in pieces:
            frames[places] = piece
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
        for part, own, _ in self._by_part(rows):
            part.prefetch(own)

    def ready(self) -> np.ndarray:
        """bool (steps,): the rows that have been decoded. Reading a row that has not decodes it first."""
        return np.concatenate([part.ready() for part in self._parts])

    def repeats(self) -> list[int]:
        """The rows whose frame equals the one before. Call it once all are decoded."""
        starts = self._starts.tolist()
        return [start + row for start, part in zip(starts, self._parts, strict=False) for row in part.survey.repeats]

    def _by_part(self, rows: Tensor) -> Iterator[tuple[CachedFrames | VideoFrames, np.ndarray, np.ndarray]]:
        """Yield each dataset that holds some of `rows`, their row numbers within it, and their indices into `rows`."""
        numbers = rows.cpu().numpy()
        owners = np.searchsorted(self._starts, numbers, side="right") - 1
        for owner in np.unique(owners).tolist():
            places = np.flatnonzero(owners == owner)
            yield self._parts[owner], numbers[places] - self._starts[owner], places


@dataclass(frozen=True)
class LoadedFrames:
    frames: Tensor | FrameFile
    hash: str
    """A hash that changes with any frame, and is the same on every machine."""
    repeats: list[int] | None
    """The rows whose frame equals the one before. None while the frames are still being decoded."""
    empty: list[int]


def load_frames(
    source: EpisodeSource, key: str, size: tuple[int, int], *, in_memory: bool, decoder: Decoder | None = None
) -> LoadedFrames:
    """Load a sensor's frames at `size`. With a `decoder`, videos go on being decoded into the cache afterwards."""
    parts, column = source.parts, source.columns[key]
    shrink = SHRINKERS[column.kind]
    if in_memory and source.quick_to_read and all(part.columns[key].shape[:2] == size for part in parts):
        frames = source.read_all(key)
        pieces = np.split(frames, np.cumsum([part.steps for part in parts[:-1]], dtype=int))
        facts = " ".join(str(zlib.crc32(piece.data)) for piece in pieces), repeated_rows(frames), empty_rows(frames)
        for start in range(0, len(frames), BLOCK_ROWS) if column.kind == "points" else ():  # Sorts the points.
            frames[start : start + BLOCK_ROWS] = shrink(frames[start : start + BLOCK_ROWS], size)
        return LoadedFrames(torch.from_numpy(frames), *facts)
    cached: list[CachedFrames | VideoFrames] = []
    with nullcontext(decoder) if decoder else new_decoder() as videos:
        for part in parts:
            slow, beside = column.kind == "image" and not part.quick_to_read, [each.path for each in parts]
            kept = kept_size(part.columns[key].shape, size) if slow else size
            if slow and part.has_clips(key):
                cached.append(videos.add(part, key, kept, beside))
            else:
                cached.append(cached_frames(part, key, kept, shrink, beside))
        if not decoder:
            videos.finish()
    # Video decoders may round differently on another machine, so videos are identified by their files, not pixels.
    digest = " ".join(
        str(each.survey.checksum) if part.quick_to_read else each.signature
        for part, each in zip(parts, cached, strict=True)
    )
    file = FrameFile(cached, size)
    if not file.ready().all():
        return LoadedFrames(file, digest, None, [])
    starts = accumulate((part.steps for part in parts), initial=0)
    empty = [start + row for start, each in zip(starts, cached, strict=False) for row in each.survey.empty]
    return LoadedFrames(file.to(torch.device("cpu")) if in_memory else file, digest, file.repeats(), empty)


def new_decoder() -> Decoder:
    """A video decoder on as many cores as torch uses."""
    return Decoder(resize_array, torch.get_num_threads())
