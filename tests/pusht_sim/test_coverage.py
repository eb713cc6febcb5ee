import itertools
import math

import numpy as np
import pytest
import shapely
from shapely import affinity

from pusht_sim.coverage import coverage

T = shapely.Polygon([(-60, 0), (60, 0), (60, 30), (15, 30), (15, 120), (-15, 120), (-15, 30), (-60, 30)])


def overlay_coverage(*poses):
    block, goal = (
        affinity.translate(affinity.rotate(T, angle, origin=(0, 0), use_radians=True), x, y) for x, y, angle in poses
    )
    return shapely.intersection(block, goal, grid_size=1e-7).area / 6300


@pytest.mark.parametrize(
    ("pose", "area"),
    [
        ((200, 200, 0), 6300),
        ((200, 200, 2 * math.pi), 6300),
        ((210, 200, 0), 110 * 30 + 20 * 90),
        ((200, 230, 0), 30 * 90),
        ((200, 230, math.pi), 120 * 30),
        ((200, 320, 0), 0),
        ((450, 450, 1), 0),
    ],
)
def test_known_areas(pose, area):
    assert coverage(pose, (200, 200, 0)) == pytest.approx(area / 6300, abs=1e-12)


def test_random_poses_agree_with_a_general_intersection():
    for block, goal in np.random.default_rng(0).uniform((200, 200, -7), (300, 300, 7), (300, 2, 3)):
        assert coverage(tuple(block), tuple(goal)) == pytest.approx(overlay_coverage(block, goal), abs=1e-7)


def test_shared_edges_and_corners_agree_with_a_general_intersection():
    offsets = range(-120, 121, 15)
    for x, y, quarter_turns in itertools.product(offsets, offsets, range(4)):
        goal = (x, y, quarter_turns * math.pi / 2)
        assert coverage((0, 0, 0), goal) == pytest.approx(overlay_coverage((0, 0, 0), goal), abs=1e-7), goal
