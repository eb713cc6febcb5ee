import pytest

from diffusion_policy.runtime.names import is_end_effector


@pytest.mark.parametrize("name", ["gripper.pos", "left_gripper_vel", "Jaw", "finger1", "thumb_yaw", "kLeftHandIndex0"])
def test_grippers_and_fingers_are_the_end_effector(name):
    assert is_end_effector(name)


@pytest.mark.parametrize("name", ["wrist_roll.pos", "gripper_x", "hand_z", "steering", "action[6]"])
def test_the_arm_and_the_hands_pose_are_not(name):
    assert not is_end_effector(name)
