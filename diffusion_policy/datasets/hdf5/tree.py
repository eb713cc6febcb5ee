"""Walking an HDF5 file without ever leaving it: links and storage can name any other file on the machine."""

import math
from collections.abc import Iterator
from typing import Any

from diffusion_policy.datasets.messages import COPY_AGAIN
from diffusion_policy.datasets.plausible import MAX_STEPS, require_memory, require_plausible_row
from diffusion_policy.errors import DataError
from diffusion_policy.extras import require

MAX_KEY_PARTS = 4
MAX_ENTRIES = 1000
MAX_LINK_HOPS = 8
MAX_COMPRESSION = 10_000
SMALL_BYTES = 64 * 2**20


def child(group: Any, name: str, hops: int = 0) -> Any:
    """The group or dataset `name` directly in `group`, or None."""
    h5py = require("h5py", "hdf5")
    link = group.get(name, getlink=True) if isinstance(group, h5py.Group) else None
    if isinstance(link, h5py.SoftLink):  # One part at a time, as the library would follow an external link on the way.
        found = group.file if link.path.startswith("/") else group
        for part in filter(None, link.path.split("/")):
            found = child(found, part, hops + 1) if hops < MAX_LINK_HOPS else None
        return found
    if link is None:
        return None
    found = group[name] if isinstance(link, h5py.HardLink) else None
    if found is None or (isinstance(found, h5py.Dataset) and (found.is_virtual or found.external)):
        raise DataError(
            f"{group.name.rstrip('/')}/{name} in {group.file.filename} refers to another file, which is never "
            "followed. Copy the values into this file."
        )
    return found


def is_group(entry: Any) -> bool:
    return isinstance(entry, require("h5py", "hdf5").Group)


def datasets(group: Any, ignored: frozenset[str]) -> Iterator[tuple[str, Any]]:
    """Every dataset with at least one axis under `group`, with a key such as `obs/policy/joints`."""
    pending = [(name, group) for name in group if name not in ignored]
    for key, parent in pending:
        if len(pending) > MAX_ENTRIES:  # Groups can contain each other.
            raise DataError(f"{group.name} in {group.file.filename} has over {MAX_ENTRIES} entries. Remove the unused.")
        entry = child(parent, key.rpartition("/")[2])
        if is_group(entry):
            pending += [(f"{key}/{name}", entry) for name in entry if key.count("/") + 1 < MAX_KEY_PARTS]
        elif getattr(entry, "shape", None):
            yield key, plausible(entry)


def is_written(dataset: Any) -> bool:
    """Recorders make their datasets first and fill them later. What they never reached would read as zeros."""
    if dataset.chunks is None:
        return not dataset.size or dataset.id.get_storage_size() > 0
    grid = (-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True))
    return bool(dataset.id.get_num_chunks() >= math.prod(grid))


def plausible(dataset: Any) -> Any:
    """Values that were never written take no room, so a tiny file can claim terabytes of zeros."""
    size_bytes = math.prod(dataset.shape) * dataset.dtype.itemsize
    if size_bytes > SMALL_BYTES:
        label = f"{dataset.name} in {dataset.file.filename}"
        require_plausible_row(dataset.shape[1:], label)
        if dataset.shape[0] > MAX_STEPS or size_bytes > MAX_COMPRESSION * dataset.id.get_storage_size():
            raise DataError(f"{label} claims shape {dataset.shape}, far more than it holds. {COPY_AGAIN}")
        require_memory(math.prod(dataset.chunks or ()) * dataset.dtype.itemsize, f"One chunk of {label}")
    return dataset
