"""One array of a zarr. Its header is vetted as plain JSON before the zarr library builds a codec from it."""

import asyncio
import math
import re
import threading
import warnings
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import ByteRequest, Store
from zarr.core.buffer import Buffer, BufferPrototype
from zarr.core.sync import sync
from zarr.storage import StorePath, WrapperStore

from diffusion_policy.datasets.messages import COPY_AGAIN
from diffusion_policy.datasets.plausible import require_memory
from diffusion_policy.datasets.zarr.chunks import is_own_header
from diffusion_policy.datasets.zarr.files import Files
from diffusion_policy.datasets.zarr.images import DECODERS, PictureCodec
from diffusion_policy.datasets.zarr.missing import Loss, absent_chunks, losses
from diffusion_policy.errors import DataError
from diffusion_policy.memory import raise_if_out_of_memory

_settling = threading.Lock()  # two threads in `_settle` would wait for each other

# A list of what is allowed, because any installed package can register a codec, and one of numcodecs' own unpickles.
SAFE_CODECS = frozenset(
    {"blosc", "bz2", "gzip", "lz4", "lzma", "zlib", "zstd"}
    | {"adler32", "crc32", "crc32c", "fletcher32", "jenkins_lookup3"}
    | {"astype", "bitround", "delta", "fixedscaleoffset", "packbits", "quantize", "shuffle"}
    | {"bytes", "sharding_indexed", "transpose", "vlen-utf8", "vlen-bytes"}
)


def read_header(files: Files, folder: str) -> dict[str, Any] | None:
    """The header of the array in `folder`, or None if that is not an array."""
    entries = files.entries(folder)
    if "zarr.json" in entries:
        header = files.json(f"{folder}zarr.json")
        return None if header.get("node_type") == "group" else header
    return files.json(f"{folder}.zarray") if ".zarray" in entries else None


class StoredArray:
    """The shape and type are known at once. Whatever prevents decoding is reported only if the array is read."""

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
        """The chunks that are absent, and cannot be taken to hold only the fill value."""
        absent = absent_chunks(self._files.walk(self._folder), self.shape, self._file_shape, self.label)
        if not absent.chunks or self.is_text:  # An absent text is an empty one.
            return []
        return losses(absent, self._values, self._open().fill_value, self._folder, is_own_header(self._header))

    def read(self, rows: slice | tuple[()] = ()) -> np.ndarray:
        """Some rows, or by default everything, as stored."""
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
            with _settling:
                sync(_settle())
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
            header["compressor"] = PictureCodec(name, math.prod(self._file_shape) * self.dtype.itemsize)
        if self._codecs[-1:] == ["blosc"] and "sharding_indexed" not in self._codecs:
            store = _WholeBloscChunks(store)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # advice on portability, meant for whoever wrote the file
                return zarr.Array.from_dict(StorePath(store, self._folder), header)
        except Exception as error:
            raise_if_out_of_memory(error, f"opening {self.label}")
            raise DataError(f"The header of {self.label} is damaged ({error!r}). {COPY_AGAIN}") from error


class _WholeBloscChunks(WrapperStore[Store]):
    """Blosc trusts the length in a chunk's header, so it would decode whatever follows a cut-off chunk in memory."""

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        chunk = await super().get(key, prototype, byte_range)
        if chunk is not None and len(chunk) < max(int.from_bytes(chunk[12:16].to_bytes(), "little"), 16):
            raise ValueError(f"{key} is shorter than its header says")
        return chunk


async def _settle() -> None:
    """When one chunk fails, zarr leaves the reads of the others running, and each would print a complaint at exit."""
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
    """In the order of encoding, those inside a shard included. Format 2 calls the name `id`."""
    for codec in filter(None, codecs):
        if isinstance(codec, str):
            yield codec
            continue
        inner = codec.get("configuration") or {}
        # The library would obey any one of these, so all of them are vetted.
        names = [name for name in (codec.get("name"), codec.get("id"), inner.get("id")) if name is not None]
        yield from (name.removeprefix("numcodecs.") for name in names or ["unnamed"])
        yield from _codec_names([*inner.get("codecs", []), *inner.get("index_codecs", [])])
