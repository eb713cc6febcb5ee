"""Carrying out a policy's actions more slowly than they were demonstrated, or in a faster control loop.

The policy keeps the demonstrations' time: it observes and acts once a *step*. The robot gets a command at each *call*,
which covers the share

    advance = speed * demonstrated_hz / control_hz

of a step. Positions are interpolated between the actions of two steps. A step of the robot is shared out among the
calls, so that they add up to it, and a velocity is multiplied by `speed`.
"""

import logging
import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from diffusion_policy.errors import SettingsError
from diffusion_policy.runtime.rotations import difference, normalised, shifted
from diffusion_policy.runtime.served import Served
from diffusion_policy.runtime.standing import set_points
from diffusion_policy.spec import Feature, Spec

log = logging.getLogger(__name__)

MOST_CALLS = 1000
"""In one step."""
ROUNDING = 1e-6


@dataclass(frozen=True)
class Pace:
    speed: float
    """As a share of the demonstrated speed."""
    control_hz: float | None
    """The rate of the calls, where it is known."""
    advance: float
    """The share of a step that one call covers."""

    @classmethod
    def of(
        cls, spec: Spec, speed: float = 1.0, control_hz: float | None = None, served: Served | None = None
    ) -> "Pace":
        """By default the calls come at the rate of the demonstrations. What is `served` may lower the speed."""
        if not (_is_number(speed) and 0 < speed <= 1):
            raise SettingsError(f"speed is {speed!r}. Give a share of the demonstrated speed, above 0 and at most 1.")
        if served:
            speed, control_hz = min(speed, served.speed), served.control_hz if control_hz is None else control_hz
        if control_hz is not None and not (_is_number(control_hz) and 0 < control_hz < math.inf):
            raise SettingsError(f"control_hz is {control_hz!r}. Give the rate of the robot's loop, in calls a second.")
        if control_hz and not spec.control_hz:
            raise SettingsError(
                "This policy does not know the rate of its demonstrations, so it cannot be run at another. Leave out "
                "control_hz and keep to their rate, or train on data that declares it."
            )
        advance = speed * spec.control_hz / control_hz if control_hz and spec.control_hz else speed
        if advance > 1 + ROUNDING:
            raise SettingsError(
                f"A loop of {control_hz:g} Hz cannot keep up with demonstrations of {spec.control_hz:g} Hz. Run it "
                f"faster, or set speed to at most {math.floor(1000 * speed / advance) / 1000:g}."
            )
        if advance * MOST_CALLS < 1:
            raise SettingsError(f"Each step would take over {MOST_CALLS} calls. Raise speed, or lower control_hz.")
        pace = cls(float(speed), control_hz or spec.control_hz, min(advance, 1.0))
        if not pace.as_demonstrated:
            require_roles(spec.action, "Changing the speed or the control rate")
        if speed < 1 and (leaping := set_points(spec)):
            log.warning(
                "Entry %s of the action is a far set-point, which the robot heads for at a speed of its own. Lower "
                "that in the robot's driver too.",
                spec.action.label(leaping[0]),
            )
        return pace

    @property
    def as_demonstrated(self) -> bool:
        return self.speed == self.advance == 1

    def calls(self, steps: int) -> int:
        """How many whole calls fit into so many steps."""
        return math.floor(steps / self.advance + ROUNDING)

    def along(self, action: Feature, chunks: np.ndarray, start: np.ndarray) -> np.ndarray:
        """The commands (batch, calls, size) for guarded `chunks` (batch, steps, size) after `start` (batch, size)."""
        interpolation, step, commands = Interpolation(action, self), 0, []
        for _ in range(self.calls(chunks.shape[1])):
            if interpolation.due:
                interpolation.head_for(chunks[:, step], chunks[:, step - 1] if step else start)
                step += 1
            commands.append(interpolation.next_command())
        return np.stack(commands, 1)


class Interpolation:
    """Turns guarded actions (..., size), one a step, into commands, one a call. Each lies between two of the actions,
    or between an action and rest, so it is within the guards too.
    """

    def __init__(self, action: Feature, pace: Pace) -> None:
        self._action, self._pace, self._moves = action, pace, np.array(action.moves)
        velocities = np.array(action.roles or [None] * action.shape[0]) == "velocity"
        self._gain = np.where(velocities, pace.speed / pace.advance, 1).astype(np.float32)
        self._rest = normalised(action, np.array(action.at_rest, np.float32))
        self._rests = np.array([each is not None for each in action.rest or [None] * action.shape[0]])
        self._switches = switches(action)
        self.restart()

    def restart(self) -> None:
        """Drop what is left of the current step."""
        self._left, self._advance, self._holds = 0.0, self._pace.advance, False

    @property
    def due(self) -> bool:
        """Whether the next call reaches into a new step, and so needs `head_for` first."""
        return self._left < self._advance - ROUNDING

    def head_for(self, action: np.ndarray, start: np.ndarray) -> None:
        """Begin a step that leads from `start`, the action before it, to `action`."""
        self._carried = 0.0 if self._holds else self._left
        """The share of the step before that is still to be carried out."""
        self._start, self._target, self._left = start, action, 1.0
        self._advance, self._holds = self._pace.advance, False

    def hold(self, action: np.ndarray, start: np.ndarray) -> None:
        """Begin a step that stops the robot at once.

        What still moves keeps to the pace: a position that is led from `start`, or a speed that `max_step` ramps down.
        """
        self.restart()
        self.head_for(action, start)
        rests = np.allclose(difference(self._action, action, self._rest)[self._moves], 0, atol=ROUNDING)
        if rests and np.array_equal(action, start):  # Waiting is not slowed, so holds last as long as ever.
            self._advance, self._holds = min(self._pace.advance / self._pace.speed, 1.0), True

    def next_command(self) -> np.ndarray:
        carried, used = self._carried, self._advance - self._carried
        self._left, self._carried = max(self._left - used, 0.0), 0.0
        if self._holds or self._pace.as_demonstrated:
            return self._target
        action, start, target, done = self._action, self._start, self._target, 1 - self._left
        command = target if self._left < ROUNDING else shifted(action, start, done * difference(action, target, start))
        if self._moves.any():
            rest = np.broadcast_to(self._rest, target.shape)
            motion = carried * difference(action, start, rest) + used * difference(action, target, rest)
            command = np.where(self._moves, shifted(action, rest, self._gain * motion), command)
        # A switch acts at its own speed, so it gets the last part of the step, which is as long as a demonstrated one.
        switched = done > 1 - max(self._pace.speed, self._advance) + ROUNDING
        switch = target if switched else np.where(self._rests, self._rest, start)
        return np.where(self._switches, switch, command).astype(np.float32)


def switches(action: Feature) -> np.ndarray:
    """bool (size,): the entries, such as a gripper that is open or shut, whose driver may take no value in between."""
    unset = [None] * action.shape[0]
    entries = zip(action.levels or unset, action.rest or unset, action.moves, strict=True)
    return np.array(
        [
            not (moves or action.rotation_at(index)) and (len(levels or ()) > 1 or rest is not None)
            for index, (levels, rest, moves) in enumerate(entries)
        ]
    )


def require_roles(action: Feature, purpose: str) -> None:
    """Half of a torque does not give half the speed: it drops the arm."""
    if unknown := [
        action.label(index) for index, role in enumerate(action.roles or [None] * action.shape[0]) if not role
    ]:
        raise SettingsError(
            f"{purpose} needs to know what each entry of the action commands, and this policy cannot tell for "
            f"{'entries' if unknown[1:] else 'entry'} {', '.join(unknown)}. State that with train --init POLICY "
            "--profile, or leave the option out."
        )


def checked_horizon(spec: Spec, action_horizon: int | None) -> int:
    """The steps that are carried out of each plan. It may be fewer than the policy was trained for."""
    if action_horizon is None:
        return spec.action_horizon
    whole = isinstance(action_horizon, int | np.integer) and not isinstance(action_horizon, bool)
    if not (whole and 1 <= action_horizon <= spec.action_horizon):
        raise SettingsError(
            f"action_horizon is {action_horizon!r}. Use a whole number from 1 to {spec.action_horizon}."
        )
    if spec.memory_size and action_horizon != spec.action_horizon:
        raise SettingsError("A recurrent policy remembers whole chunks. Leave out action_horizon.")
    return int(action_horizon)


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
