"""Telling a lost chunk from one that zarr left out because it holds only the fill value. Both are just absent."""

import itertools
import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from diffusion_policy.datasets.columns import pixels, roles
from diffusion_policy.datasets.messages import COPY_AGAIN, printable
from diffusion_policy.errors import DataError
from diffusion_policy.storage import PARTIAL_SUFFIX

logger = logging.getLogger(__name__)

MAX_MISSING_CHUNKS = 100_000
MOST_SEARCHED_VALUES = 2**25
OVERHANG = 0.25
"""Of a chunk's rows. About 3% of the stretches that cover a chunk reach less far beyond it, on both sides together."""
_CHUNK = re.compile(r"(?:c[./])?(\d+(?:[./]\d+)*)")
_RENAMED = re.compile(r"(?:c[./])?\.?(\d+)")
_NEVER_EMPTY = re.compile(r"episode_ends|action|state|pos|joint|eef")

Index = tuple[int, ...]
Read = Callable[[tuple[slice, ...]], np.ndarray]


@dataclass(frozen=True)
class Absent:
    """The chunks that an array lacks."""

    label: str
    shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]
    chunks: list[Index]
    renamed: dict[int, str]
    """Files that are no chunks but begin like one, by their first index."""


@dataclass(frozen=True)
class Loss:
    start: int
    stop: int
    cause: str
    """The rest of a sentence that begins with the array's name, and the remedy."""


def absent_chunks(names: Iterable[str], shape: tuple[int, ...], chunk_shape: tuple[int, ...], label: str) -> Absent:
    """`names` are those of the files in the array's folder."""
    present, renamed = set(), {}
    for name in names:
        if (match := _CHUNK.fullmatch(name)) and len(index := re.split("[./]", match[1])) == len(shape):
            present.add(tuple(map(int, index)))
        elif (match := _RENAMED.match(name)) and not name.endswith((PARTIAL_SUFFIX, ".DS_Store")):
            renamed[int(match[1])] = name
    grid = [-(-size // chunk) for size, chunk in zip(shape, chunk_shape, strict=True)]
    if (missing := math.prod(grid) - len(present)) > MAX_MISSING_CHUNKS:  # looking for each would take hours
        raise DataError(
            f"{label} lacks {missing:,} of the {math.prod(grid):,} chunk files that its header claims. {COPY_AGAIN}"
        )
    indices = itertools.product(*map(range, grid)) if shape and all(shape) else ()
    return Absent(label, shape, chunk_shape, [index for index in indices if index not in present], renamed)


def losses(absent: Absent, read: Read, fill_value: float | None, folder: str, all_written: bool) -> list[Loss]:
    """`folder` is the array's, and `all_written` says that its writer leaves no chunk out."""
    key, fill, rows = folder.rstrip("/").rpartition("data/")[2], fill_value or 0, absent.chunk_shape[0]
    found, omitted = [], 0
    all_written = all_written or (not _unobserved(key) and _stores_an_empty_chunk(absent, read, fill))
    for first, last, tile in _runs(absent.chunks):
        start, stop = first * rows, min((last + 1) * rows, absent.shape[0])
        name, count = ".".join(map(str, (first, *tile))), last - first + 1
        lost = f"has lost the chunk {name}{f' and the next {count - 1}' * (count > 1)}, of rows {start} to {stop - 1}"
        if renamed := [name for index, name in absent.renamed.items() if first <= index <= last]:
            cause = f"{lost}: a program seems to have renamed it '{renamed[0]}'. Give it its name back."
        elif all_written:
            cause = f"{lost}. {COPY_AGAIN}"
        elif not _may_be_empty(absent, read, fill, key, start, stop, tile):
            cause = (
                f"{lost}. {COPY_AGAIN} If those rows do hold only {fill:g}, unlike the rows around them, save it with "
                "zarr's write_empty_chunks."
            )
        else:
            omitted += count
            continue
        found.append(Loss(start, stop, cause))
    if omitted:
        text = f"{absent.label} lacks {omitted} chunk files where it seems to hold only {fill:g}, as zarr allows."
        logger.info("%s", printable(text))
    return sorted(found, key=lambda loss: loss.start)


def _runs(chunks: list[Index]) -> Iterator[tuple[int, int, Index]]:
    """Chunks that follow each other in time: the first and the last index along it, and those of the other axes."""
    tiles = defaultdict(list)
    for index, *tile in chunks:
        tiles[tuple(tile)].append(index)
    for place, indices in tiles.items():
        for run in np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1):
            yield int(run[0]), int(run[-1]), place


def _unobserved(key: str) -> bool:
    return not _NEVER_EMPTY.search(key) and bool(roles.bookkeeping([key]) or roles.labels([key]))


def _filled(rows: np.ndarray, fill: float) -> np.ndarray:
    """Whether each row holds only the fill value."""
    return (np.isnan(rows) if math.isnan(fill) else rows == fill).reshape(len(rows), math.prod(rows.shape[1:])).all(1)


def _stores_an_empty_chunk(absent: Absent, read: Read, fill: float) -> bool:
    """Its writer then leaves none out. Only vectors are searched: frames would take as long as training's own pass."""
    if len(absent.shape) > 2 or math.prod(absent.shape) > MOST_SEARCHED_VALUES:
        return False
    filled, rows = _filled(read((slice(None),)), fill), absent.chunk_shape[0]
    empty = np.flatnonzero(np.logical_and.reduceat(filled, range(0, len(filled), rows)))
    return bool(set(empty.tolist()) - {index for index, *_ in absent.chunks})


def _may_be_empty(absent: Absent, read: Read, fill: float, key: str, start: int, stop: int, tile: Index) -> bool:
    """A stretch of the fill value seldom begins and ends just where chunks do, so it goes on in the rows beside them.

    A row or two is no evidence: a robot that is driven by velocities rests for that long.
    """
    is_image = pixels.image_shape(absent.shape[1:])
    if _unobserved(key) and not is_image:
        return "timestamp" not in key or stop == 1  # Rewards and flags are mostly 0, and are not trained on.
    if stop - start == absent.shape[0]:
        has_others = len(absent.chunks) * math.prod(absent.chunk_shape) < math.prod(absent.shape)
        return has_others or not (is_image or _NEVER_EMPTY.search(key))
    across = [slice(index * size, (index + 1) * size) for index, size in zip(tile, absent.chunk_shape[1:], strict=True)]
    needed = math.ceil(OVERHANG * min(absent.chunk_shape[0], stop - start))
    before, after = (
        read((rows, *across)) for rows in (slice(max(start - needed, 0), start), slice(stop, stop + needed))
    )
    return before.dtype == bool or sum(_filled(rows, fill).cumprod().sum() for rows in (before[::-1], after)) >= needed
