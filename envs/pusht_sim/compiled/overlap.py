"""Coverage without polygon clipping.

By Green's theorem, the area that a polygon shares with an upright box is the integral of x dy along the polygon's
outline, once both coordinates are clamped to the box. That takes no branches.
"""

import numpy as np

from pusht_sim.compiled.jit import clamp, fused, summing
from pusht_sim.geometry import BLOCK_AREA, BLOCK_BOXES, BLOCK_RECTANGLES

# Each side of the two rectangles, as its start and the step to its end.
_U, _V = np.concatenate(BLOCK_RECTANGLES).T.copy()
_DU, _DV = np.concatenate(np.roll(BLOCK_RECTANGLES, -1, axis=1) - np.array(BLOCK_RECTANGLES)).T.copy()
_BAR, _STEM = BLOCK_BOXES
_APART = 2 * float(np.hypot(_U, _V).max())

# A position, then the cosine and sine of an angle.
Frame = tuple[float, float, float, float]


@summing
def coverage(block: Frame, goal: Frame) -> float:
    """The fraction of the goal that lies under the block."""
    x, y, cos, sin = block
    dx, dy = goal[0] - x, goal[1] - y
    if dx * dx + dy * dy > _APART * _APART:
        return 0.0
    # The goal as seen from the block.
    x, y = cos * dx + sin * dy, cos * dy - sin * dx
    cos, sin = cos * goal[2] + sin * goal[3], cos * goal[3] - sin * goal[2]
    area = 0.0
    for side in range(len(_U)):
        start_x, start_y = x + cos * _U[side] - sin * _V[side], y + sin * _U[side] + cos * _V[side]
        dx, dy = cos * _DU[side] - sin * _DV[side], sin * _DU[side] + cos * _DV[side]
        area += _integral(start_x, start_y, dx, dy, _BAR) + _integral(start_x, start_y, dx, dy, _STEM)
    # Where nothing overlaps, the sides cancel only up to rounding.
    return clamp(area / BLOCK_AREA, 0.0, 1.0) if area > 1e-9 else 0.0


@fused
def _integral(x: float, y: float, dx: float, dy: float, box: tuple[float, float, float, float]) -> float:
    """Integrate the clamped x dy along (x, y) + t (dx, dy), for t from 0 to 1."""
    left, top, right, bottom = box
    begin, end = _between(y, dy, top, bottom, 0.0, 1.0)
    enter, leave = _between(x, dx, left, right, begin, end)
    before, after = clamp(x + dx * begin, left, right), clamp(x + dx * end, left, right)
    return dy * (before * (enter - begin) + 0.5 * (before + after) * (leave - enter) + after * (end - leave))


@fused
def _between(start: float, change: float, low: float, high: float, begin: float, end: float) -> tuple[float, float]:
    """The part of [begin, end] in which start + t change lies in [low, high]."""
    rate = 1.0 / (change if change != 0.0 else 1e-100)
    one, other = clamp((low - start) * rate, begin, end), clamp((high - start) * rate, begin, end)
    return (one if one < other else other), (other if one < other else one)
