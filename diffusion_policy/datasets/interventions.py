"""Masks of the steps in which a person took over from a policy, and of the steps from recorded trials (rollouts)."""

import re

import numpy as np

from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import DataError
from diffusion_policy.runtime.trials.folder import HOLDING

_INTERVENTION = re.compile(r"(.+[./])?(is_)?intervention")


def intervention_key(part: EpisodeSource) -> str | None:
    return next(filter(_INTERVENTION.fullmatch, sorted(part.columns, key=len)), None)


def interventions(source: EpisodeSource) -> np.ndarray:
    """Whether a person had taken over at each step, bool (steps,). False in a joined dataset without the column."""
    flags = []
    for part in source.parts:
        key = intervention_key(part)
        if key and (part.columns[key].kind, part.columns[key].shape) != ("vector", (1,)):
            raise DataError(f"{key!r} of {part.path} is not one flag a step. Store it so, or give it another name.")
        flags.append(part.read_all(key)[:, 0] != 0 if key else np.zeros(part.steps, bool))
    return np.concatenate(flags)


def is_trial_data(part: EpisodeSource) -> bool:
    """Whether the dataset's actions are a policy's commands from recorded trials, even after `convert`."""
    return HOLDING in part.columns


def trial_steps(source: EpisodeSource) -> np.ndarray:
    """Whether each step comes from a recorded trial, bool (steps,)."""
    return np.repeat([is_trial_data(part) for part in source.parts], [part.steps for part in source.parts])


def without_corrected_steps(source: EpisodeSource) -> np.ndarray:
    """A mask, bool (steps,), that drops the policy's own steps in the episodes where a person corrected it."""
    taken_over, lengths = interventions(source), np.diff(source.episode_ends, prepend=0)
    return taken_over | ~np.repeat(np.logical_or.reduceat(taken_over, source.episode_ends - lengths), lengths)
