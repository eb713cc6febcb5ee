"""Converting images to uint8 (H, W, 3), with channels first or last and any range of values."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from diffusion_policy.errors import DataError

OVERSHOOT = 0.25
"""How far values may pass black and white, as a fraction of the range. Bicubic and Lanczos resizing ring at edges."""
DIMMEST_WHITE = 16
"""Float images whose maximum is below this are not on a 0 to 255 scale: they are normalised, or are in metres."""


@dataclass(frozen=True)
class PixelRange:
    """A column's pixel scale, inferred from sampled frames. `white` is full brightness: 1, 255 or 65535."""

    white: int
    in_range: bool
    exact: bool
    """Whether uint8 holds the values without loss."""


def pixel_range(samples: Iterable[np.ndarray]) -> PixelRange:
    """Infer the pixel scale of sampled frames. In doubt `white` is 1, as `to_uint8` then raises on a brighter frame."""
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
        return PixelRange(white, low >= 0 and high <= white, low >= 0 and high <= 255)
    white = 255 if high > (1 + OVERSHOOT if whole else DIMMEST_WHITE) else 1
    in_range = low >= -OVERSHOOT * white and high <= (1 + OVERSHOOT) * white
    return PixelRange(white, in_range, low >= 0 and high <= white and (whole if white == 255 else in_255ths))


def _on_grid(values: np.ndarray, white: int) -> bool:
    """Whether every value is one of uint8's 256 levels, to within the rounding of its own type."""
    if values.dtype.kind != "f":
        return True
    if white == 255:
        return bool((values == np.rint(values)).all())
    levels = values.astype(np.float32) * 255
    return bool((np.abs(levels - np.rint(levels)) <= max(255 * float(np.finfo(values.dtype).eps), 1e-4)).all())


def to_uint8(frames: np.ndarray, white: int, label: str) -> np.ndarray:
    """Convert finite frames in 0..`white`, with channels first or last, to uint8 (rows, H, W, 3)."""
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
