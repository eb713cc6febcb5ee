import numpy as np
import pytest

from diffusion_policy import Feature, Spec, UserError
from diffusion_policy.datasets.formats import open_source
from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.datasets.layout import chosen_layout
from diffusion_policy.datasets.profile.fit import fit_profile
from diffusion_policy.runtime.familiar import Familiar
from diffusion_policy.spec import Rotation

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


@pytest.mark.parametrize(
    ("name", "roles"),
    [
        ("pusht_cchi_v7_replay.zarr.zip", "pp"),
        ("robomimic_square_ph.hdf5", "ssssssg"),
        ("samples/dp3/egg.zarr", "ssssssp"),
        ("samples/lerobot_v20_gr00t_sim", "p" * 29 + "g" * 5 + "p" * 10),
        ("samples/lerobot_v21_cr5_wrist", "ssssss?"),
        ("samples/lerobot_v21_g1_head", "p" * 26),
    ],
)
def test_ten_real_episodes_tell_the_roles_without_names_and_raise_no_alarm_on_the_others(test_data, name, roles):
    with open_source(test_data / name) as source:
        layout, ends = chosen_layout(source, (), (), images=False), source.episode_ends[:10]
        vectors = {key: view.read(source) for key, view in layout.observations.items() if key != "task"}
        actions = layout.action.read(source)
    spec = described(actions[: ends[-1]], ends, **{key: values[: ends[-1]] for key, values in vectors.items()})
    assert letters(spec) == roles
    Familiar(spec).check(vectors, "")
    with pytest.raises(UserError, match="far outside"):
        Familiar(spec).check({key: np.degrees(values[0]) for key, values in vectors.items()}, "")
