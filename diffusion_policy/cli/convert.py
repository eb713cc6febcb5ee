"""`diffusion-policy convert`: copy a dataset into a replay-buffer zarr."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from diffusion_policy.cli.parsing import EpisodeOptions, parse, print_next
from diffusion_policy.errors import OutputError, require_range
from diffusion_policy.terminal import tidy_when_killed


@dataclass(frozen=True)
class Options(EpisodeOptions):
    """Copy a dataset of any format into a replay-buffer zarr."""

    source: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="SOURCE")]
    """The dataset to copy: a zarr, a LeRobot folder or Hub id, an HDF5 file, a folder of ALOHA files, or a name."""
    dest: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="DEST")]
    """Where to write the copy. The path must be new, and becomes a folder, or a zip file if it ends in .zip."""
    image_size: int | None = None
    """Shrink images and depth maps until their longer side has this many pixels. Intrinsics are scaled to match."""


@tidy_when_killed()
def main(arguments: list[str]) -> None:
    options = parse(Options, "convert", arguments)

    from diffusion_policy.datasets.convert import convert, require_apart
    from diffusion_policy.datasets.formats.hdf5 import SUFFIXES
    from diffusion_policy.datasets.writer import require_absent
    from diffusion_policy.tasks.named_data import open_data

    if options.image_size is not None:
        require_range("--image-size", options.image_size, 8)
    dest = options.dest.expanduser()
    require_apart(Path(options.source).expanduser(), dest)
    require_absent(dest)  # Opening the source may start a long download.
    if dest.suffix.lower() in SUFFIXES:
        raise OutputError(f"The result is a zarr, and {dest} would be a misleading name. End it in .zarr or .zip.")
    with open_data(options.source, episodes=options.episodes, skip_episodes=options.skip_episodes) as source:
        convert(source, dest, options.image_size)
    print(f"Wrote {len(source.episode_ends)} episodes, {source.steps} steps, to {dest}")
    print_next("inspect", dest)
