"""The outlines of the moving shapes, traced once from pygame as one run of pixels a row.

Corners are rounded to whole pixels, so an edge's pixels depend only on the whole-pixel step from its start to its end,
and the block has only a few thousand such steps.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pusht_sim.drawing import LINE_WIDTH, pygame
from pusht_sim.geometry import BLOCK_BOXES, PUSHER_RADIUS

_LENGTHS = {length for left, top, right, bottom in BLOCK_BOXES for length in (right - left, bottom - top)}

# No coordinate of an edge's step exceeds this, and no pixel of an edge lies further than MARGIN outside its ends' box.
LONGEST = int(max(_LENGTHS)) + 1
MARGIN = LINE_WIDTH - 1

# The left and right halves of the pusher's rim are stamps 0 and 1.
PUSHER_STAMPS = 2

# One stamp's top, runs and speck.
Trace = tuple[int, NDArray[np.int64], bool]


class Stamps(NamedTuple):
    """Stamp i has the rows `runs[first[i] : first[i + 1]]`, from `top[i]` down. All are relative to its anchor."""

    of_step: NDArray[np.int16]  # The stamp of an edge, at [LONGEST + dy, LONGEST + dx].
    first: NDArray[np.int64]
    top: NDArray[np.int64]
    runs: NDArray[np.int8]  # A row's first column, and the one after its last.
    speck: NDArray[np.bool_]  # Whether a lone pixel follows the last row's run, after a gap of one.


@functools.cache
def stamps() -> Stamps:
    steps = _possible_steps()
    of_step = np.zeros((2 * LONGEST + 1, 2 * LONGEST + 1), np.int16)
    of_step[steps[:, 1] + LONGEST, steps[:, 0] + LONGEST] = PUSHER_STAMPS + np.arange(len(steps))
    tops, runs, specks = zip(*_pusher_halves(), *(_edge(dx, dy) for dx, dy in steps.tolist()), strict=True)
    first = np.cumsum([0, *map(len, runs)])
    return Stamps(of_step, first, np.array(tops), np.concatenate(runs).astype(np.int8), np.array(specks))


def _possible_steps() -> NDArray[np.int64]:
    """Every (dx, dy) that is within a pixel, on both axes, of an edge at some angle."""
    steps = np.mgrid[-LONGEST : LONGEST + 1, -LONGEST : LONGEST + 1].reshape(2, -1)
    shortest, longest = np.hypot(*np.maximum(abs(steps) - 1, 0)), np.hypot(*(abs(steps) + 1))
    return steps.T[np.any([(shortest <= length) & (length <= longest) for length in _LENGTHS], axis=0)]


def _edge(dx: int, dy: int) -> Trace:
    """One side of the outline that `drawing` gives a rectangle, with both of its round corners."""
    pixels, surface = _sheet(abs(dx) + 2 * MARGIN + 1, abs(dy) + 2 * MARGIN + 1)
    x, y = MARGIN + max(-dx, 0), MARGIN + max(-dy, 0)
    radius = LINE_WIDTH // 2
    scale = radius / math.hypot(dx, dy)
    u, v = round(abs(dy) * scale), round(abs(dx) * scale)
    pygame.draw.line(surface, 1, (x, y), (x + dx, y + dy), LINE_WIDTH)
    band = (x - u, y - v), (x + u, y + v), (x + dx + u, y + dy + v), (x + dx - u, y + dy - v)
    pygame.draw.polygon(surface, 1, band)
    pygame.draw.circle(surface, 1, (x, y), radius)
    pygame.draw.circle(surface, 1, (x + dx, y + dy), radius)
    return _trace(pixels, x, y)


def _pusher_halves() -> list[Trace]:
    centre = PUSHER_RADIUS + 1
    pixels, surface = _sheet(2 * centre, 2 * centre)
    pygame.draw.circle(surface, 1, (centre, centre), PUSHER_RADIUS)
    pygame.draw.circle(surface, 0, (centre, centre), PUSHER_RADIUS - LINE_WIDTH)
    return [_trace(pixels[:, :centre], centre, centre), _trace(pixels[:, centre:], 0, centre)]


def _sheet(width: int, height: int) -> tuple[NDArray[np.bool_], pygame.Surface]:
    pixels = np.zeros((height, width), np.bool_)
    return pixels, pygame.image.frombuffer(pixels.view(np.uint8).data, (width, height), "P")


def _trace(pixels: NDArray[np.bool_], x: int, y: int) -> Trace:
    """The stamp of a drawing that is anchored at (x, y)."""
    widths = pixels.view(np.uint8).sum(axis=1, dtype=np.uint8)
    (rows,) = widths.nonzero()
    runs = np.empty((len(widths), 2), np.int64)
    runs[:, 0] = pixels.argmax(axis=1) - x
    runs[:, 1] = runs[:, 0] + widths
    # The tip of the band can stand clear of the round corner.
    last = rows[-1]
    speck = not pixels[last, runs[last, 1] + x - 1]
    runs[last, 1] -= speck
    return rows[0] - y, runs[rows[0] : last + 1], speck
