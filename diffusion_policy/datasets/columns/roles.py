"""What a column's name says of its role."""

import re
from collections.abc import Collection, Iterable, Mapping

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
