"""Whether a camera is fixed, and where it stood in each episode, judged by its background alone."""

from collections.abc import Callable, Iterable, Sequence

import cv2
import numpy as np

from diffusion_policy.runtime.registration import COLUMNS, Registered, centred_grid, registration_for

# MERGED Choosing the landmarks by which a camera is registered: points on the edges that many frames share.


LEAST_STRENGTH = 0.3
"""How clear an edge has to be in the median frame, where a strong one is 1."""
FEWEST_LANDMARKS = 10
"""Fewer strong ones than this do not get the full weight."""
BORDER_PX = 2
LEAST_SPREAD_PX = 18.0
"""The root mean square distance of a background's landmarks from their centre."""


def sampled(field: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The values (channels, n, m) of `field` (channels, height, width) at `places` (n, m, 2), from its middle."""
    pixels = (places + (np.array(field.shape[:0:-1]) - 1) / 2).astype(np.float32)
    return np.stack([cv2.remap(plane, pixels[..., 0], pixels[..., 1], cv2.INTER_LINEAR) for plane in field])


def choose_landmarks(
    field: np.ndarray, count: int, preference: Callable[[np.ndarray], np.ndarray] | None = None
) -> np.ndarray:
    """(count, COLUMNS) points on the ridges of `field` (2, height, width), each as far as it can be from the others.

    `preference` weighs places (points, 2). The weights add up to 1, unless there are hardly any edges.
    """
    strengths, angles, grid = np.hypot(*field), np.arctan2(field[1], field[0]) / 2, centred_grid(*field.shape[1:])
    normals = np.stack([np.cos(angles), np.sin(angles)], -1)
    behind, ahead = (sampled(strengths[None], grid + side * normals)[0] for side in (-1, 1))
    inside = np.pad(np.ones_like(strengths[BORDER_PX:-BORDER_PX, BORDER_PX:-BORDER_PX], bool), BORDER_PX)
    ridges = inside & (strengths >= np.maximum(behind, ahead)) & (strengths > LEAST_STRENGTH)
    # The top of a parabola through the three strengths.
    offsets = ((ahead - behind) / np.maximum(2 * (2 * strengths - ahead - behind), 1e-6)).clip(-0.5, 0.5)
    places, weights = (grid + offsets[..., None] * normals)[ridges], strengths[ridges].clip(max=1)
    if preference:
        weights = weights * preference(places)
    gaps, chosen = np.full(len(places), float(max(strengths.shape))), []
    for _ in range(min(count, len(places))):
        chosen.append(int((gaps * weights).argmax()))
        gaps = np.minimum(gaps, np.hypot(*(places - places[chosen[-1]]).T))
    weights = weights[chosen] / max(weights[chosen].sum(), FEWEST_LANDMARKS)
    landmarks = np.zeros((count, COLUMNS), np.float32)
    landmarks[: len(chosen)] = np.column_stack([places[chosen], normals[ridges][chosen], weights])
    return landmarks


def background_landmarks(field: np.ndarray, count: int) -> np.ndarray:
    """None has any weight if all lie close together. That may be an object on a plain table, and when an object is
    elsewhere, the camera has not moved.
    """
    landmarks = choose_landmarks(field, count)
    places, weights = landmarks[:, :2], landmarks[:, -1] / max(landmarks[:, -1].sum(), 1e-6)
    return landmarks * (weights @ np.square(places - weights @ places).sum(1) >= LEAST_SPREAD_PX**2)


LANDMARKS = 160
FRAMES_IN_ALL, FEWEST_FRAMES, MOST_FRAMES = 240, 5, 24
"""How many frames are looked at: about so many over all episodes, and between these bounds in each."""
MOST_COMPARED, MEDIAN_FRAMES = 32, 8
CELLS, CELL_EDGES, CELL_STEADINESS = 8, 0.01, 0.4
"""The frame is cut into so many cells each way. One with this much edge is still if its frames correlate so well."""
STILL_CELLS = 0.28
"""Fixed cameras keep 0.4 or more of their cells with edges still. One on a wrist keeps only its fingers: up to 0.14."""
SAME_LEVELS, PLAIN_PIXELS = 12, 0.9
"""A plain background has no edges to keep still, but then this fraction of the pixels stays as it is."""
SAME_PLACE = 0.55
"""The least correlation between the edges of two episodes that were recorded from one place."""


def sample_rows(spans: np.ndarray) -> np.ndarray:
    """(episodes, frames): rows spread over each of `spans` (episodes, 2)."""
    count = int(np.clip(FRAMES_IN_ALL // len(spans), FEWEST_FRAMES, MOST_FRAMES))
    # Each episode has its own phase, so that together they show every stage of the task.
    phases = np.arange(1, len(spans) + 1)[:, None] * 0.618 % 1
    return spans[:, :1] + (np.diff(spans) * (np.arange(count) + phases) / count).astype(np.int64)


def _spread(count: int) -> list[int]:
    return np.unique(np.linspace(0, count - 1, MOST_COMPARED).round().astype(int)).tolist()


def is_fixed(frames_of: Callable[[int], np.ndarray], episodes: int) -> bool:
    """Whether the background stays still within most episodes. `frames_of` gives uint8 (frames, height, width, 3)."""
    votes = []
    for frames in map(frames_of, _spread(episodes)[:: 1 + episodes // 16]):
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


def median(fields: np.ndarray) -> np.ndarray:
    """Over the first axis. Sorting a last axis is several times quicker than `np.median`."""
    ordered = np.sort(np.moveaxis(fields, 0, -1).copy(), -1)
    return (ordered[..., len(fields) // 2] + ordered[..., (len(fields) - 1) // 2]) / 2


def _background(frames: np.ndarray) -> np.ndarray:
    """The edges (2, height, width) that stay put in most of an episode's `frames`."""
    return median(registration_for(frames.shape[1:3]).field(frames[:: max(1, len(frames) // MEDIAN_FRAMES)]))


def common_landmarks(frames_of: Callable[[int], np.ndarray], episodes: Sequence[int]) -> np.ndarray:
    """(LANDMARKS, COLUMNS): the background as it was seen from the commonest place among `episodes`."""
    fields = np.stack([_background(frames_of(episodes[index])) for index in _spread(len(episodes))])
    flat = fields.reshape(len(fields), -1)
    flat = flat / (np.linalg.norm(flat, axis=1, keepdims=True) + 1e-9)
    alike = flat @ flat.T
    together = (alike > SAME_PLACE) | np.eye(len(alike), dtype=bool)
    # If half of the episodes had moved, the median of all would show neither place.
    return background_landmarks(median(fields[together[(alike * together).sum(1).argmax()]]), LANDMARKS)


def episode_moves(samples: Iterable[np.ndarray], landmarks: np.ndarray) -> Registered:
    """One row for each of `samples`, which are a few frames (frames, height, width, 3) from one place."""
    found = [registration_for(each.shape[1:3]).register(_background(each)[None], landmarks[None]) for each in samples]
    return Registered(*map(np.concatenate, zip(*found, strict=True)))
