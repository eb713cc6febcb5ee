"""The last guard before an action reaches a robot."""

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.errors import SettingsError
from diffusion_policy.runtime.observations import as_array
from diffusion_policy.runtime.rotations import difference, nearest_form, normalised, shifted
from diffusion_policy.spec import Feature, Spec

RANGE_MARGIN = 0.25
"""How far an action may leave its recorded range on either side, as a share of that range."""
CHANGE_MARGIN = 2.0
"""How much faster it may change than it ever did."""


def as_action(name: str, value: ArrayLike, spec: Spec, *, finite: bool = True) -> np.ndarray:
    """One number for all entries of the action, or one for each."""
    try:
        array = np.broadcast_to(as_array(value).astype(np.float32), spec.action.shape).copy()
    except (TypeError, ValueError) as error:
        raise SettingsError(f"{name} is {value!r}. Give one number, or {spec.action_size}.") from error
    if np.isnan(array).any() or (finite and np.isinf(array).any()):
        raise SettingsError(f"{name} is {value!r}. Give finite numbers.")
    return array


class Limits:
    """`bounds` and `max_step` are a controller's `limits` and `max_step`. Actions are (..., action size)."""

    def __init__(
        self, spec: Spec, bounds: tuple[ArrayLike, ArrayLike] | bool | None = None, max_step: ArrayLike | None = None
    ) -> None:
        self._action = action = spec.action
        recorded = bounds is None or bounds is True
        if bounds is True and not (action.low or spec.action_low):
            raise SettingsError("This policy's spec has no range of actions. Give your own: limits=(low, high).")
        self._range = _recorded_range(action) if recorded and action.low else None
        self._change = None
        if action.change and bounds is not False and max_step is None:
            change = np.array(action.change, np.float32)
            # An entry that never moved says nothing of how fast it may.
            self._change = np.where(change > 0, CHANGE_MARGIN * change, np.inf)
        if recorded or bounds is False:
            bounds = (recorded and spec.action_low) or -np.inf, (recorded and spec.action_high) or np.inf
        if not isinstance(bounds, tuple | list | np.ndarray) or len(bounds) != 2:
            raise SettingsError(f"limits is {bounds!r}. Give (low, high), or False for none.")
        self._low, self._high = (as_action("A limit", bound, spec, finite=False) for bound in bounds)
        self._step = None if max_step is None else as_action("max_step", max_step, spec, finite=False)
        if (self._low > self._high).any() or (self._step is not None and (self._step <= 0).any()):
            raise SettingsError("Each lower limit must be at most the upper one, and max_step above 0.")

    def __call__(self, action: np.ndarray, last: np.ndarray | None, *, holding: bool = False) -> np.ndarray:
        """What to send after `last`. A robot may stop at once, and anywhere: `holding` lifts the recorded bounds."""
        if self._range and not holding:
            action = action.clip(*self._range)
        action = normalised(self._action, action.clip(self._low, self._high))
        if last is None:
            return action
        if self._step is not None:
            action = self._shortened(action, last, self._step, whole=True)
        elif self._change is not None and not holding:
            # Entry by entry, or the noise in a joint that hardly moved would slow the whole arm.
            action = self._shortened(action, last, self._change, whole=False)
        for each in self._action.rotations:
            rotation = action[..., each.entries]
            form = nearest_form(rotation, last[..., each.entries], each)
            allowed = (self._low[each.entries] <= form) & (form <= self._high[each.entries])
            action[..., each.entries] = np.where(allowed.all(-1, keepdims=True), form, rotation)
        return action

    def along(self, chunks: np.ndarray) -> np.ndarray:
        """Of (batch, steps, size), each step after the one before."""
        steps: list[np.ndarray] = []
        for action in np.asarray(chunks, np.float32).swapaxes(0, 1):
            steps.append(self(action, steps[-1] if steps else None))
        return np.stack(steps, 1)

    def _shortened(self, action: np.ndarray, last: np.ndarray, most: np.ndarray, *, whole: bool) -> np.ndarray:
        """A step that is shortened as a whole keeps its direction."""
        gap = difference(self._action, action, last)
        excess = np.abs(gap) / most
        for each in self._action.rotations:
            turn = np.linalg.norm(gap[..., each.entries], axis=-1, keepdims=True)
            excess[..., each.entries] = turn / most[each.entries].min()
        if whole:
            excess = excess.max(-1, keepdims=True)
        return np.where(excess > 1, shifted(self._action, last, gap / np.maximum(excess, 1)), action)


def _recorded_range(action: Feature) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.array([action.low, action.high], np.float32)
    roles, spans = np.array(action.roles or [None] * len(low)), high - low
    places, moves = roles == "position", np.array(action.moves)
    if places.any():  # A joint that was idle may be parked elsewhere on another day.
        spans[places] = spans[places].clip(min=np.quantile(spans[places], 0.75))
    low, high = low - RANGE_MARGIN * spans, high + RANGE_MARGIN * spans
    low[moves], high[moves] = low[moves].clip(max=0), high[moves].clip(min=0)
    for each in action.rotations:
        if each.kind != "axis-angle" or not moves[each.start]:  # An orientation's numbers have no range to speak of.
            low[each.entries], high[each.entries] = -np.inf, np.inf
    return low, high
