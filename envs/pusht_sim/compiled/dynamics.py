"""Stepping episodes through time, in the order of pymunk's substep: move, find contacts, solve."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pusht_sim.compiled import layout, threads
from pusht_sim.compiled.contacts import find_pusher, find_walls, near_walls
from pusht_sim.compiled.jit import clamp, fused, kernel
from pusht_sim.compiled.layout import Record, Records
from pusht_sim.compiled.overlap import Frame, coverage
from pusht_sim.compiled.solver import solve
from pusht_sim.geometry import (
    BLOCK_COG,
    POSITION_GAIN,
    STATE_HIGH,
    STATE_LOW,
    SUBSTEP_SECONDS,
    SUBSTEPS,
    VELOCITY_GAIN,
    WORLD_SIZE,
    Pose,
)

_ROWS_PER_THREAD = 1024
_INTERLEAVED = 4
_UNMEASURED = -1.0
_WORLD = float(WORLD_SIZE)
_LOW, _HIGH = STATE_LOW[2], STATE_HIGH[2]

Numbers = tuple[int, ...]


class Worlds:
    """The bodies of `count` episodes. `states` shows each one's pushers, (x, y) apiece, and then its block's pose."""

    def __init__(self, count: int, goal_pose: Pose, pushers: int) -> None:
        self.states = np.zeros((count, 2 * pushers + 3))
        # A tuple's length is part of its type, so each number of pushers gets code of its own, without a loop.
        self._numbers = tuple(range(pushers))
        self._goal = (*goal_pose[:2], math.cos(goal_pose[2]), math.sin(goal_pose[2]))
        self._blocks = np.zeros(count, layout.BLOCK)
        self._pushers = np.zeros((count, pushers), layout.PUSHER)
        self._touches = np.zeros((count, (layout.WALLS + pushers) * layout.RECTANGLES), layout.TOUCH)

    def place(self, rows: NDArray[np.int64], states: NDArray[np.float64]) -> NDArray[np.float64]:
        """Put the rows at rest in `states`. Returns their coverage."""
        _place(rows, states, self._blocks, self._pushers, self._touches)
        # This substep moves nothing. It finds the contacts, as the reference's does.
        return self.step(rows, states[:, :-3].copy(), substeps=1)

    def step(
        self, rows: NDArray[np.int64], targets: NDArray[np.float64], substeps: int = SUBSTEPS
    ) -> NDArray[np.float64]:
        """Drive the pushers of distinct rows towards `targets`, (x, y) apiece. Returns the rows' coverage."""
        covered = np.empty(len(rows))
        bodies = self._numbers, self._blocks, self._pushers, self._touches

        def work(part: slice) -> None:
            contacts = np.empty(layout.CONTACTS, layout.CONTACT)
            _step(rows[part], targets[part], substeps, self._goal, *bodies, contacts, self.states, covered[part])

        threads.share(work, len(rows), _ROWS_PER_THREAD)
        return covered


@kernel
def _place(
    rows: NDArray[np.int64], states: NDArray[np.float64], blocks: Records, pushers: Records, touches: Records
) -> None:
    for index in range(len(rows)):
        row = rows[index]
        for number in range(pushers.shape[1]):
            pusher = pushers[row, number]
            pusher.x, pusher.y = states[index, 2 * number], states[index, 2 * number + 1]
            pusher.vx = pusher.vy = 0.0
        block = blocks[row]
        block.angle = states[index, -1]
        block.cos, block.sin = math.cos(block.angle), math.sin(block.angle)
        x, y = _origin_to_centre(block)
        block.x, block.y = states[index, -3] + x, states[index, -2] + y
        block.dx = block.dy = block.turn = 0.0
        block.clock = 0
        for number in range(touches.shape[1]):
            touch = touches[row, number]
            touch.clock, touch.side, touch.first, touch.second = 0, 0, 0.0, 0.0


@kernel
def _step(
    rows: NDArray[np.int64],
    targets: NDArray[np.float64],
    substeps: int,
    goal: Frame,
    numbers: Numbers,
    blocks: Records,
    pushers: Records,
    touches: Records,
    contacts: Records,
    states: NDArray[np.float64],
    covered: NDArray[np.float64],
) -> None:
    # A substep is one long chain of dependent operations. Taking a few rows in turn lets the processor overlap them.
    for first in range(0, len(rows), _INTERLEAVED):
        last = first + _INTERLEAVED if first + _INTERLEAVED < len(rows) else len(rows)
        for _ in range(substeps):
            for index in range(np.uint64(first), np.uint64(last)):
                row = np.uint64(rows[index])
                _substep(numbers, blocks[row], pushers[row], touches[row], targets[index], contacts)
        for index in range(np.uint64(first), np.uint64(last)):
            row = np.uint64(rows[index])
            covered[index] = _measure(numbers, blocks[row], pushers[row], goal, states[row])


@fused
def _substep(
    numbers: Numbers, block: Record, pushers: Records, touches: Records, targets: NDArray[np.float64], contacts: Records
) -> None:
    block.clock += 1
    moving = block.dx != 0.0 or block.dy != 0.0 or block.turn != 0.0 or block.clock == 1
    if moving:
        _move(block)
    count: Any = np.int64(0)  # A literal 0 would have each callee compiled a second time.
    for number in range(len(numbers)):
        _drive(pushers[number], targets[2 * number], targets[2 * number + 1])
        count = find_pusher(block, pushers[number], number, touches, contacts, count)
    # Walls that have left the block at rest will do so again.
    if (moving or count > 0) and near_walls(block):
        count = find_walls(block, touches, contacts, count)
    if count:
        solve(block, touches, contacts, count)


@fused
def _measure(numbers: Numbers, block: Record, pushers: Records, goal: Frame, state: NDArray[np.float64]) -> float:
    """Bring `state` up to date, and return the coverage."""
    for number in range(len(numbers)):
        state[2 * number] = clamp(pushers[number].x, 0.0, _WORLD)
        state[2 * number + 1] = clamp(pushers[number].y, 0.0, _WORLD)
    if block.coverage == _UNMEASURED:
        x, y = _origin_to_centre(block)
        x, y = block.x - x, block.y - y
        block.coverage = coverage((x, y, block.cos, block.sin), goal)
        state[-3], state[-2] = clamp(x, _LOW, _HIGH), clamp(y, _LOW, _HIGH)
        state[-1] = clamp(block.angle - np.floor(block.angle / math.tau) * math.tau, 0.0, math.tau)
    return block.coverage


@fused
def _origin_to_centre(block: Record) -> tuple[float, float]:
    u, v = BLOCK_COG
    return block.cos * u - block.sin * v, block.sin * u + block.cos * v


@fused
def _drive(pusher: Record, target_x: float, target_y: float) -> None:
    target_x, target_y = clamp(target_x, 0.0, _WORLD), clamp(target_y, 0.0, _WORLD)
    pull, kept = POSITION_GAIN * SUBSTEP_SECONDS, 1 - VELOCITY_GAIN * SUBSTEP_SECONDS
    pusher.vx = kept * pusher.vx + pull * (target_x - pusher.x)
    pusher.vy = kept * pusher.vy + pull * (target_y - pusher.y)
    pusher.x += pusher.vx * SUBSTEP_SECONDS
    pusher.y += pusher.vy * SUBSTEP_SECONDS


@fused
def _move(block: Record) -> None:
    turn = block.turn
    block.x += block.dx
    block.y += block.dy
    block.angle += turn
    block.coverage = _UNMEASURED
    block.dx = block.dy = block.turn = 0.0
    if abs(turn) < 0.03:
        # For so small a turn these series are exact to rounding, and much quicker than the library's functions.
        square = turn * turn
        fourth = square * square
        cos = (1.0 - square * (1 / 2)) + fourth * (1 / 24 - square * (1 / 720))
        sin = turn * ((1.0 - square * (1 / 6)) + fourth * (1 / 120 - square * (1 / 5040)))
        block.cos, block.sin = block.cos * cos - block.sin * sin, block.sin * cos + block.cos * sin
    else:
        block.cos, block.sin = math.cos(block.angle), math.sin(block.angle)
