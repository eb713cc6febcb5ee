"""Checks of what a file of any format claims about its size and rate, made before its rows are read."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from diffusion_policy.datasets.messages import COPY_AGAIN
from diffusion_policy.errors import DataError
from diffusion_policy.memory import memory_bytes

MAX_STEPS = 100_000_000
MAX_ROW_VALUES = 2**27


def valid_fps(value: Any) -> float | None:
    """`value` if it can be a number of steps a second."""
    number = isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)
    return float(value) if number and 0 < value < 1e6 else None


def checked_episode_ends(ends: np.ndarray, path: Path) -> np.ndarray:
    """`ends` as int64 (episodes,), or a DataError that says what is wrong with them."""
    if ends.size == 0:
        raise DataError(f"{path} is empty: it holds no episodes. Record some, or pass another dataset.")
    if ends.ndim != 1:
        fault = f"have shape {ends.shape}, not one axis"
    elif ends.dtype.kind not in "iuf" or not np.isfinite(ends).all() or (ends != np.floor(ends)).any():
        fault = "are not all whole numbers"
    elif ends.min() < 0:
        fault = f"include the negative number {ends.min()}"
    elif int(ends.max()) > MAX_STEPS:
        fault = f"claim {int(ends.max()):,} steps, past the limit of {MAX_STEPS:,}"
    elif (lengths := np.diff(ends.astype(np.int64), prepend=0)).min() <= 0:
        episode = int((lengths <= 0).argmax())
        fault = f"are not increasing: episode {episode} would have {lengths[episode]} steps"
    else:
        return ends.astype(np.int64)
    raise DataError(
        f"The episode_ends of {path} {fault}. Store the running total of the episode lengths, such as [120, 250, 365]."
    )


def require_plausible_row(shape: tuple[int, ...], what: str) -> None:
    if math.prod(shape) > MAX_ROW_VALUES:
        raise DataError(
            f"{what} claims shape {shape}, past the limit of {MAX_ROW_VALUES:,} values a step. {COPY_AGAIN}"
        )


def require_memory(size_bytes: int, what: str) -> None:
    if size_bytes > (limit := memory_bytes()):
        raise DataError(
            f"{what} would take {size_bytes // 10**6:,} MB, more than this machine's {limit // 10**6:,} MB of memory. "
            "If that size is right, use fewer episodes, smaller images or smaller chunks; if not, the file is damaged."
        )
