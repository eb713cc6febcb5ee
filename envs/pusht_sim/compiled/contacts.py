"""Where the block touches the walls and a pusher. Each search adds to `contacts` and returns how many there now are."""

import math

import numpy as np

from pusht_sim import geometry
from pusht_sim.compiled.jit import clamp, fused
from pusht_sim.compiled.layout import RECTANGLES, WALLS, Record, Records
from pusht_sim.geometry import BLOCK_COG, BLOCK_MASS, BLOCK_MOMENT, PUSHER_RADIUS, SUBSTEP_SECONDS, WALL_RADIUS

# pymunk's defaults: the overlap that it tolerates, the fraction of the rest that a substep removes, and the substeps
# for which it remembers a contact that has ended.
_SLOP = 0.1
_RECOVERY = 1 - (0.9**60) ** SUBSTEP_SECONDS
_MEMORY = 3
# Overlap only ever decays towards the slop. Ignoring the last of it lets a block come to rest against a wall.
_NEGLIGIBLE = 1e-7

# Boxes and corners about the centre of gravity. Side i runs from corner i to corner i + 1.
_BOXES = np.array(geometry.BLOCK_BOXES) - np.tile(BLOCK_COG, 2)
_CORNERS = np.array(geometry.BLOCK_RECTANGLES) - BLOCK_COG
_CENTRES = _CORNERS.mean(axis=1)
_HALF_SIZES = _CORNERS[:, 2] - _CENTRES
_REACH = float(np.linalg.norm(_CORNERS, axis=-1).max()) + WALL_RADIUS

_NEAR, _FAR = (float(bound(np.ravel(geometry.WALL_CORNERS))) for bound in (min, max))
_MIDDLE, _HALF_ROOM = (_NEAR + _FAR) / 2, (_FAR - _NEAR) / 2


@fused
def find_pusher(block: Record, pusher: Record, number: int, touches: Records, contacts: Records, count: int) -> int:
    dx, dy = pusher.x - block.x, pusher.y - block.y
    u, v = block.cos * dx + block.sin * dy, block.cos * dy - block.sin * dx
    for rectangle in range(RECTANGLES - 1, -1, -1):  # The solver takes contacts last to first.
        left, top = _BOXES[rectangle, 0], _BOXES[rectangle, 1]
        right, bottom = _BOXES[rectangle, 2], _BOXES[rectangle, 3]
        nu, nv = clamp(u, left, right) - u, clamp(v, top, bottom) - v
        square = nu * nu + nv * nv
        if square > PUSHER_RADIUS * PUSHER_RADIUS:
            continue
        if nu != 0.0 and nv != 0.0 and square > 0.0:
            distance = math.sqrt(square)
            nu, nv = nu / distance, nv / distance
        else:  # Facing a side, or inside, where the nearest side counts.
            nu, nv, distance = 1.0, 0.0, left - u
            if u - right > distance:
                nu, nv, distance = -1.0, 0.0, u - right
            if top - v > distance:
                nu, nv, distance = 0.0, 1.0, top - v
            if v - bottom > distance:
                nu, nv, distance = 0.0, -1.0, v - bottom
        nx, ny = block.cos * nu - block.sin * nv, block.sin * nu + block.cos * nv
        contact = contacts[count]
        _describe(contact, nx, ny, u * nv - v * nu, distance - PUSHER_RADIUS, pusher.vx * nx + pusher.vy * ny)
        contact.touch, contact.end = (WALLS + number) * RECTANGLES + rectangle, 0
        touch = touches[contact.touch]
        age = block.clock - touch.clock
        contact.impulse = touch.first if age <= _MEMORY else 0.0
        contact.unapplied = 0.0 if age == 1 else contact.impulse
        touch.clock = block.clock
        count += 1
    return count


@fused
def near_walls(block: Record) -> bool:
    return abs(block.x - _MIDDLE) > _HALF_ROOM - _REACH or abs(block.y - _MIDDLE) > _HALF_ROOM - _REACH


@fused
def find_walls(block: Record, touches: Records, contacts: Records, count: int) -> int:
    for axis in range(2):
        # (au, av) is this axis of the world in the block's frame. Only the nearer of its two walls can be in reach.
        position, along = (block.x, block.y) if axis == 0 else (block.y, block.x)
        au, av = (block.cos, -block.sin) if axis == 0 else (block.sin, block.cos)
        far = position > _MIDDLE
        offset = position - (_FAR if far else _NEAR)
        if abs(offset) > _REACH:
            continue
        for rectangle in range(RECTANGLES - 1, -1, -1):
            centre = offset + au * _CENTRES[rectangle, 0] + av * _CENTRES[rectangle, 1]
            extent = abs(au) * _HALF_SIZES[rectangle, 0] + abs(av) * _HALF_SIZES[rectangle, 1]
            if abs(centre) > extent + WALL_RADIUS:
                continue
            # A wall is thin: it expels a rectangle to whichever side its centre is on.
            sign = 1.0 if centre > 0.0 else -1.0
            nx, ny = (sign, 0.0) if axis == 0 else (0.0, sign)
            nu, nv = sign * au, sign * av
            side = (3 if nu > 0.0 else 1) if abs(nu) > abs(nv) else (0 if nv > 0.0 else 2)
            index = (2 * axis + far) * RECTANGLES + rectangle
            touch = touches[index]
            age = block.clock - touch.clock
            known = age <= _MEMORY and side == touch.side
            for end in range(2):
                u, v = _CORNERS[rectangle, (side + end) & 3, 0], _CORNERS[rectangle, (side + end) & 3, 1]
                gap = sign * offset + nu * u + nv * v - WALL_RADIUS
                # Walls end, but a corner just past an end belongs to a side that still touches the wall.
                corner_along = along + (au * v - av * u) * (1.0 if axis == 0 else -1.0)
                if gap <= 0.0 and abs(corner_along - _MIDDLE) < _HALF_ROOM + _REACH:
                    contact = contacts[count]
                    _describe(contact, nx, ny, u * nv - v * nu, gap, 0.0)
                    contact.touch, contact.end = index, end
                    contact.impulse = (touch.second if end else touch.first) if known else 0.0
                    contact.unapplied = 0.0 if age == 1 else contact.impulse
                    count += 1
            touch.clock, touch.side, touch.first, touch.second = block.clock, side, 0.0, 0.0
    return count


@fused
def _describe(contact: Record, nx: float, ny: float, arm: float, gap: float, speed: float) -> None:
    contact.nx, contact.ny, contact.arm, contact.speed = nx, ny, arm, speed
    contact.mass = 1.0 / (1 / BLOCK_MASS + arm * arm * (1 / BLOCK_MOMENT))
    contact.escape = (-gap - _SLOP) * (_RECOVERY / SUBSTEP_SECONDS) if gap < -_SLOP - _NEGLIGIBLE else 0.0
    contact.nudge = 0.0
