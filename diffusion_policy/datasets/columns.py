"""Inferring what a column means from its name, shape and values, where the dataset's format does not say.

That covers its role (action, bookkeeping, label, instruction), its kind (image, depth, points) and its joints' units.
"""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from diffusion_policy.runtime.instructions import plain

_ACTION_PART = re.compile(r"actions?[./].+")
_ACTION_COPY = re.compile(r"actions?[./].+|(.+[./])?((last|prev|previous|processed)_)?actions?")
_BOOKKEEPING = re.compile(
    r"(next|annotation)[./].+|next_(obs|state).*"
    r"|(.+[./_])?(rewards?|(frame|episode|task|subtask|step)_(index|idx|id))"
    r"|index|step|dones?|terminals?|terminated|truncated|success|discount|is_(first|last|terminal|success)"
    r"|n_contacts|robot\d+_demo_(start|end)_pose"  # UMI repeats each episode's last pose on all its rows
)
_LABELS = re.compile(
    r"(.+[./])?(complementary_info|datagen_info|subtask_term(_signal)?s)([./].+)?"
    r"|(.+[./_-])?(interven(tions?|ed|ing)|intv_labels?|success(ful)?|succeeded|failed|failure)(_(flag|label)s?)?"
    r"|.*(conflicted copy|sync-conflict).*"  # what file-sync programs call a second version, perhaps of the action
)
_CLOCK = re.compile(r"(.+[./_])?time_?stamps?(_[mun]?s)?|time")
_UMI_PARTS = ("eef_pos", "eef_rot_axis_angle", "gripper_width")
_PRIVILEGED = re.compile(r"(.+[./])?(objects?([-_].+)?|env(ironment)?_states?|privileged.*|full_state)")


def find_action_keys(vectors: Collection[str]) -> tuple[str, ...]:
    """The vector columns that are named as the whole action or, if there are none, as its parts."""
    whole = tuple(key for key in ("action", "actions") if key in vectors)
    return whole or tuple(key for key in vectors if _ACTION_PART.fullmatch(key))


def umi_grippers(shapes: Mapping[str, tuple[int, ...]]) -> list[tuple[str, str, str]]:
    """UMI's column names for the position, rotation and width of each gripper whose pose is in `shapes`."""
    grippers: list[tuple[str, str, str]] = []
    while True:
        position, rotation, width = (f"robot{len(grippers)}_{part}" for part in _UMI_PARTS)
        if not (shapes.get(position) == shapes.get(rotation) == (3,) and shapes.get(width, (1,)) == (1,)):
            return grippers
        grippers.append((position, rotation, width))


def bookkeeping_keys(keys: Iterable[str]) -> set[str]:
    """The columns that count or time the steps, or that leak the action or the outcome."""
    return {key for key in keys if any(each.fullmatch(key) for each in (_BOOKKEEPING, _CLOCK, _ACTION_COPY))}


def clock_keys(keys: Iterable[str]) -> list[str]:
    """The columns that say when each step, or one sensor's reading in it, was recorded."""
    return list(filter(_CLOCK.fullmatch, keys))


def label_keys(keys: Iterable[str]) -> set[str]:
    """The names of annotation columns, such as success or intervention, which are unavailable at deployment."""
    return set(filter(_LABELS.fullmatch, keys))


def privileged_keys(keys: Iterable[str]) -> set[str]:
    """The columns of a simulator's privileged state. A policy given these and cameras would ignore the cameras."""
    return set(filter(_PRIVILEGED.fullmatch, keys))


_SIDE_WORDS = {"left": "left", "l": "left", "right": "right", "r": "right"}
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
class _Command:
    """The limb, side and kind of motion that an action column commands, parsed from the column's name."""

    limb: frozenset[str]
    """The name's words other than those for the side and the encoding, such as `gripper`. Empty for an arm."""
    side: str | None
    moves: frozenset[str]
    """`translation`, `rotation` or both."""
    preference: tuple[bool, bool]
    """The sort key of the encoding to suggest: absolute positions before deltas, and then joints before poses."""

    def overlaps(self, other: "_Command") -> bool:
        same_side = self.side == other.side or None in (self.side, other.side)
        return self.limb == other.limb and same_side and bool(self.moves & other.moves)


def one_encoding(sizes: Mapping[str, int]) -> list[str]:
    """Drop the action columns that repeat a command in another encoding. `sizes` maps names to lengths, in order."""
    commands = {key: _command(key, size) for key, size in sizes.items()}
    kept: list[str] = []
    for key in sorted(commands, key=lambda key: commands[key].preference):
        if not any(commands[key].overlaps(commands[other]) for other in kept):
            kept.append(key)
    return [key for key in sizes if key in kept]


def _command(key: str, size: int) -> _Command:
    spaced = (
        re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|[\W_]+", " ", key).lower().replace("end effector", "eef")
    )
    # In `ee_to_base_pose` and `pose_in_camera_frame`, the base and the camera are frames, and are not commanded.
    words = set(re.sub(r"\b(to|in|wrt) \w+( frame)?|\w+ frame\b", "", spaced.replace("rot6d", "rot")).split())
    limb = words - _ENCODING - _SIDE_WORDS.keys()
    if words & _POSE and size >= 3:
        limb -= {"hand", "gripper", "wrist"}  # It is the arm that carries these to a pose.
    # More than three numbers are a whole pose or joint angles, even under the name "position".
    translates = words & _TRANSLATION or (size <= 3 and not words & (_JOINTS | _ROTATION))
    moves = {"translation"} if translates else set()
    if words & _ROTATION:
        moves |= {"rotation", "translation"} if words & _POSITION else {"rotation"}
    return _Command(
        frozenset(limb),
        next((_SIDE_WORDS[word] for word in sorted(words) if word in _SIDE_WORDS), None),
        frozenset(moves or {"translation", "rotation"}),
        (bool(words & _DERIVED), bool(words & _POSE or moves)),
    )


MIN_SIDE = 4
CAMERA_SIDE = 32
"""The minimum side of a camera frame, in pixels. A smaller array is more likely a sensor grid or a few matrices."""

_NUMBERS = re.compile(
    r"xyz|point|cloud|pcd|coord|position|pose|depth|disparity|normals|flow|force|tactile|taxel|pressure"
    r"|[ei][xn]trinsic|transform|matri|feature|embedding|(?<![a-z])(normal|pos|pc)(?![a-z])"
)
_PICTURE = re.compile(r"img|image|rgb|pixel|colou?r|picture")
_CAMERA = re.compile(r"cam|video|view|wrist|(?<![a-z])(frames?|front|top|side|(over)?head|eye)(?![a-z])")


def image_shape(row_shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """(H, W, 3) for a row stored as (H, W, 3) or (3, H, W); None for any other."""
    if len(row_shape) != 3 or 3 not in (row_shape[0], row_shape[2]):
        return None
    height, width = row_shape[:2] if row_shape[2] == 3 else row_shape[1:]
    return (height, width, 3) if min(height, width) >= MIN_SIDE else None


def named_as_image(key: str, row_shape: tuple[int, ...]) -> bool | None:
    """Whether a column that is not uint8 holds images, by its name and size. None if only its values can tell."""
    name, shape = key.lower(), image_shape(row_shape)
    if shape is None or _NUMBERS.search(name.rpartition("/")[2]):
        return False
    signs = bool(_CAMERA.search(name)) + (min(shape[:2]) >= CAMERA_SIDE)
    return True if _PICTURE.search(name) or signs == 2 else None if signs else False


FEWEST_POINTS = 64
"""A column with fewer points is more likely keypoints in a fixed order, such as a hand's joints, than a cloud."""

_DEPTH = re.compile(r"depth|disparity")
_CLOUD = re.compile(r"cloud|pcd|xyz|(?<![a-z])(pcl?s?|points?|pts)(?![a-z])")

RangeData = tuple[Literal["depth", "points"], tuple[int, ...]]
"""The kind of a column of depth maps or point clouds, and the shape of one row as it is read."""


def range_data_by_shape(shape: tuple[int, ...]) -> RangeData | None:
    """Classify a stored row shape as ("depth" or "points", the shape as it is read), or None if it fits neither."""
    if len(shape) == 2 and shape[1] in (3, 6):
        return "points", shape
    sides = shape[:2] if shape[2:] == (1,) else shape[1:] if len(shape) == 3 and shape[0] == 1 else shape
    return ("depth", sides) if len(sides) == 2 and min(sides) >= MIN_SIDE else None


def range_data_by_name(key: str, shape: tuple[int, ...]) -> RangeData | None:
    """The result of `range_data_by_shape` if the column's name also suggests that kind, and otherwise None."""
    if (found := range_data_by_shape(shape)) is None:
        return None
    if found[0] == "depth":
        return found if _DEPTH.search(key.lower()) else None
    return found if _CLOUD.search(key.lower()) and shape[0] >= FEWEST_POINTS else None


TASK_NUMBER = "task_index"
_INSTRUCTION = re.compile(
    r"(.+[./])?((natural_)?language_|task_)?(task|instruction|prompt|language|lang|description)s?", re.IGNORECASE
)


@dataclass(frozen=True)
class Texts:
    """A column of text, stored as its distinct strings and an index into them for each row."""

    distinct: tuple[str, ...]
    numbers: np.ndarray
    """Each row's index into `distinct`, (steps,)."""

    @classmethod
    def of(cls, texts: Iterable[str | bytes | None], numbers: np.ndarray | None = None) -> Self:
        """Build from one text per row or, if `numbers` gives each row's index into `texts`, from a lookup table."""
        indices: dict[str | bytes | None, int] = {}
        rows = np.array([indices.setdefault(text, len(indices)) for text in texts], np.int64)
        used, rows = np.unique(rows if numbers is None else rows[numbers], return_inverse=True)
        listed = [text.decode(errors="replace") if isinstance(text, bytes) else text or "" for text in indices]
        return cls(tuple(listed[number] for number in used), rows)

    @classmethod
    def joined(cls, parts: Sequence["Texts"]) -> Self:
        starts = np.cumsum([0, *(len(part.distinct) for part in parts)])
        numbers = np.concatenate([part.numbers + start for part, start in zip(parts, starts, strict=False)])
        return cls.of([text for part in parts for text in part.distinct], numbers)

    def at(self, rows: np.ndarray) -> Self:
        return self.of(self.distinct, self.numbers[rows])

    def merged(self) -> Self:
        """A copy that merges texts differing only in case, spacing or a final full stop. The first spelling is kept."""
        first: dict[str, str] = {}
        return self.of([first.setdefault(plain(text), text.strip()) for text in self.distinct], self.numbers)


def instruction_key(keys: Iterable[str]) -> str | None:
    """The text column among `keys` whose name says that it is an instruction. The shortest name wins."""
    return min(filter(_INSTRUCTION.fullmatch, keys), key=len, default=None)


Units = Literal["degrees", "normalized", "radians"]
SIDES = ("left_", "right_")
SERVO_JOINTS = ("elbow_flex.pos", "shoulder_lift.pos", "shoulder_pan.pos", "wrist_flex.pos", "wrist_roll.pos")
TICKS = 4095
NORMALIZED_END = 100.0
ROUNDING = 3e-5
"""The largest rounding error expected in a joint reading that is stored as float32."""
FEWEST_READINGS = 3
"""The minimum number of non-round readings on a unit's grid of encoder ticks. One in a thousand fits by chance."""


def arms(names: Sequence[str]) -> dict[str, list[str]]:
    """Group the joint positions among `names` by their arm's prefix. Grippers, always 0 to 100, are left out."""
    found: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        if name.endswith(".pos") and "gripper" not in name:
            found.setdefault(next((side for side in SIDES if name.startswith(side)), ""), []).append(name)
    return found


def is_servo_arm(joints: Sequence[str]) -> bool:
    """Whether `joints` are the five joints of an SO-100-style arm, which LeRobot reads in degrees or normalized."""
    return bool(joints) and sum(name.endswith(SERVO_JOINTS) for name in joints) == len(joints) == len(SERVO_JOINTS)


def units_by_arm(names: Sequence[str], values: np.ndarray) -> dict[str, Units]:
    """The units of each arm among `names`, for the arms whose `values` (steps, entries) reveal them."""
    ranges = np.array([values.min(axis=0), values.max(axis=0)])
    found = {side: recorded_units(ranges[:, [*map(names.index, joints)]]) for side, joints in arms(names).items()}
    return {side: units for side, units in found.items() if units}


def recorded_units(ranges: np.ndarray) -> Units | None:
    """Infer an arm's units from its lowest and highest readings, `ranges` (2, joints). None if they do not show.

    LeRobot does not store the units, and the SO-100, SO-101, Koch, OMX and LeKiwi arms use the same names for two of
    them. From an encoder's `tick` and the ticks `low` and `high` of its calibration, LeRobot computes

        degrees    = (tick - (low + high) / 2) * 360 / 4095
        normalized = (clip(tick, low, high) - low) / (high - low) * 200 - 100

    so the readings in each unit lie on a grid of their own, and a few readings show which.
    """
    peak = np.abs(ranges).max()
    if shows_degrees(ranges):
        return "degrees"
    if peak <= math.tau:
        return "radians"
    spans = np.arange(1, TICKS + 1)[:, None, None]  # Every `high - low` that a joint can have.
    on_a_grid = _on_motor_grid(ranges + NORMALIZED_END, 2 * NORMALIZED_END / spans).all(axis=1).any(axis=0)
    clipped = abs(peak - NORMALIZED_END) <= ROUNDING
    return "normalized" if clipped or (on_a_grid.all() and _enough_readings(ranges)) else None


def shows_degrees(readings: np.ndarray) -> bool:
    """Whether joint readings, of any shape, must be degrees: they exceed 100, or lie on the degree grid of ticks."""
    on_grid = _on_motor_grid(readings, 180 / TICKS).all() and _enough_readings(readings)
    return bool(on_grid or np.abs(readings).max() > NORMALIZED_END + ROUNDING)


def _on_motor_grid(values: np.ndarray, spacing: np.ndarray | float) -> np.ndarray:
    ticks = values.astype(np.float64) / spacing
    return np.abs(ticks - ticks.round()) * spacing <= ROUNDING


def _enough_readings(readings: np.ndarray) -> bool:
    """Whether enough readings are not multiples of 0.05. Round numbers lie on many grids, so they are no evidence."""
    return len(np.unique(readings[~_on_motor_grid(readings, 0.05)])) >= FEWEST_READINGS
