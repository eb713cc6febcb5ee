import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from diffusion_policy.datasets.statistics import (
    centre_and_scale,
    constant_dimensions,
    get_data_stats,
    normalize_data,
    unnormalize_data,
)

DATA = np.array([[[0, 7, -4], [10, 7, 4]], [[2.5, 7, 0], [5, 7, 2]]], np.float32)


def test_extremes_map_to_plus_and_minus_one_and_a_constant_to_zero():
    stats = get_data_stats(DATA)
    assert (stats["min"].tolist(), stats["max"].tolist()) == ([0, 7, -4], [10, 7, 4])
    normalised = normalize_data(DATA, stats)
    assert normalised.dtype == np.float32
    assert_array_equal(normalised, [[[-1, 0, -1], [1, 0, 1]], [[-0.5, 0, 0], [0, 0, 0.5]]])


def test_values_never_seen_round_trip_even_in_a_constant_dimension():
    stats, unseen = get_data_stats(DATA), np.array([20, 9, -8], np.float32)
    assert_array_equal(normalize_data(unseen, stats), [3, 2, -2])
    assert_array_equal(unnormalize_data(normalize_data(unseen, stats), stats), unseen)


def test_centre_and_scale():
    centre, half_range = centre_and_scale(get_data_stats(DATA.astype(np.float64)))
    assert centre.dtype == half_range.dtype == np.float32
    assert (centre.tolist(), half_range.tolist()) == ([5, 7, 0], [5, 1, 4])


def test_rounding_noise_is_constant_but_a_small_motion_is_not():
    low = np.array([0, 500, 0.3, 0], np.float32)
    high = np.array([1e-9, np.nextafter(low[1], np.float32(501)), 0.3001, 0], np.float32)
    assert constant_dimensions({"min": low, "max": high}) == [0, 1, 3]


def test_bytes_do_not_wrap_around():
    data = np.array([[100], [150], [200]], np.uint8)
    assert_allclose(normalize_data(data, get_data_stats(data)), [[-1], [0], [1]])
