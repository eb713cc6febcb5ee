"""Holding a robot still, and reading from its observed state the action that would keep it where it is."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.errors import SettingsError
from diffusion_policy.runtime.guards import Limits, as_action
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.rotations import (
    SAME_ORIENTATION,
    difference,
    from_quaternion,
    normalised,
    quaternion,
    shifted,
)
from diffusion_policy.spec import Feature, Response, Spec

HoldAction = ArrayLike | Sequence[float | Literal["last"]]
"""The action that holds a robot still: a number or "last" (repeat), for all entries of the action or for each."""
CLOSE_FIT = 0.9
"""The `Response.fit` above which the state gives an entry's target. Often blocked entries, like fingers, fit worse."""
SLOW_STEPS, JUMP_FRACTION = 4, 0.25
"""An entry is a set-point if it can jump over `JUMP_FRACTION` of its range in a step, and lags over `SLOW_STEPS`."""


class Holder:
    """Holds a controller's robot still while a sensor is stale, a plan is late or an alarm is on."""

    def __init__(self, spec: Spec, limits: Limits, hold_action: HoldAction | None, *, required: bool) -> None:
        known = hold_action is not None or None not in spec.action.hold
        if required and not known:
            raise SettingsError(_how_to_hold(spec))
        self._spec, self._limits, self._values = spec, limits, _HoldValues(spec, hold_action) if known else None
        self._recent: deque[Arrays] = deque(maxlen=2)
        self.active = False

    def observe(self, observation: Arrays) -> None:
        """Note an observation that has no fault. The last two show whether the robot is still moving."""
        self._recent.append(observation)

    def forget(self) -> None:
        self._recent.clear()

    def action(self, last: np.ndarray | None) -> np.ndarray | None:
        """The guarded action that holds the robot after the action `last`. If it is None, `remedy` says why."""
        repeated = last
        if last is not None and not self.active and len(self._recent) > 1:
            repeated = _stopped_short(self._spec, self._recent[0], self._recent[1], last)
        if self._values is None or (held := self._values(repeated)) is None:
            return None
        return self._limits.held(held, last, self._values.stops)

    def begin(self, held: np.ndarray, last: np.ndarray | None) -> np.ndarray:
        """Begin a step of holding with the action `held`, and return the action that it is interpolated from."""
        assert self._values
        self.active = True
        return held if last is None else np.where(self._values.leads, last, held)

    @property
    def remedy(self) -> str:
        return "With reset(last_action=...), the robot would hold still." if self._values else _how_to_hold(self._spec)


class _HoldValues:
    def __init__(self, spec: Spec, given: HoldAction | None) -> None:
        wanted = spec.action.hold if given is None else given
        entries = wanted if isinstance(wanted, list | tuple) else [wanted] if isinstance(wanted, str) else None
        repeats = [isinstance(each, str) and each == "last" for each in entries or [None]]
        numbers = [0 if repeat else each for each, repeat in zip(entries, repeats, strict=True)] if entries else wanted
        try:
            self._fixed = as_action("hold_action", numbers, spec)  # type: ignore[arg-type]
        except SettingsError as error:
            form = f'a finite number or "last", for all entries or for each of the {spec.action_size}'
            raise SettingsError(f"hold_action is {given!r}. Give {form}.") from error
        self._repeats = np.broadcast_to(repeats, spec.action.shape)
        unknown = np.array([role is None for role in spec.action.roles or [None] * spec.action_size])
        self.stops = spec.action.moves | (unknown & ~self._repeats & (self._fixed == 0))
        """bool (action size,): the entries that stop at once, without the step guard."""
        self.leads = ~(self.stops | self._repeats)
        """bool (action size,): the entries that the step guard leads gradually to a fixed value."""

    def __call__(self, last: np.ndarray | None) -> np.ndarray | None:
        """The action that holds the robot still, before the guards. None if it must repeat `last`, and that is None."""
        if not self._repeats.any():
            return self._fixed
        return None if last is None else np.where(self._repeats, last, self._fixed)


def _how_to_hold(spec: Spec) -> str:
    """A message that names the entries whose hold value is unknown, and drafts the `hold_action` to fill in."""
    unknown = [spec.action.label(index) for index, value in enumerate(spec.action.hold) if value is None]
    draft = ", ".join("?" if each is None else '"last"' if each == "last" else f"{each:g}" for each in spec.action.hold)
    return (
        f"Holding has to know what keeps the robot still, and this policy cannot tell for the action's "
        f"{'entries' if unknown[1:] else 'entry'} {', '.join(unknown)}. Pass hold_action=[{draft}], with "
        '"last" for each ? that is a position or a gripper, and 0 for a velocity or a step. Zero torque drops an arm.'
    )


def standing(spec: Spec, observation: Arrays, otherwise: np.ndarray) -> np.ndarray:
    """The action that keeps the robot where it is seen, (..., action size). `observation` is name -> (..., size).

    Entries that cannot be inferred from the observation are copied from the action `otherwise`.
    """
    action, found = spec.action, otherwise.astype(np.float32)
    followed = dict(_followed(spec))
    for index, response in followed.items():
        assert response.index is not None
        seen, own = observation[response.feature], action.rotation_at(index)
        observed = spec.observations[response.feature].rotation_at(response.index)
        if response.frame:
            if own and observed and own.start == index and response.offset < SAME_ORIENTATION:
                found[..., own.entries] = from_quaternion(quaternion(seen[..., observed.entries], observed), own)
        elif not own or all(at in followed or _is_constant(action, at) for at in range(own.start, own.entries.stop)):
            gap = seen[..., response.index] - response.offset - response.scale * otherwise[..., index]
            if observed and observed.kind == "angle":  # The reading does not say on which turn it is.
                gap = gap - observed.period * np.round(gap / observed.period)
            found[..., index] += gap / response.scale
    return normalised(action, found)


def last_target(spec: Spec, history: Arrays, wanted: np.ndarray, speed: np.ndarray | None = None) -> np.ndarray:
    """Estimate the action that a moving robot was last sent, from `history`, name -> (batch, steps, size).

    A target leads the robot by its lag. Among the targets that the observed motion allows, the nearest to `wanted` is
    returned. A known `speed`, given as a `difference` per step, replaces the observed motion.
    """
    action, lags = spec.action, np.zeros(spec.action_size, np.float32)
    for index, response in _followed(spec):
        lags[index] = max(response.lag - 1, 0)
    now = standing(spec, {name: history[name][:, -1] for name in spec.vectors}, wanted)
    fastest = np.array(action.change or 0, np.float32)
    slowest = -fastest
    if speed is None and spec.obs_horizon > 1:
        before = standing(spec, {name: history[name][:, -2] for name in spec.vectors}, wanted)
        speed = difference(action, now, before).clip(-fastest, fastest)
    if speed is not None:
        slowest, fastest = speed.clip(max=0), speed.clip(min=0)
    return shifted(action, now, difference(action, wanted, now).clip(lags * slowest, lags * fastest))


def _stopped_short(spec: Spec, before: Arrays, now: Arrays, last: np.ndarray) -> np.ndarray:
    """Return `last`, with each set-point that the robot is still moving towards replaced by its position `now`."""
    here, there = (standing(spec, each, last) for each in (now, before))
    return np.where(np.isin(np.arange(len(last)), set_points(spec)) & (here != there), here, last)


def set_points(spec: Spec) -> list[int]:
    """The indices of the set-points: position targets that jump far ahead, which the robot follows at its own speed."""
    return [index for index, response in _followed(spec) if _is_set_point(spec, index, response)]


def seen_entries(spec: Spec) -> np.ndarray:
    """bool (action size,): the entries that `standing` takes from the state."""
    action, followed, seen = spec.action, dict(_followed(spec)), np.zeros(spec.action_size, bool)
    for index, response in followed.items():
        own = action.rotation_at(index)
        if response.frame:
            if own and own.start == index and response.offset < SAME_ORIENTATION:
                seen[own.entries] = True
        elif not own or all(at in followed or _is_constant(action, at) for at in range(own.start, own.entries.stop)):
            seen[own.entries if own else index] = True
    return seen


def _followed(spec: Spec) -> Iterator[tuple[int, Response]]:
    """The index and the response of each position entry that an observed entry tracks reliably."""
    action = spec.action
    for index, (role, response) in enumerate(zip(action.roles or (), action.responses or (), strict=False)):
        if role != "position" or not response or response.index is None:
            continue
        if response.frame or response.fit > CLOSE_FIT or _is_set_point(spec, index, response):
            yield index, response


def _is_constant(action: Feature, index: int) -> bool:
    return bool(action.low and action.high and action.low[index] == action.high[index])


def _is_set_point(spec: Spec, index: int, response: Response) -> bool:
    action = spec.action
    if not (action.low and action.high and action.change) or response.frame or response.lag <= SLOW_STEPS:
        return False
    return action.change[index] > JUMP_FRACTION * (action.high[index] - action.low[index])
