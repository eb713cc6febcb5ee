"""The controller runs a policy in a robot's loop: it keeps the history, asks for plans and guards each action."""

import logging
import os
import time
import weakref
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.errors import (
    AlarmError,
    LatePlanError,
    NonFiniteError,
    ObservationError,
    SettingsError,
    require_range,
)
from diffusion_policy.runtime.alarm.detector import Alarm, AlarmMonitor, OutOfDistributionDetector
from diffusion_policy.runtime.alarm.freshness import Freshness
from diffusion_policy.runtime.chunks import Feedback, PathTracker, Splicing, replan_interval
from diffusion_policy.runtime.guards import Limits, RangeCheck, as_action, check_units
from diffusion_policy.runtime.holding import HoldAction, Holder, standing
from diffusion_policy.runtime.observations import Arrays, conform
from diffusion_policy.runtime.pace import Easing, Interpolation, Pace, checked_horizon
from diffusion_policy.runtime.predictor import Predictor, ServerOptions, agent_seed, plan_seed, whole_seeds
from diffusion_policy.runtime.rotations import normalised
from diffusion_policy.runtime.trials.entries import Start
from diffusion_policy.runtime.trials.recorder import TrialLog, recorders_for

log = logging.getLogger(__name__)

ALARM_STEPS = 8
"""The alarm checks the observation once in this many steps."""
DELAYS_KEPT = 4
"""A plan is expected to take as long as the slowest of this many plans before it."""
PAUSE_S = 1.0
"""A plan is dropped if `act` is called this many seconds late, or `max_age_s` late if that is longer."""


class Controller:
    """Turns one observation into one action. Given an episode's seed, it draws the same noise as evaluation.

    Args:
        speed: Move at this fraction of the demonstrated speed. The policy, the guards and the alarm count the steps of
            the demonstrations, and each of those then takes several calls of `act`.
        control_hz: The rate at which `act` is called, if it is not that of the demonstrations.
        action_horizon: Plan again after this many steps, which is LeRobot's `n_action_steps`.
        ease_in: Begin each episode by leading the robot slowly to the nearest demonstrated start.
        record: A folder in which each episode is recorded as a trial. `mark` says whether it succeeded.
        background: Plan in another thread while the old chunk goes on. Only an episode's first plan is waited for.
        skip_stale: Drop the actions whose time passed while they were being planned.
        blend: Close the gap between the old chunk and the new one over this many steps.
        candidates: Draw this many chunks, and keep the one nearest to what is left of the old one.
        limits: By default, actions are clipped to near the demonstrated range and change per step, if the spec has
            them. (low, high) replaces the range, True raises if the spec has no range, and False lifts both bounds.
        max_step: The most that an action may differ from the one before, for all entries or for each, in place of
            the recorded change. For a rotation it is in radians.
        check_observations: Refuse an observation far outside all that was recorded, and hold still while a camera is
            frozen or the observations are stale.
        max_age_s: An observation is stale if the `age_s` passed to `act` exceeds this. The plan is dropped after a
            pause between calls that is longer than both this and one second.
        on_alarm: When what the policy sees or plans is unlike its demonstrations: "log" it, "hold" still until the
            next `reset`, "raise" an `AlarmError`, or None for no alarm.
        on_late: When a plan fails, is far outside the guards or runs out: "raise", or "hold" until a plan arrives.
        hold_action: The action that holds the robot still: a number or "last", for all entries or for each. By default
            it follows the robot's profile: positions and grippers repeat, and steps and velocities are at rest.
        agent: The robot's number in a team. Each agent draws different noise.
    """

    def __init__(
        self,
        policy: Predictor,
        seed: int | None = None,
        *,
        speed: float = 1.0,
        control_hz: float | None = None,
        action_horizon: int | None = None,
        ease_in: bool | None = None,
        record: str | os.PathLike[str] | None = None,
        background: bool = False,
        skip_stale: bool = True,
        blend: int = 0,
        candidates: int = 1,
        limits: tuple[ArrayLike, ArrayLike] | bool | None = None,
        max_step: ArrayLike | None = None,
        check_observations: bool = True,
        max_age_s: float = 0.5,
        on_alarm: Literal["log", "hold", "raise"] | None = "log",
        on_late: Literal["raise", "hold"] = "raise",
        hold_action: HoldAction | None = None,
        agent: int = 0,
    ) -> None:
        if on_late not in ("raise", "hold"):
            raise SettingsError(f"on_late is {on_late!r}. Use 'raise' or 'hold'.")
        if on_alarm not in ("log", "hold", "raise", None):
            raise SettingsError(f"on_alarm is {on_alarm!r}. Use 'log', 'hold', 'raise' or None.")
        require_range("max_age_s", max_age_s, 0)
        spec, about = policy.spec, getattr(policy, "about", {})
        served = ServerOptions.of(about)
        self.policy, self._seed, self._agent = policy, seed, agent
        self._splicing = Splicing(skip_stale=skip_stale, blend=blend, candidates=candidates)
        self._limit = Limits(spec, limits, max_step)
        detector = OutOfDistributionDetector.of(spec, about)
        statistics = detector.statistics if detector else None
        self._pace = Pace.of(spec, speed, control_hz, served)
        self._interpolation = Interpolation(spec.action, self._pace)
        ease_in = served.ease_in if ease_in is None else ease_in
        self._easing = Easing(spec, statistics, self._limit) if ease_in else None
        self._range_check = RangeCheck(spec, statistics) if check_observations else None
        self._feedback = Feedback.of(about)
        self._detector, self._max_age_s = detector if on_alarm else None, max_age_s
        if on_alarm in ("hold", "raise") and not self._detector:
            raise SettingsError("This policy has no alarm. Leave out on_alarm, or give it one with train --init.")
        self._on_alarm, self._holds_when_late = on_alarm, on_late == "hold"
        self._holder = Holder(spec, self._limit, hold_action, required="hold" in (on_late, on_alarm))
        self._freshness = Freshness(spec, statistics) if check_observations else None
        horizon = checked_horizon(spec, served.action_horizon if action_horizon is None else action_horizon)
        self._interval = min(replan_interval(spec), horizon) if background else horizon
        self._planner = ThreadPoolExecutor(1, thread_name_prefix="planner") if background else None
        self._history: deque[Arrays] = deque(maxlen=spec.obs_horizon)
        self._pending: Future[tuple[np.ndarray, np.ndarray]] | None = None
        self._closed = False
        start = Start(self._pace.speed, self._pace.control_hz, horizon)
        self._trial = TrialLog(recorders_for(policy, record), start)
        self._close_trials = weakref.finalize(self, self._trial.close)
        self.reset(seed)

    def reset(self, seed: int | None = None, *, last_action: ArrayLike | None = None) -> None:
        """Start an episode: forget the history and the chunk, and restart the noise, from `seed` if one is given.

        `last_action` is the action that keeps the robot where it stands. With it, the robot can hold before its first
        action. Without it, the first step is guarded from where the observed state says that the robot is.
        """
        spec = self.policy.spec
        self._last = (
            None if last_action is None else normalised(spec.action, as_action("last_action", last_action, spec))
        )
        if seed is not None:
            whole_seeds(seed, 1)
            self._seed = seed
        if self._pending and not self._pending.cancel():
            wait([self._pending])  # Waiting later would age the next episode's first observation.
        self._drop_plan()
        self._trial.end()
        self._interpolation.restart()
        self._sent = self._last
        """The latest command. `_last` is the latest step's action, which the commands may not have reached yet."""
        self.easing = self._easing is not None
        """Whether the robot is still on its way to the demonstrated start."""
        if self._easing:
            self._easing.reset()
        self._memory = np.zeros((1, spec.memory_size), np.float32)
        self._plans, self._warned = 0, False
        self._returned_at: float | None = None
        self._start_from_state = self._last is None
        """Whether the next action's change is measured from the observed state, as the robot may not be at `_last`."""
        self._steps, self._delays = 0, deque[int](maxlen=DELAYS_KEPT)
        self._monitor = AlarmMonitor(self._detector) if self._detector else None
        if self._freshness:
            self._freshness.reset()
        self._holder.active = False
        self.delay = 0
        """How many steps the chunk being executed took to arrive."""

    @property
    def holding(self) -> bool:
        """Whether the last action only held position."""
        return self._holder.active

    @property
    def alarms(self) -> tuple[Alarm, ...]:
        """This episode's alarms, oldest first. A cause is reported only at the step where it first shows."""
        return tuple(self._monitor.alarms) if self._monitor else ()

    def act(self, observation: Mapping[str, ArrayLike], *, age_s: float = 0.0) -> np.ndarray:
        """The next action, (action size,). Call it at every control step. `age_s` is the oldest reading's age."""
        if self._closed:
            raise SettingsError("This controller is closed. Make a new one.")
        self._notice_pause()
        try:
            seen = self._checked(observation)
            if not (age_s <= self._max_age_s or self.holding):  # Stale data cannot wait for the step's end.
                self._cut_step_short()
            if self._interpolation.due:
                # Copied, because camera drivers write each frame into the same buffer.
                self._step({name: array.copy() for name, array in seen.items()}, age_s)
        except Exception as error:
            self._trial.event("error", str(error))
            raise
        self._sent = self._interpolation.next_command()
        if not (self._pace.as_demonstrated or self.holding or self.easing):
            self._sent = self._limit.scaled(self._sent)
        self._trial.sent(self._sent[None])
        self._returned_at = time.monotonic()
        return self._sent.copy()

    def mark(self, success: bool) -> None:
        """Record whether the running trial, or else the one that ended last, succeeded. Blocks until that is saved."""
        self._trial.mark(success)

    def close(self) -> None:
        """End the planning thread and any recording. This also happens when the controller is dropped."""
        self._closed = True
        self._close_trials()
        if self._planner:
            self._planner.shutdown(wait=False, cancel_futures=True)

    def _checked(self, observation: Mapping[str, ArrayLike]) -> Arrays:
        spec = self.policy.spec
        try:
            step = conform(spec, observation, history=False)
            if self._range_check:
                self._range_check.check(step, "pass check_observations=False")
                check_units(spec, step, "pass check_observations=False")
        except ObservationError:
            if self._planner:  # The robot gets no action while time goes on, so what was planned no longer holds.
                self._drop_plan()
            raise
        return step

    def _step(self, step: Arrays, age_s: float) -> None:
        """Take one step of the policy: choose the action that the next commands head for."""
        try:
            if fault := self._fault(step, age_s):
                action = self._hold_for_fault(fault)
            else:
                action = self._eased_action(step) if self.easing else self._planned_action(step)
        finally:  # Time passes even if this step gives no action.
            self._plan_age += 1
            self._steps += not self.easing
        self._last = action
        self._trial.step(step, action, holding=self.holding, easing=self.easing)

    def _cut_step_short(self) -> None:
        """End the current step early. The robot's positions have reached only the latest command."""
        self._interpolation.restart()
        if self._last is not None and self._sent is not None:
            self._last = np.where(self.policy.spec.action.moves, self._last, self._sent)

    def _drop_plan(self) -> None:
        """Forget the plan, any request for the next one, and the observations that they were made from."""
        if self._pending:
            self._pending.cancel()
        self._history.clear()
        self._holder.forget()
        self._actions = np.empty((1, 0, self.policy.spec.action_size), np.float32)
        self._tracker: PathTracker | None = None
        self._unexecuted = self._actions
        """The rest of the prediction, if it was asked for only so that the alarm can compare it with the next."""
        # Since the latest request: the steps that have passed, and those of them in which the robot moved on.
        self._pending, self._plan_age, self._moved = None, self._interval, 0

    def _notice_pause(self) -> None:
        """Drop the plan after a pause in the calls, during which the scene or the robot may have moved."""
        spec, late_s = self.policy.spec, max(PAUSE_S, self._max_age_s)
        if self._returned_at is None or self._last is None:
            return
        if (pause_s := time.monotonic() - self._returned_at) > late_s + 1 / (self._pace.control_hz or np.inf):
            message = f"There was no action for {pause_s:.1f} s, so the plan is dropped."
            self._warn(f"{message} Raise max_age_s to keep it.")
            self._trial.event("pause", message)
            self._drop_plan()
            self._cut_step_short()
            self._last = np.where(spec.action.moves, np.array(spec.action.at_rest, np.float32), self._last)
            self._returned_at, self._start_from_state = None, True

    def _fault(self, step: Arrays, age_s: float) -> str | None:
        """The reason why the robot must not move now, or None."""
        fault = self._freshness.fault(step, self._last) if self._freshness else None
        if not age_s <= self._max_age_s:
            return (
                f"The observation is {age_s:.3g} s old, over max_age_s. Check the cameras and the robot's connection."
            )
        if self._monitor and self._steps % ALARM_STEPS == 0 and not self.easing:
            self._report(self._monitor.look(step, self._steps))
        if self._on_alarm == "raise" and self.alarms:
            raise AlarmError(f"{self.alarms[0]} There is no action until reset().")
        return fault or (str(self.alarms[0]) if self._on_alarm == "hold" and self.alarms else None)

    def _report(self, alarms: list[Alarm]) -> None:
        for alarm in alarms:
            self._trial.event("alarm", alarm.message, alarm.cause)
            if self._on_alarm == "log":
                log.warning("Alarm at step %d: %s", alarm.step, alarm)

    def _hold_for_fault(self, fault: str) -> np.ndarray:
        """Drop the plan and return the action that holds the robot still. Planning restarts once the fault is over."""
        held = self._holder.action(self._last)
        self._drop_plan()
        if held is None:
            raise ObservationError(f"{fault} There is no action. {self._holder.remedy}")
        self._warn(f"The robot holds still. {fault}")
        return self._hold_with(held, fault)

    def _hold_with(self, held: np.ndarray, why: str) -> np.ndarray:
        self._trial.event("hold", why)
        self._interpolation.hold(held, self._holder.begin(held, self._last))
        return held

    def _eased_action(self, step: Arrays) -> np.ndarray:
        """The next action towards the demonstrated start pose or, on arrival, the policy's first action."""
        assert self._easing
        if self._last is None:
            self._last = self._easing.standing(step)
        start = standing(self.policy.spec, step, self._last) if self._start_from_state else self._last
        if (action := self._easing.next_action(step, start)) is not None:
            return self._move(action, start)
        self.easing = False
        return self._planned_action(step)

    def _move(self, action: np.ndarray, start: np.ndarray) -> np.ndarray:
        self._interpolation.head_for(action, start)
        self._holder.active = self._start_from_state = False
        return action

    def _planned_action(self, step: Arrays) -> np.ndarray:
        """The plan's next action, guarded. A new plan is requested when one is due."""
        first = not self._history
        self._history.extend([step] * (self.policy.spec.obs_horizon if first else 1))
        self._holder.observe(step)
        self._receive()
        if self._pending is None and (self._plan_age >= self._interval or not self._actions.shape[1]):
            self._request(waited_for=first or self._last is None)
            self._receive()
        if self._actions.shape[1]:
            action = self._next_action()
            start = self._step_origin(action)
            return self._move(self._limit(action, start), start)
        if not self._holds_when_late or (held := self._holder.action(self._last)) is None:
            raise LatePlanError(
                "The actions ran out before the next plan arrived. Lower the control rate, plan on a faster machine "
                "or with a longer --pred-horizon, or use on_late='hold'."
            )
        return self._hold_with(held, "The next plan is late, or has failed.")

    def _next_action(self) -> np.ndarray:
        """Take the next planned action, before the guards, and correct it by the latest observation."""
        action, self._actions = self._actions[0, 0], self._actions[:, 1:]
        self._moved += 1
        if self._tracker:
            return action + self._tracker.next_correction(_batch_of_one(self._history[-1]))[0]
        return action

    def _step_origin(self, action: np.ndarray) -> np.ndarray:
        """The action from which the change to `action` is measured: the last one, or else the robot's observed pose."""
        known = self._limit(action, None) if self._last is None else self._last
        return standing(self.policy.spec, self._history[-1], known) if self._start_from_state else known

    def _request(self, *, waited_for: bool) -> None:
        history = {name: np.stack([past[name] for past in self._history])[None] for name in self._history[0]}
        seeds = None if self._seed is None else [agent_seed(plan_seed(self._seed, self._plans), self._agent)]
        old = self._actions
        if self._planner and self._last is not None:  # The next plan continues from what will really be sent.
            old = self._limit.along(old + self._tracker.correction if self._tracker else old, self._last[None])
        known = (history, seeds, old, self._memory)
        delay = max(self._delays, default=None)
        job = partial(
            self._splicing.plan, self.policy, *known, delayed=bool(self._planner), delay=delay, full=bool(self._monitor)
        )
        self._plan_age = self._moved = 0
        self._planned_from = _batch_of_one(self._history[-1])
        if self._planner:
            self._pending = self._planner.submit(job)
            wait([self._pending], None if waited_for else 0)
            return
        future: Future[tuple[np.ndarray, np.ndarray]] = Future()
        try:
            future.set_result(job())
        except Exception as error:
            future.set_exception(error)
        self._pending = future

    def _receive(self) -> None:
        """Check a plan that has arrived, and join it to the chunk being executed."""
        if self._pending is None or not self._pending.done():
            return
        future, self._pending = self._pending, None
        try:
            chunk, memory = future.result()
            if not np.isfinite(chunk).all():
                raise NonFiniteError("The policy produced NaN or infinity, so no action is returned. Check the policy.")
            self._limit.check(chunk, self._step_origin(chunk[0, 0])[None])
        except Exception as error:
            self._plan_age = self._interval  # Ask again at once.
            if not self._holds_when_late or self._holder.action(self._last) is None:
                raise
            self._warn(f"A plan failed, so the old one runs out and the robot then holds. {error}")
            return
        if self._splicing.skip_stale and self._plan_age >= chunk.shape[1]:
            self._warn(
                f"A plan took {self._plan_age} steps and covers {chunk.shape[1]}, so it is dropped. Plan faster."
            )
            return
        if self._plan_age:
            self._delays.append(self._plan_age)
        if self._monitor:
            old = np.concatenate([self._actions, self._unexecuted], 1)
            self._report(self._monitor.compare(old[0], chunk[0, self._moved :], self._steps, self._history[-1]))
            if not self._splicing.overlaps(delayed=bool(self._planner)):
                chunk, self._unexecuted = np.split(chunk, [self.policy.spec.action_horizon], 1)
        expected = None if self._last is None else self._last[None]
        expected = self._actions[:, 0] if self._actions.size else expected
        self._actions = self._splicing.join(self.policy.spec.action, chunk, expected, self._moved)
        self._trial.plan(np.concatenate([self._actions, self._unexecuted], 1)[0])
        if self._feedback:
            origin = self._planned_from if self._splicing.skip_stale else None
            self._tracker = PathTracker(self._feedback, chunk, origin, self._moved)
        self._memory, self.delay, self._warned, self._plans = memory, self._plan_age, False, self._plans + 1

    def _warn(self, message: str) -> None:
        """Log a warning, unless one has been logged since a plan was last accepted."""
        if not self._warned:
            log.warning("%s", message)
        self._warned = True


def _batch_of_one(step: Arrays) -> Arrays:
    return {name: array[None] for name, array in step.items()}
