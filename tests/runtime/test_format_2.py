"""The roles, ranges and changes in these specs are like those that format 2 stored for such robots."""

import numpy as np
import pytest

from diffusion_policy import Feature, Policy, PolicyServer, Spec, UserError, load
from diffusion_policy.runtime import wire
from diffusion_policy.runtime.old_formats import made_safe
from diffusion_policy.runtime.policy import checked_chunks
from diffusion_policy.spec import Rotation

JOINTS = [("position", 0.2, 1.4, 0.05), ("position", -1, 0.5, 0.05)]


def stored(entries, names=None, observed=None, rotations=(), **options):
    """Each entry is its role, low, high and change. The state has the ranges of the first `observed` entries."""
    roles, low, high, change = zip(*entries, strict=True)
    state = Feature("vector", (len(low[:observed]),), low=low[:observed], high=high[:observed])
    action = Feature("vector", (len(low),), names, rotations, low, high, change, roles)
    return made_safe(Spec(observations={"state": state}, action=action, action_horizon=2, **options))


@pytest.mark.parametrize(
    ("entry", "name", "observed", "hold"),
    [
        (("velocity", 1.1, 1.6, 0.05), "forearm_twist.pos", 3, "last"),
        (("velocity", -0.3, 0.3, 0.01), "ee.wx", 3, None),
        (("velocity", -57, 57, 0.7), "target", 2, None),
        (("velocity", -20, 20, 1), "shoulder_torque", 2, None),
        (("velocity", -0.5, 0.5, 0.2), "base_vel", 2, 0),
        (("position", 0.2, 0.6, 0.01), "linear_x", 3, None),
        (("position", 0.2, 0.6, 0.01), "unseen", 2, None),
        (("gripper", 0, 0.3, 0.3), "base", 2, None),
        (("gripper", -0.01, 0.01, 0.001), "gripper_x", 2, None),
        (("gripper", 0, 2, 2), "gripper", 2, None),
        (("gripper", 0, 1, 1), "gripper", 2, "last"),
        (("gripper", -1, 1, 2), "last", 2, "last"),
    ],
)
def test_a_role_is_kept_only_if_the_ranges_and_the_names_bear_it_out(entry, name, observed, hold):
    assert stored([*JOINTS, entry], ("a", "b", name), observed).action.hold == ("last", "last", hold)


def test_a_simulators_steps_and_gripper_are_kept():
    entries = [("velocity", -0.4, 0.9, 1), ("gripper", 0, 0.6, 0.6)]
    roles, low, high, change = zip(*entries, strict=True)
    action = Feature("vector", (2,), low=low, high=high, change=change, roles=roles)
    assert made_safe(Spec(observations={}, action=action, action_low=(-1, -1), action_high=(1, 1))).action.hold == (
        0,
        "last",
    )


class Stored(Policy):
    def __init__(self, spec, chunk):
        self.spec, self.chunk = spec, np.float32([chunk])

    def predict(self, history, seed=None):
        return checked_chunks(self.spec, self.chunk, full=False)


def test_an_older_servers_guesses_are_checked_too(monkeypatch):
    guessed = Feature("vector", (1,), low=(-57,), high=(57,), roles=("velocity",))
    monkeypatch.setattr(wire, "PROTOCOL_VERSION", 1)
    policy = Stored(Spec(observations={"state": Feature("vector", (1,))}, action=guessed), [[0]])
    with PolicyServer(policy, port=0) as server, load(server.url) as remote:
        assert remote.spec.action.roles == (None,)


def test_a_false_quaternion_keeps_its_recorded_sign():
    """z and three numbers of a true quaternion. The network gives them either sign."""
    entries = [("position", *ends, 0.01) for ends in [(0.028, 0.032), (0.8, 1), (-0.5, 0.6), (0, 0)]]
    policy = Stored(stored(entries, rotations=(Rotation(0, "xyzw"),)), [[-0.03, -0.95, -0.31, 0]] * 2)
    assert policy.predict({})[0, 0] == pytest.approx([0.03, 0.95, 0.31, 0])


def test_where_its_range_allows_both_signs_the_state_tells():
    """The second axis of a 6-D rotation that takes every heading."""
    entries = [("position", *ends, 0.01) for ends in [(0, 0), (-1, 1), (-1, 1), (0, 0)]]
    policy = Stored(stored(entries, rotations=(Rotation(0, "xyzw"),)), [[0, 0.6, -0.8, 0]] * 2)
    assert policy.controller().act({"state": [0, -0.6, 0.8, 0]}) == pytest.approx([0, -0.6, 0.8, 0])


def test_an_angle_that_was_learnt_across_its_wrap_runs_until_a_plan_leaps():
    spec = stored([*JOINTS, ("gripper", -179.9, 179.9, 359.8)])
    assert spec.action.rotations == (Rotation(2, "angle", 360, -180, learnt=False),)
    controller = Stored(spec, [[1, 0, 179], [1, 0, -178]]).controller()
    assert [controller.act({"state": [1, 0, 178]})[2] for _ in range(2)] == pytest.approx([179, -178])
    with pytest.raises(UserError, match=r"entry 2.*Train it again"):
        Stored(spec, [[1, 0, 179], [1, 0, 60]]).controller().act({"state": [1, 0, 178]})


def test_a_rotation_vector_that_flipped_is_guarded_on_the_sphere():
    action = stored([("position", -2.3, 2.3, 4.5)] * 2 + [("position", -0.1, 0.1, 0.2)]).action
    assert action.rotations == (Rotation(0, "axis-angle", learnt=False),) and max(action.change) < 0.1
