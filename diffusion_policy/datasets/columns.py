"""What a column's name says of its role."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from diffusion_policy.errors import DataError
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


def action_keys(vectors: Collection[str]) -> tuple[str, ...]:
    """Of the vector columns, those named as the whole action or, failing that, as its parts."""
    whole = tuple(key for key in ("action", "actions") if key in vectors)
    return whole or tuple(key for key in vectors if _ACTION_PART.fullmatch(key))


def umi_grippers(shapes: Mapping[str, tuple[int, ...]]) -> list[tuple[str, str, str]]:
    """What UMI calls the position, the rotation and the width of each gripper whose pose is among these."""
    grippers: list[tuple[str, str, str]] = []
    while True:
        position, rotation, width = (f"robot{len(grippers)}_{part}" for part in _UMI_PARTS)
        if not (shapes.get(position) == shapes.get(rotation) == (3,) and shapes.get(width, (1,)) == (1,)):
            return grippers
        grippers.append((position, rotation, width))


def bookkeeping(keys: Iterable[str]) -> set[str]:
    """Columns that count or time the steps, or that give the answer away."""
    return {key for key in keys if any(each.fullmatch(key) for each in (_BOOKKEEPING, _CLOCK, _ACTION_COPY))}


def clocks(keys: Iterable[str]) -> list[str]:
    """The columns that say when each step, or one sensor's reading in it, was recorded."""
    return list(filter(_CLOCK.fullmatch, keys))


def labels(keys: Iterable[str]) -> set[str]:
    """What a person or a program noted about the steps, which nobody tells a running robot."""
    return set(filter(_LABELS.fullmatch, keys))


def privileged(keys: Iterable[str]) -> set[str]:
    """A simulator's knowledge of the scene. It stands in for cameras, and beside them would be used in their place."""
    return set(filter(_PRIVILEGED.fullmatch, keys))


# MERGED Telling images from other numbers of their shape, and turning any of their layouts and ranges into uint8.


MIN_SIDE = 4
CAMERA_SIDE = 32
"""Anything smaller is more likely a grid of sensors, or a few matrices, than a camera's frame."""
OVERSHOOT = 0.25  # of the full range: bicubic and Lanczos resizing ring past black and white at sharp edges
DIMMEST_WHITE = 16
"""Floats that stay below this are not on the scale of 0 to 255: they are normalised, or are metres."""

_NUMBERS = re.compile(
    r"xyz|point|cloud|pcd|coord|position|pose|depth|disparity|normals|flow|force|tactile|taxel|pressure"
    r"|[ei][xn]trinsic|transform|matri|feature|embedding|(?<![a-z])(normal|pos|pc)(?![a-z])"
)
_PICTURE = re.compile(r"img|image|rgb|pixel|colou?r|picture")
_CAMERA = re.compile(r"cam|video|view|wrist|(?<![a-z])(frames?|front|top|side|(over)?head|eye)(?![a-z])")


@dataclass(frozen=True)
class Levels:
    """What some frames show of how their column stores brightness."""

    white: int
    in_range: bool
    exact: bool
    """Whether bytes hold them without loss."""


def image_shape(row_shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """(H, W, 3) for a row stored as (H, W, 3) or (3, H, W); None for any other."""
    if len(row_shape) != 3 or 3 not in (row_shape[0], row_shape[2]):
        return None
    height, width = row_shape[:2] if row_shape[2] == 3 else row_shape[1:]
    return (height, width, 3) if min(height, width) >= MIN_SIDE else None


def named_as_image(key: str, row_shape: tuple[int, ...]) -> bool | None:
    """Whether rows of a type wider than bytes are images, by their name and size. None if only their values tell."""
    name, shape = key.lower(), image_shape(row_shape)
    if shape is None or _NUMBERS.search(name.rpartition("/")[2]):
        return False
    signs = bool(_CAMERA.search(name)) + (min(shape[:2]) >= CAMERA_SIDE)
    return True if _PICTURE.search(name) or signs == 2 else None if signs else False


def levels_of(samples: Iterable[np.ndarray]) -> Levels:
    """The doubtful case gets a white of 1, because that mistake shows: `to_bytes` refuses the first bright frame."""
    low, high, floats, whole, in_255ths = 0.0, 0.0, True, True, True
    for sample in samples:
        floats = sample.dtype.kind == "f"
        if floats and not np.isfinite(sample).all():
            sample = sample[np.isfinite(sample)]
        low, high = min(low, float(sample.min(initial=0))), max(high, float(sample.max(initial=0)))
        whole = whole and _on_grid(sample, 255)
        in_255ths = in_255ths and high <= 1 and _on_grid(sample, 1)
    if not floats:
        white = 255 if high <= 255 else 65535
        return Levels(white, low >= 0 and high <= white, low >= 0 and high <= 255)
    white = 255 if high > (1 + OVERSHOOT if whole else DIMMEST_WHITE) else 1
    in_range = low >= -OVERSHOOT * white and high <= (1 + OVERSHOOT) * white
    return Levels(white, in_range, low >= 0 and high <= white and (whole if white == 255 else in_255ths))


def _on_grid(values: np.ndarray, white: int) -> bool:
    """Whether each is one of a byte's levels, to within the rounding of its own type."""
    if values.dtype.kind != "f":
        return True
    if white == 255:
        return bool((values == np.rint(values)).all())
    levels = values.astype(np.float32) * 255
    return bool((np.abs(levels - np.rint(levels)) <= max(255 * float(np.finfo(values.dtype).eps), 1e-4)).all())


def to_bytes(frames: np.ndarray, white: int, label: str) -> np.ndarray:
    """Finite frames in 0..`white`, channels first or last, as uint8 (rows, H, W, 3)."""
    if frames.dtype != np.uint8 and frames.size:
        low, high = float(frames.min()), float(frames.max())
        slack = OVERSHOOT * white if frames.dtype.kind == "f" else 0
        if low < -slack or high > white + slack:
            raise DataError(
                f"The images of {label} have values from {low:g} to {high:g}, outside their range of 0 to {white}. "
                "Store every frame on one scale, without further normalising. If they are not pictures, "
                "let the column's name say so, as 'xyz' or 'depth' does."
            )
        frames = np.multiply(frames, 255 / white, dtype=np.float32)
        if low < 0 or high > white:
            np.clip(frames, 0, 255, out=frames)
        np.rint(frames, out=frames)
    if frames.shape[-1] != 3:
        frames = np.moveaxis(frames, 1, -1)
    return np.ascontiguousarray(frames, dtype=np.uint8)


# MERGED Telling depth and point clouds from other numbers of their shape.


FEWEST_POINTS = 64
"""Fewer are more likely places in a fixed order, such as a hand's joints."""

_DEPTH = re.compile(r"depth|disparity")
_CLOUD = re.compile(r"cloud|pcd|xyz|(?<![a-z])(pcl?s?|points?|pts)(?![a-z])")

Ranged = tuple[Literal["depth", "points"], tuple[int, ...]]


def by_shape(shape: tuple[int, ...]) -> Ranged | None:
    """The kind that rows of this stored shape could be, and their shape as it is read."""
    if len(shape) == 2 and shape[1] in (3, 6):
        return "points", shape
    sides = shape[:2] if shape[2:] == (1,) else shape[1:] if len(shape) == 3 and shape[0] == 1 else shape
    return ("depth", sides) if len(sides) == 2 and min(sides) >= MIN_SIDE else None


def by_name(key: str, shape: tuple[int, ...]) -> Ranged | None:
    """As `by_shape`, if the name agrees."""
    if (found := by_shape(shape)) is None:
        return None
    if found[0] == "depth":
        return found if _DEPTH.search(key.lower()) else None
    return found if _CLOUD.search(key.lower()) and shape[0] >= FEWEST_POINTS else None


# MERGED Columns of text, and which text tells the robot what to do.


TASK_NUMBER = "task_index"
_INSTRUCTION = re.compile(
    r"(.+[./])?((natural_)?language_|task_)?(task|instruction|prompt|language|lang|description)s?", re.IGNORECASE
)


@dataclass(frozen=True)
class Texts:
    distinct: tuple[str, ...]
    numbers: np.ndarray
    """(steps,): each row's place among them."""

    @classmethod
    def of(cls, texts: Iterable[str | bytes | None], numbers: np.ndarray | None = None) -> Self:
        """From each row's text or, with `numbers`, from a list in which some may be unused or the same."""
        places: dict[str | bytes | None, int] = {}
        rows = np.array([places.setdefault(text, len(places)) for text in texts], np.int64)
        used, rows = np.unique(rows if numbers is None else rows[numbers], return_inverse=True)
        listed = [text.decode(errors="replace") if isinstance(text, bytes) else text or "" for text in places]
        return cls(tuple(listed[number] for number in used), rows)

    @classmethod
    def joined(cls, parts: Sequence["Texts"]) -> Self:
        starts = np.cumsum([0, *(len(part.distinct) for part in parts)])
        numbers = np.concatenate([part.numbers + start for part, start in zip(parts, starts, strict=False)])
        return cls.of([text for part in parts for text in part.distinct], numbers)

    def at(self, rows: np.ndarray) -> Self:
        return self.of(self.distinct, self.numbers[rows])

    def merged(self) -> Self:
        """With the first spelling of each instruction standing for all."""
        first: dict[str, str] = {}
        return self.of([first.setdefault(plain(text), text.strip()) for text in self.distinct], self.numbers)


def instruction_key(keys: Iterable[str]) -> str | None:
    """Of text columns, the one whose name says that it is an instruction."""
    return min(filter(_INSTRUCTION.fullmatch, keys), key=len, default=None)


# MERGED The units of an arm's joints, which LeRobot stores nowhere, told from the values themselves.
# MERGED The SO-100, SO-101, Koch, OMX and LeKiwi arms report the same names in either of two units. From an encoder's `tick`
# MERGED and the ticks `low` and `high` of its calibration, LeRobot computes
# MERGED     degrees    = (tick - (low + high) / 2) * 360 / 4095
# MERGED     normalized = (clip(tick, low, high) - low) / (high - low) * 200 - 100
# MERGED so the readings of each lie on a grid of their own, and a few readings show which.


Units = Literal["degrees", "normalized", "radians"]
SIDES = ("left_", "right_")
SERVO_JOINTS = ("elbow_flex.pos", "shoulder_lift.pos", "shoulder_pan.pos", "wrist_flex.pos", "wrist_roll.pos")
TICKS = 4095
NORMALIZED_END = 100.0
ROUNDING = 3e-5
"""The error that float32 leaves in a reading."""
FEWEST_READINGS = 3
"""A number falls on a grid by chance about once in a thousand times, so this many must, apart from round ones."""


def arms(names: Sequence[str]) -> dict[str, list[str]]:
    """The joint positions among `names`, by their arm's prefix. A gripper runs from 0 to 100 in either unit."""
    found: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        if name.endswith(".pos") and "gripper" not in name:
            found.setdefault(next((side for side in SIDES if name.startswith(side)), ""), []).append(name)
    return found


def is_servo_arm(joints: Sequence[str]) -> bool:
    """Whether these are the joints of an arm that LeRobot reads in either of the two units."""
    return bool(joints) and sum(name.endswith(SERVO_JOINTS) for name in joints) == len(joints) == len(SERVO_JOINTS)


def units_by_arm(names: Sequence[str], values: np.ndarray) -> dict[str, Units]:
    """The units of each arm among the entries `names` whose `values`, (steps, entries), show them."""
    ranges = np.array([values.min(axis=0), values.max(axis=0)])
    found = {side: recorded_units(ranges[:, [*map(names.index, joints)]]) for side, joints in arms(names).items()}
    return {side: units for side, units in found.items() if units}


def recorded_units(ranges: np.ndarray) -> Units | None:
    """The units of recordings whose lowest and highest readings are `ranges`, (2, joints). None if they do not show."""
    peak = np.abs(ranges).max()
    if shows_degrees(ranges):
        return "degrees"
    if peak <= math.tau:
        return "radians"
    spans = np.arange(1, TICKS + 1)[:, None, None]  # Every `high - low` that a joint can have.
    on_a_grid = _on_motor_grid(ranges + NORMALIZED_END, 2 * NORMALIZED_END / spans).all(axis=1).any(axis=0)
    clipped = abs(peak - NORMALIZED_END) <= ROUNDING
    return "normalized" if clipped or (on_a_grid.all() and _enough(ranges)) else None


def shows_degrees(readings: np.ndarray) -> bool:
    """Whether these readings, of any shape, cannot be normalized ones or radians."""
    on_grid = _on_motor_grid(readings, 180 / TICKS).all() and _enough(readings)
    return bool(on_grid or np.abs(readings).max() > NORMALIZED_END + ROUNDING)


def _on_motor_grid(values: np.ndarray, spacing: np.ndarray | float) -> np.ndarray:
    places = values.astype(np.float64) / spacing
    return np.abs(places - places.round()) * spacing <= ROUNDING


def _enough(readings: np.ndarray) -> bool:
    """Round numbers lie on many grids, whoever wrote them."""
    return len(np.unique(readings[~_on_motor_grid(readings, 0.05)])) >= FEWEST_READINGS
