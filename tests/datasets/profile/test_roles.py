import numpy as np
import pytest

from diffusion_policy import Feature, Spec, UserError
from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.datasets.profile.fit import fit_profile
from diffusion_policy.datasets.profile.statements import profile_remarks
from diffusion_policy.spec import Response, Rotation

ENDS = 60 * np.arange(1, 11)
GRIP = np.tile(np.where(np.arange(60) < 30, -1, 0.6), 10)[:, None]


def described(actions, ends=ENDS, names=None, **vectors):
    features = {name: Feature("vector", values.shape[1:]) for name, values in vectors.items()}
    spec = Spec(observations=features, action=Feature("vector", actions.shape[1:], names))
    return fit_profile(spec, vectors, np.float32(actions), episode_spans(ends))


def letters(spec):
    return "".join(role[0] if role else "?" for role in spec.action.roles)


def reaching(seed=0):
    """A hand that trails its command on the way to one place and then another: the steps, and where it is."""
    random, steps, places = np.random.default_rng(seed), [], []
    for _ in ENDS:
        hand, speed = np.array([0, 0.6, 0.2]), 0
        for goal in (hand + random.uniform(-0.2, 0.2, (2, 3))).repeat(30, 0):
            steps.append(np.clip(10 * (goal - hand), -1, 1))
            places.append(hand)
            speed += 0.3 * (0.01 * steps[-1] - speed)
            hand = hand + speed
    return np.array(steps), np.array(places)


@pytest.mark.parametrize("seed", range(3))
def test_steps_targets_and_grips(seed):
    steps, hand = reaching(seed)
    assert letters(described(np.hstack([steps, GRIP]), hand=hand)) == "sssg"
    assert letters(described(np.hstack([steps, GRIP * 0 + 1]), hand=hand)) == "sss?"
    targets = hand + 0.01 * steps
    assert letters(described(np.hstack([targets, GRIP]), hand=hand)) == "pppg"
    assert letters(described(np.hstack([targets[:, :1], steps[:, 1:]]), hand=hand)) == "pss"
    assert letters(described(np.hstack([steps[:, :2], GRIP, steps[:, 2:], GRIP]), hand=hand)) == "ss?s?"


def test_velocities_that_pass_for_something_else():
    steps, hand = reaching()
    keys = np.sign(steps.round(1))
    assert letters(described(keys, hand=keys.cumsum(0) - keys)) == "sss"
    assert letters(described(steps, state=np.hstack([steps, hand]))) == "vvv"  # The velocity is observed too.
    assert letters(described(steps, qvel=steps)) == "???"
    drive = np.tile(np.sin(np.linspace(0, 2 * np.pi, 60)), 10)[:, None]  # A base, from rest to rest, without odometry.
    assert letters(described(np.hstack([hand, drive]), state=np.hstack([hand, drive]))) == "ppp?"


def test_a_grip_among_positions_is_no_velocity_for_being_open_while_something_moves():
    _, hand = reaching()
    grip = np.tile(np.interp(np.arange(60), [0, 15, 25, 35], [0, 1, 1, 0]), 10)[:, None]
    lowered = (grip + np.random.default_rng(0).normal(0, 1.5, grip.shape)).reshape(10, 60).cumsum(1).reshape(-1, 1)
    joints = np.hstack([hand, -hand])
    assert letters(described(np.hstack([joints, grip]), joints=joints, lowered=lowered)) == "pppppp?"


def test_without_evidence_a_name_tells_nothing():
    steps, _ = reaching()
    assert letters(described(steps)) == "???"
    assert letters(described(steps, names=("lift.pos", "baseVel", "pos_z"))) == "???"


def test_ranges_and_changes_leave_out_the_jump_between_episodes_and_a_stray_value():
    actions = np.tile(np.linspace(-1, 1, 60), 10)[:, None]
    actions[59] = 1000
    spec = described(actions, x=actions)
    assert (*spec.action.low, *spec.action.high, *spec.action.change) == pytest.approx((-1, 1, 2 / 59), abs=1e-6)
    assert spec.observations["x"].high == (1000,)  # Nothing that was recorded may raise an alarm.
    assert Spec.from_plain(spec.to_plain()) == spec
    again = fit_profile(spec, {"x": actions[60:] - 1}, actions[60:] / 2 + 1, episode_spans(ENDS[:-1]), trained=True)
    assert (*again.action.low, *again.action.high, *again.action.change) == pytest.approx((-1, 1.5, 2 / 59), abs=1e-6)


def test_a_quaternion_is_found_and_its_change_is_a_turn():
    steps, hand = reaching()
    angles = np.tile(2.5 + 0.02 * np.arange(60), 10)[:, None]
    turn = np.hstack([np.sin(angles / 2) * [0.6, 0, 0.8], np.cos(angles / 2)])
    action = described(np.hstack([steps, turn * np.sign(turn[:, 3:]), GRIP]), hand=hand).action
    assert action.rotations == (Rotation(3, "xyzw"),) and action.roles[3:7] == ("position",) * 4
    assert action.change[3:7] == pytest.approx([0.02] * 4, abs=1e-4)
    assert not described(np.hstack([steps / 100, np.sign(GRIP)])).action.rotations


def curves(random, size, scale, steps=120):
    """Through five random points, the first of which is zero."""
    points, along = random.normal(0, scale, (5, size)) * (np.arange(5) > 0)[:, None], np.linspace(0, 3.999, steps)
    share = (along % 1)[:, None] ** 2 * (3 - 2 * (along % 1)[:, None])
    return points[along.astype(int)] * (1 - share) + points[along.astype(int) + 1] * share


def following(targets, fastest=np.inf, rate=0.5, start=None):
    places = [targets[0] if start is None else start]
    for target in targets[:-1]:
        places.append(places[-1] + np.clip(rate * (target - places[-1]), -fastest, fastest))
    return np.array(places)


def recorded(episode, names=None, statements=(), **options):
    """The spec of 20 episodes, each of which is `episode(random)`: its actions and its states."""
    random = np.random.default_rng(0)
    actions, states = zip(*(episode(random) for _ in range(20)), strict=True)
    spans = episode_spans(np.cumsum([len(each) for each in actions]))
    actions, states = np.float32(np.vstack(actions)), np.float32(np.vstack(states))
    observations, action = {"state": Feature("vector", states.shape[1:])}, Feature("vector", actions.shape[1:], names)
    return fit_profile(
        Spec(observations=observations, action=action, **options), {"state": states}, actions, spans, statements
    )


def arm(random):
    targets = np.array([0.9, 0.1, 2.1]) + curves(random, 3, 0.2)
    return targets, following(targets)


def arm_on_a_keyboard_base(random):
    targets, places = arm(random)
    return np.hstack([targets, ([0.3, 0.5] * random.integers(2, size=(8, 2))).repeat(15, 0)]), places


def rover(random):
    speeds = np.array([0.4, 0]) + curves(random, 2, 0.1)
    return speeds, following(speeds)


def degrees_against_radians(random):
    angles = np.sin(np.linspace(0, np.pi / 2, 120))[:, None] ** 2 * random.uniform(-1, 1, 3)
    return np.degrees(angles), following(angles)


def slow_set_points(random):
    targets = random.uniform(-0.3, 0.3, (3, 3)).repeat(40, 0)
    return targets, following(targets, 0.008, 1, np.zeros(3))


def torques(random):
    angles = curves(random, 3, 0.4)
    return 40 * np.gradient(np.gradient(angles, axis=0), axis=0) + [0, 20, 8] * np.cos(angles), angles


def hand_steps_seen_in_joints(random):
    pose, linkage = curves(random, 3, 0.1), np.random.default_rng(1).normal(size=(3, 7))
    return np.diff(pose, axis=0, append=pose[-1:]), pose @ linkage


def three_way_gripper(random):
    commands = random.permutation([1, 1, 1, 0, 2, 2, 1, 0])[:, None].repeat(8, 0)
    return commands, 4 * (np.cumsum(commands - 1, 0) - (commands - 1))


@pytest.mark.parametrize(
    ("episode", "names", "hold"),
    [
        (arm, ("ee.wx", "ee.wy", "forearm_twist.pos"), ("last",) * 3),
        (arm, ("x", "y_vel", "z"), ("last", None, "last")),
        (arm_on_a_keyboard_base, None, ("last", "last", "last", None, None)),
        (rover, ("linear_x", "angular_z"), (None, None)),
        (degrees_against_radians, None, ("last",) * 3),
        (slow_set_points, None, ("last",) * 3),
        (torques, None, (None,) * 3),
        (hand_steps_seen_in_joints, ("gripper_x", "gripper_y", "gripper_z"), (0, 0, 0)),
        (three_way_gripper, ("gripper",), (1,)),
    ],
)
def test_only_what_the_demonstrations_show_to_keep_an_entry_still_holds_it(episode, names, hold):
    assert recorded(episode, names).action.hold == hold


def test_a_response_has_the_scale_the_offset_and_the_lag_of_the_robot():
    def episode(random):
        (targets, places), speeds = arm(random), curves(random, 1, 1)
        travelled = 0.05 * np.cumsum(following(speeds), 0)
        return np.hstack([np.degrees(targets), speeds]), np.hstack([travelled, places[:, ::-1] + 0.3])

    action = recorded(episode, control_hz=20).action
    assert action.roles == ("position",) * 3 + ("velocity",)
    assert [each.index for each in action.responses] == [3, 2, 1, 0]
    first, last = action.responses[0], action.responses[3]
    assert (first.scale, first.offset, first.lag, last.scale) == pytest.approx((np.pi / 180, 0.3, 2, 0.05), rel=0.02)


def test_copies_of_the_state_and_an_offset_leader_are_remarked_on():
    def copied(random):
        return (arm(random)[1],) * 2

    def offset(random):
        targets, places = arm(random)
        return np.degrees(targets), np.degrees(places) + np.array([0, 17, 0])

    def steady(random):  # One step ahead, which in steady motion looks like a copy with an offset.
        places = random.normal(0, 0.02, 3) + np.linspace(0, 1, 81)[:, None] * [0.5, -0.3, 0.2]
        return places[1:], places[:-1]

    assert not profile_remarks(recorded(arm)) and not profile_remarks(recorded(steady))
    assert "only copies the state" in profile_remarks(recorded(copied))[0]
    (remark,) = profile_remarks(recorded(offset))
    assert "state[1] settles +17 from entry 1" in remark


def test_any_part_can_be_stated():
    words = ["action[3:5]=velocity,rest:0.3,levels:0/0.3", "action[0]=unknown", "action[1]=low:-9,change:0.5,period:7"]
    action = recorded(arm_on_a_keyboard_base, statements=[*words, "action[2]=answer:state[0],scale:2,lag:3"]).action
    assert action.hold == (None, "last", "last", 0.3, 0.3) and action.levels[4] == (0, 0.3)
    assert (action.low[1], action.change[1], action.rotations[0].period) == (-9, 0.5, 7)
    assert action.responses[2] == Response("state", 0, scale=2, lag=3)


@pytest.mark.parametrize(
    "word",
    [
        "step",
        "action[0]=fast",
        "action[9]=step",
        "state[0]=step",
        "action[0]=low:5",
        "action[0]=rest:nan",
        "action[0]=period:0",
        "action[0]=scale:0",
        "action[0:2]=xyzw",
        "action[0:2]=answer:state[0]",
        "action[3]=lag:2",
    ],
)
def test_a_bad_statement_is_refused(word):
    with pytest.raises(UserError):
        recorded(arm_on_a_keyboard_base, statements=[word])
