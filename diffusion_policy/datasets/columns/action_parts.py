"""Telling the parts of one action, which are joined, from several encodings of one command, which must not be."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

_SIDES = {"left": "left", "l": "left", "right": "right", "r": "right"}
_JOINTS = {"joint", "joints", "q", "qpos", "qvel", "dq", "motor", "motors"}
_POSE = {"cartesian", "cart", "ee", "eef", "tcp", "end", "endeffector", "endpose", "tool", "pose", "poses", "twist"}
_TRANSLATION = {"xyz", "translation", "trans"}
_POSITION = {"pos", "position", "positions"}
_ROTATION = {"rot", "rotation", "rotvec", "ori", "orientation", "quat", "quaternion", "euler", "rpy", "axis"}
_DERIVED = {"delta", "deltas", "rel", "relative", "diff", "step", "vel", "velocity", "velocities", "speed", "twist"}
_DERIVED |= {"qvel", "dq", "torque", "torques", "effort", "efforts"}
_FILLERS = {"action", "actions", "arm", "arms", "target", "targets", "goal", "cmd", "command", "desired", "abs"}
_FILLERS |= {"absolute", "angle", "angles", "state", "world", "vector", "matrix", "6d", "ortho6", "xyzw", "wxyz"}
_ENCODING = _JOINTS | _POSE | _TRANSLATION | _POSITION | _ROTATION | _DERIVED | _FILLERS


@dataclass(frozen=True)
class Command:
    """What a column's name says that it commands."""

    limb: frozenset[str]
    """The words that are left without those for the side and the encoding, such as `gripper`. An arm has none."""
    side: str | None
    moves: frozenset[str]
    """`translation`, `rotation` or both."""
    preference: tuple[bool, bool]
    """Lower for the encoding to suggest: positions before steps, and then joints before poses."""

    def overlaps(self, other: "Command") -> bool:
        same_side = self.side == other.side or None in (self.side, other.side)
        return self.limb == other.limb and same_side and bool(self.moves & other.moves)


def one_encoding(sizes: Mapping[str, int]) -> list[str]:
    """The columns, of these sizes, without those that command again what another one does. They keep their order."""
    commands = {key: _command(key, size) for key, size in sizes.items()}
    kept: list[str] = []
    for key in sorted(commands, key=lambda key: commands[key].preference):
        if not any(commands[key].overlaps(commands[other]) for other in kept):
            kept.append(key)
    return [key for key in sizes if key in kept]


def _command(key: str, size: int) -> Command:
    spaced = (
        re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|[\W_]+", " ", key).lower().replace("end effector", "eef")
    )
    # In `ee_to_base_pose` and `pose_in_camera_frame`, the base and the camera are frames, and are not commanded.
    words = set(re.sub(r"\b(to|in|wrt) \w+( frame)?|\w+ frame\b", "", spaced.replace("rot6d", "rot")).split())
    limb = words - _ENCODING - _SIDES.keys()
    if words & _POSE and size >= 3:
        limb -= {"hand", "gripper", "wrist"}  # It is the arm that carries these to a pose.
    # More than three numbers are a whole pose or joint angles, even under the name "position".
    translates = words & _TRANSLATION or (size <= 3 and not words & (_JOINTS | _ROTATION))
    moves = {"translation"} if translates else set()
    if words & _ROTATION:
        moves |= {"rotation", "translation"} if words & _POSITION else {"rotation"}
    return Command(
        frozenset(limb),
        next((_SIDES[word] for word in sorted(words) if word in _SIDES), None),
        frozenset(moves or {"translation", "rotation"}),
        (bool(words & _DERIVED), bool(words & _POSE or moves)),
    )
