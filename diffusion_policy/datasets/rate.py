"""The rate at which a dataset was really recorded. A recorder that cannot keep up still declares the rate asked for."""

import numpy as np

from diffusion_policy.datasets.columns import roles
from diffusion_policy.datasets.messages import some
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import DataError
from diffusion_policy.spec import USUAL_HZ

TOLERANCE = 1.1
"""A measured rate within this factor of another is the same rate, with an ordinary control loop's jitter."""
PLAUSIBLE = (1 / 12, 4.0)
"""The range of measured over declared rates that a recorder can cause. Beyond it, the clock has another unit."""
UNITS_PER_SECOND = np.array([1, 1e3, 1e6, 1e9])
PAUSE_STEPS = 10
"""A gap of more than this many usual steps is a pause in the recording, and says nothing about its rate."""
FEWEST_STEPS = 5
LONGEST_COUNTER_STRIDE = 4


def correct_rate(source: EpisodeSource) -> None:
    """Set `source.fps` to the rate that the timestamps show, unless the declared one agrees with them."""
    if source.attributes.keys() & {"env", "env_args"}:
        return  # A simulator's steps have a fixed length, however long they took to compute.
    declared = source.fps
    clocks = [rates for key in roles.clocks(source.columns) if (rates := _episode_rates(source, key)) is not None]
    if not clocks:
        return
    # Clocks disagree where one was computed from the declared rate, and a recorder only ever falls behind that.
    rates = min(clocks, key=_usual)
    measured = _usual(rates)
    rounded = round(measured, 0 if measured >= 10 else 1) or measured  # So that a recorder's datasets can be joined.
    if not declared:
        source.fps = rounded
    elif _differ(measured, declared):
        source.fps = rounded
        source.warn(
            f"The timestamps of {source.path} show {rounded:g} Hz, not the {declared:g} that it declares. It is read "
            f"as {rounded:g} Hz, so run the robot at that rate. If the timestamps are wrong, remove them."
        )
    if (odd := _differ(rates, measured)).any():
        source.warn(
            f"The timestamps of episodes {some(source.episode_numbers[odd].tolist())} of {source.path} show other "
            f"rates than the usual {measured:.3g} Hz, such as {rates[odd][0]:.3g} Hz, so the policy would learn them "
            "at another speed. Leave them out with --skip-episodes."
        )


def _episode_rates(source: EpisodeSource, key: str) -> np.ndarray | None:
    """(episodes,), in Hz, with NaN where an episode does not show one. None if the column is no usable clock."""
    if source.columns[key].kind != "vector" or source.columns[key].shape != (1,):
        return None
    try:
        periods = np.array([_period(each) for each in np.split(source.read_clock(key), source.episode_ends[:-1])])
    except DataError:  # Reading the column will say why, and the others can be read.
        return None
    if 2 * np.isfinite(periods).sum() < len(periods):
        return None
    per_unit, expected = _usual(1 / periods), source.fps or USUAL_HZ
    rates = UNITS_PER_SECOND[np.abs(np.log(UNITS_PER_SECOND * per_unit / expected)).argmin()] / periods
    if not PLAUSIBLE[0] <= _usual(rates) / expected <= PLAUSIBLE[1]:
        source.warn(
            f"{key!r} of {source.path} rises by {1 / per_unit:.3g} a step, which is near {expected:g} Hz in no usual "
            "unit, so it is ignored. Declare the right rate, and store timestamps in seconds."
        )
        return None
    return rates


def _usual(rates: np.ndarray) -> float:
    """The median episode's rate. Between two it is the slower, which is the safer to run a robot at."""
    return float(np.nanquantile(rates, 0.5, method="lower"))


def _period(stamps: np.ndarray) -> float:
    """The mean time between the steps of one episode, in the clock's own unit. NaN if `stamps` are no such clock."""
    gaps = np.diff(stamps)
    if len(stamps) < FEWEST_STEPS or not (np.isfinite(gaps) & (gaps > 0)).all():
        return np.nan
    usual = np.median(gaps)
    if usual <= LONGEST_COUNTER_STRIDE and (gaps == np.round(gaps)).all():  # They count steps or frames.
        return np.nan
    gaps = np.sort(gaps)[:-1]  # One hitch does not make a short episode a slow one.
    return float(gaps[gaps <= PAUSE_STEPS * usual].mean())


def _differ(one: np.ndarray | float, other: float) -> np.ndarray:
    return np.abs(np.log(one / other)) > np.log(TOLERANCE)
