"""Finding out from the background whether a camera is fixed, and how far it had moved in each episode.

A camera is registered by landmarks, which are points on the edges that many frames have in common. A `field` is the
edge map of `runtime.registration`, (2, height, width), and points are in pixels from its centre.
"""

from collections.abc import Callable, Iterable, Sequence

import cv2
import numpy as np

from diffusion_policy.runtime.registration import COLUMNS, Registered, centred_grid, registration_for

LEAST_STRENGTH = 0.3
"""The minimum edge strength of a landmark in the median edge map, on a scale where a strong edge is 1."""
FEWEST_LANDMARKS = 10
"""Landmark weights are normalised to sum to 1 only if they amount to at least this many strong edges."""
BORDER_PX = 2
LEAST_SPREAD_PX = 18.0
"""The least root mean square distance of a background's landmarks from their centre."""

LANDMARKS = 160
FRAMES_IN_ALL, FEWEST_FRAMES, MOST_FRAMES = 240, 5, 24
"""The number of frames to sample over all episodes, and the bounds on the number from each episode."""
MOST_COMPARED, MEDIAN_FRAMES = 32, 8
CELLS, CELL_EDGES, CELL_STEADINESS = 8, 0.01, 0.4
"""A frame is cut into CELLS x CELLS cells. A cell has edges if its mean squared edge strength exceeds CELL_EDGES, and
is still if its edges' correlation between frames exceeds CELL_STEADINESS."""
STILL_CELLS = 0.28
"""A camera is fixed if over this fraction of its cells with edges are still. Fixed cameras reach 0.4 or more, and wrist
cameras up to 0.14, because the gripper's fingers stay in place."""
SAME_LEVELS, PLAIN_PIXELS = 12, 0.9
"""A background without edges is still if PLAIN_PIXELS of its pixels vary by less than SAME_LEVELS out of 255."""
SAME_PLACE = 0.55
"""The minimum correlation between two episodes' edge maps for them to count as the same camera position."""


def sample_rows(spans: np.ndarray) -> np.ndarray:
    """Choose evenly spaced rows, (episodes, frames), within each episode's start and stop row in `spans`."""
    count = int(np.clip(FRAMES_IN_ALL // len(spans), FEWEST_FRAMES, MOST_FRAMES))
    # Each episode has its own phase, so that together they show every stage of the task.
    phases = np.arange(1, len(spans) + 1)[:, None] * 0.618 % 1
    return spans[:, :1] + (np.diff(spans) * (np.arange(count) + phases) / count).astype(np.int64)


def _evenly_spaced(count: int) -> list[int]:
    return np.unique(np.linspace(0, count - 1, MOST_COMPARED).round().astype(int)).tolist()


def is_fixed(frames_of: Callable[[int], np.ndarray], episodes: int) -> bool:
    """Whether the background stays still within most episodes. `frames_of` gives uint8 (frames, height, width, 3)."""
    votes = []
    for frames in map(frames_of, _evenly_spaced(episodes)[:: 1 + episodes // 16]):
        frames = frames[:: max(1, len(frames) // FEWEST_FRAMES)]
        fields, coarse = registration_for(frames.shape[1:3]).field(frames), frames[:, ::4, ::4]
        squares = np.square(fields).sum((0, 1))
        # The mean product of two different frames' edges is zero where a texture slides by, however dense it is.
        shared, present = (
            cv2.resize(each / len(fields), (CELLS, CELLS), interpolation=cv2.INTER_AREA)
            for each in ((np.square(fields.sum(0)).sum(0) - squares) / (len(fields) - 1), squares)
        )
        still = (shared > CELL_STEADINESS * present)[present > CELL_EDGES]
        unchanged = np.abs(coarse - np.median(coarse, axis=0)).max(-1) < SAME_LEVELS
        votes.append(still.sum() > STILL_CELLS * len(still) or unchanged.mean() > PLAIN_PIXELS)
    return bool(np.mean(votes) >= 0.5)


def sampled(field: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Interpolate `field` (channels, height, width) at `points` (n, m, 2). Returns (channels, n, m)."""
    pixels = (points + (np.array(field.shape[:0:-1]) - 1) / 2).astype(np.float32)
    return np.stack([cv2.remap(plane, pixels[..., 0], pixels[..., 1], cv2.INTER_LINEAR) for plane in field])


def choose_landmarks(
    field: np.ndarray, count: int, preference: Callable[[np.ndarray], np.ndarray] | None = None
) -> np.ndarray:
    """Choose well-spread landmarks on the edges in `field`: (count, 5) of x, y, the normal's x and y, and a weight.

    `preference` maps candidate points (n, 2) to weight factors (n,). The weights sum to 1, unless edges are scarce.
    """
    strengths, angles, grid = np.hypot(*field), np.arctan2(field[1], field[0]) / 2, centred_grid(*field.shape[1:])
    normals = np.stack([np.cos(angles), np.sin(angles)], -1)
    behind, ahead = (sampled(strengths[None], grid + side * normals)[0] for side in (-1, 1))
    inside = np.pad(np.ones_like(strengths[BORDER_PX:-BORDER_PX, BORDER_PX:-BORDER_PX], bool), BORDER_PX)
    ridges = inside & (strengths >= np.maximum(behind, ahead)) & (strengths > LEAST_STRENGTH)
    # Refine to sub-pixel precision: the peak of a parabola through the three edge strengths.
    offsets = ((ahead - behind) / np.maximum(2 * (2 * strengths - ahead - behind), 1e-6)).clip(-0.5, 0.5)
    points, weights = (grid + offsets[..., None] * normals)[ridges], strengths[ridges].clip(max=1)
    if preference:
        weights = weights * preference(points)
    gaps, chosen = np.full(len(points), float(max(strengths.shape))), []
    for _ in range(min(count, len(points))):
        chosen.append(int((gaps * weights).argmax()))
        gaps = np.minimum(gaps, np.hypot(*(points - points[chosen[-1]]).T))
    weights = weights[chosen] / max(weights[chosen].sum(), FEWEST_LANDMARKS)
    landmarks = np.zeros((count, COLUMNS), np.float32)
    landmarks[: len(chosen)] = np.column_stack([points[chosen], normals[ridges][chosen], weights])
    return landmarks


def background_landmarks(field: np.ndarray, count: int) -> np.ndarray:
    """Choose landmarks as `choose_landmarks` does, but give them no weight if they all lie close together.

    Such a cluster may be an object on a plain table, and an object that is elsewhere does not mean a moved camera.
    """
    landmarks = choose_landmarks(field, count)
    points, weights = landmarks[:, :2], landmarks[:, -1] / max(landmarks[:, -1].sum(), 1e-6)
    return landmarks * (weights @ np.square(points - weights @ points).sum(1) >= LEAST_SPREAD_PX**2)


def median(fields: np.ndarray) -> np.ndarray:
    """The median over the first axis. Sorting a last axis is several times quicker than `np.median`."""
    ordered = np.sort(np.moveaxis(fields, 0, -1).copy(), -1)
    return (ordered[..., len(fields) // 2] + ordered[..., (len(fields) - 1) // 2]) / 2


def _background(frames: np.ndarray) -> np.ndarray:
    """The edges (2, height, width) that stay put in most of an episode's `frames`."""
    return median(registration_for(frames.shape[1:3]).field(frames[:: max(1, len(frames) // MEDIAN_FRAMES)]))


def common_landmarks(frames_of: Callable[[int], np.ndarray], episodes: Sequence[int]) -> np.ndarray:
    """The background's landmarks (LANDMARKS, COLUMNS), from the most common camera position among `episodes`."""
    fields = np.stack([_background(frames_of(episodes[index])) for index in _evenly_spaced(len(episodes))])
    flat = fields.reshape(len(fields), -1)
    flat = flat / (np.linalg.norm(flat, axis=1, keepdims=True) + 1e-9)
    alike = flat @ flat.T
    together = (alike > SAME_PLACE) | np.eye(len(alike), dtype=bool)
    # If half of the episodes had moved, the median of all would show neither place.
    return background_landmarks(median(fields[together[(alike * together).sum(1).argmax()]]), LANDMARKS)


def episode_moves(samples: Iterable[np.ndarray], landmarks: np.ndarray) -> Registered:
    """Estimate the camera's displacement from `landmarks` in each sample of frames, (frames, height, width, 3)."""
    found = [registration_for(each.shape[1:3]).register(_background(each)[None], landmarks[None]) for each in samples]
    return Registered(*map(np.concatenate, zip(*found, strict=True)))
