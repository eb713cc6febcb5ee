"""Compiling with numba."""

from collections.abc import Callable
from typing import Any

import numba


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Cached on disk where that is possible. The cache watches one file, so call only functions of the same file."""
    try:
        return numba.njit(cache=True, error_model="numpy")(function)
    except RuntimeError:  # No folder that numba knows of can be written.
        return numba.njit(error_model="numpy")(function)
