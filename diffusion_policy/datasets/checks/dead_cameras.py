"""Finding the episodes in which a camera was dead: black, covered, or stuck on one frame."""

from collections.abc import Mapping

import numpy as np

from diffusion_policy.datasets.checks.findings import MOVED_SHARE
from diffusion_policy.datasets.checks.waits import ReadRows
from diffusion_policy.datasets.identity import stretches_within

SAMPLES = 12
"""So many frames of each episode are looked at."""
SIDE = 32
"""About so many of a frame's pixels are looked at, each way."""
BLANK_SHARE = 0.1
"""A blank frame has less than this fraction of the usual contrast."""
NOISE_LEVEL = 12
"""Of 255. Two pictures that mostly differ by more than this do not show the same scene."""
DEAD_SHARE = 0.25
"""A camera is dead in an episode if it is blank for this fraction of it."""
MOST_NEIGHBOURS = 4000


def blank_frames(frames: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """bool (count,): which of the uint8 `frames` (count, height, width, 3) show nothing, where others show a scene.

    `episodes` (count,) has each one's episode. A plain background from which the robot is absent is not blank, and
    neither is a flat picture that is a passing part of most episodes, such as a wrist camera's close view of a table.
    """
    # The mean of four neighbours halves the noise of a dark sensor.
    height, width = (side // 2 * 2 for side in frames.shape[1:3])
    if not (height and width):
        return np.zeros(len(frames), bool)
    pixels = frames[:, :height, :width].reshape(len(frames), height // 2, 2, width // 2, 2, 3).mean((2, 4), np.float32)
    contrasts = pixels.std((1, 2)).mean(1)
    flat = contrasts < BLANK_SHARE * np.quantile(contrasts, 0.9)
    if not flat.any():
        return flat
    gaps = np.abs(pixels[flat] - np.median(pixels[~flat], axis=0))
    blank = flat.copy()
    blank[flat] = np.median(gaps.max(3), axis=(1, 2)) > NOISE_LEVEL
    numbers = np.unique(episodes, return_inverse=True)[1]
    shares = np.bincount(numbers, blank) / np.bincount(numbers)
    passing = (shares > 0) & (shares < 1)
    return blank & ~passing[numbers] if passing.mean() > 0.5 else blank


def subsampled(frames: np.ndarray) -> np.ndarray:
    """Enough of `frames` (count, height, width, 3) for `blank_frames`."""
    return frames[:, :: max(1, frames.shape[1] // SIDE), :: max(1, frames.shape[2] // SIDE)].copy()


def blank_episodes(kind: str, read: ReadRows, spans: np.ndarray) -> np.ndarray:
    """bool (episodes,), of a sensor's episodes `spans` (episodes, 2). Depth or a cloud is blank if it is empty."""
    samples = (read(_spread_within(span)) for span in spans)
    if kind == "image":
        blank = blank_frames(np.concatenate([*map(subsampled, samples)]), np.arange(len(spans)).repeat(SAMPLES))
    else:
        blank = np.concatenate([~each.any((1, 2)) for each in samples])
    return blank.reshape(-1, SAMPLES).mean(1) >= DEAD_SHARE


def may_be_frozen(read: ReadRows, spans: np.ndarray) -> bool:
    """False if a few frames of each episode show that `frozen_episodes` would find none.

    A frame that lasts for over half of an episode is that of at least half of its samples, one after the other.
    """
    samples = (read(_spread_within(span)) for span in spans)
    return any(sum(map(np.array_equal, each[1:], each[:-1])) >= SAMPLES // 2 - 2 for each in samples)


def frozen_episodes(repeated: np.ndarray, vectors: Mapping[str, np.ndarray], spans: np.ndarray) -> np.ndarray:
    """bool (episodes,): those in which a sensor gave one frame for most of the time, while the robot moved.

    `repeated`, bool (steps,), marks the frames that equal the one before. A picture without noise also rests while the
    robot is out of view, so a sensor is frozen only where it goes on changing in the other episodes.
    """
    frozen, runs = np.zeros(len(spans), bool), stretches_within(spans, repeated)
    episodes = np.searchsorted(spans[:, 1], runs[:, 0], side="right")
    long = 2 * np.diff(runs)[:, 0] > np.diff(spans)[episodes, 0]
    if not vectors or not 0 < 2 * long.sum() < len(spans):
        return frozen
    states = np.concatenate(list(vectors.values()), 1)
    states = states / np.maximum(np.ptp(states, axis=0), 1e-12)
    candidates = np.random.default_rng(0).permutation(len(states))[:MOST_NEIGHBOURS]
    for run, episode in zip(runs[long], episodes[long], strict=True):
        own = states[_spread_within(run)]
        others = candidates[(candidates < spans[episode, 0]) | (candidates >= spans[episode, 1])]
        if len(others) and np.ptp(own, axis=0).max() > MOVED_SHARE:
            nearest = others[np.square(own[:, None] - states[others]).sum(2).argmin(1)]
            frozen[episode] = repeated[nearest].mean() < 0.5
    return frozen


def _spread_within(span: np.ndarray) -> np.ndarray:
    return span[0] + (np.arange(SAMPLES) * 2 + 1) * (span[1] - span[0]) // (2 * SAMPLES)
