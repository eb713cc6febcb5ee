import numpy as np
import pymunk
import pytest
import torch

from diffusion_policy.models.layers import MinMax
from diffusion_policy.models.layers.images import ImageInput
from diffusion_policy.tasks.pusht.scene import FrameFit, frame_of, homogeneous


def test_min_max_spans_the_range_and_only_shifts_a_constant():
    values, scaler = np.float32([[10, 7], [20, 7], [50, 7]]), MinMax(2)
    scaler.fit(values)
    restored = MinMax(2)
    restored.load_state_dict(scaler.state_dict())
    assert restored(torch.from_numpy(values)).tolist() == [[-1, 0], [-0.5, 0], [1, 0]]
    assert restored.inverse(torch.tensor([0.5, 1.0])).tolist() == [40, 8]


@pytest.mark.parametrize(
    ("levels", "expected"), [("unit", [0, 0.2, 1]), ("signed", [-1, -0.6, 1]), ("inverted", [1, 0.8, 0])]
)
def test_images_are_scaled_once(levels, expected):
    frames = torch.tensor([0, 51, 255], dtype=torch.uint8).reshape(1, 1, 1, 3)
    assert ImageInput(1.0, levels)(frames)[0, :, 0, 0].tolist() == pytest.approx(expected, abs=1e-6)
    assert frames.flatten().tolist() == [0, 51, 255]


def test_the_crop_is_central_at_test_time_and_anywhere_in_training():
    rows, columns = torch.meshgrid(torch.arange(8), torch.arange(16), indexing="ij")
    frame = torch.stack([rows, columns, rows * columns], -1).byte()
    crop = ImageInput(0.75, "unit")
    torch.testing.assert_close(crop.eval()(frame[None])[0], frame[1:7, 2:14].permute(2, 0, 1) / 255)

    torch.manual_seed(0)
    corners = set()
    for image in (255 * crop.train()(frame.expand(200, -1, -1, -1))).round().byte().permute(0, 2, 3, 1):
        top, left = image[0, 0, :2].tolist()
        assert torch.equal(image, frame[top : top + 6, left : left + 12])
        corners.add((top, left))
    assert len(corners) == 3 * 5


def test_points_are_placed_as_pymunk_places_them():
    points, poses = [(-60.0, 0.0), (15.0, 120.0)], [(100.0, 200.0, 0.7), (300.0, 50.0, 4.0)]
    expected = [[tuple(pymunk.Vec2d(*point).rotated(pose[2]) + pose[:2]) for point in points] for pose in poses]
    np.testing.assert_allclose(homogeneous(points) @ frame_of(torch.tensor(poses)), expected, atol=1e-3)


def test_a_fitted_frame_is_the_rigid_motion_that_kabschs_algorithm_finds():
    points = np.array([(-60.0, 0.0), (60.0, 5.0), (10.0, 30.0), (0.0, 120.0)])
    for seen in np.random.default_rng(0).normal(200, 50, (20, 4, 2)):
        left, _, right = np.linalg.svd((points - points.mean(0)).T @ (seen - seen.mean(0)))
        axes = left @ np.diag([1, np.linalg.det(left @ right)]) @ right
        fitted = FrameFit(points.tolist())(torch.tensor(seen[None]).float())[0]
        np.testing.assert_allclose(fitted, [*axes, seen.mean(0) - points.mean(0) @ axes], atol=1e-3)
