"""Rotations are found with no flag, and nothing else is taken for one. SciPy writes them."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation as Turn

from diffusion_policy import Feature, Spec
from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.datasets.profile.fit import fit_profile

EPISODES, STEPS = 12, 80
RANDOM = np.random.default_rng(0)
ALONG = np.tile(np.linspace(0, 1, STEPS), EPISODES)[:, None]


def each_episode(*shape):
    return RANDOM.uniform(-1, 1, (EPISODES, *shape)).repeat(STEPS, 0)


def wobbling(size):
    return np.sin((7 + 3 * each_episode(size)) * ALONG + 3 * each_episode(size))


def fitted(actions, states=None, words=()):
    """The state is the action of the step before, unless it is given."""
    earlier = np.where(ALONG > 0, np.roll(actions, 1, 0), actions)
    actions, states = np.float32(actions), np.float32(earlier if states is None else states)
    spec = Spec(
        observations={"state": Feature("vector", states.shape[1:])}, action=Feature("vector", actions.shape[1:])
    )
    return fit_profile(spec, {"state": states}, actions, episode_spans(STEPS * np.arange(1, EPISODES + 1)), words)


def forms(feature):
    return [(each.start, each.kind, round(each.period, 2)) for each in feature.rotations]


PLACE = [0.3, 0, 0.03] + [0.1, 0.1, 0.002] * wobbling(3)
YAW = each_episode(1) + 0.3 * ALONG
FLAT = Turn.from_euler("xz", np.hstack([0 * YAW + np.pi, YAW]))
DOWN = Turn.from_rotvec(0.05 * wobbling(3)) * Turn.from_rotvec([2.22, 2.22, 0])
SIDEWAYS = Turn.from_rotvec(0.1 * wobbling(3)) * Turn.from_euler("y", np.pi / 2)
GRIP = np.sign(wobbling(1))
CASES = {
    "a roll near half a turn": (DOWN.as_euler("xyz"), [(3, "angle", 6.28)]),
    "the same in degrees": (DOWN.as_euler("xyz", degrees=True), [(3, "angle", 360)]),
    "a joint from 0 to 360": ((330 + 60 * ALONG + 3 * each_episode(1)) % 360, [(3, "angle", 360)]),
    "an encoder's ticks": ((4000 + 300 * wobbling(1)).round() % 4096, [(3, "angle", 4096)]),
    "episodes on both sides of the seam": (np.sign(each_episode(1)) * (3.1 + 0.02 * wobbling(1)), [(3, "angle", 6.28)]),
    "a rotation vector that flips": (DOWN.as_rotvec(), [(3, "axis-angle", 6.28)]),
    "one in degrees": (DOWN.as_rotvec(degrees=True), [(3, "axis-angle", 360)]),
    "Euler angles at a right-angled pitch": (SIDEWAYS.as_euler("xyz"), [(3, "euler", 6.28)]),
    "a quaternion that flips": (DOWN.as_quat(canonical=True), [(3, "xyzw", 6.28)]),
    "a quaternion with two zeros, after a small z": (FLAT.as_quat(), [(3, "xyzw", 6.28)]),
    "two axes": (FLAT.as_matrix()[:, :2].reshape(-1, 6), [(3, "6d", 6.28)]),
    "two columns, row by row": (DOWN.as_matrix()[..., :2].reshape(-1, 6), [(3, "6d-interleaved", 6.28)]),
    "a direction beside a zero": (np.hstack([DOWN.as_matrix()[:, 2], 0 * YAW]), []),
    "a heading in every direction": (np.hstack([np.cos(3 * YAW), np.sin(3 * YAW), 0 * YAW, 0 * YAW]), []),
    "small turns beside a gripper": (np.hstack([0.01 * wobbling(3), GRIP]), []),
    "a switch about a turn wide": (3 * GRIP, []),
    "a joint that goes nearly all the way round": (3.1 * wobbling(1), []),
}


@pytest.mark.parametrize("name", CASES)
def test_the_form_is_found_in_the_action_and_in_the_state(name):
    values, expected = CASES[name]
    spec = fitted(np.hstack([PLACE, values]))
    assert forms(spec.action) == forms(spec.observations["state"]) == expected
    for each in spec.action.rotations:
        assert set(spec.action.roles[each.entries]) == {"position"}
        assert spec.action.change[each.start] < 0.02 * each.period


def test_an_angle_has_its_arc_for_a_range_and_a_statement_can_keep_it_plain():
    values = (360 + 20 * wobbling(1)) % 360
    action = fitted(values).action
    assert (action.low[0] % 360, action.high[0] % 360, action.rotations[0].lowest) == pytest.approx(
        (340, 20, 0), abs=0.1
    )
    assert not fitted(values, words=["action=plain"]).action.rotations


@pytest.mark.parametrize("frame", ["world", "body"])
@pytest.mark.parametrize("order", ["xyzw", "wxyz"])
def test_a_turning_step_tells_its_frame_its_scale_and_the_order_of_the_quaternions(frame, order):
    steps, turns = wobbling(3).reshape(EPISODES, STEPS, 3), [DOWN[::STEPS]]
    for step in steps.swapaxes(0, 1)[:-1]:
        turns.append(
            Turn.from_rotvec(0.02 * step) * turns[-1] if frame == "world" else turns[-1] * Turn.from_rotvec(0.02 * step)
        )
    hand = np.stack([each.as_quat(canonical=True) for each in turns], 1).reshape(-1, 4)
    states = np.hstack([np.roll(each, order == "wxyz", 1) for each in (SIDEWAYS.as_quat(), hand)])
    spec = fitted(steps.reshape(-1, 3), states)
    response = spec.action.responses[2]
    assert spec.action.roles == ("step",) * 3 and not spec.action.rotations
    assert (response.index, response.frame, response.scale) == (4, frame, pytest.approx(0.02, rel=0.02))
    assert [each.kind for each in spec.observations["state"].rotations] == [order] * 2


@pytest.mark.parametrize("order", ["xyzw", "wxyz"])
def test_a_state_that_follows_a_stated_quaternion_is_read_in_the_same_order(order):
    spec = fitted(np.roll(DOWN.as_quat(), order == "wxyz", 1), words=[f"action[0:4]={order}"])
    assert forms(spec.action) == forms(spec.observations["state"]) == [(0, order, 6.28)]
