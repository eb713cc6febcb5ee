from dataclasses import replace
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest

from diffusion_policy import Feature, Policy, Spec, UserError
from diffusion_policy.deploy.requests import Responder
from diffusion_policy.runtime import wire
from diffusion_policy.runtime.guards import Limits
from diffusion_policy.spec import Response, Rotation

STATE = Feature("vector", (3,), ("shoulder", "elbow", "idle"), low=(-1, 0.2, 0), high=(-0.3, 1, 0))
ACTION = Feature(
    "vector", (3,), low=(2, -0.8, 0), high=(4, 0.8, 1), change=(0.1, 0.2, 1), roles=("position", "velocity", "gripper")
)
SEEN = {"state": [-0.5, 0.5, 0]}


class Wishful(Policy):
    """Asks for one action, until its wish is None."""

    def __init__(self, wish, action=ACTION):
        self.wish, self.spec = wish, Spec(observations={"state": STATE}, action=action, action_horizon=1)

    def predict(self, history, seed=None):
        if self.wish is None:
            raise OSError("cable pulled")
        return np.float32([[self.wish]])


def held(policy, **options):
    controller = policy.controller(on_late="hold", **options)
    controller.act(SEEN)
    policy.wish = None
    return controller.act(SEEN).tolist()


def test_holding_repeats_positions_and_the_gripper_and_stops_the_rest_at_once():
    assert held(Wishful([3, 0.75, 1])) == [3, 0, 1]


@pytest.mark.parametrize(("role", "expected"), [("position", [0, 0.6, 0, 0.8]), ("velocity", [0, 0, 0, 1])])
def test_holding_repeats_an_orientation_and_makes_a_turning_step_no_turn(role, expected):
    action = Feature("vector", (4,), rotations=(Rotation(0, "xyzw"),), roles=(role,) * 4)
    assert held(Wishful([0, 0.6, 0, 0.8], action)) == pytest.approx(expected)


def test_where_the_spec_cannot_tell_it_asks_before_the_first_action():
    unsure = replace(ACTION, names=("x", "spin", "grip"), roles=("position", None, "gripper"))
    with pytest.raises(UserError, match=r"""entry 1 \('spin'\). Pass hold_action=\["last", \?, "last"\]"""):
        Wishful([3, 0.75, 1], unsure).controller(on_late="hold")
    assert held(Wishful([3, 0.75, 1], unsure), hold_action=["last", 0, 0.5]) == [3, 0, 0.5]
    assert held(Wishful([3, 0.75, 1], replace(ACTION, roles=None)), hold_action="last") == [3, 0.75, 1]


def test_actions_keep_near_the_recorded_range():
    for options in ({}, {"limits": True}):
        assert Wishful([9, -6, 1]).controller(**options).act(SEEN) == pytest.approx([4.5, -1.2, 1])
    assert Wishful([9, -6, 1]).controller(limits=(-5, 5)).act(SEEN).tolist() == [5, -5, 1]
    assert Wishful([9, -6, 1]).controller(limits=False).act(SEEN).tolist() == [9, -6, 1]


def test_and_near_the_recorded_change_each_entry_by_itself():
    def first(**options):
        controller = Wishful([4, 0.3, 1]).controller(**options)
        controller.reset(last_action=[3, 0, 0])
        return controller.act(SEEN)

    assert first() == pytest.approx([3.2, 0.3, 1])
    assert first(max_step=0.5) == pytest.approx([3.5, 0.15, 0.5])
    assert first(limits=False) == pytest.approx([4, 0.3, 1])


def test_a_robot_that_stands_outside_the_range_is_led_into_it_and_may_hold_outside():
    controller = Wishful([3, 0, 1]).controller(on_late="hold")
    controller.reset(last_action=[0, 0, 1])
    assert controller.act(SEEN)[0] == pytest.approx(0.2)
    controller.policy.wish = None
    assert controller.act(SEEN)[0] == pytest.approx(0.2) and controller.holding


def test_an_entry_that_was_constant_stays_so_and_comes_back_after_a_hold():
    policy = Wishful([0.53], Feature("vector", (1,), low=(0.5,), high=(0.5,), change=(0,), roles=("velocity",)))
    controller, sent = policy.controller(on_late="hold"), []
    for policy.wish in ([0.53], None, [0.53]):
        sent += controller.act(SEEN).tolist()
    assert sent == [0.5, 0, 0.5]


def test_a_state_in_degrees_gets_an_error_that_names_the_entry():
    degrees, policy = {"state": np.degrees([-0.05, 0.5, 0])}, Wishful([3, 0, 1])
    with pytest.raises(UserError, match=r"Entry 1 \('elbow'\) of 'state' is 28.65, far outside the 0.2 to 1 "):
        policy.controller(on_late="hold").act(degrees)
    assert policy.controller(check_observations=False).act(degrees).tolist() == [3, 0, 1]


@pytest.mark.parametrize("state", [[0.8, -1.5, 0], [-0.5, 0.5, 1]])
def test_leaving_the_recorded_range_somewhat_is_no_error(state):
    assert Wishful([3, 0, 1]).controller().act({"state": state}).tolist() == [3, 0, 1]


def test_a_held_position_is_led_to_its_value_by_the_step_guard_and_a_limit_does_not_move_it():
    assert held(Wishful([3, 0.75, 1]), hold_action=[2, 0, "last"]) == pytest.approx([2.8, 0, 1])
    controller = Wishful(None).controller(on_late="hold", limits=(-1, 1))
    controller.reset(last_action=[3, 0.5, 1])
    assert controller.act(SEEN).tolist() == [3, 0, 1]


def test_a_step_holds_at_its_rest_value():
    three_way = Feature("vector", (1,), low=(0,), high=(2,), change=(1,), roles=("step",), rest=(1,))
    assert held(Wishful([2], three_way)) == [1]


def test_a_fault_that_cannot_be_held_names_the_entry():
    controller = Wishful([3, 0, 1], replace(ACTION, roles=("position", None, "gripper"))).controller()
    with pytest.raises(UserError, match=r"1 s old.*entry 1\. Pass hold_action"):
        controller.act(SEEN, age_s=1)


def test_a_gripper_and_an_entry_with_a_few_levels_stay_in_their_recorded_range():
    keys = replace(ACTION, levels=(None, (-0.8, 0, 0.8), None))
    assert Wishful([3, 0.9, 1.1], keys).controller().act(SEEN) == pytest.approx([3, 0.8, 1])
    assert Wishful([3, 0, -0.1]).controller().act(SEEN)[2] == 0


def followed(**response):
    """The position is followed by the state's first entry: observed = -0.25 * action."""
    return replace(ACTION, responses=(Response("state", 0, scale=-0.25, **response), None, None))


@pytest.mark.parametrize(("options", "expected"), [({}, 5.8), ({"max_step": 0.5}, 5.5), ({"limits": False}, 3)])
def test_the_first_step_is_guarded_from_where_the_state_says_that_the_robot_is(options, expected):
    controller = Wishful([3, 0.5, 1], followed()).controller(**options)
    assert controller.act({"state": [-1.5, 0.5, 0]}) == pytest.approx([expected, 0.5, 1])


def test_but_not_from_a_state_that_follows_only_roughly():
    assert Wishful([3, 0, 1], followed(fit=0.6)).controller().act({"state": [-1.5, 0.5, 0]})[0] == 3


def served(policy, places, **more):
    reply = Responder(policy).answer(
        wire.pack({"state": np.float32([[-0.25 * each, 0.5, 0] for each in places]), **more})
    )
    return reply if isinstance(reply, str) else wire.as_numbers("actions", wire.unpack(reply)["actions"])[0, 0]


def test_the_server_guards_the_first_step_too_and_lets_a_target_lead_a_robot_that_moves():
    policy = Wishful([3, 0, 1], followed(lag=4))
    assert served(policy, [6, 6]) == pytest.approx(5.8)
    assert served(policy, [3.6, 3.5]) == pytest.approx(3)  # Three more steps at its speed, and twice the change.
    assert served(policy, [3.4, 3.5]) == pytest.approx(3.3)


def test_a_set_point_is_taken_back_to_where_the_robot_has_got_to():
    policy = Wishful([4, 0, 1], replace(followed(lag=20, fit=0.8), change=(2, 0.2, 1)))
    controller = policy.controller()
    assert [controller.act({"state": [-0.25 * each, 0.5, 0]})[0] for each in (2, 2.1)] == [4, 4]
    assert [controller.act(SEEN, age_s=1)[0] for _ in range(2)] == pytest.approx([2.1, 2.1])


def test_a_plan_far_outside_the_guards_is_never_executed():
    policy = Wishful([3, 0.5, 1])
    raising, holding = policy.controller(), policy.controller(on_late="hold")
    raising.act(SEEN), holding.act(SEEN)
    policy.wish = [1e14, 0.5, 1]
    with pytest.raises(UserError, match=r"entry 0 to 1e\+14, far outside the guards"):
        raising.act(SEEN)
    assert holding.act(SEEN).tolist() == [3, 0, 1] and holding.holding
    assert "far outside the guards" in served(policy, [3, 3])


def test_after_a_pause_the_old_plan_is_dropped_and_the_robot_is_where_it_is_seen(monkeypatch):
    class Counting(Wishful):
        def predict(self, history, seed=None):
            self.plans += 1
            return np.float32([[self.wish] * 8])

    policy, clock = Counting([3, 0.8, 1], followed()), SimpleNamespace(monotonic=lambda: now_s)
    policy.plans, policy.spec = 0, replace(policy.spec, action_horizon=8)
    monkeypatch.setattr("diffusion_policy.runtime.controller.time", clock)
    controller = policy.controller()
    for now_s in (0, 0.1, 0.9):  # noqa: B007
        assert controller.act({"state": [-0.75, 0.5, 0]}) == pytest.approx([3, 0.8, 1]) and policy.plans == 1
    now_s = 5.9
    assert controller.act({"state": [-1, 0.5, 0]}) == pytest.approx([3.8, 0.4, 1]) and policy.plans == 2


def test_a_background_plan_continues_from_what_will_really_be_sent():
    class Continuing(Wishful):
        def predict(self, history, seed=None, full=False, committed=None):
            asked.put(committed)
            return np.float32([[self.wish] * 15])

    asked, policy = SimpleQueue(), Continuing([6, 0, 1])
    policy.spec = replace(policy.spec, action_horizon=8, prefix_steps=7)
    controller = policy.controller(background=True)
    controller.reset(last_action=[3, 0, 1])
    sent = [controller.act(SEEN)[0] for _ in range(5)]
    assert sent == pytest.approx([3.2, 3.4, 3.6, 3.8, 4])
    assert asked.get() is None
    assert asked.get(timeout=5)[0, :, 0] == pytest.approx([4, 4.2, 4.4, 4.5, 4.5, 4.5, 4.5])


def test_a_state_in_radians_is_refused_by_a_policy_that_learnt_degrees():
    policy = Wishful([3, 0, 1])
    policy.spec = replace(policy.spec, observations={"state": replace(STATE, low=(-60, 20, -9), high=(-20, 60, 9))})
    with pytest.raises(UserError, match="'state' seems to be in radians"):
        policy.controller().act({"state": np.radians([-30, 40, 2])})
    assert "seems to be in radians" in Responder(policy).answer(wire.pack({"state": np.radians([-30, 40, 2])}))
    assert policy.controller().act({"state": [0.1, 0.1, 0]}).tolist() == [3, 0, 1]  # It is only parked elsewhere.


def test_without_a_recorded_change_a_position_moves_a_quarter_of_its_range_a_step():
    action = Feature("vector", (2,), roles=("position", "gripper"), low=(-40, 0), high=(40, 1))
    limits = Limits(Spec(observations={"state": Feature("vector", (2,))}, action=action))
    assert limits(np.float32([40, 1]), np.float32([-40, 0])).tolist() == [-20, 1]
