"""Pictures of a state: drawn by pygame at the world's size, then resized by OpenCV. Needs no display."""

import functools
import math
import os
import threading
from collections.abc import Iterable, Sequence, Sized

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from pusht_sim import checks
from pusht_sim.geometry import (
    BLOCK_RECTANGLES,
    PUSHER_RADIUS,
    WALL_CORNERS,
    WORLD_SIZE,
    Point,
    Pose,
    to_world,
)

# pygame prints a greeting on import unless this is set. It has no other effect.
os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
import pygame

Pixel = tuple[int, int]
Colour = tuple[int, int, int]

BACKGROUND = (255, 255, 255)
GOAL = (144, 238, 144)
WALL = (211, 211, 211)
PUSHER_RIM = (65, 105, 225)
PUSHER_FILL = (78, 126, 255)
PARTNER_RIM = (176, 48, 140)
PARTNER_FILL = (222, 88, 182)
BLOCK_EDGE = (119, 136, 153)
BLOCK_FILL = (143, 163, 184)
CROSS = (255, 0, 0)

LINE_WIDTH = 4


def draw(state: ArrayLike, goal_pose: ArrayLike, size: int, action: ArrayLike | None = None) -> NDArray[np.uint8]:
    """A new (size, size, 3) RGB picture of a (5,) state, with a red cross at `action` if there is one.

    A (7,) state has two pushers, and its action is (4,).
    """
    pushers = 2 if isinstance(state, Sized) and len(state) == 7 else 1
    size = checks.as_size(size, "size")
    picture = canvas_for(checks.as_goal_pose(goal_pose)).picture(checks.as_state(state, pushers), size)
    targets = [] if action is None else checks.finite_numbers(action, "action", ("x", "y") * pushers)
    for target in zip(targets[::2], targets[1::2], strict=True):
        x, y = (round(number * size / WORLD_SIZE) for number in target)
        if max(abs(x), abs(y)) < 2 * size:  # Further away it is invisible, and may overflow OpenCV's integers.
            cv2.drawMarker(picture, (x, y), CROSS, cv2.MARKER_CROSS, size * 8 // 96, max(1, size // 96))
    return picture


class Canvas:
    """A full-size scene for one goal. Each picture repaints only what the previous one covered."""

    def __init__(self, goal_pose: Pose) -> None:
        # The surface draws straight into this array, so OpenCV can read it without a copy.
        self._pixels = np.empty((WORLD_SIZE, WORLD_SIZE, 4), np.uint8)
        self._surface = pygame.image.frombuffer(self._pixels.data, (WORLD_SIZE, WORLD_SIZE), "RGBX")
        self._surface.fill(BACKGROUND)
        for rectangle in BLOCK_RECTANGLES:
            pygame.draw.polygon(self._surface, GOAL, _rounded(to_world(rectangle, goal_pose)))
        _outline(self._surface, WALL, WALL_CORNERS)
        self._background = self._pixels.copy()
        self._dirty: list[tuple[slice, slice]] = []
        self._lock = threading.Lock()

    def picture(self, state: Sequence[float], size: int) -> NDArray[np.uint8]:
        """A new (size, size, 3) RGB array. The arguments are not checked."""
        *places, x, y, angle = state
        centres = _rounded(zip(places[::2], places[1::2], strict=True))
        rectangles = [_rounded(to_world(rectangle, (x, y, angle))) for rectangle in BLOCK_RECTANGLES]
        with self._lock:
            for region in self._dirty:
                self._pixels[region] = self._background[region]
            self._dirty = [_around(centres, PUSHER_RADIUS + 1), _around(rectangles[0] + rectangles[1], LINE_WIDTH)]
            for centre, rim, fill in zip(centres, (PUSHER_RIM, PARTNER_RIM), (PUSHER_FILL, PARTNER_FILL), strict=False):
                pygame.draw.circle(self._surface, rim, centre, PUSHER_RADIUS)
                pygame.draw.circle(self._surface, fill, centre, PUSHER_RADIUS - LINE_WIDTH)
            for corners in rectangles:
                pygame.draw.polygon(self._surface, BLOCK_FILL, corners)
                _outline(self._surface, BLOCK_EDGE, corners)
            # Bilinear shrinking skips most pixels and leaves jagged edges: the demonstrations were recorded so.
            resized = cv2.resize(self._pixels, (size, size), interpolation=cv2.INTER_LINEAR)
        return np.asarray(cv2.cvtColor(resized, cv2.COLOR_RGBA2RGB), np.uint8)


@functools.lru_cache(maxsize=16)
def canvas_for(goal_pose: Pose) -> Canvas:
    """The canvas that all environments with this goal share; each takes 2 MB."""
    return Canvas(goal_pose)


# A child forked while another thread was drawing would inherit a lock that nobody releases.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=canvas_for.cache_clear)


def _rounded(points: Iterable[Point]) -> list[Pixel]:
    return [(round(x), round(y)) for x, y in points]


def _around(pixels: Sequence[Pixel], margin: int) -> tuple[slice, slice]:
    """The rows and columns within `margin` of the pixels' bounding box."""
    xs, ys = zip(*pixels, strict=True)
    return (
        slice(max(min(ys) - margin, 0), max(max(ys) + margin + 1, 0)),
        slice(max(min(xs) - margin, 0), max(max(xs) + margin + 1, 0)),
    )


def _outline(surface: pygame.Surface, colour: Colour, corners: Sequence[Pixel]) -> None:
    """A closed line with round corners."""
    radius = LINE_WIDTH // 2
    for (x0, y0), (x1, y1) in zip(corners, (*corners[1:], corners[0]), strict=True):
        pygame.draw.line(surface, colour, (x0, y0), (x1, y1), LINE_WIDTH)
        # A band over the line widens it. The offset has lost its signs, so it is perpendicular only to edges that run
        # one of the two diagonal ways, and the others look thinner: the demonstrations were recorded so.
        scale = radius / math.hypot(x1 - x0, y1 - y0)
        dx, dy = round(abs(y1 - y0) * scale), round(abs(x1 - x0) * scale)
        band = (x0 - dx, y0 - dy), (x0 + dx, y0 + dy), (x1 + dx, y1 + dy), (x1 - dx, y1 - dy)
        pygame.draw.polygon(surface, colour, band)
        pygame.draw.circle(surface, colour, (x0, y0), radius)
