"""The steps that are worth imitating: not a policy's own, not those with a dead camera, and not idle ones."""

import logging
from collections.abc import Mapping

import numpy as np

from diffusion_policy.datasets.checks.findings import FROZEN_STEPS, ReadRows, blank_episodes, frozen_episodes
from diffusion_policy.datasets.checks.idle import FEWEST_TRIMMED, active_rows, wait_ends
from diffusion_policy.datasets.identity import episode_spans, segments_within
from diffusion_policy.datasets.layout import intervention_key
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.subset import as_ranges
from diffusion_policy.errors import DataError
from diffusion_policy.spec import Spec

log = logging.getLogger(__name__)

_LEROBOT_COLUMNS = {"episode_index", "index"}
"""Every LeRobot dataset has these, and so has a zarr that was converted from one."""
JOINING_FRACTION = 0.2
"""An episode continues the previous one if the action's jump between them is under this fraction of the median distance
from that previous episode's end to the episodes' starts."""


def policy_episodes(source: EpisodeSource, actions: np.ndarray, taken_over: np.ndarray) -> np.ndarray:
    """bool (episodes,): the episodes that a policy played, whether or not a person took over in them.

    LeRobot writes the intervention column only while a policy runs, and may cut the run into episodes by time. Other
    datasets may keep demonstrations beside corrections, so there an episode without a takeover is the policy's only if
    it is a slice of a run that has one.
    """
    spans = episode_spans(source.episode_ends)
    played = np.logical_or.reduceat(taken_over, spans[:, 0])
    corrected, first = played.copy(), 0
    for part in source.parts:
        own = slice(first, first := first + len(part.episode_ends))
        if intervention_key(part) and part.columns.keys() >= _LEROBOT_COLUMNS:
            played[own] = True
        elif corrected[own].any():
            runs = _run_numbers(actions, spans[own])
            played[own] = np.isin(runs, runs[corrected[own]])
    remedy = "Keep demonstrations in a dataset without an intervention column, and give it to --data as well."
    if played.all() and not corrected.any():
        raise DataError(
            f"{source.path} has an intervention column in which nobody takes over, so it holds only a policy's own "
            f"steps. {remedy}"
        )
    if len(alone := source.episode_numbers[played & ~corrected]):
        log.warning(
            f"Leaving out episodes {as_ranges(alone)}: a policy played them, and nobody took over. {remedy}",
        )
    return played


def _run_numbers(actions: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """int64 (episodes,): consecutive episodes share a number if the motion goes on from one into the next."""
    scaled = actions[spans[0, 0] : spans[-1, 1]].astype(float)
    scaled, spans = scaled / np.maximum(np.ptp(scaled, axis=0), 1e-12), spans - spans[0, 0]
    changes = np.linalg.norm(np.diff(scaled, axis=0), axis=1)
    borders = spans[1:, 0] - 1
    # Compare with all starts: demonstrations that begin and end in one pose would otherwise look like one run.
    starts = scaled[spans[:: max(1, len(spans) // 64), 0]]
    to_any_start = np.median(np.linalg.norm(scaled[borders, None] - starts, axis=2), axis=1)
    largest_step = np.delete(changes, borders).max(initial=0)
    goes_on = (changes[borders] <= 2 * largest_step) & (changes[borders] < JOINING_FRACTION * to_any_start)
    return np.concatenate([[0], np.cumsum(~goes_on)])


def demonstrated_steps(
    played: np.ndarray, taken_over: np.ndarray, episode_ends: np.ndarray, fewest_steps: int
) -> np.ndarray:
    """Return a bool mask (steps,) that drops the policy's own steps in the episodes that it `played`.

    It warns of corrections shorter than `fewest_steps`, the minimum length of a window.
    """
    kept = taken_over | np.repeat(~played, np.diff(episode_ends, prepend=0))
    if played.any():
        log.info(
            f"A policy played {played.sum():,} episodes. Training takes the {taken_over.sum():,} steps in which it was "
            f"corrected, and not its own {(~kept).sum():,}. The other {(~played).sum():,} episodes are taken whole, "
            "as demonstrations."
        )
    if short := int((np.diff(segments_within(episode_spans(episode_ends), taken_over)) < fewest_steps).sum()):
        log.warning("%d corrections last under %d steps, and teach nothing. Take over for longer.", short, fewest_steps)
    return kept


def dead_camera_episodes(
    source: EpisodeSource,
    vectors: Mapping[str, np.ndarray],
    sensors: Mapping[str, tuple[str, ReadRows]],
    repeated_rows: Mapping[str, list[int]],
) -> np.ndarray:
    """bool (episodes,): the episodes with a blank or frozen camera, which would teach moving without looking."""
    spans = episode_spans(source.episode_ends)
    dead = np.zeros(len(spans), bool)
    for name, (kind, read) in sensors.items():
        repeated = np.isin(np.arange(source.steps), repeated_rows[name])
        own = frozen_episodes(repeated, vectors, spans) | blank_episodes(kind, read, spans)
        if own.any():
            warned = (np.add.reduceat(repeated, spans[:, 0])[own] >= FROZEN_STEPS).all()  # Warned of already.
            level = logging.INFO if warned else logging.WARNING
            episodes = as_ranges(source.episode_numbers[own])
            log.log(level, f"Leaving out episodes {episodes}, in which {name!r} is blank or frozen. Check the camera.")
        dead |= own
    if dead.all():
        raise DataError(
            f"Every episode of {source.path} has a blank or frozen camera. Record it again, or list the columns that "
            "work with --observe."
        )
    return dead


def active_steps(
    actions: np.ndarray,
    vectors: Mapping[str, np.ndarray],
    sensors: Mapping[str, tuple[str, ReadRows]],
    tasks: np.ndarray | None,
    episode_ends: np.ndarray,
    spec: Spec,
) -> tuple[np.ndarray, np.ndarray]:
    """Return two bool masks (steps,): the steps to keep, and the kept waits that trimming separates from the motion.

    Idle starts are trimmed, since a policy trained on them may never move. Waiting for a signal (a change in a vector,
    a sensor or the instruction index in `tasks`) is kept, or the policy would start without the signal.
    """
    spans, (kept, waiting) = episode_spans(episode_ends), np.zeros((2, len(actions)), bool)
    active = active_rows(actions, vectors, episode_ends, spec.action)
    signals = dict(vectors)
    if tasks is not None:  # It changes between 0 and 1 whenever the instruction does.
        signals[spec.of_kind("text")[0]] = (np.cumsum(np.diff(tasks, prepend=0) != 0) % 2)[:, None]
    waits = wait_ends(actions, signals, sensors, spans, active[:, 0])
    for (first, last), (start, stop), wait in zip(spans.tolist(), active.tolist(), waits.tolist(), strict=True):
        if stop - start < spec.pred_horizon:  # Keeping still may be what it demonstrates.
            start, stop = first, last
        # Keep an observation history before the first motion, and one chunk after the last, to learn to stop.
        start, stop = max(start - spec.obs_horizon, first), min(stop + spec.pred_horizon, last)
        if wait > first and start - (wait + spec.pred_horizon) < FEWEST_TRIMMED:
            start = first
        elif wait > first:
            waiting[first : wait + spec.pred_horizon] = True
        kept[start:stop] = True
    kept |= waiting
    if count := int((waits > spans[:, 0]).sum()):
        log.info(f"Keeping the wait in {count:,} episodes, where something observed changes before the robot sets off.")
    if idle := int((~kept).sum()):
        log.info(
            f"Leaving out {idle:,} idle steps at the starts and ends of episodes, {idle / len(kept):.1%} of all. "
            "--no-trim-idle keeps them."
        )
    return kept, waiting
