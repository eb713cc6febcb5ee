"""How functions are compiled, and how their machine code is kept on disk."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba

from pusht_sim import geometry

Function = TypeVar("Function", bound=Callable[..., Any])

# Callers allocate every array, so reference counting (`_nrt`) would only add atomic operations to the inner loops.
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}

_SOURCES = [*sorted(Path(__file__).parent.glob("*.py")), Path(geometry.__file__)]
_FINGERPRINT = zlib.crc32(b"".join(path.read_bytes() for path in _SOURCES if path.is_file()))


def inlined(function: Function) -> Function:
    """Compile a function that only other compiled functions call."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)


def fused(function: Function) -> Function:
    """Compile like `inlined`, but let a product and a sum round once, which shortens chains of dependent arithmetic."""
    return numba.njit(no_cpython_wrapper=True, forceinline=True, fastmath={"contract"}, **_OPTIONS)(function)


def summing(function: Function) -> Function:
    """Compile like `fused`, but let terms be added in any fixed order, so that a sum can use vector instructions."""
    return numba.njit(no_cpython_wrapper=True, fastmath={"contract", "reassoc"}, **_OPTIONS)(function)


def kernel(function: Function) -> Function:
    """Compile, on first use, a function that Python calls. It runs without the GIL."""
    # numba notices edits to a kernel's own file, but not to the functions and constants that it takes from others.
    # The name decides the cache file, so this retires stale code.
    function.__qualname__ += f"_{_FINGERPRINT:08x}"
    try:
        return numba.njit(cache=True, nogil=True, **_OPTIONS)(function)
    except RuntimeError:  # Neither the package's folder nor the user's cache folder can be written.
        return numba.njit(nogil=True, **_OPTIONS)(function)


@inlined
def clamp(value: float, low: float, high: float) -> float:
    value = value if value > low else low
    return value if value < high else high
