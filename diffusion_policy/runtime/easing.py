"""Leading a position-controlled robot slowly to the nearest of the demonstrated starts, in a straight line."""

import logging
import math

import numpy as np

from diffusion_policy.errors import ObservationError, SettingsError
from diffusion_policy.runtime.limits import Limits
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.pace import require_roles, switches
from diffusion_policy.runtime.rotations import difference, distance, normalised, shifted
from diffusion_policy.runtime.standing import seen_entries, standing
from diffusion_policy.runtime.watch.usual import Usual
from diffusion_policy.spec import USUAL_HZ, Spec

log = logging.getLogger(__name__)

CROSSING_S = 3.0
"""An entry takes at least this long to cross its recorded range, or the way to the start if that is longer."""
CHANGE_SHARE = 0.5
"""Nor does it change by more than this share of its largest recorded change a step."""
TOLERANCE = 0.1
"""The robot is following while each entry is within this share of its range of what it was sent."""
PATIENCE_S = 2.0
"""A robot that does not follow is waited for this long, and five times its lag."""


class Easing:
    """Works in the policy's steps, so that a lower speed slows it too. Steps and velocities stay at rest."""

    def __init__(self, spec: Spec, usual: Usual | None, limit: Limits) -> None:
        self._spec, self._limit, action = spec, limit, spec.action
        require_roles(action, "ease_in")
        self._positions, self._moves = np.array(action.roles) == "position", np.array(action.moves)
        if not self._positions.any():
            raise SettingsError(
                "ease_in leads a robot by its positions, and this policy commands none. Leave it out, and put the "
                "robot where a demonstration began."
            )
        if usual is None or usual.starts is None or not (action.low and action.high and action.change):
            raise SettingsError(
                "This policy does not know where its demonstrations began. Leave out ease_in, or give it that with "
                "train --init POLICY --data DEMONSTRATIONS."
            )
        self._rest = normalised(action, np.array(action.at_rest, np.float32))
        self._starts = limit(np.where(self._moves, self._rest, usual.starts), None)
        self._seen, self._switches, self._hz = seen_entries(spec), switches(action), spec.control_hz or USUAL_HZ
        self._spans, spherical = np.subtract(action.high, action.low), np.zeros(spec.action_size, bool)
        for each in action.rotations:
            spherical[each.entries] = each.kind != "angle"
        # A joint that hardly moved sags and trembles as much as the others do. A turn is measured against a radian.
        usual_span = np.median(self._spans[plain]) if (plain := self._positions & ~spherical).any() else 0
        self._scale = np.where(spherical, 1, self._spans.clip(min=max(usual_span, 1e-6)))
        self._spans[spherical] = 1
        self._lag = max((each.lag for each in action.responses or () if each), default=0)
        self.patience = PATIENCE_S * self._hz + 5 * self._lag
        """The steps for which a robot that does not follow is waited for."""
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
        """What to send after `last`. None once the robot has arrived and come to rest."""
        if self._target is None:
            self._choose(last)
        gaps = self._gaps(standing(self._spec, observation, last), last)
        if gaps.max() > TOLERANCE:  # It is not pushed any further meanwhile.
            self._waited += 1
            if self._waited > self.patience:
                raise self.blocked(int(gaps.argmax()))
            return np.where(self._moves, self._rest, last)
        self._waited, action = 0, self.towards_start(last)
        self._settled = self._settled + 1 if self._steps_from(last) < 1e-3 else 0
        return None if self._settled > 1 + 3 * self._lag else action

    def towards_start(self, last: np.ndarray) -> np.ndarray:
        """The next action on the way. All entries arrive together, and a gripper that switches does so then."""
        if self._target is None:
            self._choose(last)
        action, wish = self._spec.action, self._target
        assert wish is not None
        if (steps := self._steps_from(last)) > 1:
            wish = np.where(self._switches, last, shifted(action, last, difference(action, wish, last) / steps))
        sent = self._limit.after(np.array(wish, np.float32), last)
        return np.where(self._moves, self._rest, sent).astype(np.float32)

    def remaining(self, here: np.ndarray) -> np.ndarray:
        """(size,): how far each position is from the start, as a multiple of what is near enough."""
        return self._gaps(here, self._nearest_start(here) if self._target is None else self._target) / TOLERANCE

    def blocked(self, index: int) -> ObservationError:
        return ObservationError(
            f"Entry {self._spec.action.label(index)} of the action does not follow on the way to the demonstrated "
            "start, so there is no action. Check whether the robot is blocked or braked, and its calibration."
        )

    def _choose(self, here: np.ndarray) -> None:
        action = self._spec.action
        self._target = self._nearest_start(here)
        by_range = np.maximum(self._spans, distance(action, self._target, here)) / (CROSSING_S * self._hz)
        by_change = CHANGE_SHARE * np.array(action.change)
        self._most = np.where(by_change > 0, np.minimum(by_range, by_change), by_range)
        self._most[self._moves | self._switches | (self._most <= 0)] = np.inf
        log.info("Easing the robot to the nearest demonstrated start, in %d steps.", math.ceil(self._steps_from(here)))

    def _nearest_start(self, here: np.ndarray) -> np.ndarray:
        gaps = self._gaps(np.broadcast_to(here, self._starts.shape), self._starts)
        return self._starts[np.square(gaps).sum(1).argmin()].copy()

    def _gaps(self, one: np.ndarray, other: np.ndarray) -> np.ndarray:
        """The distance in each position, as a share of its range."""
        return np.where(self._positions, distance(self._spec.action, one, other) / self._scale, 0)

    def _steps_from(self, here: np.ndarray) -> float:
        assert self._target is not None
        return float((distance(self._spec.action, self._target, here) / self._most).max())
