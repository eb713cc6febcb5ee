"""Opening a dataset by its name, its Hub id or its path."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from diffusion_policy import kinds
from diffusion_policy.datasets.formats.lerobot.hub import download_dataset, is_hub_id
from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.subset import Episodes, JoinedSource, chosen_episodes
from diffusion_policy.errors import DataError, SettingsError


def open_data(
    data: str | os.PathLike[str], *, episodes: Episodes = None, skip_episodes: Episodes = None
) -> EpisodeSource:
    """Open a path, a Hub id or a named dataset. Close it afterwards, or use a `with` block.

    `episodes` and `skip_episodes` are numbers, or text such as "0-9,20".
    """
    with ExitStack() as on_failure:
        source = open_several([data], on_failure, episodes=episodes, skip_episodes=skip_episodes)
        on_failure.pop_all()
        return source


def open_several(
    names: Sequence[str | os.PathLike[str]],
    stack: ExitStack,
    *,
    instructions: Sequence[str] = (),
    episodes: Episodes = None,
    skip_episodes: Episodes = None,
) -> EpisodeSource:
    """Open several datasets as one, each with its own instruction if any are given. `stack` closes them."""
    parts = [part for name in names for part in _open_parts(name, stack)]
    if instructions and len(instructions) != len(parts):
        raise SettingsError(
            f"There are {len(instructions)} --instructions for {len(parts)} datasets. Give one for each, in quotes."
        )
    for part, text in zip(parts, instructions, strict=False):
        part.instruction = text
    parts = chosen_episodes(parts, episodes, skip_episodes)
    return JoinedSource(parts) if parts[1:] else parts[0]


def _open_parts(data: str | os.PathLike[str], stack: ExitStack) -> list[EpisodeSource]:
    """Open each of the datasets that a name stands for. `stack` closes them."""
    paths = locate_data(data) if isinstance(data, str) else Path(data)
    return [stack.enter_context(open_source(path)) for path in (paths if isinstance(paths, list) else [paths])]


def _fetcher(data: str) -> Callable[[str], Path | list[Path]] | None:
    """Return the function that makes the named dataset `data`, or None. An existing path with a slash is not a name."""
    return None if "/" in data and os.path.lexists(data) else kinds.lookup("datasets", data)


def absolute_data(data: str | os.PathLike[str]) -> str:
    """Make a path absolute, to work from any folder. A name stays a name, and `drawn:FILE` keeps its prefix."""
    if not isinstance(data, str) or not (_fetcher(data) or is_hub_id(data) or not data.strip()):
        return str(Path(data).expanduser().absolute())
    prefix, colon, file = data.partition(":")
    return prefix + colon + absolute_data(file) if colon else data


def locate_data(data: str) -> Path | list[Path]:
    """Return the file or folder behind a dataset's name or path, after downloading or making it if need be."""
    if not data.strip():
        raise DataError("The dataset's name is empty. Give a path, a Hub id or a named dataset.")
    if fetch := _fetcher(data):
        if Path(data).exists():
            raise DataError(f"{data} is both a named dataset and your path. Write ./{data} for yours, or move it.")
        return fetch(data)
    return download_dataset(data) if is_hub_id(data) else Path(data).expanduser()
