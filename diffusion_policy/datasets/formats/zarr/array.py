"""One array of a zarr. Its header is vetted as plain JSON before the zarr library builds a codec from it.

A lost chunk and one that zarr omitted for holding only the fill value are both just absent. `losses` tells them apart.
"""

import asyncio
import itertools
import logging
import math
import re
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import zarr
from numcodecs.abc import Codec
from zarr.abc.store import ByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.core.sync import sync
from zarr.storage import StorePath, WrapperStore

from diffusion_policy.datasets.columns import bookkeeping_keys, image_shape, label_keys
from diffusion_policy.datasets.files import require_memory
from diffusion_policy.datasets.formats.zarr.files import Files
from diffusion_policy.datasets.video import decode_picture
from diffusion_policy.datasets.writer import is_own_header
from diffusion_policy.errors import COPY_AGAIN, DataError, printable, require
from diffusion_policy.memory import raise_if_out_of_memory
from diffusion_policy.storage import PARTIAL_SUFFIX

log = logging.getLogger(__name__)

DECODERS = {"imagecodecs_jpegxl": "jpegxl_decode", "imagecodecs_jpeg2k": "jpeg2k_decode", "imagecodecs_jpeg": None}
"""The imagecodecs function that decodes each picture codec. JPEG does not need imagecodecs."""

MAX_MISSING_CHUNKS = 100_000
MOST_SEARCHED_VALUES = 2**25
OVERHANG = 0.25
"""An absent chunk counts as empty, not lost, if the fill value continues into adjacent rows (both sides together) for
this fraction of the chunk's rows. About 3% of the true runs of the fill value that cover a chunk fail this test."""
_CHUNK = re.compile(r"(?:c[./])?(\d+(?:[./]\d+)*)")
_RENAMED = re.compile(r"(?:c[./])?\.?(\d+)")
_NEVER_EMPTY = re.compile(r"episode_ends|action|state|pos|joint|eef")

Index = tuple[int, ...]
Read = Callable[[tuple[slice, ...]], np.ndarray]

_awaiting_reads = threading.Lock()  # two threads in `_await_other_reads` would wait for each other

# A list of what is allowed, because any installed package can register a codec, and one of numcodecs' own unpickles.
SAFE_CODECS = frozenset(
    {"blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd"}
    | {"adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"}
    | {"astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"}
    | {"bytes", "sharding_indexed", "transpose", "vlen-utf8", "vlen-bytes"}
)


@dataclass(frozen=True)
class _AbsentChunks:
    """The chunks that an array lacks."""

    label: str
    shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]
    chunks: list[Index]
    renamed: dict[int, str]
    """The files that are not chunks but whose names begin like a chunk's, by their first index."""


@dataclass(frozen=True)
class Loss:
    """The rows, from `start` to `stop`, whose chunks are lost."""

    start: int
    stop: int
    cause: str
    """The cause and the remedy, worded to follow the array's name in a message."""


def read_header(files: Files, folder: str) -> dict[str, Any] | None:
    """The header of the array in `folder`, or None if that is not an array."""
    entries = files.entries(folder)
    if "zarr.json" in entries:
        header = files.json(f"{folder}zarr.json")
        return None if header.get("node_type") == "group" else header
    return files.json(f"{folder}.zarray") if ".zarray" in entries else None


class StoredArray:
    """A zarr array whose shape and type are known at once. Decoding problems are reported only if it is read."""

    def __init__(self, files: Files, folder: str, header: dict[str, Any]) -> None:
        self._files, self._folder, self._header = files, folder, header
        self.label = f"{folder.rstrip('/')} in {files.path}"
        try:
            self.shape = _sizes(header["shape"], least=0)
            if header["zarr_format"] == 2:
                self.dtype = _numeric_dtype(header["dtype"])
                self._file_shape = _sizes(header["chunks"], least=1)
                self._codecs = list(_codec_names([*(header.get("filters") or []), header.get("compressor")]))
            else:
                self.dtype = _numeric_dtype(header["data_type"])
                self._file_shape = _sizes(header["chunk_grid"]["configuration"]["chunk_shape"], least=1)
                self._codecs = list(_codec_names(header["codecs"]))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise DataError(f"The header of {self.label} is damaged ({error!r}). {COPY_AGAIN}") from error
        self.is_text = self.dtype is None and _is_text(header.get("dtype", header.get("data_type")), self._codecs)
        self._array: zarr.Array | None = None
        self._opening = threading.Lock()

    @property
    def chunk_rows(self) -> int:
        return self._open().chunks[0]

    @cached_property
    def losses(self) -> list[Loss]:
        """The row ranges of lost chunks: absent files that zarr cannot have omitted for holding only the fill value."""
        absent = _absent_chunks(self._files.walk(self._folder), self.shape, self._file_shape, self.label)
        if not absent.chunks or self.is_text:  # An absent text is an empty one.
            return []
        return _lost_chunks(absent, self._values, self._open().fill_value, self._folder, is_own_header(self._header))

    def read(self, rows: slice | tuple[()] = ()) -> np.ndarray:
        """Read the slice `rows`, or by default the whole array, in its stored dtype. Lost chunks raise a DataError."""
        array = self._open()
        start, stop, _ = (rows or slice(None)).indices(math.prod(self.shape[:1]))
        require_memory((stop - start) * math.prod(self.shape[1:]) * array.dtype.itemsize, self.label)
        for loss in self.losses:
            if max(start, loss.start) < min(stop, loss.stop):
                raise DataError(f"{self.label} {loss.cause}")
        return self._values(rows)

    def _values(self, where: slice | tuple[slice, ...]) -> np.ndarray:
        array = self._open()
        try:
            return np.asarray(array[where])
        except Exception as error:  # each codec fails with its own class
            with _awaiting_reads:
                sync(_await_other_reads())
            raise_if_out_of_memory(error, f"reading {self.label}")
            self._files.refuse_lfs_pointers(self._folder + name for name in self._files.walk(self._folder))
            raise DataError(f"A chunk of {self.label} is truncated or corrupt ({error}). {COPY_AGAIN}") from error

    def _open(self) -> zarr.Array:
        with self._opening:
            if self._array is None:
                self._refuse_unsafe()
                array = self._build()
                chunk_values = math.prod(array.chunks)
                require_memory(chunk_values * array.dtype.itemsize, f"One chunk of {self.label}")
                self._array = array
            return self._array

    def _refuse_unsafe(self) -> None:
        if "pickle" in self._codecs:
            raise DataError(f"{self.label} is pickled, and unpickling can run code. Save it as an array of numbers.")
        if self.dtype is None and not self.is_text:
            raise DataError(f"{self.label} holds objects, which are never decoded. Save it as numbers or as text.")
        codecs = self._codecs[:-1] if self._picture_codec() else self._codecs
        if unknown := [name for name in codecs if name not in SAFE_CODECS]:
            raise DataError(
                f"{self.label} uses the unknown codec '{unknown[0]}'. Save it again with blosc, zstd or gzip."
            )

    def _picture_codec(self) -> str | None:
        compressor = self._header.get("compressor") if self._header["zarr_format"] == 2 else None
        name = compressor.get("id") if isinstance(compressor, dict) else None
        return name if name in DECODERS and self._codecs[-1] == name else None

    def _build(self) -> zarr.Array:
        store, header = self._files.store, dict(self._header)
        if (name := self._picture_codec()) and self.dtype is not None:
            header["compressor"] = _PictureCodec(name, math.prod(self._file_shape) * self.dtype.itemsize)
        if self._codecs[-1:] == ["blosc"] and "sharding_indexed" not in self._codecs:
            store = _WholeBloscChunks(store)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # advice on portability, meant for whoever wrote the file
                return zarr.Array.from_dict(StorePath(store, self._folder), header)
        except Exception as error:
            raise_if_out_of_memory(error, f"opening {self.label}")
            raise DataError(f"The header of {self.label} is damaged ({error!r}). {COPY_AGAIN}") from error


class _PictureCodec(Codec):
    """Decodes chunks that are compressed as pictures, as in UMI's datasets and our trials.

    The zarr codecs of imagecodecs are not registered, since a header could then choose any of their many decoders. The
    header's other settings concern encoding, and are ignored.
    """

    codec_id = "picture"

    def __init__(self, name: str, chunk_bytes: int) -> None:
        self._decode = (function := DECODERS[name]) and getattr(require("imagecodecs", "umi"), function)
        self._chunk_bytes = chunk_bytes

    def encode(self, buf: Any) -> bytes:
        raise TypeError("Datasets are opened read-only.")

    def decode(self, buf: Any, out: Any = None) -> np.ndarray:
        if not self._decode:
            return decode_picture(bytes(buf), "the zarr")
        # Given a buffer, the decoder refuses a picture that claims to be larger than its chunk.
        return np.ascontiguousarray(self._decode(bytes(buf), out=bytearray(self._chunk_bytes)))


class _WholeBloscChunks(WrapperStore[Store]):
    """Refuses truncated chunks. Blosc trusts the length in a chunk's header, and would read past its end in memory."""

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        chunk = await super().get(key, prototype, byte_range)
        if chunk is not None and len(chunk) < max(int.from_bytes(chunk[12:16].to_bytes(), "little"), 16):
            raise ValueError(f"{key} is shorter than its header says")
        return chunk


async def _await_other_reads() -> None:
    """Wait for the reads that zarr leaves running when one chunk fails. Each would print a complaint at exit."""
    while others := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(others)


def _sizes(values: list[int], least: int) -> tuple[int, ...]:
    if not all(isinstance(value, int) and value >= least for value in values):
        raise ValueError(f"impossible shape {values}")
    return tuple(values)


def _numeric_dtype(name: object) -> np.dtype | None:
    try:
        dtype = np.dtype(name) if isinstance(name, str) else np.dtype(object)
    except TypeError:
        return None
    return dtype if dtype.kind in "biuf" else None


def _is_text(dtype: object, codecs: list[str]) -> bool:
    name = str(dtype.get("name") if isinstance(dtype, dict) else dtype)
    if name == "|O":
        return codecs[:1] in (["vlen-utf8"], ["vlen-bytes"])
    return bool(
        re.fullmatch(r"[<>|][US]\d+|string|fixed_length_utf32|null_terminated_bytes|variable_length_bytes", name)
    )


def _codec_names(codecs: list[Any]) -> Iterator[str]:
    """Yield the codecs' names in the order of encoding, including those in a shard. Format 2 calls the name `id`."""
    for codec in filter(None, codecs):
        if isinstance(codec, str):
            yield codec
            continue
        inner = codec.get("configuration") or {}
        # The library would obey any one of these, so all of them are vetted.
        names = [name for name in (codec.get("name"), codec.get("id"), inner.get("id")) if name is not None]
        yield from (name.removeprefix("numcodecs.") for name in names or ["unnamed"])
        yield from _codec_names([*inner.get("codecs", []), *inner.get("index_codecs", [])])


def _absent_chunks(
    names: Iterable[str], shape: tuple[int, ...], chunk_shape: tuple[int, ...], label: str
) -> _AbsentChunks:
    """Find the chunks that are missing from `names`, the files in the array's folder."""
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
    return _AbsentChunks(label, shape, chunk_shape, [index for index in indices if index not in present], renamed)


def _lost_chunks(
    absent: _AbsentChunks, read: Read, fill_value: float | None, folder: str, all_written: bool
) -> list[Loss]:
    """Decide which absent chunks are lost rather than empty. `all_written` means the writer stores empty chunks too."""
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
        log.info("%s", printable(text))
    return sorted(found, key=lambda loss: loss.start)


def _runs(chunks: list[Index]) -> Iterator[tuple[int, int, Index]]:
    """Yield each run of chunks that are consecutive in time: its first and last time index, and its other indices."""
    tiles = defaultdict(list)
    for index, *tile in chunks:
        tiles[tuple(tile)].append(index)
    for place, indices in tiles.items():
        for run in np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1):
            yield int(run[0]), int(run[-1]), place


def _unobserved(key: str) -> bool:
    return not _NEVER_EMPTY.search(key) and bool(bookkeeping_keys([key]) or label_keys([key]))


def _filled(rows: np.ndarray, fill: float) -> np.ndarray:
    """Whether each row holds only the fill value."""
    return (np.isnan(rows) if math.isnan(fill) else rows == fill).reshape(len(rows), math.prod(rows.shape[1:])).all(1)


def _stores_an_empty_chunk(absent: _AbsentChunks, read: Read, fill: float) -> bool:
    """Whether a stored chunk holds only the fill value, which shows that the writer omits none.

    Only vectors are searched: frames would take as long as training's own pass.
    """
    if len(absent.shape) > 2 or math.prod(absent.shape) > MOST_SEARCHED_VALUES:
        return False
    filled, rows = _filled(read((slice(None),)), fill), absent.chunk_shape[0]
    empty = np.flatnonzero(np.logical_and.reduceat(filled, range(0, len(filled), rows)))
    return bool(set(empty.tolist()) - {index for index, *_ in absent.chunks})


def _may_be_empty(absent: _AbsentChunks, read: Read, fill: float, key: str, start: int, stop: int, tile: Index) -> bool:
    """Whether the absent rows from `start` to `stop` may really hold only the fill value.

    A run of that value seldom begins and ends just where chunks do, so it should continue in the rows beside them. A
    row or two is no evidence: a robot that is driven by velocities rests for that long.
    """
    is_image = image_shape(absent.shape[1:])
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
