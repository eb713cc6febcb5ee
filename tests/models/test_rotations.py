import cv2
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation as Turn

from diffusion_policy.models.layers.poses import SixD, from_six, to_six
from diffusion_policy.spec import Feature, Rotation

AXES = np.random.default_rng(0).normal(size=(200, 3))
AXES = np.vstack([np.eye(3), AXES / np.linalg.norm(AXES, axis=1, keepdims=True)])
ANGLES = np.concatenate([[np.pi - 1e-4] * 3, [0, 1e-5], np.random.default_rng(1).uniform(0, np.pi, 198)])[:, None]
FORMS = {
    "axis-angle": AXES * ANGLES,
    "wxyz": np.hstack([np.cos(ANGLES / 2), AXES * np.sin(ANGLES / 2)]),
    "xyzw": np.hstack([AXES * np.sin(ANGLES / 2), np.cos(ANGLES / 2)]),
}


@pytest.mark.parametrize("kind", FORMS)
def test_six_numbers_are_the_columns_of_opencvs_matrix_and_come_back(kind):
    columns = np.stack([cv2.Rodrigues(vector)[0].T[:2].ravel() for vector in FORMS["axis-angle"]])
    values = torch.tensor(FORMS[kind], dtype=torch.float32)
    np.testing.assert_allclose(to_six(values, kind), columns, atol=1e-5)
    np.testing.assert_allclose(from_six(to_six(values, kind), kind), values, atol=1e-4)
    if kind != "axis-angle":
        np.testing.assert_allclose(to_six(-2 * values, kind), columns, atol=1e-5)


def test_any_six_numbers_give_a_unit_quaternion_and_other_entries_keep_their_places():
    six_d = SixD(Feature("vector", (9,), rotations=(Rotation(5, "axis-angle"), Rotation(1, "xyzw"))))
    wide = torch.randn(4, 3, six_d.size, generator=torch.Generator().manual_seed(0))
    raw = six_d.shrink(wide)
    torch.testing.assert_close(raw[..., 1:5].norm(dim=-1), torch.ones(4, 3))
    assert six_d.size == 14 and torch.equal(raw[..., [0, 8]], wide[..., [0, 13]])


def test_angles_and_euler_angles_expand_without_a_jump_and_come_back_as_they_were_written():
    rotations = Rotation(0, "angle", 360, 0), Rotation(2, "euler", 360, -180), Rotation(5, "angle", learnt=False)
    six_d, turns = SixD(Feature("vector", (6,), rotations=rotations)), Turn.random(2, 0)
    raw = torch.tensor([[0.01, 7, 0, 0, 0, 3], [359.99, 7, 0, 0, 0, -3]], dtype=torch.float64)
    raw[:, 2:5] = torch.from_numpy(turns.as_euler("xyz", degrees=True))
    wide = six_d.expand(raw)
    assert six_d.size == 10 and (wide[0, :3] - wide[1, :3]).abs().max() < 1e-3
    assert wide[:, 3:9].numpy() == pytest.approx(turns.as_matrix()[..., :2].swapaxes(1, 2).reshape(2, 6))
    torch.testing.assert_close(six_d.shrink(wide), raw)
    locked = to_six(torch.tensor([0.3, torch.pi / 2, -1.1]), "euler")
    torch.testing.assert_close(to_six(from_six(locked, "euler"), "euler"), locked)
