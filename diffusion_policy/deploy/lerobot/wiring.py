"""Which of a robot's numbers a policy reads and commands. Joints are matched by name, never by position."""

import json
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from diffusion_policy.errors import ObservationError, SettingsError
from diffusion_policy.runtime.standing import standing
from diffusion_policy.spec import INSTRUCTION, Spec

STATE, ACTION, SCENE_STATE = "observation.state", "action", "observation.environment_state"
PREFIX = "observation."


def require_hosted(spec: Spec) -> None:
    if spec.agents or spec.of_kind("points"):
        what = "is a team" if spec.agents else "observes a point cloud"
        raise SettingsError(f"This policy {what}, which LeRobot cannot provide for. Run it with controller().")


def camera_keys(spec: Spec, columns: Mapping[str, str]) -> dict[str, str]:
    """Each camera -> LeRobot's key for it: its column in a dataset that LeRobot recorded, or else by its name."""
    found = {name: columns.get(name, name) for name in spec.sensors}
    return {name: key if key.startswith(PREFIX) else f"{PREFIX}images.{name}" for name, key in found.items()}


def named_vectors(spec: Spec) -> dict[str, tuple[str, ...] | None]:
    """Those that consist of joints, with their names. A simulator's state of the scene is taken whole."""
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
            f"matched by position. {_naming(draft)}"
        )
    # A dataset's positions, speeds and efforts often share their names, and would all be fed the same number.
    for side in ([vector for vector in names if vector != ACTION], [ACTION]):
        counts = Counter(name for vector in side for name in names[vector])
        if repeated := [name for name, count in counts.items() if count > 1]:
            raise SettingsError(f"Several entries of {', '.join(side)} are named {repeated[0]!r}. {_naming(names)}")
    return names


def _naming(draft: Mapping[str, Sequence[str]]) -> str:
    flag = f"--policy.names={shlex.quote(json.dumps(draft))}"
    return f"Give the robot's name for each entry, in the order of the training data: {flag}"


class Wiring:
    """`names` are from `joint_names` and `cameras` from `camera_keys`.

    `observed` names the entries of the robot's state, and `commanded` those of its action, each in the robot's order.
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
                    f"{', '.join(offered) or 'no joints'}. Is it the robot that recorded the data? {_naming(names)}"
                )
        if idle := [name for name in commanded if name not in names[ACTION]]:
            raise SettingsError(
                f"The robot needs a command for {', '.join(map(repr, idle))}, and the policy gives none. "
                "Train on all of the robot's action, or use the robot that recorded the data."
            )
        self._reads = {vector: list(map(observed.index, each)) for vector, each in names.items() if vector != ACTION}
        self._observed = observed
        self._sends = list(map(names[ACTION].index, commanded))
        self._whole = {**cameras, **dict.fromkeys(spec.of_kind("text"), INSTRUCTION)}
        self._whole |= {SCENE_STATE: SCENE_STATE} if SCENE_STATE in spec.observations else {}
        self._spec, self._commanded = spec, names[ACTION]

    def observation(self, frame: Mapping[str, Any]) -> dict[str, Any]:
        """The policy's observation from one step of LeRobot's, whose state is an array."""
        if missing := [key for key in self._whole.values() if key not in frame]:
            offered = ", ".join(key for key in frame if key.startswith(PREFIX))
            raise ObservationError(
                f"The policy observes {missing[0]}, and the robot gives {offered}. Name the cameras as they were "
                f"recorded, or add --rename_map={shlex.quote(json.dumps({'KEY': missing[0]}))}"
            )
        joints = {vector: frame[STATE][entries] for vector, entries in self._reads.items()}
        return joints | {name: frame[key] for name, key in self._whole.items()}

    def joints(self, frame: Mapping[str, Any]) -> dict[str, float]:
        """The robot's state by its own names."""
        return dict(zip(self._observed, frame.get(STATE, ()), strict=False))

    def standing(self, frame: Mapping[str, Any]) -> np.ndarray | None:
        """The policy's action that keeps the robot where it is, or None if that is not known for every entry.

        The profile decides. It knows only the joints that the policy observes, so for the others LeRobot's own rule
        serves, where the profile does not contradict it: `NAME.pos` is a target for the reading of the same name, and
        `NAME.vel` is a speed.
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
        return action[self._sends]
