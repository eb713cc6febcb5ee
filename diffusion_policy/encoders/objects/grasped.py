"""Which pixels of a wrist camera's frames show the object that the hand goes to grasp, as labels for a segmenter.

That object grows as the hand comes near, and stays large while it is held. The table and the fingers do not grow, and
what only stands nearby is left behind. With n(c) the number of pixels of colour c in a frame, a colour's growth is

    growth(c) = m / (m + n_start(c)),    m = min(n_grasp(c), n_held(c)),

where each n is a mean over the episodes. The object is the patch of growing colours that lies at one place at most
grasps. From each grasp it is followed, from frame to frame, back to the start and on until it is let go.
"""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from scipy import ndimage

LEVELS, COLOUR_BLUR = 16, 0.8
"""Each of red, green and blue is cut into so many levels, and the counts are blurred by so many of those."""
LEAST_GROWTH = 0.6
LEAST_AGREEMENT, LEAST_AREA = 0.6, 0.003
"""The object lies where this fraction of the grasps show a growing colour, over at least this fraction of the frame."""
OWN_SHARE = 0.05
"""A colour is the object's if, at the grasps, this fraction of its pixels lie there."""
APPROACH_FRAMES, HELD_FRAMES = 12, 4
REACH = 0.06
"""How far the object may be from where it was in the frame before, as a fraction of the frame's longer side."""

FramesAt = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Masks:
    frames: np.ndarray
    """uint8 (episodes, APPROACH_FRAMES + HELD_FRAMES, height, width, 3). The approach ends with the grasp."""
    masks: np.ndarray
    """bool, the same without the colours."""


@dataclass(frozen=True)
class _Grasp:
    rows: np.ndarray
    """(episodes, APPROACH_FRAMES + HELD_FRAMES)."""
    growing: np.ndarray
    """bool (LEVELS ** 3,)."""
    place: np.ndarray
    """bool (height, width): where the object lies when it is grasped."""


def find_grasped(frames_at: FramesAt, grippers: np.ndarray, episodes: np.ndarray, fewest: int) -> Masks | None:
    """Return None unless something grows before a grasp in at least `fewest` of the `episodes` (episodes, 2).

    `grippers` (rows, grippers) are their commands. Which one carries the camera, and which way it closes, is not known.
    So the grasp is the first move of any of them before which something grows, or else the second.
    """
    for move in (0, 1):
        moves = (_rows_around(command, episodes, move) for command in grippers.T)
        grasps = [_grasp(frames_at, rows) for rows in moves if len(rows) >= max(fewest, len(episodes) / 2)]
        best = max(grasps, key=lambda each: each.place.sum(), default=None)
        if best and best.place.mean() >= LEAST_AREA:
            frames = np.stack([frames_at(rows) for rows in best.rows])
            return Masks(frames, np.stack([_followed(best.growing[_colours(each)], best.place) for each in frames]))
    return None


def _rows_around(command: np.ndarray, episodes: np.ndarray, move: int) -> np.ndarray:
    """For each episode in which the gripper makes that `move`, counted from 0: rows up to it, and rows after it."""
    high, rows = command > np.mean(np.quantile(command, [0.02, 0.98])), []
    for start, stop in episodes:
        moves = [*(start + np.flatnonzero(np.diff(high[start:stop]))), stop - 1]
        if move + 1 < len(moves):
            held = np.linspace(moves[move], moves[move + 1], HELD_FRAMES + 2)[1:-1]
            rows.append([*np.linspace(start, moves[move], APPROACH_FRAMES), *held])
    return np.rint(rows).astype(np.int64)


def _colours(frames: np.ndarray) -> np.ndarray:
    """Each pixel's colour as one number."""
    return (frames // (256 // LEVELS)).astype(np.int16) @ np.array([LEVELS**2, LEVELS, 1], np.int16)


def _counts(colours: np.ndarray) -> np.ndarray:
    """(LEVELS ** 3,): the mean number of pixels of each colour in `colours` (frames, ...)."""
    counts = np.bincount(colours.ravel(), minlength=LEVELS**3) / len(colours)
    return ndimage.gaussian_filter(counts.reshape((LEVELS,) * 3), COLOUR_BLUR).ravel()


def _grasp(frames_at: FramesAt, rows: np.ndarray) -> _Grasp:
    stages = (0, APPROACH_FRAMES - 1, APPROACH_FRAMES + HELD_FRAMES // 2)
    frames = [frames_at(rows[:, stage]) for stage in stages]
    first, grasped, held = map(_colours, frames)
    kept = np.minimum(_counts(grasped), _counts(held))
    growing = kept > LEAST_GROWTH * (kept + _counts(first) + 0.01)
    # A part of the robot that falls into shade also seems to grow, but it changes less than where an object arrives.
    arrived = (growing[grasped] * np.abs(frames[1] - np.median(frames[0], axis=0)).max(-1)).mean(0)
    patches, count = ndimage.label((growing[grasped].mean(0) > LEAST_AGREEMENT) & (arrived > arrived.max() / 2))
    place = patches == 1 + np.argmax(ndimage.sum_labels(arrived, patches, range(1, 2 + count)))
    return _Grasp(rows, growing & (_counts(grasped[:, place]) > OWN_SHARE * _counts(grasped)), place)


def _followed(growing: np.ndarray, place: np.ndarray) -> np.ndarray:
    """Return one episode's masks: the patches of `growing` (frames, height, width) that lead on from `place`."""
    masks, near = np.zeros_like(growing), np.ones((2 * round(REACH * max(place.shape)) + 1,) * 2, np.uint8)
    for frames in (range(APPROACH_FRAMES - 1, -1, -1), range(APPROACH_FRAMES, len(growing))):
        last = place
        for frame in frames:
            patches = ndimage.label(growing[frame], np.ones((3, 3)))[0]
            masks[frame] = np.isin(patches, patches[cv2.dilate(last.astype(np.uint8), near) > 0]) & (patches > 0)
            last = masks[frame] if masks[frame].any() else last
    return masks
