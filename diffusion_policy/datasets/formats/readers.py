"""Choosing the reader for a path."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path

import numpy as np

from diffusion_policy.datasets import columns as roles
from diffusion_policy.datasets.formats.hdf5 import is_hdf5
from diffusion_policy.datasets.formats.hdf5_layouts import (
    AlohaSource,
    ManiSkillSource,
    RobomimicSource,
    is_aloha,
    is_maniskill,
)
from diffusion_policy.datasets.formats.lerobot.source import LeRobotSource, is_lerobot
from diffusion_policy.datasets.formats.zarr.trials import Successes, TrialSource, holds_trials
from diffusion_policy.datasets.formats.zarr.videos import ZarrWithUmiAction
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.subset import Episodes, Subset, chosen_episodes
from diffusion_policy.errors import DataError, some
from diffusion_policy.spec import USUAL_HZ

# MERGED Formats that are recognised and not read. Only their owner can say which of their streams is the action.


MOST_FILES = 1000
"""At most this many files are looked at, in a folder and the two levels below it."""
_BAGS = {b"#ROSBAG V": "a ROS 1 bag", b"\x89MCAP0\r\n": "an MCAP recording, as of ROS 2"}
_SQLITE = b"SQLite format 3\0"
_RLDS = "an RLDS or TensorFlow dataset"
_FROM_RLDS = (
    "Open it with tensorflow_datasets.builder_from_directory, and pass each step's observations and action to "
    "diffusion_policy.EpisodeWriter. Many Open X-Embodiment datasets are also on the Hugging Face Hub in LeRobot's "
    "format, which needs no converting."
)
_FROM_BAGS = (
    "Read it with the rosbags package (pip install rosbags). At a fixed rate, pass the latest message of each camera, "
    "of the joint states and of the commands to diffusion_policy.EpisodeWriter, one episode a demonstration."
)


def refuse_unread_format(path: Path) -> None:
    """Raise if `path` is, or holds, a recording in one of these formats."""
    for file in islice(_files(path), MOST_FILES):
        if kind := _kind_of(file):
            subject = f"{path} is {kind}" if file == path else f"{path} holds {kind} ({file.relative_to(path)})"
            remedy = _FROM_RLDS if kind == _RLDS else _FROM_BAGS
            raise DataError(
                f'{subject}, which has to be converted first. {remedy} docs/data.md has a script, under "RLDS and '
                'ROS bags".'
            )


def _files(path: Path) -> Iterator[Path]:
    yield path
    for pattern in ("*", "*/*", "*/*/*") if path.is_dir() else ():
        yield from path.glob(pattern)


def _kind_of(file: Path) -> str | None:
    with suppress(OSError):
        if not file.is_file():
            return None
        if ".tfrecord" in file.name or (file.name == "features.json" and file.with_name("dataset_info.json").exists()):
            return _RLDS
        with file.open("rb") as opened:
            head = opened.read(256)
        listing = file.name == "metadata.yaml" and b"rosbag2_bagfile_information" in head
        if listing or (file.suffix == ".db3" and head.startswith(_SQLITE)):
            return "a ROS 2 bag"
        return next((kind for magic, kind in _BAGS.items() if head.startswith(magic)), None)
    return None


# MERGED The rate at which a dataset was really recorded. A recorder that cannot keep up still declares the rate asked for.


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


READERS = (
    (is_lerobot, LeRobotSource),
    (is_aloha, AlohaSource),
    (is_maniskill, ManiSkillSource),
    (is_hdf5, RobomimicSource),
)
"""The first that recognises a path reads it. Any other path is taken for a zarr."""


def open_source(
    path: str | os.PathLike[str], *, episodes: Episodes = None, skip_episodes: Episodes = None
) -> EpisodeSource:
    """Open a dataset for reading. Close it afterwards, or use it in a `with` block.

    Of a set of trials, only the successful ones are a dataset. `TrialSource` reads them all.
    """
    path = Path(path).expanduser()
    try:
        with ExitStack() as on_failure:
            reader = next((reader for recognises, reader in READERS if recognises(path)), ZarrWithUmiAction)
            try:
                source: EpisodeSource = on_failure.enter_context(reader(path))
            except DataError:
                if reader is ZarrWithUmiAction:  # Only now, since a zarr may lie beside the bag that it was made from.
                    refuse_unread_format(path)
                raise
            if holds_trials(source):
                source.close()
                recorded = on_failure.enter_context(TrialSource(path))
                source = Successes(_without_gaps(recorded), recorded.trials)
            else:
                correct_rate(source)
                source = _without_gaps(source)
            (source,) = chosen_episodes([source], episodes, skip_episodes)
            on_failure.pop_all()
            return source
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error}. Check the path and its permissions.") from error


def _without_gaps(source: EpisodeSource) -> EpisodeSource:
    """A gap costs its episodes, unless those are most of them or the column is not one that training reads."""
    kept = np.ones(len(source.episode_ends), bool)
    for gap in source.gaps():
        trained_on = source.columns[gap.key].kind != "other" and gap.key not in source.bookkeeping
        left = kept.copy()
        left[list(gap.episodes)] = False
        if trained_on and 2 * len(gap.episodes) <= len(kept) and left.any():
            kept, outcome = left, "are left out"
        else:
            outcome = f"cannot give '{gap.key}'"
        source.warn(f"{gap.cause} Episodes {some(gap.episodes)} of {len(kept)} {outcome}.")
    return source if kept.all() else Subset(source, kept)
