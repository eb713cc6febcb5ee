"""A policy never drives an arm whose joints are in other units than its demonstrations."""

from types import SimpleNamespace

import numpy as np
import pytest

from diffusion_policy import Feature, Spec, UserError, open_data, train
from diffusion_policy.datasets.columns import recorded_units
from diffusion_policy.datasets.subset import JoinedSource
from diffusion_policy.datasets.writer import write_episodes
from diffusion_policy.deploy.lerobot_robot import STATE, UnitsCheck, declared_degrees, joint_names

JOINTS = tuple(f"{name}.pos" for name in ("shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll"))


def readings(units, seed=0, reach=0.3):
    """(40, 5), as LeRobot's bus computes them. With the default `reach`, both units stay well within 100."""
    random = np.random.default_rng(seed)
    low, high = np.append(random.integers(600, 1000, 4), 0), np.append(random.integers(3000, 3500, 4), 4095)
    ticks = np.round((low + high) / 2 + 2000 * reach * random.uniform(-0.3, 1, (40, 5)))
    degrees = (ticks - (low + high) / 2) * 360 / 4095
    normalized = (ticks.clip(low, high) - low) / (high - low) * 200 - 100
    others = {"radians": np.radians(degrees), "smoothed": degrees * 0.987654, "whole": degrees.round()}
    return ({"degrees": degrees, "normalized": normalized} | others)[units].astype(np.float32)


def check(recorded, use_degrees=None, stated=None, names=JOINTS, **options):
    feature = Feature("vector", (5,), names, low=tuple(recorded.min(0).tolist()), high=tuple(recorded.max(0).tolist()))
    spec = Spec(observations={STATE: feature}, action=feature)
    declared = declared_degrees(None if use_degrees is None else SimpleNamespace(use_degrees=use_degrees))
    return UnitsCheck(spec, joint_names(spec, {}), declared, stated, **options)


@pytest.mark.parametrize("units", ["degrees", "normalized", "radians", "smoothed", "whole"])
def test_the_range_of_real_readings_shows_their_units_and_that_of_others_shows_none(units):
    for seed in range(100):
        values = readings(units, seed, reach=0.3 if seed % 2 or units in ("smoothed", "whole") else 1)
        found = recorded_units(np.array([values.min(0), values.max(0)]))
        assert found == (None if units in ("smoothed", "whole") else units)


@pytest.mark.parametrize(("units", "use_degrees"), [("degrees", True), ("normalized", False)])
def test_a_robots_setting_must_match(units, use_degrees):
    check(readings(units), use_degrees)
    with pytest.raises(UserError, match=f"Pass --robot.use_degrees={str(use_degrees).lower()}"):
        check(readings(units), not use_degrees)


def test_units_that_do_not_show_must_be_stated_and_a_statement_overrules_nothing():
    check(readings("smoothed"), True, "degrees")
    for units, stated, message in [
        ("smoothed", None, "do not show the units"),
        ("smoothed", "normalized", "use_degrees=false"),
        ("normalized", "degrees", "Leave it out"),
        ("radians", None, "does not offer"),
        ("degrees", "deg", "Use degrees, normalized, radians"),
    ]:
        with pytest.raises(UserError, match=message):
            check(readings(units), True, stated)


def test_each_arm_of_two_has_its_own_setting():
    arms = {
        "left_arm_config": SimpleNamespace(use_degrees=True),
        "right_arm_config": SimpleNamespace(use_degrees=False),
    }
    ends = np.tile(np.sort(readings("degrees"), axis=0)[[0, -1]], 2).tolist()
    names = tuple(side + name for side in ("left_", "right_") for name in JOINTS)
    spec = Spec(observations={}, action=Feature("vector", (10,), names, low=tuple(ends[0]), high=tuple(ends[1])))
    with pytest.raises(UserError, match=r"Pass --robot.right_arm_config.use_degrees=true"):
        UnitsCheck(spec, joint_names(spec, {}), declared_degrees(SimpleNamespace(**arms)))


@pytest.mark.parametrize("recorded", ["degrees", "normalized", "radians"])
@pytest.mark.parametrize("reported", ["degrees", "normalized"])
def test_a_robot_without_the_setting_is_judged_by_its_first_reading(recorded, reported):
    for reading in readings(reported, seed=1):
        units, state = check(readings(recorded)), dict(zip(JOINTS, reading, strict=True))
        if recorded == reported:
            units.check_reading(state)
        elif recorded != "radians" or np.abs(reading).max() > 13:
            with pytest.raises(UserError, match="no action"):
                units.check_reading(state)


def test_a_simulator_or_the_user_vouches_for_readings_that_show_nothing():
    for options in ({"simulated": True}, {"stated": "degrees"}):
        check(readings("degrees"), **options).check_reading(dict(zip(JOINTS, readings("smoothed")[0], strict=True)))


def test_radians_are_not_taken_for_degrees_on_any_robot():
    names, recorded = tuple(f"joint_{n}.pos" for n in range(5)), readings("smoothed") + 40
    check(recorded, names=names).check_reading(dict(zip(names, recorded[0], strict=True)))
    with pytest.raises(UserError, match="only if they are radians"):
        check(recorded, names=names).check_reading(dict(zip(names, np.radians(recorded[0]), strict=True)))


def test_recordings_in_different_units_are_neither_joined_nor_fine_tuned_on(tmp_path):
    for name, units in {"old": "normalized", "new": "degrees", "newer": "degrees"}.items():
        episode = dict.fromkeys((STATE, "action"), readings(units, len(name)))
        write_episodes(tmp_path / name, [episode], attributes={"names": dict.fromkeys(episode, JOINTS)})
    with open_data(tmp_path / "old") as old, open_data(tmp_path / "new") as new, open_data(tmp_path / "newer") as newer:
        assert JoinedSource([new, newer]).steps == 80
        with pytest.raises(UserError, match="normalized in one and degrees in the other"):
            JoinedSource([old, new])
    run = train(tmp_path / "old", out=tmp_path / "run", steps=1, checks=1, threads=1, progress=False)
    with pytest.raises(UserError, match="is degrees, and the policy was trained on normalized"):
        train(tmp_path / "new", init=run.out, out=tmp_path / "tuned", steps=1, progress=False)
