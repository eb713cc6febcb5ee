"""Main memory: how much there is, reusing what is freed, and recognising any library's out-of-memory error."""

import ctypes
import errno
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from diffusion_policy.errors import OutOfMemoryError

CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGEST_REUSED_BYTES, KEPT_BYTES = 32 * 2**20, 256 * 2**20
REMEDY = (
    "Close other programs, or use less: fewer --episodes or, in training, a lower --batch-size, --image-size or "
    "--frames-in-memory-gb."
)
_EXHAUSTED = re.compile(
    r"out of memory|(not enough|insufficient) memory|(can't|cannot|unable to) allocate|memory allocation failed"
    r"|bad_alloc|can't start new thread|failed to map segment",
    re.IGNORECASE,
)


def memory_bytes() -> int:
    """The machine's memory, or its container's; 1 TiB where the system does not tell."""
    if sys.platform == "win32":
        return 2**40
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for file in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # There is no container, or its limit is "max".
            limits.append(int(file.read_text()))
    return min(limits)


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Make glibc keep freed memory for reuse, until the `with` block ends.

    By default it returns each large tensor to the system, so that every update faults the same pages in again.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, LARGEST_REUSED_BYTES)
    libc.mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
    try:
        yield
    finally:
        libc.mallopt(M_TRIM_THRESHOLD, 2 * LARGEST_REUSED_BYTES)  # The most that glibc chooses by itself.
        libc.malloc_trim(0)


def raise_if_out_of_memory(error: BaseException, doing: str) -> None:
    """Raise `OutOfMemoryError` if `error` or one of its causes means that memory ran out.

    Call it before reporting a file as damaged. Torch, HDF5 and the codecs each word this failure differently.
    """
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OutOfMemoryError):
            raise cause
        known_type = isinstance(cause, MemoryError) or getattr(cause, "errno", 0) == errno.ENOMEM
        if known_type or _EXHAUSTED.search(str(cause)):
            raise OutOfMemoryError(f"The memory ran out while {doing}. {REMEDY}") from error
        cause = cause.__cause__
