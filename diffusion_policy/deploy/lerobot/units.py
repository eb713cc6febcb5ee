"""Establishing that a robot reports its joints in the units of the demonstrations, before it gets an action."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from diffusion_policy.datasets.lerobot.units import SIDES, Units, arms, is_servo_arm, recorded_units, shows_degrees
from diffusion_policy.deploy.lerobot.wiring import ACTION
from diffusion_policy.errors import ObservationError, SettingsError
from diffusion_policy.spec import Spec

_WORDS = {"degrees": "degrees", "normalized": "LeRobot's normalized -100 to 100", "radians": "radians"}
_ASK = (
    "LeRobot recorded the SO-101 from -100 to 100 until 0.4.3, and in degrees since, unless use_degrees was set. "
    "Find out which, and pass --policy.units=degrees, normalized or radians."
)
MARGIN = 0.1
"""A robot may start outside a joint's recorded range by this fraction of it, without suggesting other units."""


def declared_degrees(robot_config: Any) -> dict[str, bool]:
    """The `use_degrees` of each arm of one of LeRobot's robots that has the setting, by the prefix of its joints."""
    configs = {"": robot_config} | {side: getattr(robot_config, f"{side}arm_config", robot_config) for side in SIDES}
    return {side: config.use_degrees for side, config in configs.items() if hasattr(config, "use_degrees")}


@dataclass(frozen=True)
class _Arm:
    side: str
    joints: list[str]
    ranges: np.ndarray | None
    """(2, joints): the lowest and highest values in the demonstrations."""
    units: Units | None


class UnitsCheck:
    """`names` are from `joint_names`, and `use_degrees` from `declared_degrees`. `stated` are the user's units.

    An arm that declares its units is checked at once, and any other by its first reading. A `simulated` arm has no
    encoders whose readings could show its units, so it is refused only if they show other ones.
    """

    def __init__(
        self,
        spec: Spec,
        names: Mapping[str, Sequence[str]],
        use_degrees: Mapping[str, bool],
        stated: str | None = None,
        *,
        simulated: bool = False,
    ) -> None:
        units = next((each for each in get_args(Units) if each == stated), None)
        if stated != units:
            raise SettingsError(f"--policy.units is {stated!r}. Use {', '.join(get_args(Units))}.")
        self._vouched, self._undeclared = simulated or bool(stated), []
        for arm in _recorded_arms(spec, names, units):
            if arm.side in use_degrees:
                _check_setting(arm, use_degrees[arm.side])
            else:
                self._undeclared.append(arm)

    def check_reading(self, state: Mapping[str, float]) -> None:
        """`state` is the robot's reading of each joint. Once one has passed, this does nothing."""
        for arm in self._undeclared:
            # A joint that the robot does not report shows nothing.
            reading = np.array([state.get(name, math.nan) for name in arm.joints], np.float64)
            if fault := self._fault(arm, reading):
                shown = ", ".join(f"{name} {value:.4g}" for name, value in zip(arm.joints, reading, strict=True))
                raise ObservationError(f"The robot reports {shown}, so there is no action. {fault}")
        self._undeclared = []

    def _fault(self, arm: _Arm, reading: np.ndarray) -> str | None:
        remedy = "Set the robot to those units, or train on its own recordings."
        if arm.units == "radians" and np.abs(reading).max() > 2 * math.tau:
            return f"The demonstrations are in radians, and these are too large for that. {remedy}"
        if arm.ranges is not None and arm.units != "radians" and _are_radians(reading, arm.ranges):
            return f"Those fit the demonstrations only if they are radians, and the demonstrations are not. {remedy}"
        if not is_servo_arm(arm.joints):
            return None
        if shows_degrees(reading):
            if arm.units is None and not self._vouched:
                return f"Those are degrees, and the demonstrations do not show their units. {_ASK}"
            if arm.units not in ("degrees", None):
                return f"Those are degrees, and the demonstrations are in {_WORDS[arm.units]}. {remedy}"
        elif arm.units == "degrees" and not self._vouched:
            return (
                "The demonstrations are in degrees, and these may be LeRobot's normalized -100 to 100. Set the robot "
                "to use_degrees=true or, if you are sure that it reports degrees, pass --policy.units=degrees."
            )
        return None


def _recorded_arms(spec: Spec, names: Mapping[str, Sequence[str]], stated: Units | None) -> list[_Arm]:
    """The observed joints tell the robot's units. The action, which is the leader arm's reading, serves without."""
    ends: dict[str, tuple[float, float]] = {}
    for vector in sorted(names, key=lambda vector: vector != ACTION):
        feature = spec.action if vector == ACTION else spec.observations[vector]
        if feature.low and feature.high:
            ends |= zip(names[vector], zip(feature.low, feature.high, strict=True), strict=True)
            if vector == ACTION:  # The range of an entry that wraps is stored unwrapped, and is then no reading.
                ends |= {name: (0, 0) for index, name in enumerate(names[vector]) if feature.rotation_at(index)}
    found = []
    for side, joints in arms([name for vector in names.values() for name in vector]).items():
        ranges = np.array([ends[name] for name in joints]).T if ends.keys() >= set(joints) else None
        shown = None if ranges is None else recorded_units(ranges)
        if shown and stated and shown != stated:
            raise SettingsError(
                f"--policy.units is {stated}, and the values of {', '.join(joints)} in the demonstrations show "
                f"{_WORDS[shown]}. Leave it out."
            )
        found.append(_Arm(side, joints, ranges, shown or stated))
    return found


def _check_setting(arm: _Arm, use_degrees: bool) -> None:
    flag = f"--robot.{arm.side and f'{arm.side}arm_config.'}use_degrees"
    setting = f"the robot has {flag}={str(use_degrees).lower()}"
    if arm.units is None:
        raise SettingsError(f"The demonstrations do not show the units of their joints, and {setting}. {_ASK}")
    if arm.units == "radians" and is_servo_arm(arm.joints):
        raise SettingsError(
            "The demonstrations are in radians, which LeRobot does not offer for this arm. Train on its own recordings."
        )
    if use_degrees != (arm.units == "degrees"):
        raise SettingsError(
            f"The demonstrations are in {_WORDS[arm.units]}, and {setting}, so its joints would go to wrong angles. "
            f"Pass {flag}={str(not use_degrees).lower()}, and use the calibration of the recording."
        )


def _are_radians(reading: np.ndarray, ranges: np.ndarray) -> bool:
    low, high = ranges + MARGIN * np.ptp(ranges, axis=0) * [[-1], [1]]
    as_read, converted = (bool(((low <= each) & (each <= high)).all()) for each in (reading, np.degrees(reading)))
    return converted and not as_read and bool(np.abs(reading).max() <= math.tau)
