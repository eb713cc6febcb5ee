"""Min-max scaling of each last-axis feature to [-1, 1]."""

from collections.abc import Mapping

import numpy as np

CONSTANT_RANGE = 1e-6

Stats = Mapping[str, np.ndarray]


def get_data_stats(data: np.ndarray) -> dict[str, np.ndarray]:
    """`min` and `max`, each (features,), of data shaped (..., features)."""
    rows = np.reshape(data, (-1, np.shape(data)[-1]))
    return {"min": rows.min(axis=0), "max": rows.max(axis=0)}


def normalize_data(data: np.ndarray, stats: Stats) -> np.ndarray:
    """Map each feature's minimum to -1 and its maximum to 1. A constant feature is only shifted, to 0."""
    centre, half_range = _centre_and_scale(stats)
    return ((data - centre) / half_range).astype(_float_type(data, stats))


def unnormalize_data(ndata: np.ndarray, stats: Stats) -> np.ndarray:
    """The inverse of `normalize_data`."""
    centre, half_range = _centre_and_scale(stats)
    return (ndata * half_range + centre).astype(_float_type(ndata, stats))


def centre_and_scale(stats: Stats) -> tuple[np.ndarray, np.ndarray]:
    """The centre and half range, each float32 (features,), such that `(data - centre) / half_range` normalises."""
    centre, half_range = _centre_and_scale(stats)
    return centre.astype(np.float32), half_range.astype(np.float32)


def constant_dimensions(stats: Stats) -> list[int]:
    return np.flatnonzero(_is_constant(*_bounds(stats))).tolist()


def _bounds(stats: Stats) -> tuple[np.ndarray, np.ndarray]:
    return np.asarray(stats["min"], np.float64), np.asarray(stats["max"], np.float64)


def _is_constant(low: np.ndarray, high: np.ndarray) -> np.ndarray:
    # Relative for large values, where float32's rounding alone would otherwise be stretched over [-1, 1].
    return high - low < CONSTANT_RANGE * np.maximum(1, np.maximum(np.abs(low), np.abs(high)))


def _centre_and_scale(stats: Stats) -> tuple[np.ndarray, np.ndarray]:
    low, high = _bounds(stats)
    return (low + high) / 2, np.where(_is_constant(low, high), 1, (high - low) / 2)


def _float_type(data: np.ndarray, stats: Stats) -> np.dtype:
    return np.result_type(np.asarray(data).dtype, np.asarray(stats["min"]).dtype, np.float32)
