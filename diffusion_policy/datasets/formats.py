"""Choosing the reader for a path."""

import os
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from diffusion_policy.datasets.hdf5.aloha import AlohaSource, is_aloha
from diffusion_policy.datasets.hdf5.maniskill import ManiSkillSource, is_maniskill
from diffusion_policy.datasets.hdf5.robomimic import RobomimicSource
from diffusion_policy.datasets.hdf5.source import is_hdf5
from diffusion_policy.datasets.lerobot.source import LeRobotSource, is_lerobot
from diffusion_policy.datasets.messages import some
from diffusion_policy.datasets.rate import correct_rate
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.subset import Episodes, Subset, chosen_episodes
from diffusion_policy.datasets.unread_formats import refuse_unread_format
from diffusion_policy.datasets.zarr.trials import Successes, TrialSource, holds_trials
from diffusion_policy.datasets.zarr.umi import ZarrWithUmiAction
from diffusion_policy.errors import DataError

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
