"""Checking the sizes, episode boundaries and frame rate that a dataset's files declare, in any format."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from diffusion_policy.datasets.columns import clock_keys
from diffusion_policy.errors import COPY_AGAIN, DataError, some
from diffusion_policy.memory import memory_bytes
from diffusion_policy.spec import DEFAULT_HZ

if TYPE_CHECKING:
    from diffusion_policy.datasets.source import EpisodeSource

MAX_STEPS = 100_000_000
MAX_ROW_VALUES = 2**27

TOLERANCE = 1.1
"""Two rates within this factor of each other count as equal, given an ordinary control loop's jitter."""
PLAUSIBLE = (1 / 12, 4.0)
"""The plausible range of measured rate / declared rate. Outside it, the timestamps' unit is taken to be unknown."""
UNITS_PER_SECOND = np.array([1, 1e3, 1e6, 1e9])
PAUSE_STEPS = 10
"""A gap of more than this many usual steps is a pause in the recording, and says nothing about its rate."""
FEWEST_STEPS = 5
LONGEST_COUNTER_STRIDE = 4


def valid_fps(value: Any) -> float | None:
    """`value` as a float if it is a plausible number of steps a second, and otherwise None."""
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


def correct_rate(source: "EpisodeSource") -> None:
    """Set `source.fps` to the rate that the timestamps show, unless the declared rate agrees with them.

    A recorder that cannot keep up still declares the rate that it was asked for.
    """
    if source.attributes.keys() & {"env", "env_args"}:
        return  # A simulator's steps have a fixed length, however long they took to compute.
    declared = source.fps
    clocks = [rates for key in clock_keys(source.columns) if (rates := _episode_rates(source, key)) is not None]
    if not clocks:
        return
    # Clocks disagree where one was computed from the declared rate, and a recorder only ever falls behind that.
    rates = min(clocks, key=_median_rate)
    measured = _median_rate(rates)
    rounded = round(measured, 0 if measured >= 10 else 1) or measured  # So that a recorder's datasets can be joined.
    if not declared:
        source.fps = rounded
    elif _differ(measured, declared):
        source.fps = rounded
        source.warn(
            f"The timestamps of {source.path} show {rounded:g} Hz, not the {declared:g} that it declares. It is read "
            f"as {rounded:g} Hz, so run the robot at that rate. If the timestamps are wrong, remove them."
        )
    if (outliers := _differ(rates, measured)).any():
        source.warn(
            f"The timestamps of episodes {some(source.episode_numbers[outliers].tolist())} of {source.path} show other "
            f"rates than the usual {measured:.3g} Hz, such as {rates[outliers][0]:.3g} Hz, so the policy would learn "
            "them at another speed. Leave them out with --skip-episodes."
        )


def _episode_rates(source: "EpisodeSource", key: str) -> np.ndarray | None:
    """Each episode's rate in Hz, (episodes,), or NaN where it shows none. None if `key` is not a usable clock."""
    if source.columns[key].kind != "vector" or source.columns[key].shape != (1,):
        return None
    try:
        periods = np.array([_period(each) for each in np.split(source.read_clock(key), source.episode_ends[:-1])])
    except DataError:  # Reading this column reports the error, and other columns stay usable.
        return None
    if 2 * np.isfinite(periods).sum() < len(periods):
        return None
    per_unit, expected = _median_rate(1 / periods), source.fps or DEFAULT_HZ
    rates = UNITS_PER_SECOND[np.abs(np.log(UNITS_PER_SECOND * per_unit / expected)).argmin()] / periods
    if not PLAUSIBLE[0] <= _median_rate(rates) / expected <= PLAUSIBLE[1]:
        source.warn(
            f"{key!r} of {source.path} rises by {1 / per_unit:.3g} a step, which is near {expected:g} Hz in no usual "
            "unit, so it is ignored. Declare the right rate, and store timestamps in seconds."
        )
        return None
    return rates


def _median_rate(rates: np.ndarray) -> float:
    """The median of `rates`. A tie goes to the slower rate, which is the safer one to run a robot at."""
    return float(np.nanquantile(rates, 0.5, method="lower"))


def _period(stamps: np.ndarray) -> float:
    """The mean time between one episode's steps, in the timestamps' unit. NaN if too few, not rising, or a counter."""
    gaps = np.diff(stamps)
    if len(stamps) < FEWEST_STEPS or not (np.isfinite(gaps) & (gaps > 0)).all():
        return np.nan
    median = np.median(gaps)
    if median <= LONGEST_COUNTER_STRIDE and (gaps == np.round(gaps)).all():  # The column counts steps or frames.
        return np.nan
    gaps = np.sort(gaps)[:-1]  # One hitch does not make a short episode a slow one.
    return float(gaps[gaps <= PAUSE_STEPS * median].mean())


def _differ(one: np.ndarray | float, other: float) -> np.ndarray:
    return np.abs(np.log(one / other)) > np.log(TOLERANCE)
