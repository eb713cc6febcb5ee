"""Turn what a caller passes into plain floats, or say what is wrong with it."""

import math
import reprlib

import numpy as np
from numpy.typing import ArrayLike

from pusht_sim.geometry import WORLD_SIZE, Point, Pose, state_bounds, state_fields


def finite_numbers(value: ArrayLike, name: str, fields: tuple[str, ...]) -> list[float]:
    """Check that `value` has one finite float for each of `fields`."""
    try:
        array = np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError):
        found = reprlib.repr(value)
    else:
        if array.shape != (len(fields),):
            found = f"shape {array.shape}"
        elif all(map(math.isfinite, numbers := array.tolist())):
            return numbers
        else:
            found = str(numbers)
    raise ValueError(f"{name} must be {len(fields)} finite numbers ({', '.join(fields)}); got {found}")


def as_point(value: ArrayLike, name: str) -> Point:
    x, y = finite_numbers(value, name, ("x", "y"))
    return x, y


def as_goal_pose(value: ArrayLike) -> Pose:
    x, y, angle = finite_numbers(value, "goal_pose", ("x", "y", "angle"))
    if not (0 <= x <= WORLD_SIZE and 0 <= y <= WORLD_SIZE):
        raise ValueError(f"goal_pose must lie in the world, with x and y in [0, {WORLD_SIZE}]; got ({x}, {y})")
    return x, y, angle


def as_state(value: ArrayLike, pushers: int = 1) -> list[float]:
    """Check that a state lies within the observation space, except that any angle is allowed."""
    fields = state_fields(pushers)
    state = finite_numbers(value, "state", fields)
    for field, number, low, high in zip(fields[:-1], state, *state_bounds(pushers), strict=False):
        if not low <= number <= high:
            raise ValueError(f"state: {field} must be in [{low:g}, {high:g}]; got {number}")
    return state


def as_size(value: int, name: str) -> int:
    if not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a positive whole number of pixels; got {value!r}")
    return int(value)
