"""Resizing camera frames and depth to the recorded size, with NumPy alone."""

from functools import lru_cache

import numpy as np

from diffusion_policy.spec import same_aspect_ratio

Size = tuple[int, int]
"""A height and a width in pixels."""

BLOCK_PIXELS = 16
"""One matrix product computes this many pixels of the result along an axis."""
LIT_FRACTION = 0.9
"""A black bar ends at a line in which at least this fraction of the pixels are not black."""


def shrunk_size(shape: tuple[int, ...], longest: int | None) -> Size:
    """The height and width of a frame once no side is over `longest`."""
    factor = min(1.0, longest / max(shape[:2])) if longest else 1.0
    return max(1, round(shape[0] * factor)), max(1, round(shape[1] * factor))


def resized(frames: np.ndarray, size: Size) -> np.ndarray:
    """Resize uint8 RGB (count, height, width, 3) by an anti-aliased bicubic filter, or depth (count, height, width).

    Depth takes the nearest pixel: a mean would put surfaces in the air beside edges and holes.
    """
    if frames.shape[1:3] == size:
        return frames
    if frames.ndim == 3:
        rows, columns = (
            (2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(frames.shape[1:], size, strict=True)
        )
        return frames.take(rows, 1).take(columns, 2)
    result = np.empty((len(frames), *size, 3), np.uint8)
    for frame, out in zip(frames, result, strict=True):
        lines = frame.reshape(len(frame), -1)
        # Filtering along a line costs three times as much as across, so it is done while there are fewer lines.
        if len(lines) <= size[0]:
            values = _with_height(_with_width(lines, size[1]), size[0])
        else:
            values = _with_width(_with_height(lines, size[0]), size[1])
        values += 0.5
        out[:] = values.clip(0, 255, out=values).reshape(out.shape)
    return result


def without_padding(frames: np.ndarray, size: Size) -> np.ndarray | None:
    """Crop the black bars off square `frames` (count, side, side, ...). None unless the rest has `size`'s aspect.

    openpi's `resize_with_pad` centres a picture between black bars. It rounds the picture's shorter side down, and the
    first bar's thickness too.
    """
    if size[0] > size[1]:
        turned = without_padding(frames.swapaxes(1, 2), size[::-1])
        return None if turned is None else turned.swapaxes(1, 2)
    side = frames.shape[1]
    if frames.shape[2] != side or not len(lit := np.flatnonzero(frames.any((0, *range(2, frames.ndim))))):
        return None
    first, stop = int(lit[0]), int(lit[-1]) + 1
    if first == (side - (stop - first)) // 2:
        if same_aspect_ratio((stop - first, side), size) or 0 <= side * size[0] / size[1] - (stop - first) <= 1:
            return frames[:, first:stop]
        if frames[:, [first, stop - 1]].reshape(len(frames), 2, side, -1).any(-1).mean() >= LIT_FRACTION:
            return None  # The bars are those of a camera with other proportions.
    # The scene itself may be black along an edge, so the bars are only known not to reach into the picture.
    height = max(side * size[0] // size[1], 1)
    top = (side - height) // 2
    return frames[:, top : top + height] if top <= first and stop <= top + height else None


def resized_intrinsics(intrinsics: np.ndarray, old: Size, new: Size) -> np.ndarray:
    """Camera matrices (..., 3, 3), or fx, fy, cx and cy (..., 4), for frames that are resized from `old` to `new`.

    A pixel's centre has whole coordinates, as in OpenCV, so a frame's edge lies at -0.5.
    """
    scale_y, scale_x = np.divide(new, old)
    shift_x, shift_y = (scale_x - 1) / 2, (scale_y - 1) / 2
    if intrinsics.shape[-1] == 4:
        return intrinsics * [scale_x, scale_y, scale_x, scale_y] + [0, 0, shift_x, shift_y]
    return np.array([[scale_x, 0, shift_x], [0, scale_y, shift_y], [0, 0, 1]]) @ intrinsics


def _with_height(lines: np.ndarray, height: int) -> np.ndarray:
    """Resize an image (old height, width * 3) vertically, to float32 (height, width * 3)."""
    result = np.empty((height, lines.shape[1]), np.float32)
    for old, new, weights in _filter_blocks(len(lines), height, 1):
        np.matmul(weights.T, lines[old].astype(np.float32, copy=False), out=result[new])
    return result


def _with_width(lines: np.ndarray, width: int) -> np.ndarray:
    """Resize an image (height, old width * 3) horizontally, to float32 (height, width * 3)."""
    values, result = lines.astype(np.float32, copy=False), np.empty((len(lines), 3 * width), np.float32)
    for old, new, weights in _filter_blocks(lines.shape[1] // 3, width, 3):
        np.matmul(values[:, old], weights, out=result[:, new])
    return result


@lru_cache(32)
def _filter_blocks(old: int, new: int, channels: int) -> list[tuple[slice, slice, np.ndarray]]:
    """Split the banded matrix that resizes one axis into blocks, each (input slice, output slice, weights)."""
    scale, blocks = old / new, []
    reach = max(scale, 1)
    for start in range(0, new, BLOCK_PIXELS):
        centres = (np.arange(start, stop := min(start + BLOCK_PIXELS, new)) + 0.5) * scale
        first, last = max(int(centres[0] - 2 * reach), 0), min(int(centres[-1] + 2 * reach) + 1, old)
        x = np.abs(np.arange(first, last)[:, None] + 0.5 - centres) / reach
        weights = np.where(x < 1, (1.5 * x - 2.5) * x**2 + 1, -0.5 * (x - 1) * (2 - x).clip(min=0) ** 2)  # Catmull-Rom
        weights = np.kron(weights / weights.sum(0), np.eye(channels)).astype(np.float32)
        blocks.append((slice(channels * first, channels * last), slice(channels * start, channels * stop), weights))
    return blocks
