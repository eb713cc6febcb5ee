"""The numbers that define Push-T, and where an episode starts. NumPy only, so that any simulator can share them.

Lengths are pixels of the world, whose y axis points down; angles are radians. A *pose* is (x, y, angle) of the block's
origin, the middle of the bar's outer edge. A *state* is the pusher's (x, y) followed by the block's pose. With
two pushers, the second one's (x, y) comes between them.
"""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Point = tuple[float, float]
Pose = tuple[float, float, float]

WORLD_SIZE = 512
GOAL_POSE: Pose = (256.0, 256.0, math.pi / 4)
MAX_STEPS = 300
SUCCESS_COVERAGE = 0.95

CONTROL_HZ = 10
SUBSTEPS = 10
SUBSTEP_SECONDS = 1 / (CONTROL_HZ * SUBSTEPS)

AGENTS = ("pusher_0", "pusher_1")
PUSHER_RADIUS = 15
POSITION_GAIN = 100.0
VELOCITY_GAIN = 20.0

WALL_RADIUS = 2
# One pixel off centre: the demonstrations were recorded so.
WALL_CORNERS = ((5, 5), (506, 5), (506, 506), (5, 506))

# The bar and the stem as (left, top, right, bottom), then as corners, in the block's frame.
BLOCK_BOXES = ((-60.0, 0.0, 60.0, 30.0), (-15.0, 30.0, 15.0, 120.0))
BLOCK_RECTANGLES = tuple(((x0, y0), (x1, y0), (x1, y1), (x0, y1)) for x0, y0, x1, y1 in BLOCK_BOXES)
BLOCK_AREA = sum((x1 - x0) * (y1 - y0) for x0, y0, x1, y1 in BLOCK_BOXES)
BLOCK_MASS = 1.0
# Neither is that of a uniform T. The centre is the unweighted mean of the rectangles' centres, and the moment counts
# the bar twice, about the origin: the demonstrations were recorded so.
BLOCK_COG: Point = (0.0, 45.0)
BLOCK_MOMENT = 3000.0

# The pusher can force the block through a wall. At this distance the block is out of sight and out of reach.
_BLOCK_MARGIN = WORLD_SIZE / 2
STATE_LOW = (0.0, 0.0, -_BLOCK_MARGIN, -_BLOCK_MARGIN, 0.0)
STATE_HIGH = (WORLD_SIZE, WORLD_SIZE, WORLD_SIZE + _BLOCK_MARGIN, WORLD_SIZE + _BLOCK_MARGIN, math.tau)


def state_bounds(pushers: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    return STATE_LOW[:2] * pushers + STATE_LOW[2:], STATE_HIGH[:2] * pushers + STATE_HIGH[2:]


def state_fields(pushers: int) -> tuple[str, ...]:
    bodies = (*("pusher", "second pusher")[:pushers], "block")
    return (*(f"{body} {axis}" for body in bodies for axis in "xy"), "block angle")


def own_views(states: NDArray[np.float64]) -> dict[str, NDArray[np.float64]]:
    """What each of two pushers observes of (..., 7) states: (..., 2, 5) as if it were alone, and the other's place."""
    return {"state": states[..., [[0, 1, 4, 5, 6], [2, 3, 4, 5, 6]]], "partner_pos": states[..., [[2, 3], [0, 1]]]}


def to_world(points: Iterable[Point], pose: Pose) -> list[Point]:
    """Where points of the block's frame lie when the block is at `pose`."""
    x, y, angle = pose
    cos, sin = math.cos(angle), math.sin(angle)
    return [(cos * u - sin * v + x, sin * u + cos * v + y) for u, v in points]


def sample_start(random: np.random.RandomState, pushers: int = 1) -> NDArray[np.float64]:
    """Draw a start. With `RandomState(i)` and legacy placement it is the start of demonstration i."""
    pusher = random.randint(50, 450), random.randint(50, 450)
    block = random.randint(100, 400), random.randint(100, 400)
    # A normal draw where a uniform one would be expected: the demonstrations were recorded so.
    angle = random.randn() * 2 * math.pi - math.pi
    # A second pusher draws last, so that a seed puts everything else where it does without one.
    partner = [random.randint(50, 450) for _ in range(2 * pushers - 2)]
    return np.array([*pusher, *partner, *block, angle])


def legacy_placement(start: NDArray[np.float64], cog: Point = BLOCK_COG) -> NDArray[np.float64]:
    """The state in which a drawn start ends up if the block is first positioned and then turned.

    Turning swings the block about its centre of gravity, so its origin leaves the drawn position: the demonstrations
    were recorded so. A recorded state already includes the swing and must not pass through here.
    """
    cos, sin = np.cos(start[..., -1]), np.sin(start[..., -1])
    state = np.array(start, dtype=np.float64)
    state[..., -3] += cog[0] - (cos * cog[0] - sin * cog[1])
    state[..., -2] += cog[1] - (sin * cog[0] + cos * cog[1])
    return state
