"""Telling depth and point clouds from other numbers of their shape."""

import re
from typing import Literal

from diffusion_policy.datasets.columns.pixels import MIN_SIDE

FEWEST_POINTS = 64
"""Fewer are more likely places in a fixed order, such as a hand's joints."""

_DEPTH = re.compile(r"depth|disparity")
_CLOUD = re.compile(r"cloud|pcd|xyz|(?<![a-z])(pcl?s?|points?|pts)(?![a-z])")

Ranged = tuple[Literal["depth", "points"], tuple[int, ...]]


def by_shape(shape: tuple[int, ...]) -> Ranged | None:
    """The kind that rows of this stored shape could be, and their shape as it is read."""
    if len(shape) == 2 and shape[1] in (3, 6):
        return "points", shape
    sides = shape[:2] if shape[2:] == (1,) else shape[1:] if len(shape) == 3 and shape[0] == 1 else shape
    return ("depth", sides) if len(sides) == 2 and min(sides) >= MIN_SIDE else None


def by_name(key: str, shape: tuple[int, ...]) -> Ranged | None:
    """As `by_shape`, if the name agrees."""
    if (found := by_shape(shape)) is None:
        return None
    if found[0] == "depth":
        return found if _DEPTH.search(key.lower()) else None
    return found if _CLOUD.search(key.lower()) and shape[0] >= FEWEST_POINTS else None
