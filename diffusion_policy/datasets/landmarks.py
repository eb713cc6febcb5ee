"""Choosing the landmarks by which a camera is registered: points on the edges that many frames share."""

from collections.abc import Callable

import cv2
import numpy as np

from diffusion_policy.runtime.registration import COLUMNS, centred_grid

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
