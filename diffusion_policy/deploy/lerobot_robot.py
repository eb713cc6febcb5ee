"""Running a policy on a LeRobot robot: matching joints by name, and checking units and rates before it moves."""

import json
import logging
import math
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from diffusion_policy.datasets.columns import SIDES, Units, arms, is_servo_arm, recorded_units, shows_degrees
from diffusion_policy.errors import ObservationError, SettingsError
from diffusion_policy.runtime.holding import standing
from diffusion_policy.spec import INSTRUCTION, Spec

log = logging.getLogger(__name__)


STATE, ACTION, SCENE_STATE = "observation.state", "action", "observation.environment_state"
PREFIX = "observation."
POLICY_TYPE, POLICY_FOLDER = "dp", "policy"
"""LeRobot's name for the plugin's policy, and the subfolder of an export that holds this package's own files."""
RATE_TOLERANCE = 0.02
_UNIT_NAMES = {"degrees": "degrees", "normalized": "LeRobot's normalized -100 to 100", "radians": "radians"}
_UNITS_ADVICE = (
    "LeRobot recorded the SO-101 from -100 to 100 until 0.4.3, and in degrees since, unless use_degrees was set. "
    "Find out which, and pass --policy.units=degrees, normalized or radians."
)
MARGIN = 0.1
"""A robot may start outside a joint's recorded range by this fraction of it, without suggesting other units."""


def require_lerobot_support(spec: Spec) -> None:
    if spec.agents or spec.of_kind("points"):
        what = "is a team" if spec.agents else "observes a point cloud"
        raise SettingsError(f"This policy {what}, which LeRobot cannot provide for. Run it with controller().")


def camera_keys(spec: Spec, columns: Mapping[str, str]) -> dict[str, str]:
    """Map each camera to LeRobot's key: its column in a dataset that LeRobot recorded, or else a key from its name."""
    found = {name: columns.get(name, name) for name in spec.sensors}
    return {name: key if key.startswith(PREFIX) else f"{PREFIX}images.{name}" for name, key in found.items()}


def named_vectors(spec: Spec) -> dict[str, tuple[str, ...] | None]:
    """The joint names of each observed vector and of the action. `observation.environment_state` is left out."""
    observed = {name: spec.observations[name].names for name in spec.vectors if name != SCENE_STATE}
    return observed | {ACTION: spec.action.names}


def joint_names(spec: Spec, given: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """The name of each entry of each vector: as `given`, or else as the dataset had it."""
    known, features = named_vectors(spec), spec.observations | {ACTION: spec.action}
    if unknown := sorted(given.keys() - known.keys()):
        raise SettingsError(f"--policy.names has {unknown[0]!r}. The policy's vectors are {', '.join(known)}.")
    names = {vector: list(given.get(vector, recorded or ())) for vector, recorded in known.items()}
    for vector in given:
        if len(names[vector]) != (size := features[vector].shape[0]):
            raise SettingsError(f"--policy.names gives {len(names[vector])} names for {vector!r}. Give {size}.")
    if unnamed := [vector for vector, each in names.items() if not each]:
        draft = {**given, **{vector: ["?"] * features[vector].shape[0] for vector in unnamed}}
        raise SettingsError(
            f"The policy has no names for the entries of {' and '.join(map(repr, unnamed))}, and joints are never "
            f"matched by position. {_names_advice(draft)}"
        )
    # A dataset's positions, speeds and efforts often share their names, and would all be fed the same number.
    for side in ([vector for vector in names if vector != ACTION], [ACTION]):
        counts = Counter(name for vector in side for name in names[vector])
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise SettingsError(
                f"Several entries of {', '.join(side)} are named {repeated[0]!r}. {_names_advice(names)}"
            )
    return names


def _names_advice(draft: Mapping[str, Sequence[str]]) -> str:
    flag = f"--policy.names={shlex.quote(json.dumps(draft))}"
    return f"Give the robot's name for each entry, in the order of the training data: {flag}"


class Wiring:
    """Maps a robot's state to the policy's features, and the action back. Joints match by name, never by position.

    `names` are from `joint_names` and `cameras` from `camera_keys`. `observed` names the entries of the robot's state,
    and `commanded` those of its action, each in the robot's order.
    """

    def __init__(
        self,
        spec: Spec,
        names: Mapping[str, Sequence[str]],
        cameras: Mapping[str, str],
        observed: Sequence[str],
        commanded: Sequence[str],
    ) -> None:
        for vector, wanted in names.items():
            verb, offered = ("commands", commanded) if vector == ACTION else ("observes", observed)
            if missing := [name for name in wanted if name not in offered]:
                raise SettingsError(
                    f"The policy {verb} {', '.join(map(repr, missing))}, which the robot lacks: it has "
                    f"{', '.join(offered) or 'no joints'}. Is it the robot that recorded the data? "
                    f"{_names_advice(names)}"
                )
        if idle := [name for name in commanded if name not in names[ACTION]]:
            raise SettingsError(
                f"The robot needs a command for {', '.join(map(repr, idle))}, and the policy gives none. "
                "Train on all of the robot's action, or use the robot that recorded the data."
            )
        self._state_indices = {
            vector: list(map(observed.index, each)) for vector, each in names.items() if vector != ACTION
        }
        self._observed = observed
        self._action_indices = list(map(names[ACTION].index, commanded))
        self._direct_keys = {**cameras, **dict.fromkeys(spec.of_kind("text"), INSTRUCTION)}
        self._direct_keys |= {SCENE_STATE: SCENE_STATE} if SCENE_STATE in spec.observations else {}
        self._spec, self._commanded = spec, names[ACTION]

    def observation(self, frame: Mapping[str, Any]) -> dict[str, Any]:
        """Convert one LeRobot observation, whose `observation.state` is an array, to the policy's observation."""
        if missing := [key for key in self._direct_keys.values() if key not in frame]:
            offered = ", ".join(key for key in frame if key.startswith(PREFIX))
            raise ObservationError(
                f"The policy observes {missing[0]}, and the robot gives {offered}. Name the cameras as they were "
                f"recorded, or add --rename_map={shlex.quote(json.dumps({'KEY': missing[0]}))}"
            )
        joints = {vector: frame[STATE][entries] for vector, entries in self._state_indices.items()}
        return joints | {name: frame[key] for name, key in self._direct_keys.items()}

    def joints(self, frame: Mapping[str, Any]) -> dict[str, float]:
        """Map each of the robot's joint names to its reading in `frame`."""
        return dict(zip(self._observed, frame.get(STATE, ()), strict=False))

    def standing(self, frame: Mapping[str, Any]) -> np.ndarray | None:
        """The policy's action that keeps the robot where it is, or None if that is not known for every entry.

        The robot's profile in the spec takes precedence, but covers only the joints that the policy observes. The other
        joints follow LeRobot's convention, unless the profile contradicts it: `NAME.pos` is a target for the reading of
        the same name, and `NAME.vel` is a speed.
        """
        action, state, named = self._spec.action, self.joints(frame), []
        for index, name in enumerate(self._commanded):
            role = action.roles[index] if action.roles else None
            if action.moves[index] or (role is None and name.endswith(".vel")):
                named.append(action.at_rest[index])
            else:
                named.append(state.get(name, np.nan) if name.endswith(".pos") else np.nan)
        if np.isnan(named).any():
            return None
        return standing(self._spec, self.observation(frame), np.array(named, np.float32))

    def command(self, action: np.ndarray) -> np.ndarray:
        """The policy's action in the robot's order."""
        return action[self._action_indices]


def declared_degrees(robot_config: Any) -> dict[str, bool]:
    """The `use_degrees` setting of each of a LeRobot robot's arms that has it, keyed by the prefix of its joints."""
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
    """Checks that a robot reports its joints in the units of the demonstrations, before it gets an action.

    `names` are from `joint_names`, and `use_degrees` from `declared_degrees`. `stated` is `--policy.units`. An arm with
    a `use_degrees` setting is checked at once, and an arm without one at its first reading. A `simulated` arm has no
    encoders whose readings could confirm its units, so it is refused only if its readings contradict the data's units.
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
        self._trusted, self._undeclared = simulated or bool(stated), []
        for arm in _recorded_arms(spec, names, units):
            if arm.side in use_degrees:
                _check_setting(arm, use_degrees[arm.side])
            else:
                self._undeclared.append(arm)

    def check_reading(self, state: Mapping[str, float]) -> None:
        """Raise if the joint readings `state` are not in the demonstrations' units. After one pass it does nothing."""
        for arm in self._undeclared:
            # A joint that the robot does not report is NaN, and gives no evidence of its units.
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
            if arm.units is None and not self._trusted:
                return f"Those are degrees, and the demonstrations do not show their units. {_UNITS_ADVICE}"
            if arm.units not in ("degrees", None):
                return f"Those are degrees, and the demonstrations are in {_UNIT_NAMES[arm.units]}. {remedy}"
        elif arm.units == "degrees" and not self._trusted:
            return (
                "The demonstrations are in degrees, and these may be LeRobot's normalized -100 to 100. Set the robot "
                "to use_degrees=true or, if you are sure that it reports degrees, pass --policy.units=degrees."
            )
        return None


def _recorded_arms(spec: Spec, names: Mapping[str, Sequence[str]], stated: Units | None) -> list[_Arm]:
    """Each arm's demonstrated ranges and units, from its observed joints or else the action (the leader's joints)."""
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
                f"{_UNIT_NAMES[shown]}. Leave it out."
            )
        found.append(_Arm(side, joints, ranges, shown or stated))
    return found


def _check_setting(arm: _Arm, use_degrees: bool) -> None:
    flag = f"--robot.{arm.side and f'{arm.side}arm_config.'}use_degrees"
    setting = f"the robot has {flag}={str(use_degrees).lower()}"
    if arm.units is None:
        raise SettingsError(f"The demonstrations do not show the units of their joints, and {setting}. {_UNITS_ADVICE}")
    if arm.units == "radians" and is_servo_arm(arm.joints):
        raise SettingsError(
            "The demonstrations are in radians, which LeRobot does not offer for this arm. Train on its own recordings."
        )
    if use_degrees != (arm.units == "degrees"):
        raise SettingsError(
            f"The demonstrations are in {_UNIT_NAMES[arm.units]}, and {setting}, so its joints would go to wrong "
            f"angles. Pass {flag}={str(not use_degrees).lower()}, and use the calibration of the recording."
        )


def _are_radians(reading: np.ndarray, ranges: np.ndarray) -> bool:
    low, high = ranges + MARGIN * np.ptp(ranges, axis=0) * [[-1], [1]]
    as_read, converted = (bool(((low <= each) & (each <= high)).all()) for each in (reading, np.degrees(reading)))
    return converted and not as_read and bool(np.abs(reading).max() <= math.tau)


def pace_for_loop(spec: Spec, commanded: Sequence[str], fps: float, speed: float = 1.0) -> dict[str, float]:
    """The options of a controller that is called at `fps`, and is to move at no more than `speed`.

    Raises if the robot would move faster or further than it did in the demonstrations. `commanded` are the robot's
    names for the entries of the policy's action.
    """
    if spec.control_hz is None:
        log.warning("The rate of the demonstrations is not known. Make sure that it is the %g of --fps.", fps)
        return {}
    if abs((ratio := fps / spec.control_hz) - 1) <= RATE_TOLERANCE:
        return {"control_hz": spec.control_hz}
    rates = f"The demonstrations ran at {spec.control_hz:g} Hz, and --fps is {fps:g}"
    remedy = f"Pass --fps={spec.control_hz:g}."
    roles = spec.action.roles or (None,) * spec.action_size
    speeds = [name for name, role in zip(commanded, roles, strict=True) if role == "velocity" or name.endswith(".vel")]
    # Only entries whose roles are known can be interpolated or scaled.
    known = None not in roles and len(speeds) == roles.count("velocity")
    if ratio > 1 and not known:
        raise SettingsError(f"{rates}, so the robot would move too fast. {remedy}")
    if speeds and not known:
        raise SettingsError(f"{rates}, so each command for {speeds[0]!r} would last longer and overshoot. {remedy}")
    if ratio < speed:
        log.warning("%s, so the robot will move more slowly.", rates)
    return {"control_hz": fps, "speed": min(speed, ratio)} if known else {"control_hz": spec.control_hz}


def require_step_guard(spec: Spec, controller_options: Mapping[str, Any]) -> None:
    """Refuse a policy with no limit on a step, such as one imported without its data or stored in format 1."""
    if not (spec.action.change or controller_options.get("max_step") or controller_options.get("limits") is False):
        raise SettingsError(
            "This policy does not know how far a joint may move in one step, so nothing would stop a jump. Import it "
            "with --data, fine-tune it with train --init, or give the largest step in the robot's units: "
            """--policy.controller='{"max_step": N}'"""
        )
