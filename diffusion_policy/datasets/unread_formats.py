"""Formats that are recognised and not read. Only their owner can say which of their streams is the action."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from diffusion_policy.errors import DataError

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
