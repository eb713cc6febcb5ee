"""The parts of an action are joined, and several encodings of it are not."""

import numpy as np
import pytest

from diffusion_policy.datasets.columns import one_encoding
from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.datasets.layout import chosen_layout
from diffusion_policy.errors import DataError


@pytest.mark.parametrize(
    "parts",
    [
        "left_arm:7 right_arm:7 left_hand:6 right_hand:6 waist:3",
        "joint_position:7 gripper_position:1 base_velocity:2",
        "delta_ee_pos:3 delta_ee_rot:3 gripper:1",
        "world_vector:3 rotation_delta:3 gripper_closedness_action:1",
        "end_effector_position:3 end_effector_rotation:3 gripper_close:1 base_motion:4",
        "left_hand_pose:7 left_hand_joints:12 right_hand_pose:7 right_hand_joints:12",
        "joint.position:14 effector.position:2 head.position:2 waist.position:2 robot.velocity:2",
        "joint_1:1 joint_2:1 x:1 y:1 linear_velocity:1 angular_velocity:1",
        "robot0_eef_pos:3 robot0_eef_quat:4 robot1_eef_pos:3 robot1_eef_quat:4",
        "base_position:2 base_orientation:1 arm:6",
    ],
)
def test_parts_that_command_different_things_are_all_kept(parts):
    sizes = {f"action.{name}": int(size) for name, size in (part.split(":") for part in parts.split())}
    assert one_encoding(sizes) == list(sizes)


@pytest.mark.parametrize(
    "parts",
    [
        "-cartesian_position:6 -cartesian_velocity:6 gripper_position:1 -gripper_velocity:1 joint_position:7",
        "-delta_ee_pose:14 target_joint:16",
        "-delta_joints:7 joints:7",
        "joint_angles:7 -position:3 -rotation_ortho6:6 -rotation_axis_angle:3 -delta_position:3 -delta_rotation:3",
        "eef_pos:3 eef_quat:4 -eef_rot6d:6 -eef_euler:3",
        "left_arm:7 -left_ee_pose_gripper:7 right_arm:7 -rightEEPose:7",
        "joint.position:14 -left.ee_to_base_pose:7 -tcp_pose_in_camera_frame:7",
        "absolute:7 -relative:7",
    ],
)
def test_a_second_encoding_of_one_limb_is_left_out(parts):
    """The columns that must be dropped are marked with a minus."""
    named = [part.split(":") for part in parts.split()]
    sizes = {f"action.{name.lstrip('-')}": int(size) for name, size in named}
    assert one_encoding(sizes) == [f"action.{name}" for name, _ in named if not name.startswith("-")]


def test_the_user_chooses_among_encodings_and_the_others_are_not_observed(save):
    sizes = {"state": 7, "action.joint_position": 7, "action.ee_pose": 7, "action.delta_ee": 6, "action.gripper": 1}
    with open_source(save({key: np.ones((12, size)) for key, size in sizes.items()})) as source:
        with pytest.raises(DataError, match=r"several encodings.*--action action.gripper\+action.joint_position$"):
            chosen_layout(source, (), (), images=True)
        layout = chosen_layout(source, (), ["action.ee_pose+action.gripper"], images=True)
    assert layout.action.feature.shape == (8,) and list(layout.observations) == ["state"]
