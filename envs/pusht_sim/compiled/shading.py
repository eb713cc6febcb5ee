"""Reproducing the reference simulator's bilinear downscaling of a scene with a look-up table.

Each pixel of a frame blends just 2 x 2 *samples* of the full-size scene, and each sample has one of a few colours. A
pixel's *code* holds its samples' colour numbers: bit 4 b + 2 row + column is bit b of that sample's number.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from pusht_sim import drawing
from pusht_sim.geometry import WORLD_SIZE, Pose

SIZE = 96
# The blend's weights repeat after this many pixels.
PERIOD = 3

_CENTRES = (np.arange(SIZE) + 0.5) * WORLD_SIZE / SIZE - 0.5
# The scene's rows, and equally its columns, that are sampled: pixel i blends numbers 2 i and 2 i + 1.
SAMPLES = (_CENTRES.astype(np.int64)[:, None] + (0, 1)).ravel()

# The rim of a moving shape has the number after its fill's.
_SCENERY = (drawing.BACKGROUND, drawing.GOAL, drawing.WALL)
_COLOURS = (*_SCENERY, (0, 0, 0), drawing.PUSHER_FILL, drawing.PUSHER_RIM, drawing.BLOCK_FILL, drawing.BLOCK_EDGE)
# Multiplied by four bits that select samples, these give those samples' part of a code.
PUSHER_CODE, BLOCK_CODE, ANY_CODE = 0x100, 0x110, 0x111

_OUT_OF_SIGHT = (-WORLD_SIZE, -WORLD_SIZE, -WORLD_SIZE, -WORLD_SIZE, 0.0)


@functools.cache
def shades() -> NDArray[np.uint32]:
    """A pixel's colour, with red in the lowest byte, at [row % PERIOD, column % PERIOD, code]."""
    codes = np.arange(1 << 12)
    numbers = [sum(((codes >> (4 * bit + sample)) & 1) << bit for bit in range(3)) for sample in range(4)]
    samples = np.array(_COLOURS)[np.array(numbers)]
    # OpenCV blends bytes in fixed point, across and then down. These shifts drop the bits that it drops.
    weights = np.rint(_CENTRES[:PERIOD] % 1 * 2048).astype(np.int64)
    across, down = weights[:, None, None], weights[:, None, None, None]
    upper, lower = ((left * (2048 - across) + right * across) >> 4 for left, right in (samples[:2], samples[2:]))
    colours = (((upper * (2048 - down)) >> 16) + ((lower * down) >> 16) + 2) >> 2
    return (colours << (0, 8, 16)).sum(axis=-1).astype(np.uint32)


@functools.lru_cache(maxsize=16)
def scenery(goal_pose: Pose) -> tuple[NDArray[np.uint8], NDArray[np.uint16]]:
    """The frame that shows only the goal and the walls, and its codes."""
    canvas = drawing.Canvas(goal_pose)
    samples = canvas.picture(_OUT_OF_SIGHT, WORLD_SIZE)[np.ix_(SAMPLES, SAMPLES)]
    numbers = (samples[:, :, None] == np.array(_SCENERY)).all(axis=-1).argmax(axis=-1)
    bits = (numbers & 1) | ((numbers >> 1) << 4)
    codes = bits[::2, ::2] | (bits[::2, 1::2] << 1) | (bits[1::2, ::2] << 2) | (bits[1::2, 1::2] << 3)
    return canvas.picture(_OUT_OF_SIGHT, SIZE), codes.astype(np.uint16)
