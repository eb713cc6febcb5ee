"""What the LeRobot plugin does without LeRobot. The rest is in plugins/lerobot/tests."""

import json
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest

import diffusion_policy
from diffusion_policy import Feature, Spec, UserError
from diffusion_policy.deploy.lerobot_robot import (
    STATE,
    Wiring,
    camera_keys,
    joint_names,
    pace_for_loop,
    require_step_guard,
)
from diffusion_policy.spec import Response

JOINTS = ("pan.pos", "lift.pos", "grip.pos")
ANGLES = {"pan.pos": 1.0, "lift.pos": 2.0, "grip.pos": 3.0, "rail.pos": 4.0}
OBSERVED = {"arm": Feature("vector", (2,), JOINTS[:2]), "hand": Feature("vector", (1,), JOINTS[2:])}
SPEC = Spec(observations=OBSERVED | {"eye": Feature("image", (4, 4, 3))}, action=Feature("vector", (3,), JOINTS))
UNNAMED = replace(SPEC, action=Feature("vector", (3,)))


def wired(spec=SPEC, observed=JOINTS, commanded=JOINTS, **given):
    return Wiring(spec, joint_names(spec, given), camera_keys(spec, {}), observed, commanded)


def test_every_order_of_the_robots_joints_gives_the_same():
    for observed in permutations(ANGLES):
        for commanded in permutations(JOINTS):
            wiring = wired(SPEC, observed, commanded)
            frame = {STATE: np.array([ANGLES[name] for name in observed]), "observation.images.eye": np.array(9)}
            seen = {name: each.tolist() for name, each in wiring.observation(frame).items()}
            assert seen == {"arm": [1, 2], "hand": [3], "eye": 9}
            assert wiring.command(wiring.standing(frame)).tolist() == [ANGLES[name] for name in commanded]


def test_given_names_stand_in_for_none():
    assert wired(UNNAMED, action=JOINTS[::-1]).command(np.array([3, 2, 1])).tolist() == [1, 2, 3]


def test_a_base_stands_at_speed_zero_whatever_it_reports_and_its_arm_where_it_is():
    names = ("pan.pos", "lift.pos", "x.vel")
    frame = {STATE: np.array([1.0, 2, 3, 4]), "observation.images.eye": np.array(9)}
    assert wired(UNNAMED, (*JOINTS, "x.vel"), names, action=names).standing(frame).tolist() == [1, 2, 0]
    names = ("pan.pos", "lift.pos", "x")
    assert wired(UNNAMED, (*JOINTS, "x"), names, action=names).standing(frame) is None


def test_the_profile_overrules_the_names():
    """The pan's reading settles 17 above its target, and the lift takes steps."""
    responses = (Response("arm", 0, offset=17.0, fit=1.0), None, None)
    action = replace(SPEC.action, roles=("position", "step", "gripper"), responses=responses)
    frame = {STATE: np.array([20.0, 2, 3]), "observation.images.eye": np.array(9)}
    assert wired(replace(SPEC, action=action)).standing(frame).tolist() == [3, 0, 3]


def test_a_slower_rate_is_refused_only_where_a_speed_would_overshoot(caplog):
    spec = replace(SPEC, control_hz=30.0)
    pace_for_loop(spec, JOINTS, 15)
    assert "more slowly" in caplog.text
    driven = replace(spec, action=replace(spec.action, roles=(None, "position", "velocity")))
    for each, names, fps in [(spec, JOINTS, 60), (spec, (*JOINTS[:2], "x.vel"), 15), (driven, JOINTS, 15)]:
        with pytest.raises(UserError, match="Pass --fps=30"):
            pace_for_loop(each, names, fps)


def test_where_the_roles_are_known_any_rate_keeps_to_the_speed():
    spec = replace(SPEC, control_hz=30.0, action=replace(SPEC.action, roles=("position", "gripper", "velocity")))
    assert pace_for_loop(spec, JOINTS, 90, 0.5) == {"control_hz": 90, "speed": 0.5}
    assert pace_for_loop(spec, JOINTS, 15) == {"control_hz": 15, "speed": 0.5}
    with pytest.raises(UserError, match="overshoot"):  # The name and the profile disagree.
        pace_for_loop(spec, ("x.vel", *JOINTS[1:]), 15)


def test_a_policy_without_a_step_guard_needs_one_from_the_user():
    with pytest.raises(UserError, match="max_step"):
        require_step_guard(SPEC, {"background": True})
    require_step_guard(SPEC, {"max_step": 5})
    require_step_guard(replace(SPEC, action=replace(SPEC.action, change=(1, 1, 1))), {})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observed": ("pan.pos", "tilt.pos", "grip.pos")}, "observes 'lift.pos', which the robot lacks: it has pan"),
        ({"commanded": JOINTS[:2]}, "commands 'grip.pos', which the robot lacks"),
        ({"commanded": list(ANGLES)}, "needs a command for 'rail.pos'"),
        ({"spec": UNNAMED}, r"""no names for the entries of 'action'.*--policy.names='{"action": \["\?", """),
        ({"hand": ["pan.pos"]}, "Several entries of arm, hand are named 'pan.pos'"),
        ({"action": JOINTS[:2]}, "gives 2 names for 'action'. Give 3"),
        ({"leg": []}, "vectors are arm, hand, action"),
        ({}, "observes observation.images.eye.*--rename_map"),
    ],
)
def test_what_does_not_match_is_named(changes, message):
    with pytest.raises(UserError, match=message):
        wired(**changes).observation({STATE: np.zeros(3), "observation.images.top": np.zeros((4, 4, 3))})


def test_the_folder_holds_the_policy_with_its_sampler(image_run, history, command, tmp_path):
    done = command("export", image_run.out, "--to", "lerobot", "--out", "arm", "--sampling-steps", 3)
    assert done.status == 0 and "lerobot-rollout --policy.path=arm --fps=10 " in done.out
    config = json.loads((tmp_path / "arm/config.json").read_text())
    assert config["input_features"] == {"observation.images.image": {"type": "VISUAL", "shape": [3, 96, 96]}}
    expected = image_run.policy.with_sampler(None, 3).predict(history, seed=0)
    np.testing.assert_array_equal(diffusion_policy.load("arm/policy").predict(history, seed=0), expected)
    assert "not empty" in command("export", image_run.out, "--to", "lerobot", "--out", "arm").err
    assert "the folder `policy`" in command("eval", "arm").err
    assert "is a team" in command("export", "pusht-duo", "--to", "lerobot").err and not (tmp_path / "runs").exists()
