"""The action that keeps a robot still."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.errors import SettingsError
from diffusion_policy.runtime.limits import as_action
from diffusion_policy.spec import Spec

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
