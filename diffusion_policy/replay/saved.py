"""A buffer's state as plain arrays, and those as a file."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from diffusion_policy.errors import CheckpointError
from diffusion_policy.storage import atomic_file

FORMAT_VERSION = 1
HEADER, PRIORITIES, ITEMS = "header", "priorities", "items/"
_READ_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)


def damaged(source: object, cause: object) -> CheckpointError:
    return CheckpointError(
        f"{source} is damaged, or is not a replay buffer ({cause}). Copy it again from where it was made."
    )


def encode_header(fields: dict[str, Any]) -> np.ndarray:
    """JSON as bytes, which any container of arrays can hold."""
    return np.frombuffer(json.dumps({"format_version": FORMAT_VERSION, **fields}).encode(), np.uint8).copy()


def decode_header(state: Mapping[str, np.ndarray], source: object) -> dict[str, Any]:
    try:
        header = json.loads(np.asarray(state[HEADER]).tobytes())
        newer = header["format_version"] > FORMAT_VERSION
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(source, "it has no readable header") from error
    if newer:
        raise CheckpointError(
            f"{source} has format {header['format_version']}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade it."
        )
    return header


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    with atomic_file(path) as partial, zipfile.ZipFile(partial, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    if not path.is_file():
        raise CheckpointError(f"There is no file {path}. Pass the path that the buffer was saved to.")
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            # Checksums first: a damaged shape could ask for any amount of memory, or stop a read short of the check.
            if wrong := archive.testzip():
                raise zipfile.BadZipFile(f"{wrong!r} fails its checksum")
            for name in archive.namelist():
                with archive.open(name) as member:
                    arrays[name.removesuffix(".npy")] = np.lib.format.read_array(member, allow_pickle=False)
    except _READ_ERRORS as error:
        raise damaged(path, error) from error
    return arrays
