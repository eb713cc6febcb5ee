"""The action that keeps a robot still."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.errors import SettingsError
from diffusion_policy.runtime.guards import as_action
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.rotations import SAME_ORIENTATION, difference, normalised, quaternion, shifted, written
from diffusion_policy.spec import Feature, Response, Spec

HoldAction = ArrayLike | Sequence[float | Literal["last"]]
"""A number or "last", for all entries or for each."""


def can_hold(spec: Spec) -> bool:
    """Whether the profile tells how to hold."""
    return None not in spec.action.hold


def how_to_hold(spec: Spec) -> str:
    """For a message: the entries of which the profile does not tell that, and the `hold_action` to fill in."""
    unknown = [spec.action.label(index) for index, value in enumerate(spec.action.hold) if value is None]
    draft = ", ".join("?" if each is None else '"last"' if each == "last" else f"{each:g}" for each in spec.action.hold)
    return (
        f"Holding has to know what keeps the robot still, and this policy cannot tell for the action's "
        f"{'entries' if unknown[1:] else 'entry'} {', '.join(unknown)}. Pass hold_action=[{draft}], with "
        '"last" for each ? that is a position or a gripper, and 0 for a velocity or a step. Zero torque drops an arm.'
    )


class Hold:
    def __init__(self, spec: Spec, given: HoldAction | None) -> None:
        if given is None and not can_hold(spec):
            raise SettingsError(how_to_hold(spec))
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
        """bool (action size,): the entries that stop at once. The step guard leads the others to their value."""
        self.leads = ~(self.stops | self._repeats)
        """bool (action size,): the entries that are led to a value of their own."""

    def __call__(self, last: np.ndarray | None) -> np.ndarray | None:
        """None if there is something to repeat, and no action has been sent yet."""
        if not self._repeats.any():
            return self._fixed
        return None if last is None else np.where(self._repeats, last, self._fixed)


# MERGED Where the observed state says that the robot is, written as the action that would keep it there.


CLOSE_FIT = 0.9
"""An entry that is followed less closely is often blocked, as fingers are, so its state does not give its target."""
SLOW_STEPS, LEAP = 4, 0.25
"""A set-point leaps by this share of its range in one step, and the robot takes more than these steps to follow."""


def standing(spec: Spec, observation: Arrays, otherwise: np.ndarray) -> np.ndarray:
    """The action that keeps the robot where it is seen, (..., action size). `observation` is name -> (..., size).

    Entries of which the state says nothing are those of the action `otherwise`.
    """
    action, found = spec.action, otherwise.astype(np.float32)
    followed = dict(_followed(spec))
    for index, response in followed.items():
        assert response.index is not None
        seen, own = observation[response.feature], action.rotation_at(index)
        answer = spec.observations[response.feature].rotation_at(response.index)
        if response.frame:
            if own and answer and own.start == index and response.offset < SAME_ORIENTATION:
                found[..., own.entries] = written(quaternion(seen[..., answer.entries], answer), own)
        elif not own or all(at in followed or _is_constant(action, at) for at in range(own.start, own.entries.stop)):
            gap = seen[..., response.index] - response.offset - response.scale * otherwise[..., index]
            if answer and answer.kind == "angle":  # The reading does not say on which turn it is.
                gap = gap - answer.period * np.round(gap / answer.period)
            found[..., index] += gap / response.scale
    return normalised(action, found)


def last_target(spec: Spec, history: Arrays, wanted: np.ndarray, speed: np.ndarray | None = None) -> np.ndarray:
    """For a robot that may be moving: the action that it was last sent, as far as `history` (batch, steps, ...) tells.

    A target leads the robot by its lag. Of those that the observed motion allows, this is the nearest to `wanted`. A
    known `speed`, as a `difference` a step, stands in for the observed motion.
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


def stopped_short(spec: Spec, before: Arrays, now: Arrays, last: np.ndarray) -> np.ndarray:
    """`last`, but with the set-points that the robot is still on its way to put where it is `now`."""
    here, there = (standing(spec, each, last) for each in (now, before))
    return np.where(np.isin(np.arange(len(last)), set_points(spec)) & (here != there), here, last)


def set_points(spec: Spec) -> list[int]:
    """The positions that leap far ahead of the robot, which then follows at a speed of its own."""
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
    return action.change[index] > LEAP * (action.high[index] - action.low[index])
