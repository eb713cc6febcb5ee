import numpy as np
import pytest
import torch
from cv2 import Rodrigues

import diffusion_policy

PARTS = ("eef_pos", "eef_rot_axis_angle", "gripper_width")


def matrix(pose):
    return np.block([[Rodrigues(np.float64(pose[3:6]))[0], pose[:3, None]], [np.zeros(3), 1]])


def moved(world, poses):
    """(..., 7) of a position, an axis-angle and a width, in another world."""
    matrices = [world @ matrix(pose) for pose in poses.reshape(-1, 7)]
    new = np.reshape([[*each[:3, 3], *Rodrigues(each[:3, :3])[0].ravel()] for each in matrices], (*poses.shape[:-1], 6))
    return np.float32(np.concatenate([new, poses[..., 6:]], -1))


def columns(poses):
    """Of (..., grippers, 7)."""
    parts = dict(zip(PARTS, np.split(poses, [3, 6], -1), strict=True))
    return {f"robot{n}_{name}": values[..., n, :] for n in range(poses.shape[-2]) for name, values in parts.items()}


@pytest.fixture(scope="module")
def poses():
    """(episodes, steps, grippers, 7)."""
    random = np.random.default_rng(0)
    return np.float32(random.uniform(-1, 1, (4, 1, 2, 7)) + random.normal(0, 0.02, (4, 30, 2, 7)).cumsum(1))


@pytest.fixture(scope="module")
def data(write_demos, poses):
    return write_demos([columns(each) | {"robot0_demo_end_pose": each[[-1] * 30, 0, :6]} for each in poses])


@pytest.fixture(scope="module")
def run(train_tiny, data):
    return train_tiny(data)


def test_the_action_is_where_the_grippers_went_next(data, poses):
    with diffusion_policy.open_data(data) as source:
        expected = poses[:, [*range(1, 30), 29]].reshape(120, 14)
        np.testing.assert_array_equal(source.read_all("action"), expected)
        np.testing.assert_array_equal(source.read("action", 25, 40), expected[25:40])
        assert source.read("action", 120, 120).shape == (0, 14)


def test_the_denoiser_learns_targets_in_the_frame_of_the_latest_pose(run, poses):
    seen = {name: torch.from_numpy(values) for name, values in columns(poses[:1, :2]).items()}
    actions = torch.from_numpy(poses[:1, 9:10].reshape(1, 1, 14))
    for codec in run.policy.network.codecs[:-1]:
        actions = codec.encode(actions, seen)
    for gripper, encoded in enumerate(actions.reshape(2, 10).numpy()):
        relative = np.linalg.inv(matrix(poses[0, 1, gripper])) @ matrix(poses[0, 9, gripper])
        assert encoded == pytest.approx([*relative[:3, [3, 0, 1]].T.ravel(), poses[0, 9, gripper, 6]], abs=1e-5)


def test_moving_the_world_moves_the_actions_with_it(run, poses):
    world, policy = matrix(np.array([5, -3, 2, 1.0, -2, 0.5])), diffusion_policy.load(run.out)
    here, there = (policy.predict(columns(each), seed=0) for each in (poses[:, 4:6], moved(world, poses[:, 4:6])))
    for expected, found in zip(moved(world, here.reshape(-1, 7)), there.reshape(-1, 7), strict=True):
        assert matrix(found) == pytest.approx(matrix(expected), abs=1e-3)


def test_a_controller_works_in_a_world_far_from_the_recorded_one(run, poses):
    now = moved(matrix(np.array([50, -30, 20, 1.0, -2, 0.5])), poses[0, 4])
    action = diffusion_policy.Controller(run.policy).act(columns(now))
    assert action.reshape(2, 7)[:, :3] == pytest.approx(now[:, :3], abs=1)


def test_steps_are_not_taken_for_poses(train_tiny, write_demos, poses):
    data = write_demos([columns(each[1:]) | {"action": np.diff(each, axis=0).reshape(29, 14)} for each in poses])
    assert [codec.kind for codec in train_tiny(data).policy.config.codecs] == ["targets", "scale"]
