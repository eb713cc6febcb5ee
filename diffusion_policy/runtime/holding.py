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
    """Without being told how."""
    return all(spec.action.roles or [None])


class Hold:
    def __init__(self, spec: Spec, given: HoldAction | None) -> None:
        if given is None:
            given = _from_roles(spec)
        entries = given if isinstance(given, list | tuple) else [given] if isinstance(given, str) else None
        repeats = [isinstance(each, str) and each == "last" for each in entries or [None]]
        numbers = [0 if repeat else each for each, repeat in zip(entries, repeats, strict=True)] if entries else given
        try:
            self._fixed = as_action("hold_action", numbers, spec)
        except SettingsError as error:
            wanted = f'a finite number or "last", for all entries or for each of the {spec.action_size}'
            raise SettingsError(f"hold_action is {given!r}. Give {wanted}.") from error
        self._repeats = np.array(repeats)

    def __call__(self, last: np.ndarray | None) -> np.ndarray | None:
        """None if there is something to repeat, and no action has been sent yet."""
        if not self._repeats.any():
            return self._fixed
        return None if last is None else np.where(self._repeats, last, self._fixed)


def _from_roles(spec: Spec) -> list[float | Literal["last"]]:
    roles = spec.action.roles or [None] * spec.action_size
    if unknown := [spec.action.label(index) for index, role in enumerate(roles) if role is None]:
        draft = ", ".join("?" if role is None else "0" if role in ("step", "velocity") else '"last"' for role in roles)
        raise SettingsError(
            f"Holding has to know what keeps the robot still, and this policy cannot tell for the action's "
            f"{'entries' if unknown[1:] else 'entry'} {', '.join(unknown)}. Pass hold_action=[{draft}], with "
            '"last" for each ? that is a position or a gripper, and 0 for a velocity, a step or a torque.'
        )
    return [0 if role in ("step", "velocity") else "last" for role in roles]
