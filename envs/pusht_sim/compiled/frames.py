"""Drawing many states. Each frame is a copy of the scenery, with only the pixels under a moving shape recomputed."""

import math

import numpy as np
from numpy.typing import NDArray

from pusht_sim.compiled import shading, threads
from pusht_sim.compiled.jit import inlined, kernel
from pusht_sim.compiled.layout import RECTANGLES
from pusht_sim.compiled.shading import ANY_CODE, BLOCK_CODE, PERIOD, PUSHER_CODE, SAMPLES, SIZE
from pusht_sim.compiled.stamps import LONGEST, MARGIN, PUSHER_STAMPS, Stamps, stamps
from pusht_sim.geometry import BLOCK_RECTANGLES, PUSHER_RADIUS, WORLD_SIZE, Pose

_PUSHERS = 1
_ROWS_PER_THREAD = 64
_CORNERS = np.array(BLOCK_RECTANGLES)
# How many samples precede each coordinate, from -WORLD_SIZE on: no state puts a shape further out.
_SAMPLES_BEFORE = np.searchsorted(SAMPLES, np.arange(-WORLD_SIZE, 2 * WORLD_SIZE)).astype(np.uint8)

# A shape is convex and under 63 samples wide, so three numbers describe a row of its samples, counted from its left:
# the first that it covers, the one after the last, and a bit for each one on its rim.
_BEGIN, _END, _RIM = range(3)
_EMPTY = 62

# numba spares unsigned indices its test for negative ones.
_at = np.uint64


def draw(states: NDArray[np.float64], goal_pose: Pose, frames: NDArray[np.uint8]) -> None:
    """Fill `frames`, (n, SIZE, SIZE, 3), from n states within the observation space."""
    picture, codes = shading.scenery(goal_pose)
    tables = (picture.ravel(), codes.ravel(), shading.shades(), stamps())
    flat = frames.reshape(len(frames), picture.size)

    def work(part: slice) -> None:
        shape = np.zeros((len(SAMPLES), 3), np.int64)
        shape[:, _BEGIN] = _EMPTY
        _draw(states[part], *tables, np.empty((4, 3), np.int64), shape, np.empty(codes.size, np.uint16), flat[part])

    threads.share(work, len(states), _ROWS_PER_THREAD)


@kernel
def _draw(
    states: NDArray[np.float64],
    scenery: NDArray[np.uint8],
    scenery_codes: NDArray[np.uint16],
    shades: NDArray[np.uint32],
    stamps: Stamps,
    parts: NDArray[np.int64],
    shape: NDArray[np.int64],
    codes: NDArray[np.uint16],
    frames: NDArray[np.uint8],
) -> None:
    for index in range(len(states)):
        state, frame = states[index], frames[index]
        for byte in range(SIZE * SIZE * 3):
            frame[_at(byte)] = scenery[_at(byte)]
        for pixel in range(SIZE * SIZE):
            codes[_at(pixel)] = scenery_codes[_at(pixel)]

        for layer in range(_PUSHERS + RECTANGLES):
            if layer < _PUSHERS:
                count, code, leftmost = PUSHER_STAMPS, PUSHER_CODE, _pusher_parts(state, layer, parts)
            else:
                count, code, leftmost = 4, BLOCK_CODE, _rectangle_parts(state, layer - _PUSHERS, stamps, parts)
            left = _samples_before(leftmost) >> 1
            top, bottom = _sample(parts, count, stamps, left, shape)
            _paint(shape, left, top, bottom, code, shades, codes, frame)


@inlined
def _pusher_parts(state: NDArray[np.float64], number: int, parts: NDArray[np.int64]) -> int:
    """Fill `parts` with the x, y and stamp of each part of the rim. Returns a column left of them all."""
    x, y = int(np.rint(state[2 * number])), int(np.rint(state[2 * number + 1]))
    for half in range(PUSHER_STAMPS):
        parts[half, 0], parts[half, 1], parts[half, 2] = x, y, half
    return x - PUSHER_RADIUS


@inlined
def _rectangle_parts(state: NDArray[np.float64], number: int, stamps: Stamps, parts: NDArray[np.int64]) -> int:
    """Do what `_pusher_parts` does, for one of the block's rectangles."""
    cos, sin = math.cos(state[-1]), math.sin(state[-1])
    for corner in range(4):
        u, v = _CORNERS[number, corner, 0], _CORNERS[number, corner, 1]
        parts[corner, 0] = np.rint(cos * u - sin * v + state[-3])
        parts[corner, 1] = np.rint(sin * u + cos * v + state[-2])
    leftmost = parts[0, 0]
    for corner in range(4):
        x, y, following = parts[corner, 0], parts[corner, 1], (corner + 1) & 3
        parts[corner, 2] = stamps.of_step[LONGEST + parts[following, 1] - y, LONGEST + parts[following, 0] - x]
        leftmost = x if x < leftmost else leftmost
    return leftmost - MARGIN


@inlined
def _samples_before(coordinate: int) -> int:
    return np.int64(_SAMPLES_BEFORE[_at(coordinate + WORLD_SIZE)])  # type: ignore[return-value]


@inlined
def _sample(
    parts: NDArray[np.int64], count: int, stamps: Stamps, left: int, shape: NDArray[np.int64]
) -> tuple[int, int]:
    """Enter the parts into the empty `shape`, whose bits start at pixel `left`. Returns its range of pixel rows."""
    top, bottom = 2 * SIZE, 0
    for part in range(count):
        x, stamp = parts[part, 0], parts[part, 2]
        y, first = parts[part, 1] + stamps.top[stamp], stamps.first[stamp]
        above, below = _samples_before(y), _samples_before(y + stamps.first[stamp + 1] - first)
        top, bottom = (above if above < top else top), (below if below > bottom else bottom)
        for row in range(_at(above), _at(below)):
            run = _at(first + SAMPLES[row] - y)
            begin = _samples_before(x + stamps.runs[run, 0]) - 2 * left
            end = _samples_before(x + stamps.runs[run, 1]) - 2 * left
            old_begin, old_end = shape[row, _BEGIN], shape[row, _END]
            shape[row, _BEGIN] = begin if begin < old_begin else old_begin
            shape[row, _END] = end if end > old_end else old_end
            shape[row, _RIM] |= (1 << end) - (1 << begin)
        last = stamps.first[stamp + 1] - 1
        if stamps.speck[stamp] and below > above and SAMPLES[below - 1] == y + last - first:
            column = x + stamps.runs[last, 1] + 1
            begin, end = _samples_before(column) - 2 * left, _samples_before(column + 1) - 2 * left
            shape[below - 1, _RIM] |= (1 << end) - (1 << begin)
    return top >> 1, (bottom + 1) >> 1


@inlined
def _paint(
    shape: NDArray[np.int64],
    left: int,
    top: int,
    bottom: int,
    fill_code: int,
    shades: NDArray[np.uint32],
    codes: NDArray[np.uint16],
    frame: NDArray[np.uint8],
) -> None:
    """Lay `shape` over the frame and its codes, and leave it empty."""
    for row in range(top, bottom):
        upper_begin, upper_end, upper_cover, upper_rim = _take(shape, 2 * row)
        lower_begin, lower_end, lower_cover, lower_rim = _take(shape, 2 * row + 1)
        begin = upper_begin if upper_begin < lower_begin else lower_begin
        end = upper_end if upper_end > lower_end else lower_end
        row_phase = _at(row % PERIOD)
        for column in range(begin >> 1, (end + 1) >> 1):
            shift = 2 * column
            cover = ((upper_cover >> shift) & 3) | (((lower_cover >> shift) & 3) << 2)
            rim = ((upper_rim >> shift) & 3) | (((lower_rim >> shift) & 3) << 2)
            pixel = row * SIZE + left + column
            code = (codes[_at(pixel)] & ~(cover * ANY_CODE)) | (cover * fill_code) | rim
            codes[_at(pixel)] = code
            shade = shades[row_phase, _at(left + column) % _at(PERIOD), _at(code)]
            frame[_at(3 * pixel)] = shade
            frame[_at(3 * pixel + 1)] = shade >> 8
            frame[_at(3 * pixel + 2)] = shade >> 16


@inlined
def _take(shape: NDArray[np.int64], row: int) -> tuple[int, int, int, int]:
    """Empty a row of samples. Returns its begin and end, the bits that it covered, and those of its rim."""
    begin, end, rim = shape[_at(row), _BEGIN], shape[_at(row), _END], shape[_at(row), _RIM]
    shape[_at(row), _BEGIN], shape[_at(row), _END], shape[_at(row), _RIM] = _EMPTY, 0, 0
    cover = (((1 << end) - 1) & -(1 << begin)) | rim
    # A speck lies beyond the end, by at most two samples.
    return begin, end + (rim >> end > 0) + (rim >> end > 1), cover, rim
