"""Recognising stored images, and turning any of their layouts and ranges into uint8 (H, W, 3)."""

from collections.abc import Iterable

import numpy as np

from diffusion_policy.errors import DataError

MIN_SIDE = 4
OVERSHOOT = 0.25  # of the full range: bicubic and Lanczos resizing ring past black and white at sharp edges


def image_shape(row_shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """(H, W, 3) for a row stored as (H, W, 3) or (3, H, W); None for any other."""
    if len(row_shape) != 3 or 3 not in (row_shape[0], row_shape[2]):
        return None
    height, width = row_shape[:2] if row_shape[2] == 3 else row_shape[1:]
    return (height, width, 3) if min(height, width) >= MIN_SIDE else None


def white_level(samples: Iterable[np.ndarray]) -> int:
    """255 if any sample is too bright for the range 0..1, else 1.

    The doubtful case gets 1 because that mistake cannot go unseen: `to_bytes` refuses the first bright frame.
    """
    return 255 if any((sample[np.isfinite(sample)] > 1 + OVERSHOOT).any() for sample in samples) else 1


def to_bytes(frames: np.ndarray, white: int, label: str, forms: str = "as uint8, as 0..255 or as 0..1") -> np.ndarray:
    """Finite frames in 0..`white`, channels first or last, as uint8 (rows, H, W, 3). May overwrite `frames`."""
    if frames.dtype != np.uint8 and frames.size:
        low, high = float(frames.min()), float(frames.max())
        if low < -OVERSHOOT * white or high > (1 + OVERSHOOT) * white:
            raise DataError(
                f"The images of {label} have values from {low:g} to {high:g}, outside their range of 0 to {white}. "
                f"Store every frame {forms}, without further normalising."
            )
        frames = frames.astype(np.float32, copy=False)
        if white != 255:
            frames *= 255 / white
        if low < 0 or high > white:
            np.clip(frames, 0, 255, out=frames)
        np.rint(frames, out=frames)
    if frames.shape[-1] != 3:
        frames = np.moveaxis(frames, 1, -1)
    return np.ascontiguousarray(frames, dtype=np.uint8)
