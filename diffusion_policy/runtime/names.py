"""Guessing from an action entry's name what it commands. A guess only confirms or questions what the data shows."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

Hint = Literal["position", "step", "velocity", "gripper", "force"]
_WORDS: dict[Hint, str] = {
    "force": r"torques?|tau|efforts?|forces?|currents?|pwm",
    "velocity": r"q?vel|velocity|velocities|speeds?|v[xyz]|linear|angular|throttle",
    "step": r"deltas?|d[xyz]|droll|dpitch|dyaw",
}
GRIPPER_TOPS = (1, 100, 255)
"""The conventional maximum values of a gripper command whose minimum is zero."""
_TURNING = r"w[xyz]|omega|twist"
_GRIPPER, _POSE = r"grip|gripper|grasp|jaw|claw|suction", r"[rwq]?[xyz]|qw|roll|pitch|yaw|rot|quat"
_FINGER = r"\w*fingers?|thumb|pinky"


def hints(names: Sequence[str] | None, size: int) -> list[Hint | None]:
    """Guess each entry's role from its name. `wz` is a velocity only beside others, so LeRobot's `ee.wz` is not."""
    said = [hint(name) for name in names or [""] * size]
    if not names or "velocity" not in said:
        return said
    return [own or ("velocity" if _has(name, _TURNING) else None) for own, name in zip(said, names, strict=True)]


@lru_cache(4096)
def hint(name: str) -> Hint | None:
    """Guess one entry's role by name. `gripper_vel` is a velocity. `gripper_x` gives None, as it may be a delta."""
    if not name.endswith(".pos") and (said := [each for each, words in _WORDS.items() if _has(name, words)]):
        return said[0]
    if _names_gripper(name):
        return "gripper"
    return "position" if name.endswith(".pos") else None


def is_end_effector(name: str) -> bool:
    """Whether `name` is a joint of a gripper or a dexterous hand. A finger is not binary, so `hint` ignores it."""
    finger = _has(name, _FINGER) or (_has(name, "hand") and _has(name, "index|middle|ring"))
    return finger or _names_gripper(name)


def _names_gripper(name: str) -> bool:
    return _has(name, _GRIPPER) and not _has(name, _POSE)


def _has(name: str, pattern: str) -> bool:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return any(re.fullmatch(pattern, word) for word in words)
