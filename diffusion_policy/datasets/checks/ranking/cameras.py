"""A camera that moved, that froze, or whose picture differs from the other episodes'.

Each episode is registered to the background that most share.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np

from diffusion_policy.datasets.camera_places import common_landmarks, episode_moves, is_fixed
from diffusion_policy.datasets.checks.ranking.measure import Measure
from diffusion_policy.runtime.registration import SIDE

MOMENTS = (0, 0.25, 0.5, 0.8, 1)
KEPT_EPISODES = 64
AT_USUAL_RADIUS = (1, 1, 0.7, 0.7)
"""A move's zoom and roll are given at the frame's edge, and count for less than its shift."""
SURE_FIT = 0.3
"""A move counts if this fraction of the background is found after it."""


@dataclass(frozen=True)
class Camera:
    frame: Callable[[int], np.ndarray]
    """A row's picture, uint8 (height, width, 3)."""
    repeats: Sequence[int] = ()
    """The rows whose frame equals the one before."""


def camera_measures(
    name: str, camera: Camera, spans: np.ndarray, groups: list[np.ndarray], still: np.ndarray, tick: Callable[[], None]
) -> Iterator[Measure]:
    """`still` marks the rows in which the robot does not move. `tick` is called once an episode."""
    shifts, in_place, tints = found = np.zeros((3, len(spans), 1))
    for peers in groups:
        found[:, peers, 0] = _compare(camera, spans[peers], tick)
    yield Measure("camera", shifts, 0.003, lambda at, _: f"{name} has moved, by {shifts[at, 0]:.0%} of the picture")
    yield Measure("camera", -in_place, 0.08, lambda *_: f"{name} shows little of the usual background")
    yield Measure("picture", np.log(tints + 4), 0.2, lambda *_: f"{name} shows other colours or light than usual")
    stuck = np.isin(np.arange(len(still)), camera.repeats) & ~still
    frozen = np.add.reduceat(stuck, spans[:, 0], dtype=int)[:, None]
    shares = frozen / np.diff(spans)
    yield Measure("picture", shares, 0.02, lambda at, _: f"{name} repeats {frozen[at, 0]} frames while the robot moves")


def _compare(camera: Camera, spans: np.ndarray, tick: Callable[[], None]) -> np.ndarray:
    """(3, episodes): the background's shift, the fraction of it that is found, and the distance of the mean colour."""
    rows = spans[:, :1] + np.round((np.diff(spans) - 1) * MOMENTS).astype(int)
    frames_of = lru_cache(KEPT_EPISODES)(lambda episode: _frames(camera, rows[episode]))
    landmarks = common_landmarks(frames_of, range(len(rows))) if is_fixed(frames_of, len(rows)) else None
    shifts, in_place, colours = np.zeros(len(rows)), np.zeros(len(rows)), np.zeros((len(rows), 3))
    for episode in range(len(rows)):
        colours[episode] = (frames := frames_of(episode)).mean((0, 1, 2))
        if landmarks is not None:
            # The last two moments by themselves show a knock on the way.
            found = episode_moves([frames, frames[-2:-1], frames[-1:]], landmarks)
            sizes_px = np.linalg.norm(found.moves[:, :4] * AT_USUAL_RADIUS, axis=1)
            whole, *late = sizes_px * (found.moved > 0.5) * (found.fits > SURE_FIT) / SIDE
            shifts[episode], in_place[episode] = max(whole, min(late)), found.fits[0]
        tick()
    return np.stack([shifts, in_place, np.abs(colours - np.median(colours, axis=0)).max(1)])


def _frames(camera: Camera, rows: np.ndarray) -> np.ndarray:
    frames = [camera.frame(row) for row in rows.tolist()]
    size = [max(4, round(side * SIDE / max(frames[0].shape[:2]))) for side in frames[0].shape[1::-1]]
    return np.stack([cv2.resize(frame, size, interpolation=cv2.INTER_AREA) for frame in frames])
