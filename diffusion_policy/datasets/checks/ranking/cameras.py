"""A camera that moved, that froze, or whose picture differs from the other episodes'.

The edges that most episodes share are the background, or the fingers that a wrist camera sees. Each episode's own
edges are slid over those.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from diffusion_policy.datasets.checks.ranking.measure import Measure

MOMENTS = (0, 0.25, 0.5, 0.8, 1)
SIDE, REACH = 96, 16
"""In pixels: the size at which frames are compared, and the largest shift that is tried."""
MOST_REFERENCES = 32
FIXED = 0.4
"""A camera has a background if, at each moment, this share of the episodes match it best with no shift."""
FOUND, BETTER = 0.45, 1.3
"""A shift counts if it finds this share of the background, and this many times as much as no shift does."""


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
    yield Measure("camera", -in_place, 0.08, lambda *_: f"{name} shows little of the usual background in its place")
    yield Measure("picture", np.log(tints + 4), 0.2, lambda *_: f"{name} shows other colours or light than usual")
    stuck = np.isin(np.arange(len(still)), camera.repeats) & ~still
    frozen = np.add.reduceat(stuck, spans[:, 0], dtype=int)[:, None]
    shares = frozen / np.diff(spans)
    yield Measure("picture", shares, 0.02, lambda at, _: f"{name} repeats {frozen[at, 0]} frames while the robot moves")


def _compare(camera: Camera, spans: np.ndarray, tick: Callable[[], None]) -> np.ndarray:
    """(3, episodes): the background's shift, the share of it that is in place, and the distance of the mean colour."""
    rows = spans[:, :1] + np.round((np.diff(spans) - 1) * MOMENTS).astype(int)
    picks = np.unique(np.linspace(0, len(spans) - 1, MOST_REFERENCES).round().astype(int)).tolist()
    sample = {pick: _frames(camera, rows[pick]) for pick in picks}
    background = _background(np.stack([_edges(frames) for frames in sample.values()]))
    whole = float(np.square(background).sum())
    shifts, in_place, colours = np.zeros(len(rows)), np.zeros(len(rows)), np.zeros((len(rows), 3))
    unmoved = np.zeros(len(MOMENTS))
    for episode, own in enumerate(rows):
        frames = sample[episode] if episode in sample else _frames(camera, own)
        colours[episode] = frames.mean((0, 1, 2))
        if whole > 1:
            padded = np.pad(_edges(frames), [(0, 0), (REACH, REACH), (REACH, REACH), (0, 0)])
            matches = np.stack([cv2.matchTemplate(each, background, cv2.TM_CCORR) for each in padded]) / whole
            # The last two moments by themselves show a knock on the way.
            shifts[episode] = max(_shift(matches.mean(0)), _shift(matches[-2:].min(0)))
            in_place[episode] = matches[:, REACH, REACH].mean()
            unmoved += matches[:, REACH - 1 : REACH + 2, REACH - 1 : REACH + 2].max((1, 2)) == matches.max((1, 2))
        tick()
    # A camera that rides on the robot may show one scene at the start and the end, but not in between.
    fixed = unmoved.min() >= FIXED * len(rows)
    return np.stack([shifts * fixed, in_place * fixed, np.abs(colours - np.median(colours, axis=0)).max(1)])


def _background(edges: np.ndarray) -> np.ndarray:
    """(height, width, 2), from (episodes, moments, height, width, 2).

    Only the episodes most like a typical one count. If half had moved, the median of all would show neither scene.
    """
    flat = edges.mean(1).reshape(len(edges), -1)
    alike = flat @ flat.T / (np.outer(*[np.linalg.norm(flat, axis=1)] * 2) + 1e-9)
    nearest = np.argsort(-alike[alike.sum(1).argmax()])[: max(3, len(edges) // 2)]
    return np.median(edges[nearest], axis=(0, 1))


def _shift(matches: np.ndarray) -> float:
    """As a share of the frame's side."""
    if matches.max() < max(FOUND, BETTER * matches[REACH, REACH]):
        return 0.0
    return float(np.linalg.norm(np.array(np.unravel_index(matches.argmax(), matches.shape)) - REACH)) / SIDE


def _frames(camera: Camera, rows: np.ndarray) -> np.ndarray:
    frames = [camera.frame(row) for row in rows.tolist()]
    size = [max(4, round(side * SIDE / max(frames[0].shape[:2]))) for side in frames[0].shape[1::-1]]
    return np.stack([cv2.resize(frame, size, interpolation=cv2.INTER_AREA) for frame in frames])


def _edges(frames: np.ndarray) -> np.ndarray:
    """float32 (frames, height, width, 2): gradients that level off at 1, so that other light changes little."""
    grey = np.stack([cv2.GaussianBlur(frame.mean(-1, dtype=np.float32), (0, 0), 1) for frame in frames])
    slopes = np.stack(np.gradient(grey, axis=(1, 2)), -1)
    return slopes / (np.linalg.norm(slopes, axis=-1, keepdims=True) + np.float32(4))
