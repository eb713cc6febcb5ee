"""Telling a wait from idling: the robot waits if it sets off only after something that it observes has changed."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import cv2
import numpy as np

from diffusion_policy.datasets.checks.reach import entries_of

ReadRows = Callable[[np.ndarray], np.ndarray]
"""A column's values at the given rows of the dataset."""

LEAST_CHANGE = 0.1
"""A signal changes by this fraction of a vector entry's range, or of the range of a colour."""
LEAST_DEPTH_CHANGE = 0.05
"""As a fraction of the median depth."""
LEAST_CLOUD_CHANGE = 0.02
"""The fraction of a cloud's points that enter or leave one cell of a grid."""
NOISE_WIDTH = 8
"""A signal also changes by this many times its median change from one step to the next."""
PICTURE_CELLS, CLOUD_CELLS = 64, 4
"""Along each side."""
SETTLING_STEPS = 3
"""An episode's first readings may be left over from the one before."""
FOLLOWING_STEPS = 4
"""What changes as much in these steps after the robot sets off is the robot's own motion."""


@dataclass(frozen=True)
class _Signals:
    values: np.ndarray
    """(rows, count)."""
    least_change: np.ndarray | float


def wait_ends(
    actions: np.ndarray,
    vectors: Mapping[str, np.ndarray],
    sensors: Mapping[str, tuple[str, ReadRows]],
    spans: np.ndarray,
    first_active: np.ndarray,
) -> np.ndarray:
    """int64 (episodes,): the row from which each episode looks as it does when the robot sets off.

    The robot waits before that row, and only idles after it. It is the episode's first row if there is no wait.

    Args:
        actions: (steps, size).
        vectors: Each observed vector, (steps, size).
        sensors: The kind of each camera, depth camera and point cloud, and how to read its frames.
        spans: (episodes, 2), the first row of each and the one after its last.
        first_active: (episodes,), the row at which each one's idle start ends.
    """
    ends = spans[:, 0].copy()
    if not len(idling := np.flatnonzero(first_active > spans[:, 0] + SETTLING_STEPS)):
        return ends
    tolerances = np.array([entry.tolerance for entry in entries_of(actions, spans)])
    least = {name: np.array(list(_least_changes(values, spans))) for name, values in vectors.items()}
    for episode in idling:
        first, stop = spans[episode]
        onset = _onset(actions[first:stop], first_active[episode] - first, tolerances)
        rows = np.append(np.arange(first, first + onset + 1), min(first + onset + FOLLOWING_STEPS, stop - 1))
        observed = [_Signals(values[rows].astype(float), least[name]) for name, values in vectors.items()]
        observed += [_SIGNALS[kind](read(rows)) for kind, read in sensors.values()]
        if (steps := max(map(_steps_before_last_change, observed), default=0)) > SETTLING_STEPS:
            ends[episode] += steps
    return ends


def _least_changes(values: np.ndarray, spans: np.ndarray) -> Iterator[float]:
    for entry in entries_of(values, spans):
        yield np.inf if entry.only_noise else LEAST_CHANGE * (entry.reach if entry.switches else entry.size)


def _onset(actions: np.ndarray, idle_steps: int, tolerances: np.ndarray) -> int:
    """The step of an episode's first action that asks for motion. Its observation still shows the robot at rest.

    The idle start ends earlier than that if something else moves first, and later if the robot starts gently.
    """
    away = (np.abs(actions[idle_steps:] - np.median(actions[:idle_steps], axis=0)) > tolerances).any(1)
    onset = idle_steps + int(away.argmax())
    changes = np.abs(np.diff(actions[: onset + 1], axis=0))
    moving = (changes > NOISE_WIDTH / 2 * np.median(changes, axis=0) + tolerances / 100).any(1)
    while onset > 1 and moving[onset - 1] and moving[onset - 2]:
        onset -= 1
    return onset


def _steps_before_last_change(signals: _Signals) -> int:
    """The rows are those of the idle start, the one at which the robot sets off, and a later one."""
    before, (setting_off, later) = signals.values[:-2], signals.values[-2:]
    noise = np.median(np.abs(np.diff(signals.values[:-1], axis=0)), axis=0)
    least = np.maximum(np.maximum(signals.least_change, NOISE_WIDTH * noise), np.abs(later - setting_off))
    return int(np.flatnonzero((np.abs(before - setting_off) > least).any(1)).max(initial=-1)) + 1


def _cells(frames: np.ndarray) -> np.ndarray:
    size = [min(side, PICTURE_CELLS) for side in frames.shape[2:0:-1]]
    return np.array([cv2.resize(frame, size, interpolation=cv2.INTER_AREA).ravel() for frame in frames], np.float32)


def _image_signals(frames: np.ndarray) -> _Signals:
    return _Signals(_cells(frames), LEAST_CHANGE * 255)


def _depth_signals(frames: np.ndarray) -> _Signals:
    usual = np.median(seen) if (seen := frames[-2][frames[-2] > 0]).size else np.inf
    return _Signals(_cells(frames), LEAST_DEPTH_CHANGE * float(usual))


def _cloud_signals(clouds: np.ndarray) -> _Signals:
    """The fraction of the points in each cell of a grid, and of each colour that they have between them."""
    box = np.stack([clouds[..., :3].min((0, 1)), clouds[..., :3].max((0, 1))], 1).tolist()
    colours = clouds[..., 3:] / max(np.abs(clouds[..., 3:]).max(initial=0), 1e-12)
    weights = np.concatenate([np.ones_like(clouds[..., :1]), colours], -1) / clouds.shape[1]
    shares = [
        [np.histogramdd(cloud[:, :3], CLOUD_CELLS, box, weights=each)[0] for each in own.T]
        for cloud, own in zip(clouds, weights, strict=True)
    ]
    return _Signals(np.reshape(shares, (len(clouds), -1)), LEAST_CLOUD_CHANGE)


_SIGNALS = {"image": _image_signals, "depth": _depth_signals, "points": _cloud_signals}
