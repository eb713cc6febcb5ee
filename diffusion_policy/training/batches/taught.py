"""The rows whose actions are worth imitating: not a policy's mistakes before a correction, nor idle starts and ends."""

import logging
import re
from collections.abc import Mapping

import numpy as np

from diffusion_policy.datasets.checks.idle import active_rows
from diffusion_policy.datasets.identity import episode_spans, stretches_within
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import DataError
from diffusion_policy.spec import Spec

log = logging.getLogger(__name__)

_INTERVENTION = re.compile(r"(.+[./])?(is_)?intervention")


def interventions(source: EpisodeSource) -> np.ndarray:
    """bool (steps,): where a person had taken over. Of joined datasets, only some need have the column."""
    marks = []
    for part in source.parts:
        key = next(filter(_INTERVENTION.fullmatch, sorted(part.columns, key=len)), None)
        if key and (part.columns[key].kind, part.columns[key].shape) != ("vector", (1,)):
            raise DataError(f"{key!r} of {part.path} is not one flag a step. Store it so, or give it another name.")
        marks.append(part.read_all(key)[:, 0] != 0 if key else np.zeros(part.steps, bool))
    return np.concatenate(marks)


def corrected_episodes(taken_over: np.ndarray, episode_ends: np.ndarray) -> np.ndarray:
    """Their places. An episode with no intervention is a demonstration, as when datasets were merged into one."""
    return np.unique(np.searchsorted(episode_ends, np.flatnonzero(taken_over), side="right"))


def without_mistakes(taken_over: np.ndarray, episode_ends: np.ndarray, fewest_steps: int) -> np.ndarray:
    """bool (steps,). `fewest_steps` give one window."""
    corrected, taught = corrected_episodes(taken_over, episode_ends), np.ones(len(taken_over), bool)
    for start, stop in episode_spans(episode_ends)[corrected]:
        taught[start:stop] = taken_over[start:stop]
    if len(corrected):
        log.info(
            f"{len(corrected):,} episodes hold corrections. Training takes the {taken_over.sum():,} steps in which "
            f"they were made, and not the policy's own {(~taught).sum():,}. The other "
            f"{len(episode_ends) - len(corrected):,} episodes are taken whole, as demonstrations."
        )
    if short := int((np.diff(stretches_within(episode_spans(episode_ends), taken_over)) < fewest_steps).sum()):
        log.warning("%d corrections last under %d steps, and teach nothing. Take over for longer.", short, fewest_steps)
    return taught


def without_idling(
    actions: np.ndarray, vectors: Mapping[str, np.ndarray], episode_ends: np.ndarray, spec: Spec
) -> np.ndarray:
    """bool (steps,). A policy that has seen the robot wait at its start may wait there for good."""
    spans, kept = episode_spans(episode_ends), np.zeros(len(actions), bool)
    active = active_rows(actions, vectors, episode_ends, spec.action)
    for (first, last), (start, stop) in zip(spans.tolist(), active.tolist(), strict=True):
        if stop - start < spec.pred_horizon:  # Keeping still may be what it demonstrates.
            start, stop = first, last
        # The first motion keeps its history, and the last a chunk in which to learn to stop.
        kept[max(start - spec.obs_horizon, first) : min(stop + spec.pred_horizon, last)] = True
    if idle := int((~kept).sum()):
        log.info(
            f"Leaving out {idle:,} idle steps at the starts and ends of episodes, {idle / len(kept):.1%} of all. "
            "--no-trim-idle keeps them."
        )
    return kept
