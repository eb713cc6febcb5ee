"""Downloading a zipped zarr dataset into the cache once, and verifying it by the content of its arrays."""

import hashlib
import logging
import os
import sys
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

import pooch

from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import DataError
from diffusion_policy.storage import CACHE_VARIABLE, cache_folder, move_into_place, scratch_path

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 30
CHUNK_BYTES = 2**16


def fetch_zarr(url: str, name: str, verify: Callable[[EpisodeSource], None], cache: Path | None = None) -> Path:
    """The file `name` in the cache, downloaded from `url` unless it is there already.

    `verify` raises a DataError if the arrays are not the expected ones. Only a verified download is kept.
    """
    folder = cache.expanduser() if cache else cache_folder()
    path = folder / name
    try:
        if path.exists():
            return path
        folder.mkdir(parents=True, exist_ok=True)
        with scratch_path(path) as partial:
            log.info("Downloading %s from %s into %s. This happens once.", name, url, folder)
            _download(url, partial)
            _verify(url, partial, verify)
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            if not path.exists():  # Another command may have fetched it meanwhile, and be reading it.
                move_into_place(partial, path)
    except OSError as error:
        raise DataError(
            f"Cannot write to the cache {folder}: {error.strerror or error}. "
            f"Set {CACHE_VARIABLE} to another folder, or download {url} by hand and pass --data PATH."
        ) from error
    return path


def digest(source: EpisodeSource, keys: Iterable[str]) -> str:
    """SHA-256 of the episode ends and then each column as read: the same for any format, chunking or image range."""
    checksum = hashlib.sha256(source.episode_ends.astype("<i8").tobytes())
    for key in keys:
        for start, stop in source.blocks(key):
            rows = source.read(key, start, stop)
            checksum.update(rows.astype(rows.dtype.newbyteorder("<"), copy=False).tobytes())
    return checksum.hexdigest()


def _download(url: str, path: Path) -> None:
    downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), chunk_size=CHUNK_BYTES, timeout=TIMEOUT_SECONDS)
    try:
        downloader(url, path, None)
    except OSError as error:
        if not hasattr(error, "response"):  # the errors of requests are OSErrors too; any other is the disk's
            raise
        if error.response is not None:
            cause = f"the server answered {error.response.status_code} {error.response.reason}"
        elif path.stat().st_size or type(error).__name__ == "ChunkedEncodingError":
            cause = "the download was cut off"
        else:
            cause = f"the connection failed ({type(error).__name__})"
        raise _failure(url, cause) from error


def _verify(url: str, path: Path, verify: Callable[[EpisodeSource], None]) -> None:
    if not zipfile.is_zipfile(path):
        with path.open("rb") as file:
            cut_off = file.read(2) == b"PK"
        cause = "the download was cut off" if cut_off else "the reply is not a zip (perhaps a login or error page)"
        raise _failure(url, cause)
    try:
        with open_source(path) as source:
            verify(source)
    except ValueError as error:
        detail = str(error).replace(str(path), path.name).rstrip(".")
        raise _failure(url, f"the file failed verification ({detail})") from error


def _failure(url: str, cause: str) -> DataError:
    return DataError(f"Cannot fetch {url}: {cause}. Try again, or download it by hand and pass --data PATH.")
