"""Opening a dataset: choosing the reader for its path, or explaining how to convert a format that has none."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path

import numpy as np

from diffusion_policy.datasets.files import correct_rate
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

READERS = (
    (is_lerobot, LeRobotSource),
    (is_aloha, AlohaSource),
    (is_maniskill, ManiSkillSource),
    (is_hdf5, RobomimicSource),
)
"""Pairs of a test and a reader. The first whose test accepts a path reads it. Any other path is taken for a zarr."""

MOST_FILES = 1000
"""The search for RLDS files and ROS bags looks at this many files at most, in a folder and two levels below it."""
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


def open_source(
    path: str | os.PathLike[str], *, episodes: Episodes = None, skip_episodes: Episodes = None
) -> EpisodeSource:
    """Open a dataset for reading. Close it afterwards, or use it in a `with` block.

    If the path holds recorded trials, only the successful ones are read. `TrialSource` reads them all.
    """
    path = Path(path).expanduser()
    try:
        with ExitStack() as on_failure:
            reader = next((reader for recognises, reader in READERS if recognises(path)), ZarrWithUmiAction)
            try:
                source: EpisodeSource = on_failure.enter_context(reader(path))
            except DataError:
                if reader is ZarrWithUmiAction:  # Only now, since a zarr may lie beside the bag that it was made from.
                    _refuse_unread_format(path)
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
    """Leave out the episodes with missing data, unless they are the majority or training does not read that column."""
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


def _refuse_unread_format(path: Path) -> None:
    """Raise, with advice on converting, if `path` holds RLDS data or a ROS bag, whose action stream is ambiguous."""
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
