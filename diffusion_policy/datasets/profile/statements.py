"""The robot profile as text: the statements that a user writes, such as `action[6]=step,rest:1`, and its table."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, get_args

import numpy as np

from diffusion_policy.errors import SettingsError
from diffusion_policy.runtime.selection import select
from diffusion_policy.spec import QUATERNIONS, ROTATION_SIZES, Response, Role, Rotation, Spec

ACTION = "the action"
"""The action's key among the features. It is not "action", because an observation may have that name."""
PLAIN, UNKNOWN = "plain", "unknown"
NUMBERS = ("period", "rest", "low", "high", "change", "scale", "offset", "lag")
_GRAMMAR = (
    f"After '=', join with commas any of: {', '.join(get_args(Role))} or {UNKNOWN}; {', '.join(ROTATION_SIZES)} or "
    f"{PLAIN}; {', '.join(f'{key}:NUMBER' for key in NUMBERS)}; levels:0/1/2; answer:state[0:3]."
)


@dataclass
class Statements:
    """The parts of a profile that the user stated with `--profile`, which overrule the fitted ones."""

    rotations: dict[str, list[Rotation]] = field(default_factory=dict)
    """The stated rotations of each feature, including the action."""
    plain: dict[str, set[int]] = field(default_factory=dict)
    """The entries of each feature that are stated to be no rotation, whatever they look like."""
    entries: dict[tuple[str, int], dict[str, Any]] = field(default_factory=dict)
    """The other stated facts about each (feature, index), such as `role` or `low`, by their keys."""

    @classmethod
    def read(cls, words: Iterable[str], spec: Spec) -> "Statements":
        stated = cls()
        for word in words:
            stated._add(word, spec)
        return stated

    def of_action(self, index: int) -> dict[str, Any]:
        return self.entries.get((ACTION, index), {})

    def response(self, index: int, fitted: Response | None) -> Response | None:
        """Return an action entry's `fitted` response, with any stated answer, scale, offset or lag in its place."""
        facts = self.of_action(index)
        if "answer" in facts and not (fitted and (fitted.feature, fitted.index) == facts["answer"]):
            feature, entry = facts["answer"]
            fitted = Response(feature, entry, fit=float("scale" in facts))  # The default scale is a mere guess.
        numbers = {key: facts[key] for key in ("scale", "offset", "lag") if key in facts}
        if numbers and not fitted:
            raise SettingsError(f"Nothing is known to answer action[{index}]. State that too, as in answer:state[0].")
        return fitted and replace(fitted, **numbers)

    def over_bounds(self, spec: Spec) -> Spec:
        """Replace the measured bounds in `spec` with any that are stated."""
        features = {**spec.observations, ACTION: spec.action}
        for name in {name for name, _ in self.entries}:
            bounds = {key: list(getattr(features[name], key) or ()) for key in ("low", "high", "change")}
            for key, values in bounds.items():
                values[:] = [self.entries.get((name, index), {}).get(key, own) for index, own in enumerate(values)]
            if any(low > high for low, high in zip(bounds["low"], bounds["high"], strict=True)):
                raise SettingsError(f"--profile puts a low of {name} above its high. State both, in order.")
            features[name] = replace(features[name], **{key: tuple(each) or None for key, each in bounds.items()})  # type: ignore[arg-type]
        return replace(spec, action=features.pop(ACTION), observations=features)

    def _add(self, word: str, spec: Spec) -> None:
        text, _, said = word.rpartition("=")
        if not text:
            raise SettingsError(f"Cannot read {word!r}. Write it like 'action[0:3]=step'. {_GRAMMAR}")
        shapes = {name: spec.observations[name].shape for name in spec.vectors}
        name, entries = _entries(text, shapes | {"action": spec.action.shape})
        name = ACTION if name == "action" else name
        facts = dict(_fact(item.strip(), word) for item in said.split(","))
        if name != ACTION and facts.keys() - {"form", "period", "low", "high"}:
            raise SettingsError(f"{word!r} names an observation, which has only a form, a period, a low and a high.")
        if "form" in facts or "period" in facts:
            self._add_form(word, name, entries, facts.pop("form", "angle"), facts.pop("period", math.tau))
        answers: list[dict[str, Any]] = [{}] * len(entries)
        if "answer" in facts:
            feature, indices = _entries(facts["answer"], shapes)
            if len(indices) != len(entries):
                raise SettingsError(f"{word!r} needs {len(entries)} entries in its answer, one for each.")
            answers = [{"answer": (feature, index)} for index in indices]
        for index, answer in zip(entries, answers, strict=True):
            self.entries.setdefault((name, index), {}).update(facts | answer)

    def _add_form(self, word: str, name: str, entries: range, form: str, period: float) -> None:
        rotations = self.rotations.setdefault(name, [])
        size = len(entries) if form == PLAIN else ROTATION_SIZES[form]
        overlaps = any(each.start < entries.stop and entries.start < each.entries.stop for each in rotations)
        if overlaps or (size != len(entries) and form != "angle"):
            raise SettingsError(f"{word!r} must name {size} consecutive numbers that are in no other rotation.")
        if form == PLAIN:
            self.plain.setdefault(name, set()).update(entries)
        else:
            rotations += [Rotation(start, form, period) for start in entries[::size]]  # type: ignore[arg-type]


def role_statements(roles: Sequence[Role], size: int) -> list[str]:
    """Format a task's action `roles` as statements like `action[0]=position`. Empty unless there are `size` roles."""
    return [f"action[{index}]={role}" for index, role in enumerate(roles) if len(roles) == size]


def _entries(text: str, shapes: dict[str, tuple[int, ...]]) -> tuple[str, range]:
    selection = select(text, shapes, "The policy")
    if len(selection.parts) > 1:
        raise SettingsError(f"{text!r} joins several vectors. Name consecutive numbers of one.")
    start = selection.parts[0].entries.start or 0
    return selection.parts[0].key, range(start, start + selection.shape[0])


def _fact(item: str, word: str) -> tuple[str, Any]:
    if item in (*get_args(Role), UNKNOWN):
        return "role", None if item == UNKNOWN else item
    if item in (*ROTATION_SIZES, PLAIN):
        return "form", item
    key, _, value = item.partition(":")
    if key == "answer":
        return key, value
    try:
        numbers = tuple(sorted(map(float, value.split("/"))))
    except ValueError:
        numbers = ()
    if not (numbers and all(map(math.isfinite, numbers)) and (key == "levels" or (key in NUMBERS and not numbers[1:]))):
        raise SettingsError(f"Cannot read {item!r} in {word!r}. {_GRAMMAR}")
    if key in ("period", "change") and numbers[0] <= 0:
        raise SettingsError(f"The {key} in {word!r} must be above 0.")
    return key, numbers if key == "levels" else numbers[0]


HEADINGS = ("entry", "role", "answered by", "scale", "offset", "lag", "fit", "form", "range", "change", "holds with")
COPY_LAG, COPY_FIT = 0.2, 0.9999
FAR_OFFSET = 0.1
"""A follower arm's offset from its leader is reported if it exceeds this fraction of a typical joint's range."""


def profile_table(spec: Spec) -> list[str]:
    """Format the profile, with a line for each entry of the action and one for each observed rotation."""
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
    """Warn of responses that are likely to be faults of the recording."""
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
    entries = rotation.start if rotation.kind == "angle" else f"{rotation.start}:{rotation.entries.stop}"
    return f"{name}[{entries}]"


def _form(rotation: Rotation) -> str:
    if rotation.kind == "angle":
        return f"angle, wraps at {rotation.period:.4g}"
    if rotation.kind in QUATERNIONS:
        return f"quaternion {rotation.kind}"
    return rotation.kind + f", a turn is {rotation.period:.4g}" * (rotation.period != math.tau)
