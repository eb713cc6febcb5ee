"""Safety guards: on an action's range and change per step, on whole plans, and on an observation's units."""

import math

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.errors import ObservationError, SettingsError, UnsafePlanError
from diffusion_policy.runtime.alarm.statistics import Extent, TrainingStatistics
from diffusion_policy.runtime.balancing import entry_scales
from diffusion_policy.runtime.clouds import measures
from diffusion_policy.runtime.observations import Arrays, as_array
from diffusion_policy.runtime.rotations import (
    aligned,
    as_recorded,
    difference,
    distance,
    nearest_form,
    normalised,
    shifted,
)
from diffusion_policy.spec import QUATERNIONS, Feature, Spec

RANGE_MARGIN = 0.25
"""How far an action may leave its recorded range on either side, as a fraction of that range."""
CHANGE_MARGIN = 2.0
"""An action may change by this many times its largest recorded change in one step."""
UNKNOWN_CHANGE = 0.125
"""A position's largest change in one step, as a fraction of its range, for a policy that does not store it."""
UNSAFE_RANGES = 5.0
"""A plan that leaves the guarded range by this many times its width is not executed, not even within the guards."""
UNSAFE_TURNS = 2.0
"""A plan is refused if a rotation that was learnt as raw numbers turns this many times as fast as the limit allows."""
FAR_RANGES = 5.0
"""An observed entry may leave its recorded range by this many times that range."""
FAR_FACTOR = 3.0
"""A frame's median depth or a cloud's radius may lie beyond the recorded extremes by this factor."""
FAR_FACTORS_FROM_OVERALL = {"depth": 8.0, "points": 30.0}
"""`FAR_FACTOR` for a policy saved in format 2, which stored one overall value in place of a minimum and a maximum."""
FAR_COLOUR_FACTOR = 30.0
LEAST_FULLNESS = {"depth": 0.25, "points": 0.1}
"""The least share of valid pixels or points, relative to the emptiest recorded frame. A cloud may be subsampled."""
DEFAULT_FULLNESS = 0.1
"""The fraction of valid pixels or points that is assumed for the demonstrations, if a policy does not store it."""
UNIT_MISTAKES = {
    "radians, and was recorded in degrees": math.degrees(1),
    "metres, and was recorded in centimetres": 100.0,
    "metres, and was recorded in millimetres": 1000.0,
}


def as_action(name: str, value: ArrayLike, spec: Spec, *, finite: bool = True) -> np.ndarray:
    """Check the option `name`, one number or one for each entry, and return it as float32 (action size,)."""
    try:
        array = np.broadcast_to(as_array(value).astype(np.float32), spec.action.shape).copy()
    except (TypeError, ValueError) as error:
        raise SettingsError(f"{name} is {value!r}. Give one number, or {spec.action_size}.") from error
    if np.isnan(array).any() or (finite and np.isinf(array).any()):
        raise SettingsError(f"{name} is {value!r}. Give finite numbers.")
    return array


class Limits:
    """The guards on actions (..., action size). `bounds` and `max_step` are a controller's `limits` and `max_step`."""

    def __init__(
        self, spec: Spec, bounds: tuple[ArrayLike, ArrayLike] | bool | None = None, max_step: ArrayLike | None = None
    ) -> None:
        self._action = action = spec.action
        recorded, self._disabled = bounds is None or bounds is True, bounds is False
        if bounds is True and not (action.low or spec.action_low):
            raise SettingsError("This policy's spec has no range of actions. Give your own: limits=(low, high).")
        self._recorded = _recorded_range(action) if action.low else None
        self._range = self._recorded if recorded else None
        self._change = _recorded_change(action) if (action.change or action.low) and not self._disabled else None
        if recorded or self._disabled:
            bounds = (recorded and spec.action_low) or -np.inf, (recorded and spec.action_high) or np.inf
        if not isinstance(bounds, tuple | list | np.ndarray) or len(bounds) != 2:
            raise SettingsError(f"limits is {bounds!r}. Give (low, high), or False for none.")
        self._low, self._high = (as_action("A limit", bound, spec, finite=False) for bound in bounds)
        self._step = None if max_step is None else as_action("max_step", max_step, spec, finite=False)
        if (self._low > self._high).any() or (self._step is not None and (self._step <= 0).any()):
            raise SettingsError("Each lower limit must be at most the upper one, and max_step above 0.")

    def __call__(self, action: np.ndarray, last: np.ndarray | None) -> np.ndarray:
        """The guarded action to send after `last`. A robot outside the range is led into it, step by step."""
        action = as_recorded(self._action, action)
        if self._range:
            action = normalised(self._action, self._within_range(action, *self._range))
        action = normalised(self._action, action.clip(self._low, self._high))
        return action if last is None else self.after(action, last)

    def scaled(self, command: np.ndarray) -> np.ndarray:
        """Clip deltas and velocities again after slowing them, as the caller's limits may exclude the rest value."""
        return np.where(self._action.moves, command.clip(self._low, self._high), command)

    def held(self, action: np.ndarray, last: np.ndarray | None, stops: np.ndarray) -> np.ndarray:
        """Guard an action that holds the robot still. It may lie outside the demonstrated range.

        The entries in the mask `stops` stop at once, unless `max_step` limits their change.
        """
        if last is None:
            return normalised(self._action, action.clip(self._low, self._high))
        repeats, action = action == last, normalised(self._action, action.clip(self._low, self._high))
        start = last if self._step is not None else np.where(stops, action, last)
        return np.where(repeats, last, self.after(np.where(repeats, last, action), start))

    def along(self, chunks: np.ndarray, last: np.ndarray | None = None) -> np.ndarray:
        """Apply the guards to each step of `chunks`, (batch, steps, size), starting after `last`, (batch, size)."""
        sent = np.array(chunks, np.float32)
        for step in range(sent.shape[1]):
            sent[:, step] = last = self(sent[:, step], last)
        return sent

    def check(self, chunks: np.ndarray, start: np.ndarray) -> None:
        """Refuse `chunks`, (batch, steps, size), far outside the guards. The robot is at `start`, (batch, size).

        Clipping would turn such a plan into a drive to the limits at full speed.
        """
        if self._disabled:
            return
        action, start = self._action, start[:, None]
        if self._recorded:
            low, high = self._recorded
            # An entry that never varied has no width to measure by, and the guard alone keeps it where it was.
            width = np.where(high - low > 1e-5 * np.maximum(np.abs(high), 1), high - low, np.inf)
            if not self._range:  # The caller's own limits may reach further.
                low, high = np.minimum(low, _finite(self._low, low)), np.maximum(high, _finite(self._high, high))
            beyond = np.maximum(np.minimum(low, start) - chunks, chunks - np.maximum(high, start))
            unsafe = beyond > UNSAFE_RANGES * width
        else:
            reach = np.inf if self._change is None else UNSAFE_RANGES * chunks.shape[1] * self._change
            unsafe = np.abs(chunks - start) > reach
        for each in action.rotations:
            unsafe[..., each.entries] = False
        if unsafe.any():
            *row, index = np.argwhere(unsafe)[0].tolist()
            raise UnsafePlanError(
                f"The plan sets entry {action.label(index)} to {chunks[*row, index]:.4g}, far outside the guards, so "
                "it is not executed. Check that the observations are like those of the demonstrations."
            )
        if self._change is not None and not all(each.learnt for each in action.rotations):
            self._check_turns(np.concatenate([start, chunks], 1), UNSAFE_TURNS * self._change)

    def _check_turns(self, path: np.ndarray, most: np.ndarray) -> None:
        """Refuse a jump in a rotation that wraps: a network that learnt its raw numbers averages the two ends."""
        fast = distance(self._action, path[:, 1:], path[:, :-1]) > most
        for each in self._action.rotations:
            if not each.learnt and each.kind in ("angle", "axis-angle", "euler") and fast[..., each.start].any():
                raise UnsafePlanError(
                    f"The plan leaps in entry {self._action.label(each.start)}, so it is not executed. That entry "
                    "wraps, and this policy learnt it as a plain number. Train it again, without --init."
                )

    def _within_range(self, action: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Clip `action` to `low` and `high`. Each angle is first shifted by whole turns towards its range's middle."""
        if self._action.rotations:
            middle = np.broadcast_to(np.add(self._action.low or 0, self._action.high or 0) / 2, action.shape)
            action = np.where(self._angles, aligned(self._action, action, middle), action)
        return action.clip(low, high)

    @property
    def _angles(self) -> list[bool]:
        rotations = map(self._action.rotation_at, range(self._action.shape[0]))
        return [each is not None and each.kind == "angle" for each in rotations]

    def after(self, action: np.ndarray, last: np.ndarray) -> np.ndarray:
        """Limit only the change, for a step from `last` towards an `action` that is already within the range."""
        if self._step is not None:
            action = self._shortened(action, last, self._step, whole=True)
        elif self._change is not None:
            # Entry by entry, or the noise in a joint that hardly moved would slow the whole arm.
            action = self._shortened(action, last, self._change, whole=False)
        for each in (each for each in self._action.rotations if each.kind in (*QUATERNIONS, "axis-angle")):
            rotation = action[..., each.entries]
            form = nearest_form(rotation, last[..., each.entries], each)
            allowed = (self._low[each.entries] <= form) & (form <= self._high[each.entries])
            action[..., each.entries] = np.where(allowed.all(-1, keepdims=True), form, rotation)
        return action

    def _shortened(self, action: np.ndarray, last: np.ndarray, most: np.ndarray, *, whole: bool) -> np.ndarray:
        """Limit the change from `last` to `most`: entry by entry, or as a `whole`, which keeps its direction."""
        gap = difference(self._action, action, last)
        excess = np.abs(gap) / most
        for each in self._action.rotations:
            turn = np.linalg.norm(gap[..., each.entries], axis=-1, keepdims=True)
            excess[..., each.entries] = turn / most[each.entries].min()
        if whole:
            excess = excess.max(-1, keepdims=True)
        return np.where(excess > 1, shifted(self._action, last, gap / np.maximum(excess, 1)), action)


def _finite(values: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, otherwise)


def _positions(action: Feature) -> np.ndarray:
    """bool (size,): the mask of the position entries that are not part of a rotation."""
    roles = action.roles or [None] * action.shape[0]
    return np.array([role == "position" and not action.rotation_at(index) for index, role in enumerate(roles)])


def _recorded_change(action: Feature) -> np.ndarray:
    positions, spans = _positions(action), np.subtract(action.high or 0, action.low or 0)
    change = np.array(action.change or UNKNOWN_CHANGE * positions * spans, np.float32)
    # An entry that never moved says nothing of how fast it may. A joint that is parked elsewhere comes back slowly.
    slowest = change[positions & (change > 0)].min(initial=np.inf)
    return CHANGE_MARGIN * np.where(change > 0, change, np.where(positions, slowest, np.inf)).astype(np.float32)


def _recorded_range(action: Feature) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.array([action.low, action.high], np.float32)
    spans, positions, moves = high - low, _positions(action), np.array(action.moves)
    spans[positions] = entry_scales(spans[positions])  # A joint that was idle may be parked elsewhere on another day.
    for each in action.rotations:
        if not moves[each.start]:  # Its range counts as a radian at least.
            radian = 1 if each.kind in QUATERNIONS else each.period / math.tau
            spans[each.entries] = np.inf if each.kind == "euler" else spans[each.entries].clip(min=radian)
    # A gripper's ends, and the outermost of a few levels, are all that its driver may accept.
    unset = [None] * len(low)
    spans[[role == "gripper" for role in action.roles or unset]] = 0
    spans[[len(each or ()) > 1 for each in action.levels or unset]] = 0
    low, high, rest = low - RANGE_MARGIN * spans, high + RANGE_MARGIN * spans, np.array(action.at_rest, np.float32)
    return np.where(moves, np.minimum(low, rest), low), np.where(moves, np.maximum(high, rest), high)


class RangeCheck:
    """Refuses an observation far outside all that the policy was trained on, such as one in other units."""

    def __init__(self, spec: Spec, statistics: TrainingStatistics | None = None) -> None:
        self._features, self._extents = spec.observations, statistics.extents if statistics else {}
        self._bounds = {name: _bounds(feature) for name, feature in spec.observations.items() if feature.low}

    def check(self, arrays: Arrays, override: str) -> None:
        """Check `arrays`, name -> (..., size). `override` tells the user how to go on regardless."""
        for name, (low, high) in self._bounds.items():
            values, feature = arrays[name], self._features[name]
            if (far := (values < low) | (values > high)).any():
                assert feature.low and feature.high
                *row, index = np.argwhere(far)[0].tolist()
                raise ObservationError(
                    f"Entry {feature.label(index)} of {name!r} is {values[*row, index]:.4g}, far outside the "
                    f"{feature.low[index]:.4g} to {feature.high[index]:.4g} that was recorded, so there is no action. "
                    f"Check its units, its sensor and the order of the entries. If it is right, {override}."
                )
        for name, feature in self._features.items():
            for frame in arrays[name].reshape(-1, *feature.shape) if feature.magnitudes else ():
                if fault := _depth_or_cloud_fault(
                    name, feature, measures(feature.kind, frame), self._extents.get(name)
                ):
                    raise ObservationError(f"{fault} There is no action. If it is right, {override}.")


def _depth_or_cloud_fault(name: str, feature: Feature, found: np.ndarray, extent: Extent | None) -> str | None:
    """Describe the fault of a depth frame or a cloud whose `measures` are `found`, or return None if it has none."""
    depth, factor = feature.kind == "depth", FAR_FACTOR if extent else FAR_FACTORS_FROM_OVERALL[feature.kind]
    stored = np.array([DEFAULT_FULLNESS * (1 if depth else feature.shape[0]), *(feature.magnitudes or ())])
    low, high = (extent.low, extent.high) if extent else (stored, stored)
    if found[0] < LEAST_FULLNESS[feature.kind] * low[0]:
        seen = f"{found[0]:.1%} of its pixels have a depth" if depth else f"it has {found[0]:.0f} different points"
        return f"{name!r} is nearly empty: {seen}. Check the camera{'' if depth else ' and the crop'}."
    sizes = {"median depth" if depth else "radius": factor, "strongest colour": FAR_COLOUR_FACTOR}
    for index, (what, most) in zip(range(1, len(stored)), sizes.items(), strict=False):
        if high[index] and not low[index] / most <= found[index] <= high[index] * most:
            recorded = " to ".join(dict.fromkeys(f"{each[index]:.4g}" for each in (low, high)))
            return f"The {what} of {name!r} is {found[index]:.4g}, and {recorded} was recorded. Check its units."
    if extent and not depth:
        centre, lowest, highest = found[-3:], low[-3:], high[-3:]
        away = np.linalg.norm(centre - centre.clip(lowest, highest))
        if away > 2 * high[1] + np.linalg.norm(highest - lowest):
            return f"{name!r} lies {away:.4g} away from every recorded cloud. Check its frame and the camera's pose."
    return None


def _bounds(feature: Feature) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.array([feature.low, feature.high])
    # An entry that hardly moved needs a wider margin than its range gives. It may change sign, as a wrapping angle
    # does, move a little relative to the other entries, or be a flag that is raised for the first time.
    least = np.maximum(2.5 * np.maximum(-low, high), max((high - low).max() / 10, 1))
    margin = np.maximum(FAR_RANGES * (high - low), least)
    for each in feature.rotations:
        margin[each.entries] = margin[each.entries].clip(min=2 * np.pi)
    return low - margin, high + margin


def check_units(spec: Spec, arrays: Arrays, override: str) -> None:
    """Raise if several entries lie outside their range, and one change of unit brings them all back into it.

    This catches a state in a larger unit than was recorded, whose numbers are too small for `RangeCheck` to notice.
    `arrays` are name -> (..., size). `override` tells the user how to go on regardless.
    """
    for name in spec.vectors:
        feature, values = spec.observations[name], arrays[name].reshape(-1, arrays[name].shape[-1])
        if not (feature.low and feature.high):
            continue
        margin = RANGE_MARGIN * np.subtract(feature.high, feature.low)
        low, high = feature.low - margin, feature.high + margin
        outside = ((values < low) | (values > high)) & (margin > 0)
        suspect = outside.sum(1) >= max(2, (margin > 0).sum() / 4)
        for mistake, factor in UNIT_MISTAKES.items() if suspect.any() else ():
            if (suspect & (~outside | ((low <= factor * values) & (factor * values <= high))).all(1)).any():
                raise ObservationError(
                    f"{name!r} seems to be in {mistake}, so there is no action. Convert it, and the actions too. If it "
                    f"is right, {override}."
                )
