"""The profile as a table, and remarks on responses that are likely to be faults of the recording."""

import math
from collections.abc import Iterator

import numpy as np

from diffusion_policy.spec import QUATERNIONS, Response, Rotation, Spec

HEADINGS = ("entry", "role", "answered by", "scale", "offset", "lag", "fit", "form", "range", "change", "holds with")
COPY_LAG, COPY_FIT = 0.2, 0.9999
FAR_OFFSET = 0.1
"""A follower that settles further than this share of the usual joint's range from its leader is remarked on."""


def profile_table(spec: Spec) -> list[str]:
    """A line for each entry of the action, and one for each observed rotation."""
    rows = [HEADINGS, *(_row(spec, index) for index in range(spec.action_size))]
    widths = [max(len(row[column]) for row in rows) for column in range(len(HEADINGS))]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    for name in spec.vectors:
        lines += [f"observed {_span(name, each)}: {_form(each)}" for each in spec.observations[name].rotations]
    if unknown := [str(index) for index, value in enumerate(spec.action.hold) if value is None]:
        lines.append(
            f"Nothing shows what keeps the robot still in the entries marked ?, so a controller raises an error where "
            f"it would hold. State their roles, as in --profile 'action[{unknown[0]}]=velocity'."
        )
    return lines


def profile_remarks(spec: Spec) -> list[str]:
    action = spec.action
    followed = {
        index: response
        for index, (role, response) in enumerate(zip(action.roles or (), action.responses or (), strict=False))
        if role == "position" and response and response.index is not None and not response.frame
    }
    moving = {index: each for index, each in followed.items() if action.change and action.change[index] > 0}
    copies = [index for index, each in moving.items() if each.lag < COPY_LAG and each.fit > COPY_FIT]
    remarks = list(_offsets(spec, moving))
    if len(copies) > len(moving) / 2:
        remarks.append(
            f"The action only copies the state of the same step, in {len(copies)} of {len(moving)} positions. It shows "
            "where the robot was and not what it was told, so a policy will lag or stall, and press on nothing. "
            "Record the commands or, failing that, use the next step's state as the action."
        )
    return remarks


def _offsets(spec: Spec, followed: dict[int, Response]) -> Iterator[str]:
    if not (spec.action.low and spec.action.high and followed):
        return
    spans = np.subtract(spec.action.high, spec.action.low)
    usual = np.median(spans[list(followed)])
    for index, each in followed.items():
        angle = spec.observations[each.feature].rotation_at(each.index or 0)
        offset = math.remainder(each.offset, angle.period) if angle else each.offset
        if each.scale == 1 and each.fit > 0.9 and abs(offset) > FAR_OFFSET * max(spans[index], usual):
            yield (
                f"{_answer(spec, each)} settles {offset:+.3g} from entry {spec.action.label(index)} of the action. If "
                "a leader arm gave the actions, the two are calibrated differently. Keep that calibration when you run "
                "the policy, or calibrate both and record again."
            )


def _row(spec: Spec, index: int) -> tuple[str, ...]:
    action = spec.action
    role, response, levels = (
        (each or [None] * spec.action_size)[index] for each in (action.roles, action.responses, action.levels)
    )
    answer = ["-"] * 5
    if isinstance(response, Response):
        numbers = [f"{response.scale:.3g}", f"{response.offset:z.3g}", f"{response.lag:z.1f}"]
        answer = [_answer(spec, response), *(["-"] * 3 if response.index is None else numbers), f"{response.fit:.2f}"]
    rotation, hold = action.rotation_at(index), action.hold[index]
    steps = "/".join(f"{each:z.3g}" for each in levels) if isinstance(levels, tuple) else "-"
    return (
        action.names[index] if action.names else f"action[{index}]",
        str(role or "unknown"),
        *answer,
        _form(rotation) if rotation else steps,
        f"{action.low[index]:z.4g} to {action.high[index]:z.4g}" if action.low and action.high else "-",
        f"{action.change[index]:.3g}" if action.change else "-",
        "?" if hold is None else hold if hold == "last" else f"{hold:z.3g}",
    )


def _answer(spec: Spec, response: Response) -> str:
    if response.index is None:
        return f"all of {response.feature}"
    if response.frame and (rotation := spec.observations[response.feature].rotation_at(response.index)):
        return f"{_span(response.feature, rotation)}, {response.frame} frame"
    return f"{response.feature}[{response.index}]"


def _span(name: str, rotation: Rotation) -> str:
    return (
        f"{name}[{rotation.start}]" if rotation.kind == "angle" else f"{name}[{rotation.start}:{rotation.entries.stop}]"
    )


def _form(rotation: Rotation) -> str:
    if rotation.kind == "angle":
        return f"angle, wraps at {rotation.period:.4g}"
    if rotation.kind in QUATERNIONS:
        return f"quaternion {rotation.kind}"
    return rotation.kind + f", a turn is {rotation.period:.4g}" * (rotation.period != math.tau)
