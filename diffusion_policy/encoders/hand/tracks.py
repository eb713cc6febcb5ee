"""Corners that move in a camera's frames, and how far."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise

import cv2
import numpy as np
import torch

HOPS = 4
"""A corner is followed through this many frames after its first."""
MOST_STARTS = 400
CORNERS = 40
TRAVEL = 0.35
"""A track lasts as long as the robot takes to cross this share of its state's spread."""
CHANGE_LEVELS = 8
ROUND_TRIP_PX = 0.4
LEAST_MOTION_PX = 1.5


@dataclass(frozen=True)
class Tracks:
    rows: np.ndarray
    """(tracks,): the row of the dataset at which each starts."""
    pixels: np.ndarray
    """(tracks, 2): its x and y there."""
    motions: np.ndarray
    """(tracks, 2): how far it has moved `steps` later."""
    steps: int


def rows_with_future(stretches: np.ndarray, steps: int) -> np.ndarray:
    """The rows whose episode goes on for at least `steps` more."""
    return np.concatenate([np.arange(start, stop - steps) for start, stop in stretches])


def track_corners(frames_at: Callable[[np.ndarray], np.ndarray], states: np.ndarray, stretches: np.ndarray) -> Tracks:
    """`frames_at` gives RGB frames for rows of the dataset, and `states` is (rows, size)."""
    hop = _hop(states, stretches)
    starts = rows_with_future(stretches, HOPS * hop)
    starts = starts[:: max(2 * hop, len(starts) // MOST_STARTS)]

    def follow(start: int) -> np.ndarray:
        frames = frames_at(start + hop * np.arange(HOPS + 1))
        return _follow([cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in frames])

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # Decoding and OpenCV both free the interpreter.
        ends = list(pool.map(follow, starts))
    rows = np.repeat(starts, [len(each) for each in ends])
    first, last = np.concatenate([np.empty((0, 2, 2)), *ends]).transpose(1, 0, 2)
    return Tracks(rows, first, last - first, HOPS * hop)


def _hop(states: np.ndarray, stretches: np.ndarray) -> int:
    spread = np.linalg.norm(states[rows_with_future(stretches, 0)].std(0))
    longest = max(1, int(np.median(np.diff(stretches))) // (4 * HOPS))
    for hop in range(1, longest):
        rows = rows_with_future(stretches, HOPS * hop)
        if np.linalg.norm(states[rows + HOPS * hop] - states[rows], axis=1).mean() >= TRAVEL * spread:
            return hop
    return longest


def _follow(frames: list[np.ndarray]) -> np.ndarray:
    """The first and last places (corners, 2, 2) of the corners that Lucas-Kanade also follows back."""
    changing = cv2.dilate((cv2.absdiff(frames[0], frames[1]) > CHANGE_LEVELS).astype(np.uint8), np.ones((3, 3)))
    first = cv2.goodFeaturesToTrack(frames[0], CORNERS, 0.01, 2, mask=changing)
    if first is None:
        return np.empty((0, 2, 2), np.float32)
    places, kept = first, np.ones(len(first), bool)
    for earlier, later in pairwise(frames):
        there, found = _flow(earlier, later, places)
        back, found_back = _flow(later, earlier, there)
        kept &= found & found_back & (np.linalg.norm(back - places, axis=2)[:, 0] < ROUND_TRIP_PX)
        places = there
    kept &= np.linalg.norm(places - first, axis=2)[:, 0] > LEAST_MOTION_PX
    return np.concatenate([first, places], 1)[kept]


def _flow(earlier: np.ndarray, later: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    there, found, _ = cv2.calcOpticalFlowPyrLK(earlier, later, places, places.copy(), winSize=(7, 7), maxLevel=1)
    return there, found[:, 0] > 0
