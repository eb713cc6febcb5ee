"""Carrying out a policy's actions more slowly than they were demonstrated, or in a faster control loop.

The policy keeps the demonstrations' time: it observes and acts once a *step*. The robot gets a command at each *call*,
which covers the fraction

    advance = speed * demonstrated_hz / control_hz

of a step. Positions are interpolated between the actions of two steps. A delta action is divided among the calls, so
that they add up to it, and a velocity is multiplied by `speed`. `Easing` leads the robot to a demonstrated start.
"""

import logging
import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from diffusion_policy.errors import ObservationError, SettingsError
from diffusion_policy.runtime.alarm.statistics import TrainingStatistics
from diffusion_policy.runtime.guards import Limits
from diffusion_policy.runtime.holding import seen_entries, set_points, standing
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.predictor import ServerOptions
from diffusion_policy.runtime.rotations import difference, distance, normalised, shifted
from diffusion_policy.spec import DEFAULT_HZ, Feature, Spec

log = logging.getLogger(__name__)

MOST_CALLS = 1000
"""The maximum number of control-loop calls over which one step of the policy may be spread."""
ROUNDING = 1e-6
CROSSING_S = 3.0
"""While easing in, the least seconds for an entry to cross its range, or its distance to the start if that is more."""
CHANGE_FRACTION = 0.5
"""While easing, an entry changes by at most this fraction of its largest recorded change per step."""
TOLERANCE = 0.1
"""The robot counts as following while each position's tracking error is within this fraction of its range."""
PATIENCE_S = 2.0
"""The seconds that easing in waits for a robot that does not follow, in addition to five times the robot's lag."""


@dataclass(frozen=True)
class Pace:
    speed: float
    """The speed as a fraction of the demonstrated one."""
    control_hz: float | None
    """The rate of the robot's control loop in Hz, if it is known."""
    advance: float
    """The fraction of one step of the policy that one call of the control loop covers."""

    @classmethod
    def of(
        cls, spec: Spec, speed: float = 1.0, control_hz: float | None = None, served: ServerOptions | None = None
    ) -> "Pace":
        """Check the options. Calls come at the demonstrations' rate by default, and a server may lower the speed."""
        if not (_is_number(speed) and 0 < speed <= 1):
            raise SettingsError(f"speed is {speed!r}. Use a fraction of the demonstrated speed, above 0 and at most 1.")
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
            _require_roles(spec.action, "Changing the speed or the control rate")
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
        """The number of whole control-loop calls that fit into `steps` steps of the policy."""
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
    """Interpolates guarded actions (..., size), one per policy step, into commands, one per control-loop call.

    Each command lies between two actions, or between an action and rest, so it is within the guards too.
    """

    def __init__(self, action: Feature, pace: Pace) -> None:
        self._action, self._pace, self._moves = action, pace, np.array(action.moves)
        velocities = np.array(action.roles or [None] * action.shape[0]) == "velocity"
        self._gain = np.where(velocities, pace.speed / pace.advance, 1).astype(np.float32)
        self._rest = normalised(action, np.array(action.at_rest, np.float32))
        self._rests = np.array([each is not None for each in action.rest or [None] * action.shape[0]])
        self._switches = _switching_entries(action)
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
        """The fraction of the previous step that is still to be executed."""
        self._start, self._target, self._left = start, action, 1.0
        self._advance, self._holds = self._pace.advance, False

    def hold(self, action: np.ndarray, start: np.ndarray) -> None:
        """Begin a step that stops the robot at once.

        Entries that still move do so at the set speed: a position led from `start`, or a velocity that `max_step`
        ramps.
        """
        self.restart()
        self.head_for(action, start)
        rests = np.allclose(difference(self._action, action, self._rest)[self._moves], 0, atol=ROUNDING)
        if rests and np.array_equal(action, start):  # A hold lasts the same time at every speed.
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
        # A discrete entry cannot be slowed, so it switches one demonstrated step's duration before the step ends.
        switched = done > 1 - max(self._pace.speed, self._advance) + ROUNDING
        switch = target if switched else np.where(self._rests, self._rest, start)
        return np.where(self._switches, switch, command).astype(np.float32)


def _switching_entries(action: Feature) -> np.ndarray:
    """bool (size,): the entries, such as a gripper that is open or shut, whose driver may take no value in between."""
    unset = [None] * action.shape[0]
    entries = zip(action.levels or unset, action.rest or unset, action.moves, strict=True)
    return np.array(
        [
            not (moves or action.rotation_at(index)) and (len(levels or ()) > 1 or rest is not None)
            for index, (levels, rest, moves) in enumerate(entries)
        ]
    )


def _require_roles(action: Feature, purpose: str) -> None:
    """Refuse an action with an unknown role. Half of a torque does not give half the speed: it drops the arm."""
    roles = action.roles or [None] * action.shape[0]
    if unknown := [action.label(index) for index, role in enumerate(roles) if not role]:
        raise SettingsError(
            f"{purpose} needs to know what each entry of the action commands, and this policy cannot tell for "
            f"{'entries' if unknown[1:] else 'entry'} {', '.join(unknown)}. State that with train --init POLICY "
            "--profile, or leave the option out."
        )


def checked_horizon(spec: Spec, action_horizon: int | None) -> int:
    """The number of steps that are executed of each plan. It may be fewer than the policy was trained for."""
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


class Easing:
    """Leads a position-controlled robot slowly, in a straight line, to the nearest demonstrated start.

    It counts the policy's steps, so that a lower speed slows it too. Steps and velocities stay at rest.
    """

    def __init__(self, spec: Spec, statistics: TrainingStatistics | None, limit: Limits) -> None:
        self._spec, self._limit, action = spec, limit, spec.action
        _require_roles(action, "ease_in")
        self._positions, self._moves = np.array(action.roles) == "position", np.array(action.moves)
        if not self._positions.any():
            raise SettingsError(
                "ease_in leads a robot by its positions, and this policy commands none. Leave it out, and put the "
                "robot where a demonstration began."
            )
        if statistics is None or statistics.starts is None or not (action.low and action.high and action.change):
            raise SettingsError(
                "This policy does not know where its demonstrations began. Leave out ease_in, or give it that with "
                "train --init POLICY --data DEMONSTRATIONS."
            )
        self._rest = normalised(action, np.array(action.at_rest, np.float32))
        self._starts = limit(np.where(self._moves, self._rest, statistics.starts), None)
        self._seen, self._switches, self._hz = (
            seen_entries(spec),
            _switching_entries(action),
            spec.control_hz or DEFAULT_HZ,
        )
        self._spans, spherical = np.subtract(action.high, action.low), np.zeros(spec.action_size, bool)
        for each in action.rotations:
            spherical[each.entries] = each.kind != "angle"
        # A joint that hardly moved sags and trembles as much as the others do. A turn is measured against a radian.
        median_span = np.median(self._spans[plain]) if (plain := self._positions & ~spherical).any() else 0
        self._scale = np.where(spherical, 1, self._spans.clip(min=max(median_span, 1e-6)))
        self._spans[spherical] = 1
        self._lag = max((each.lag for each in action.responses or () if each), default=0)
        self.patience = PATIENCE_S * self._hz + 5 * self._lag
        """The number of steps to wait for a robot that does not follow, before raising an error."""
        self.reset()

    def reset(self) -> None:
        self._target: np.ndarray | None = None
        self._waited = self._settled = 0

    def standing(self, observation: Arrays) -> np.ndarray:
        """The action that keeps the robot where it is seen, for a robot that has not been sent one."""
        action = self._spec.action
        assert action.low and action.high
        if unseen := np.flatnonzero(self._positions & ~self._seen & (self._spans > 0)).tolist():
            raise ObservationError(
                f"The state does not show where entry {action.label(unseen[0])} of the action stands, so the robot "
                "cannot be eased from there. Give a controller reset(last_action=...), or leave out ease_in."
            )
        here = self._nearest_start(standing(self._spec, observation, self._starts[0]))
        for index, response in enumerate(action.responses or ()):
            gripper = not (self._positions | self._moves)[index]
            if gripper and response and response.index is not None:
                opening = (observation[response.feature][response.index] - response.offset) / response.scale
                levels = np.array((action.levels and action.levels[index]) or [opening])
                here[index] = levels[np.abs(levels - opening).argmin()].clip(action.low[index], action.high[index])
        return standing(self._spec, observation, here)

    def next_action(self, observation: Arrays, last: np.ndarray) -> np.ndarray | None:
        """The action to send after `last`. None once the robot has arrived and come to rest."""
        if self._target is None:
            self._choose_start(last)
        gaps = self._gaps(standing(self._spec, observation, last), last)
        if gaps.max() > TOLERANCE:  # The robot lags, so its target waits for it.
            self._waited += 1
            if self._waited > self.patience:
                raise self.blocked(int(gaps.argmax()))
            return np.where(self._moves, self._rest, last)
        self._waited, action = 0, self.towards_start(last)
        self._settled = self._settled + 1 if self._steps_from(last) < 1e-3 else 0
        return None if self._settled > 1 + 3 * self._lag else action

    def towards_start(self, last: np.ndarray) -> np.ndarray:
        """The next action towards the start pose. All entries arrive together, and a binary gripper switches then."""
        if self._target is None:
            self._choose_start(last)
        action, wanted = self._spec.action, self._target
        assert wanted is not None
        if (steps := self._steps_from(last)) > 1:
            wanted = np.where(self._switches, last, shifted(action, last, difference(action, wanted, last) / steps))
        sent = self._limit.after(np.array(wanted, np.float32), last)
        return np.where(self._moves, self._rest, sent).astype(np.float32)

    def remaining(self, here: np.ndarray) -> np.ndarray:
        """(size,): each position's distance from the start, as a multiple of the tolerance."""
        return self._gaps(here, self._nearest_start(here) if self._target is None else self._target) / TOLERANCE

    def blocked(self, index: int) -> ObservationError:
        return ObservationError(
            f"Entry {self._spec.action.label(index)} of the action does not follow on the way to the demonstrated "
            "start, so there is no action. Check whether the robot is blocked or braked, and its calibration."
        )

    def _choose_start(self, here: np.ndarray) -> None:
        action = self._spec.action
        self._target = self._nearest_start(here)
        by_range = np.maximum(self._spans, distance(action, self._target, here)) / (CROSSING_S * self._hz)
        by_change = CHANGE_FRACTION * np.array(action.change)
        self._most = np.where(by_change > 0, np.minimum(by_range, by_change), by_range)
        self._most[self._moves | self._switches | (self._most <= 0)] = np.inf
        log.info("Easing the robot to the nearest demonstrated start, in %d steps.", math.ceil(self._steps_from(here)))

    def _nearest_start(self, here: np.ndarray) -> np.ndarray:
        gaps = self._gaps(np.broadcast_to(here, self._starts.shape), self._starts)
        return self._starts[np.square(gaps).sum(1).argmin()].copy()

    def _gaps(self, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        """The distance in each position, as a fraction of its range."""
        return np.where(self._positions, distance(self._spec.action, one, other) / self._scale, 0)

    def _steps_from(self, here: np.ndarray) -> float:
        assert self._target is not None
        return float((distance(self._spec.action, self._target, here) / self._most).max())
