"""The last guard before an action reaches a robot."""

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.errors import SettingsError
from diffusion_policy.spec import Spec


def as_action(name: str, value: ArrayLike, spec: Spec, *, finite: bool = True) -> np.ndarray:
    """One number for all entries of the action, or one for each."""
    try:
        array = np.broadcast_to(np.asarray(value, np.float32), spec.action.shape).copy()
    except (TypeError, ValueError) as error:
        raise SettingsError(f"{name} is {value!r}. Give one number, or {spec.action_size}.") from error
    if np.isnan(array).any() or (finite and np.isinf(array).any()):
        raise SettingsError(f"{name} is {value!r}. Give finite numbers.")
    return array


class Limits:
    def __init__(self, spec: Spec, bounds: tuple[ArrayLike, ArrayLike] | bool, max_step: ArrayLike | None) -> None:
        if bounds is True:
            if spec.action_low is None or spec.action_high is None:
                raise SettingsError("This policy's spec has no action limits. Give your own: limits=(low, high).")
            bounds = spec.action_low, spec.action_high
        if bounds is False:
            bounds = -np.inf, np.inf
        if not isinstance(bounds, tuple | list | np.ndarray) or len(bounds) != 2:
            raise SettingsError(f"limits is {bounds!r}. Give (low, high), or True for those of the spec.")
        self._low, self._high = (as_action("A limit", bound, spec, finite=False) for bound in bounds)
        self._step = as_action("max_step", np.inf if max_step is None else max_step, spec, finite=False)
        if (self._low > self._high).any() or (self._step <= 0).any():
            raise SettingsError("Each lower limit must be at most the upper one, and max_step above 0.")

    def __call__(self, action: np.ndarray, last: np.ndarray | None) -> np.ndarray:
        """A step that is too long is shortened as a whole, so that it keeps its direction."""
        action = action.clip(self._low, self._high)
        if last is None or (excess := (np.abs(action - last) / self._step).max()) <= 1:
            return action
        return last + (action - last) / excess
