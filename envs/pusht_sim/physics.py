"""The pushers, the block and the walls in pymunk."""

import math
from collections.abc import Sequence
from typing import Any

import pymunk

from pusht_sim import geometry
from pusht_sim.geometry import POSITION_GAIN, SUBSTEP_SECONDS, SUBSTEPS, VELOCITY_GAIN, Point, Pose


class World:
    """One episode's bodies, starting at rest in `state`.

    The solver remembers contacts from step to step, so an episode is repeatable only in a world of its own.
    """

    def __init__(self, state: Sequence[float], cog: Point = geometry.BLOCK_COG, damping: float = 0.0) -> None:
        self.space = pymunk.Space()
        # pymunk's damping is the fraction of velocity left after a second: at 0 the block stops when contact ends.
        self.space.damping = damping

        # No shape is given friction or elasticity, not even the block: the demonstrations were recorded so.
        corners = geometry.WALL_CORNERS
        for start, end in zip(corners, (*corners[1:], corners[0]), strict=True):
            self.space.add(pymunk.Segment(self.space.static_body, start, end, geometry.WALL_RADIUS))

        self.pushers = [pymunk.Body(body_type=pymunk.Body.KINEMATIC) for _ in state[:-3:2]]
        for pusher in self.pushers:
            disc = pymunk.Circle(pusher, geometry.PUSHER_RADIUS)
            disc.filter = pymunk.ShapeFilter(group=1)  # Pushers pass through each other.
            self.space.add(pusher, disc)

        self.block = pymunk.Body(geometry.BLOCK_MASS, geometry.BLOCK_MOMENT)
        self.block.center_of_gravity = cog
        self.space.add(self.block, *(pymunk.Poly(self.block, rectangle) for rectangle in geometry.BLOCK_RECTANGLES))

        self._contact_points = 0
        space: Any = self.space  # pymunk 6 and 7 each lack the other's method.
        if hasattr(space, "on_collision"):
            space.on_collision(post_solve=self._count_contacts)
        else:
            space.add_default_collision_handler().post_solve = self._count_contacts

        for index, pusher in enumerate(self.pushers):
            pusher.position = state[2 * index], state[2 * index + 1]
        self._place_block(*state[-3:])
        # This substep moves nothing. It finds the contacts, as a substep did before each demonstration's first action.
        self.space.step(SUBSTEP_SECONDS)

    @property
    def block_pose(self) -> Pose:
        """The block's (x, y, angle). The angle is not wrapped, so it counts whole turns."""
        x, y = self.block.position
        return x, y, self.block.angle

    def step(self, *targets: Point) -> int:
        """Drive each pusher towards its target for one control period. Returns contact points a substep, rounded up."""
        self._contact_points = 0
        substep = self.space.step
        # Nothing else changes a kinematic body's velocity, so it is read from pymunk only once.
        drives = [
            (pusher, *target, list(pusher.velocity)) for pusher, target in zip(self.pushers, targets, strict=True)
        ]
        for _ in range(SUBSTEPS):
            for pusher, target_x, target_y, velocity in drives:
                (x, y), (vx, vy) = pusher.position, velocity
                vx += (POSITION_GAIN * (target_x - x) - VELOCITY_GAIN * vx) * SUBSTEP_SECONDS
                vy += (POSITION_GAIN * (target_y - y) - VELOCITY_GAIN * vy) * SUBSTEP_SECONDS
                pusher.velocity = velocity[:] = vx, vy
            substep(SUBSTEP_SECONDS)
        return math.ceil(self._contact_points / SUBSTEPS)

    def __getstate__(self) -> tuple[dict[str, Any], Pose]:
        return self.__dict__, self.block_pose

    def __setstate__(self, state: tuple[dict[str, Any], Pose]) -> None:
        # pymunk 6 misplaces a copied body whose centre of gravity is not its origin.
        attributes, pose = state
        self.__dict__.update(attributes)
        self._place_block(*pose)

    def _place_block(self, x: float, y: float, angle: float) -> None:
        # Angle first: turning a body moves its origin.
        self.block.angle = angle
        self.block.position = x, y

    def _count_contacts(self, arbiter: pymunk.Arbiter, space: pymunk.Space, data: object) -> None:
        self._contact_points += len(arbiter.contact_point_set.points)
