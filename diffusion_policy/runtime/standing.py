"""Where the observed state says that the robot is, written as the action that would keep it there."""

from collections.abc import Iterator

import numpy as np

from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.rotations import SAME_ORIENTATION, difference, normalised, quaternion, shifted, written
from diffusion_policy.spec import Feature, Response, Spec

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
