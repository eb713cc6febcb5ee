"""The units of an arm's joints, which LeRobot stores nowhere, told from the values themselves.

The SO-100, SO-101, Koch, OMX and LeKiwi arms report the same names in either of two units. From an encoder's `tick`
and the ticks `low` and `high` of its calibration, LeRobot computes

    degrees    = (tick - (low + high) / 2) * 360 / 4095
    normalized = (clip(tick, low, high) - low) / (high - low) * 200 - 100

so the readings of each lie on a grid of their own, and a few readings show which.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

Units = Literal["degrees", "normalized", "radians"]
SIDES = ("left_", "right_")
SERVO_JOINTS = ("elbow_flex.pos", "shoulder_lift.pos", "shoulder_pan.pos", "wrist_flex.pos", "wrist_roll.pos")
TICKS = 4095
NORMALIZED_END = 100.0
ROUNDING = 3e-5
"""The error that float32 leaves in a reading."""
FEWEST_READINGS = 3
"""A number falls on a grid by chance about once in a thousand times, so this many must, apart from round ones."""


def arms(names: Sequence[str]) -> dict[str, list[str]]:
    """The joint positions among `names`, by their arm's prefix. A gripper runs from 0 to 100 in either unit."""
    found: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        if name.endswith(".pos") and "gripper" not in name:
            found.setdefault(next((side for side in SIDES if name.startswith(side)), ""), []).append(name)
    return found


def is_servo_arm(joints: Sequence[str]) -> bool:
    """Whether these are the joints of an arm that LeRobot reads in either of the two units."""
    return bool(joints) and sum(name.endswith(SERVO_JOINTS) for name in joints) == len(joints) == len(SERVO_JOINTS)


def units_by_arm(names: Sequence[str], values: np.ndarray) -> dict[str, Units]:
    """The units of each arm among the entries `names` whose `values`, (steps, entries), show them."""
    ranges = np.array([values.min(axis=0), values.max(axis=0)])
    found = {side: recorded_units(ranges[:, [*map(names.index, joints)]]) for side, joints in arms(names).items()}
    return {side: units for side, units in found.items() if units}


def recorded_units(ranges: np.ndarray) -> Units | None:
    """The units of recordings whose lowest and highest readings are `ranges`, (2, joints). None if they do not show."""
    peak = np.abs(ranges).max()
    if shows_degrees(ranges):
        return "degrees"
    if peak <= math.tau:
        return "radians"
    spans = np.arange(1, TICKS + 1)[:, None, None]  # Every `high - low` that a joint can have.
    on_a_grid = _on_grid(ranges + NORMALIZED_END, 2 * NORMALIZED_END / spans).all(axis=1).any(axis=0)
    clipped = abs(peak - NORMALIZED_END) <= ROUNDING
    return "normalized" if clipped or (on_a_grid.all() and _enough(ranges)) else None


def shows_degrees(readings: np.ndarray) -> bool:
    """Whether these readings, of any shape, cannot be normalized ones or radians."""
    on_grid = _on_grid(readings, 180 / TICKS).all() and _enough(readings)
    return bool(on_grid or np.abs(readings).max() > NORMALIZED_END + ROUNDING)


def _on_grid(values: np.ndarray, spacing: np.ndarray | float) -> np.ndarray:
    places = values.astype(np.float64) / spacing
    return np.abs(places - places.round()) * spacing <= ROUNDING


def _enough(readings: np.ndarray) -> bool:
    """Round numbers lie on many grids, whoever wrote them."""
    return len(np.unique(readings[~_on_grid(readings, 0.05)])) >= FEWEST_READINGS
