"""Telling images from other numbers of their shape, and turning any of their layouts and ranges into uint8."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from diffusion_policy.errors import DataError

MIN_SIDE = 4
CAMERA_SIDE = 32
"""Anything smaller is more likely a grid of sensors, or a few matrices, than a camera's frame."""
OVERSHOOT = 0.25  # of the full range: bicubic and Lanczos resizing ring past black and white at sharp edges
DIMMEST_WHITE = 16
"""Floats that stay below this are not on the scale of 0 to 255: they are normalised, or are metres."""

_NUMBERS = re.compile(
    r"xyz|point|cloud|pcd|coord|position|pose|depth|disparity|normals|flow|force|tactile|taxel|pressure"
    r"|[ei][xn]trinsic|transform|matri|feature|embedding|(?<![a-z])(normal|pos|pc)(?![a-z])"
)
_PICTURE = re.compile(r"img|image|rgb|pixel|colou?r|picture")
_CAMERA = re.compile(r"cam|video|view|wrist|(?<![a-z])(frames?|front|top|side|(over)?head|eye)(?![a-z])")


@dataclass(frozen=True)
class Levels:
    """What some frames show of how their column stores brightness."""

    white: int
    in_range: bool
    exact: bool
    """Whether bytes hold them without loss."""


def image_shape(row_shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """(H, W, 3) for a row stored as (H, W, 3) or (3, H, W); None for any other."""
    if len(row_shape) != 3 or 3 not in (row_shape[0], row_shape[2]):
        return None
    height, width = row_shape[:2] if row_shape[2] == 3 else row_shape[1:]
    return (height, width, 3) if min(height, width) >= MIN_SIDE else None


def named_as_image(key: str, row_shape: tuple[int, ...]) -> bool | None:
    """Whether rows of a type wider than bytes are images, by their name and size. None if only their values tell."""
    name, shape = key.lower(), image_shape(row_shape)
    if shape is None or _NUMBERS.search(name.rpartition("/")[2]):
        return False
    signs = bool(_CAMERA.search(name)) + (min(shape[:2]) >= CAMERA_SIDE)
    return True if _PICTURE.search(name) or signs == 2 else None if signs else False


def levels_of(samples: Iterable[np.ndarray]) -> Levels:
    """The doubtful case gets a white of 1, because that mistake shows: `to_bytes` refuses the first bright frame."""
    low, high, floats, whole, in_255ths = 0.0, 0.0, True, True, True
    for sample in samples:
        floats = sample.dtype.kind == "f"
        if floats and not np.isfinite(sample).all():
            sample = sample[np.isfinite(sample)]
        low, high = min(low, float(sample.min(initial=0))), max(high, float(sample.max(initial=0)))
        whole = whole and _on_grid(sample, 255)
        in_255ths = in_255ths and high <= 1 and _on_grid(sample, 1)
    if not floats:
        white = 255 if high <= 255 else 65535
        return Levels(white, low >= 0 and high <= white, low >= 0 and high <= 255)
    white = 255 if high > (1 + OVERSHOOT if whole else DIMMEST_WHITE) else 1
    in_range = low >= -OVERSHOOT * white and high <= (1 + OVERSHOOT) * white
    return Levels(white, in_range, low >= 0 and high <= white and (whole if white == 255 else in_255ths))


def _on_grid(values: np.ndarray, white: int) -> bool:
    """Whether each is one of a byte's levels, to within the rounding of its own type."""
    if values.dtype.kind != "f":
        return True
    if white == 255:
        return bool((values == np.rint(values)).all())
    levels = values.astype(np.float32) * 255
    return bool((np.abs(levels - np.rint(levels)) <= max(255 * float(np.finfo(values.dtype).eps), 1e-4)).all())


def to_bytes(frames: np.ndarray, white: int, label: str) -> np.ndarray:
    """Finite frames in 0..`white`, channels first or last, as uint8 (rows, H, W, 3)."""
    if frames.dtype != np.uint8 and frames.size:
        low, high = float(frames.min()), float(frames.max())
        slack = OVERSHOOT * white if frames.dtype.kind == "f" else 0
        if low < -slack or high > white + slack:
            raise DataError(
                f"The images of {label} have values from {low:g} to {high:g}, outside their range of 0 to {white}. "
                "Store every frame on one scale, without further normalising. If they are not pictures, "
                "let the column's name say so, as 'xyz' or 'depth' does."
            )
        frames = np.multiply(frames, 255 / white, dtype=np.float32)
        if low < 0 or high > white:
            np.clip(frames, 0, 255, out=frames)
        np.rint(frames, out=frames)
    if frames.shape[-1] != 3:
        frames = np.moveaxis(frames, 1, -1)
    return np.ascontiguousarray(frames, dtype=np.uint8)
