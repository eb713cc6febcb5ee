"""Where a dataset says what the robot was told to do."""

import numpy as np

from diffusion_policy.datasets.columns.texts import Texts
from diffusion_policy.datasets.messages import some
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.subset import as_ranges
from diffusion_policy.errors import DataError
from diffusion_policy.runtime.senses.instructions import fault_of
from diffusion_policy.spec import INSTRUCTION

MOST_INSTRUCTIONS = 5000


def has_several(source: EpisodeSource) -> bool:
    told = source.instructions()
    return told is not None and sum(map(bool, told.merged().distinct)) > 1


def read_instructions(source: EpisodeSource, key: str = INSTRUCTION) -> Texts:
    """Of a text column or, by default, the dataset's own. Each is fit to be embedded."""
    own = key == INSTRUCTION or key not in source.columns
    told = source.instructions() if own else source.read_text(key)
    if told is None:
        raise DataError(
            f"{source.path} does not say what its task is. Give it a text column {INSTRUCTION!r}, or give the text: "
            "--instructions in train, or --instruction in eval."
        )
    told = told.merged()
    if len(told.distinct) > MOST_INSTRUCTIONS:
        raise DataError(
            f"{source.path} has {len(told.distinct):,} instructions, past the limit of {MOST_INSTRUCTIONS:,}. Choose "
            "some episodes with --episodes, or list what to observe with --observe."
        )
    for number, text in enumerate(told.distinct):
        if fault := fault_of(text):
            places = np.searchsorted(source.episode_ends, np.flatnonzero(told.numbers == number), side="right")
            episodes = np.unique(source.episode_numbers[places]).tolist()
            raise DataError(
                f"The instruction of episodes {some(episodes)} in {source.path} {fault}. Add --skip-episodes "
                f"{as_ranges(episodes)}, or list what to observe with --observe, without {key!r}."
            )
    return told
