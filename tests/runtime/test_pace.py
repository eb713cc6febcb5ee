"""A lower speed, a faster loop, sooner plans and easing in, against closed forms and SciPy's rotations."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from diffusion_policy import Feature, Policy, Spec, UserError
from diffusion_policy.datasets.formats.zarr.trials import TrialSource
from diffusion_policy.runtime.alarm.statistics import StateStatistics, TrainingStatistics
from diffusion_policy.spec import Response, Rotation

PACES = [(1, 30), (0.5, 30), (0.75, 30), (0.3, 30), (1, 100), (0.4, 200), (0.5, 15)]


class Script(Policy):
    """Plays `actions` in order, whatever it sees, and notes what it saw."""

    def __init__(self, actions, **profile):
        self.actions, self.seen = np.float32(actions), []
        action = Feature("vector", self.actions.shape[1:], **profile)
        self.spec = Spec(observations={"t": Feature("vector", (1,))}, action=action, action_horizon=4, control_hz=30)

    def predict(self, history, seed=None, full=False):
        self.seen.append(history["t"][0, :, 0].tolist())
        return self.actions[None, 4 * len(self.seen) - 4 :][:, :4]


def played(policy, speed, control_hz, steps, start, **options):
    """The commands, and the time in the demonstrations' steps that each one reaches."""
    controller = policy.controller(speed=speed, control_hz=control_hz, check_observations=False, **options)
    controller.reset(last_action=start)
    times = np.arange(1, int(steps * control_hz / (30 * speed) + 1e-6) + 1) * 30 * speed / control_hz
    return np.array([controller.act({"t": [call]}) for call in range(len(times))]), times


@pytest.mark.parametrize(("speed", "control_hz"), PACES)
def test_every_kind_of_entry_covers_the_demonstrated_path_in_the_slowed_time(speed, control_hz):
    actions = np.random.default_rng(0).normal(size=(12, 5)) + np.array([0, 0, 0, 90, 0])
    actions[:, 4] = 255 * (np.arange(12) >= 6)
    roles, rest = ("position", "gripper", "step", "velocity", "gripper"), (None, None, 0, 90, None)
    policy = Script(actions, roles=roles, rest=rest, levels=(None,) * 4 + ((0, 255),))
    sent, times = played(policy, speed, control_hz, 12, [0, 0, 0, 90, 0])
    paths = np.column_stack([actions[:, :2], actions[:, 2].cumsum(), (actions[:, 3] - 90).cumsum() / 30])
    reached = np.column_stack([sent[:, :2], sent[:, 2].cumsum(), (sent[:, 3] - 90).cumsum() / control_hz])
    for path, own in zip(paths.T, reached.T, strict=True):
        np.testing.assert_allclose(own, np.interp(times, range(13), [0, *path]), atol=1e-4)
    # The gripper that switches takes no value in between, and shuts within its own step.
    assert set(sent[:, 4]) == {0, 255} and not sent[times < 6 + 1e-6, 4].any() and sent[times > 7 - 1e-6, 4].all()


def test_the_policy_sees_one_observation_a_step_and_plans_as_often_as_asked():
    played(policy := Script(np.zeros((12, 1)), roles=("position",)), 0.5, 60, 12, [0])
    assert policy.seen == [[0, 0], [12, 16], [28, 32]]
    sent, _ = played(policy := Script(np.arange(12)[:, None], roles=("position",)), 1, 30, 6, [0], action_horizon=2)
    assert policy.seen == [[0, 0], [1, 2], [3, 4]] and sent[:, 0].tolist() == [0, 1, 4, 5, 8, 9]


@pytest.mark.parametrize("kind", ["xyzw", "axis-angle", "euler", "6d"])
@pytest.mark.parametrize("role", ["position", "step"])
def test_rotations_take_the_short_way_on_the_sphere(kind, role):
    transform = pytest.importorskip("scipy.spatial.transform")
    turns = transform.Rotation.from_rotvec(np.random.default_rng(1).normal(size=(9, 3)) * 0.3)
    if role == "position":  # Around half a turn, where every form but 6-D flips.
        turns = turns * transform.Rotation.from_rotvec([3.1, 0, 0])

    def from_axes(six):
        return transform.Rotation.from_matrix(np.stack([six[:, :3], six[:, 3:], np.cross(six[:, :3], six[:, 3:])], 2))

    written, read = {
        "xyzw": (turns.as_quat(canonical=True), transform.Rotation.from_quat),
        "axis-angle": (turns.as_rotvec(), transform.Rotation.from_rotvec),
        "euler": (turns.as_euler("xyz"), lambda angles: transform.Rotation.from_euler("xyz", angles)),
        "6d": (turns.as_matrix()[:, :, :2].swapaxes(1, 2).reshape(9, 6), from_axes),
    }[kind]
    rest = (1, 0, 0, 0, 1, 0) if (kind, role) == ("6d", "step") else None
    policy = Script(written[1:], roles=(role,) * written.shape[1], rotations=(Rotation(0, kind),), rest=rest)
    sent, times = played(policy, 0.25, 30, 8, written[0])
    quarters = transform.Rotation.from_rotvec(turns[1:].as_rotvec().repeat(4, 0) / 4)
    expected = transform.Slerp(range(9), turns)(times) if role == "position" else quarters
    assert (read(sent.astype(float)) * expected.inv()).magnitude().max() < 1e-3


def test_an_angle_crosses_its_wrap():
    policy = Script([[350], [10], [30], [350]], roles=("position",), rotations=(Rotation(0, "angle", 360, 0),))
    assert played(policy, 0.5, 30, 4, [330])[0][:, 0] == pytest.approx([340, 350, 0, 10, 20, 30, 10, 350])


def test_the_guards_shrink_with_the_speed():
    policy = Script([[9], [-9], [9], [9]], roles=("position",), low=(-4,), high=(4,), change=(1,))
    assert played(policy, 0.25, 30, 2, [5])[0][:, 0] == pytest.approx([5.25, 5.5, 5.75, 6, 5.5, 5, 4.5, 4])


def test_an_old_observation_and_a_pause_stop_the_robot_in_the_middle_of_a_step(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("diffusion_policy.runtime.controller.time", SimpleNamespace(monotonic=lambda: clock.now))
    controller = Script([[8, 4]] * 12, roles=("position", "velocity")).controller(speed=0.25, check_observations=False)
    controller.reset(last_action=[0, 0])
    assert controller.act({"t": [0]}).tolist() == [2, 1]
    assert controller.act({"t": [0]}, age_s=1).tolist() == [2, 0] and controller.holding
    assert controller.act({"t": [0]}).tolist() == [3.5, 1]
    clock.now = 5.0
    assert controller.act({"t": [0]}).tolist() == [4.625, 1]


@pytest.mark.parametrize(("role", "options"), [("velocity", {"speed": 0.25}), ("step", {"control_hz": 120})])
def test_a_hold_that_max_step_ramps_down_never_speeds_the_robot_up(role, options):
    controller = Script([[4]] * 12, roles=(role,)).controller(max_step=1, check_observations=False, **options)
    controller.reset(last_action=[4])
    assert controller.act({"t": [0]}) == 1
    assert [controller.act({"t": [0]}, age_s=1).item() for _ in range(14)] == [0.75] * 4 + [0.5] * 4 + [0.25] * 4 + [
        0
    ] * 2


def test_a_position_that_holding_sends_elsewhere_goes_there_at_the_lower_speed():
    policy = Script([[4, 4]] * 4, roles=("position", "velocity"), change=(1, 9))
    controller = policy.controller(speed=0.5, hold_action=[0, 0], check_observations=False)
    controller.reset(last_action=[4, 4])
    assert [controller.act({"t": [0]}, age_s=1).tolist() for _ in range(5)] == [[x, 0] for x in (3, 2, 1, 0, 0)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speed": 1.5}, "at most 1"),
        ({"speed": float("nan")}, "at most 1"),
        ({"speed": "slow"}, "at most 1"),
        ({"speed": 1e-5}, "Raise speed"),
        ({"control_hz": 15}, "speed to at most 0.5"),
        ({"control_hz": 0}, "calls a second"),
        ({"action_horizon": 5}, "1 to 4"),
        ({"speed": 0.5}, "cannot tell for entry 1"),
        ({"ease_in": True}, "cannot tell for entry 1"),
        ({"record": True}, "path of a folder"),
    ],
)
def test_what_cannot_be_done_is_refused_before_the_first_action(options, message):
    with pytest.raises(UserError, match=message):
        Script([[0, 0]], roles=("position", None)).controller(**options)


STARTS = np.float32([[10, 350, 0, 100], [60, 20, 0, 100]])


class Arm(Policy):
    """A joint, a joint that wraps, a wheel and a gripper. It is its own robot too, and swings its first joint."""

    def __init__(self, *state):
        angle = (Rotation(1, "angle", 360, 0),)
        profile = {"low": (0, -30, -1, 0), "high": (90, 60, 1, 100), "rotations": angle}
        responses = (Response("state", 0, lag=1), Response("state", 1, lag=1), None, Response("state", 3, fit=0.5))
        roles = ("position", "position", "velocity", "gripper")
        action = Feature("vector", (4,), change=(3, 3, 1, 20), roles=roles, responses=responses, **profile)
        observations = {"state": Feature("vector", (4,), **profile), "eye": Feature("image", (8, 8, 3))}
        self.spec = Spec(observations=observations, action=action, control_hz=30)
        states = StateStatistics(np.float32([90, 1e4, 1, 1e4]), np.float32([[0.1, 0, 0, 0], [0.7, 0, 0, 0]]), 0.4)
        self.about = {"usual": TrainingStatistics({}, states, None, 100, {"eye": 0}, starts=STARTS).to_plain()}
        self.state, self.planned_from, self.frames = np.float32(state), [], 0

    def predict(self, history, seed=None, full=False):
        self.planned_from.append(state := history["state"][0, -1])
        swing = 35 + 25 * np.sin((8 * len(self.planned_from) + np.arange(15 if full else 8)) / 10)
        return np.float32([[[each, state[1], 0, 100] for each in swing]])

    def follow(self, controller, *, blocked=False, frozen=False):
        self.frames += not frozen
        sent = controller.act({"state": self.state.round(1), "eye": np.full((8, 8, 3), self.frames % 256, np.uint8)})
        gap = sent - self.state
        gap[1] = (gap[1] + 180) % 360 - 180
        self.state = self.state + gap * [0.5 * (not blocked), 0.5, 0, 0.5]
        self.state[1] %= 360
        return sent

    def ease(self, controller, **trouble):
        sent = []
        while controller.easing:
            assert not self.planned_from and len(sent) < 2000
            sent.append(self.follow(controller, **trouble))
        return np.array(sent[:-1])


@pytest.mark.parametrize("speed", [1, 0.5])
@pytest.mark.parametrize(("parked", "nearest"), [((-80, 40, 0, 0), 0), ((75, 340, 0, 30), 1)])
def test_a_parked_arm_is_led_slowly_and_straight_to_the_nearest_start(parked, nearest, speed):
    arm = Arm(*parked)
    controller = arm.controller(ease_in=True, speed=speed, on_alarm="raise")
    sent = np.vstack([parked, arm.ease(controller)])
    sent[:, 1] = np.unwrap(sent[:, 1], period=360)
    assert arm.planned_from[0] == pytest.approx(STARTS[nearest], abs=0.3) and not controller.alarms
    assert np.abs(np.diff(sent, axis=0)).max() < 1.12 * speed and not sent[:, 2].any()  # A range in three seconds.
    shares = (sent - sent[0])[:, [0, 1, 3]] / (sent[-1] - sent[0])[[0, 1, 3]]
    assert np.ptp(shares, axis=1).max() < 0.01 and abs(sent[-1, 1] - sent[0, 1]) <= 50.01
    controller.reset()
    assert controller.easing


def test_a_gripper_that_switches_stays_as_it_is_seen_until_the_arm_has_arrived():
    arm = Arm(75, 340, 0, 8)
    arm.spec = replace(
        arm.spec, action=replace(arm.spec.action, levels=(None, None, None, (0, 100)), change=(3, 3, 1, 100))
    )
    sent = arm.ease(arm.controller(ease_in=True))
    np.testing.assert_array_equal(sent[:, 3], 100 * (np.abs(sent[:, 0] - 60) < 1e-3))


def test_a_blocked_arm_is_not_pushed_further_and_never_starts():
    arm, sent = Arm(-80, 40, 0, 0), []
    controller = arm.controller(ease_in=True, check_observations=False)
    with pytest.raises(UserError, match="Entry 0 of the action does not follow"):
        for _ in range(200):
            sent.append(arm.follow(controller, blocked=True))
    assert np.max(sent, 0)[0] < -69 and not arm.planned_from


def test_easing_needs_to_know_the_starts_and_where_the_robot_is():
    arm = Arm(20, 20, 0, 0)
    arm.spec = replace(arm.spec, action=replace(arm.spec.action, responses=None))
    with pytest.raises(UserError, match="last_action"):
        arm.follow(controller := arm.controller(ease_in=True))
    controller.reset(last_action=arm.state)
    assert arm.ease(controller)[-1] == pytest.approx(STARTS[0])
    arm.about = {}
    with pytest.raises(UserError, match="where its demonstrations began"):
        arm.controller(ease_in=True)


def test_the_alarm_and_freshness_keep_the_demonstrations_time():
    """At a quarter of the speed in a loop of 120 Hz, a camera of 30 Hz repeats and a joint hardly moves in a call."""
    arm = Arm(40, 20, 0, 100)
    controller = arm.controller(speed=0.25, control_hz=120)
    for call in range(16 * 100):
        arm.follow(controller, frozen=call % 4)
        assert not (controller.holding or controller.alarms)
    held = []
    with pytest.raises(UserError, match="frozen"):
        for _ in range(2000):
            arm.follow(controller, frozen=True)
            held.append(controller.holding)
    assert [alarm.cause for alarm in controller.alarms] == ["overdue"]
    assert held.index(True) <= 16 * 12 and sum(held) == pytest.approx(8 * 120, abs=8)  # It still waits for 8 s.


def test_a_trial_has_a_row_for_each_step_and_every_command(tmp_path):
    arm = Arm(-20, 20, 0, 100)
    controller = arm.controller(speed=0.5, ease_in=True, record=tmp_path)
    with pytest.raises(UserError, match="cannot be marked"):
        controller.mark(True)
    eased = len(arm.ease(controller))
    sent = [arm.follow(controller, frozen=call > 190) for call in range(249)]
    with pytest.raises(UserError, match="NaN"):
        controller.act({"state": [np.nan] * 4, "eye": np.zeros((8, 8, 3))})
    controller.reset()
    controller.mark(False)
    arm.follow(other := arm.controller(record=tmp_path))
    del other  # Dropping it is enough.
    with TrialSource(tmp_path) as source:
        (trial, second), commands, plans = source.trials, source.sent(0), source.plans(0)
        easing, holding = (source.read_all(f"trial/{name}")[:-1, 0] for name in ("easing", "holding"))
        actions = source.read_all("action")
    assert (trial.success, trial.speed, second.success, second.ended) == (False, 0.5, None, True)
    assert [(each.kind, each.cause) for each in trial.events] == [("alarm", "overdue"), ("hold", None), ("error", None)]
    assert easing.sum() == eased / 2 == plans.steps[0] and holding.argmax() == trial.events[1].step
    np.testing.assert_array_equal(commands.actions[eased + 1 :], sent)
    np.testing.assert_array_equal(commands.actions[1:200:2], actions[:100])
    np.testing.assert_allclose(plans.actions[3, 2:8], actions[plans.steps[3] :][2:8], atol=1e-4)
