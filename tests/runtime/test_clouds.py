"""The helper that makes clouds, against closed forms."""

import numpy as np
import pytest

from diffusion_policy import UserError, points_from_depth
from diffusion_policy.runtime.clouds import thinned

LENS = np.array([[50, 0, 30.5], [0, 60, 20.5], [0, 0, 1]])


def test_a_slanted_plane_comes_out_as_that_plane_with_its_colours():
    rows, columns = np.mgrid[:40, :60]
    rays = np.stack([(columns - 30.5) / 50, (rows - 20.5) / 60, np.ones((40, 60))], -1)
    depth_mm = np.rint(1000 / (rays @ [0.3, -0.2, 1])).astype(np.uint16)
    depth_mm[::7], depth_mm[3, 3] = 0, 65535
    colour = np.stack([rows, columns, 0 * rows], -1).astype(np.uint8)
    cloud = points_from_depth(depth_mm, LENS, colour=colour, depth_scale=0.001, count=200)
    assert cloud.shape == (200, 6) and cloud.dtype == np.float32
    assert cloud[:, :3] @ [0.3, -0.2, 1] == pytest.approx(1, abs=1e-3)
    assert (cloud[:, :3] / cloud[:, 2:3]) @ LENS.T[:, [1, 0]] == pytest.approx(cloud[:, 3:5], abs=1e-3)


def test_the_crop_is_in_the_robots_frame_and_what_is_lacking_is_padding():
    depth = np.ones((40, 60), np.float32)
    depth[10:12, 20:23], depth[0] = 0.9, np.nan
    from_above = [[1, 0, 0, 0.5], [0, -1, 0, 0], [0, 0, -1, 1], [0, 0, 0, 1]]
    cloud = points_from_depth(depth, LENS, camera_pose=from_above, crop=[(-9, -9, 0.01), (9, 9, np.inf)], count=10)
    assert cloud[:6].mean(0) == pytest.approx([0.5 + 0.9 * (21 - 30.5) / 50, 0.9 * 10 / 60, 0.1], abs=1e-5)
    assert not cloud[6:].any()
    assert not points_from_depth(0 * depth, LENS).any()


def test_a_far_object_keeps_more_than_its_share_of_the_pixels():
    depth = np.full((40, 60), 0.2)
    depth[:8, :8] = 2
    assert (points_from_depth(depth, LENS, count=400)[:, 2] > 1).sum() > 3 * 400 * 64 / 2400


@pytest.mark.parametrize(
    "change", [{"intrinsics": (1, 2)}, {"intrinsics": (0, 0, 1, 1)}, {"crop": [1, 2]}, {"colour": np.zeros((3, 3, 3))}]
)
def test_a_wrong_argument_is_named(change):
    with pytest.raises(UserError, match=next(iter(change))):
        points_from_depth(**{"depth": np.ones((4, 4)), "intrinsics": LENS} | change)


def test_thinning_is_fair_and_ignores_order_and_bad_points():
    generator = np.random.default_rng(0)
    cloud = np.sort(generator.uniform(0, 1, (5000, 3)), axis=0)
    spoilt = generator.permutation(np.vstack([cloud, np.zeros((9, 3)), [[np.nan, 1, 1], [1, np.inf, 1]]]))
    assert np.array_equal(thinned(cloud, 1000), thinned(spoilt, 1000))
    assert np.quantile(thinned(cloud, 1000)[:, 0], [0.1, 0.5, 0.9]) == pytest.approx([0.1, 0.5, 0.9], abs=0.05)
