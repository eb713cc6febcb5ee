"""How much of the goal the block covers."""

import math

import shapely

from pusht_sim.geometry import BLOCK_AREA, BLOCK_BOXES, BLOCK_RECTANGLES, Pose, to_world


def coverage(block_pose: Pose, goal_pose: Pose) -> float:
    """The area that the block and the goal have in common, as a fraction of the goal's area."""
    # In the block's frame its two rectangles are upright, and clipping to an upright box is far cheaper than a general
    # intersection. Bar and stem do not overlap, so the areas of the four pairs add up.
    cos, sin = math.cos(block_pose[2]), math.sin(block_pose[2])
    dx, dy = goal_pose[0] - block_pose[0], goal_pose[1] - block_pose[1]
    relative_goal = (cos * dx + sin * dy, cos * dy - sin * dx, goal_pose[2] - block_pose[2])
    rectangles = shapely.polygons([to_world(corners, relative_goal) for corners in BLOCK_RECTANGLES])
    area = sum(sum(shapely.area(shapely.clip_by_rect(rectangles, *box)).tolist()) for box in BLOCK_BOXES)
    return min(area / BLOCK_AREA, 1.0)
