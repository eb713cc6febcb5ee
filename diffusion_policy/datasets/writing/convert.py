"""Copying a dataset of any format into a replay-buffer zarr."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from diffusion_policy.datasets.columns.texts import Texts
from diffusion_policy.datasets.messages import some
from diffusion_policy.datasets.source import BLOCK_BYTES, EpisodeSource
from diffusion_policy.datasets.writer import write_columns
from diffusion_policy.datasets.writing.shrinking import Shrinker
from diffusion_policy.datasets.zarr.attributes import to_attributes
from diffusion_policy.errors import DataError, OutputError
from diffusion_policy.spec import INSTRUCTION
from diffusion_policy.terminal import progress_bar

logger = logging.getLogger(__name__)


def require_apart(source: Path, path: Path) -> None:
    """Before anything else: a message about a path that is taken would advise removing it."""
    origin, copy = source.resolve(), path.resolve()
    if origin.exists() and (origin.is_relative_to(copy) or (copy.is_relative_to(origin) and copy.exists())):
        raise OutputError(f"{path} is the source, or overlaps it, and is left as it is. Give the copy a new path.")


def convert(source: EpisodeSource, path: Path, image_size: int | None = None) -> None:
    """Write every column of numbers or of text of `source` to `path`, a block at a time.

    Nothing is lost, unless `image_size` limits the longer side of images and depth.
    """
    require_apart(source.path, path)
    keys = [key for key in source.columns if source.holds_numbers(key)]
    texts = [key for key, column in source.columns.items() if column.kind == "text"]
    if not keys:
        raise DataError(f"{source.path} has no column of numbers to convert. Pass another dataset.")
    if skipped := [key for key in source.columns if key not in keys + texts]:
        logger.warning("Skipping %s: only numbers, and one text a step, are converted.", some(skipped))
    # Other writers leave NaN in attributes, which JSON proper has no word for.
    attributes = json.loads(json.dumps(to_attributes(source, keys)), parse_constant=lambda _: None)
    blocks = {key: source.blocks(key) for key in keys}  # All first, so that an unreadable column stops it at once.
    sizes = {key: int(np.prod(source.columns[key].shape)) for key in keys}
    shrinker, done = Shrinker(source, image_size), 0

    def copy(key: str) -> Iterator[np.ndarray]:
        nonlocal done
        for start, stop in blocks[key]:
            yield shrinker.read(key, start, stop)
            done += (stop - start) * sizes[key]
            update(done, "")

    columns = {key: copy(key) for key in keys} | {key: _spelt_out(source.read_text(key)) for key in texts}
    if source.parts[1:] and INSTRUCTION not in columns and (told := source.instructions()):  # Each part had its own.
        columns[INSTRUCTION] = _spelt_out(told)
    with progress_bar("Converting", source.steps * sum(sizes.values())) as update:
        write_columns(path, columns, source.episode_ends, attributes)


def _spelt_out(texts: Texts) -> Iterator[np.ndarray]:
    distinct = np.array(texts.distinct, str)
    size = max(1, BLOCK_BYTES // max(distinct.itemsize, 1))
    return (distinct[texts.numbers[start : start + size]] for start in range(0, len(texts.numbers), size))
