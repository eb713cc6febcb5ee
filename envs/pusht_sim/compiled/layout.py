"""The records in which the compiled physics keeps its state."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pusht_sim.geometry import BLOCK_BOXES, WALL_CORNERS

# Compiled code reads a record's fields as attributes.
Record = Any
Records = NDArray[Any]

WALLS = len(WALL_CORNERS)
RECTANGLES = len(BLOCK_BOXES)
MOST_PUSHERS = 2

# At most two walls are in reach, and each meets a rectangle in at most two points.
CONTACTS = (2 * 2 + MOST_PUSHERS) * RECTANGLES


def _floats(names: str) -> list[tuple[str, str]]:
    return [(name, "f8") for name in names.split()]


PUSHER = np.dtype(_floats("x y vx vy"))

# (x, y) is the centre of gravity. (dx, dy, turn) is the move that the next substep will make; `clock` counts substeps.
BLOCK = np.dtype([*_floats("x y angle cos sin dx dy turn coverage"), ("clock", "i8")])

# What is remembered of a rectangle and an obstacle: the substep in which they last touched, with which side of the
# rectangle, and the impulses at the two ends of that side. A pusher touches in one point and uses `first` alone.
# Touch `obstacle * RECTANGLES + rectangle` belongs to that pair. The walls come first, then the pushers.
TOUCH = np.dtype([("clock", "i8"), ("side", "i8"), *_floats("first second")])

# A point of contact within one substep. The normal points into the block, and `arm` is its lever about the centre of
# gravity. `speed` is the obstacle's along the normal. `impulse` moves the block with the obstacle, while `nudge`
# removes overlap at the speed `escape`. `touch` and `end` say where the impulse is remembered. A contact that was
# briefly interrupted keeps its impulse `unapplied`, which lets it pull by that much: pymunk's does the same.
# `coupling[k]` is how much less impulse it needs for each unit given to the contact k places before it.
CONTACT = np.dtype(
    [
        *_floats("nx ny arm mass speed escape impulse nudge unapplied"),
        ("coupling", "f8", (CONTACTS,)),
        ("touch", "i8"),
        ("end", "i8"),
    ]
)
