"""Changing the speed, easing in and recording trials, which a server does for a client without a `Controller`.

To *ease in* is to move the robot slowly to a demonstrated start pose. A *trial* is one recorded episode.
"""

import logging
import math
import os
import time
from typing import Any

import numpy as np

from diffusion_policy.errors import MessageError, OutputError
from diffusion_policy.runtime import wire
from diffusion_policy.runtime.alarm.detector import OutOfDistributionDetector
from diffusion_policy.runtime.controller import PAUSE_S
from diffusion_policy.runtime.guards import Limits, RangeCheck
from diffusion_policy.runtime.holding import last_target, seen_entries
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.pace import Easing, Pace, checked_horizon
from diffusion_policy.runtime.policy import Policy, about
from diffusion_policy.runtime.predictor import ServerOptions
from diffusion_policy.runtime.rotations import difference
from diffusion_policy.runtime.trials.entries import End, Mark, Start, read_entry
from diffusion_policy.runtime.trials.recorder import Recorder, TrialLog
from diffusion_policy.spec import DEFAULT_HZ

log = logging.getLogger(__name__)

EPISODE_GAP_S = 3 * PAUSE_S
"""A new trial begins if a client sends no request for this many seconds after its last chunk has run out."""
MIN_PROGRESS = 0.02
"""While easing in, getting nearer to the start pose by this fraction of the tolerance counts as progress."""
SETTLING_REQUESTS = 2


class Service:
    """The safety guards, speed and trial recorder that a server's clients share. The options are a `Controller`'s."""

    def __init__(
        self,
        policy: Policy,
        *,
        speed: float = 1.0,
        control_hz: float | None = None,
        action_horizon: int | None = None,
        ease_in: bool = False,
        record: str | os.PathLike[str] | None = None,
    ) -> None:
        self.spec = spec = policy.spec
        self.detector, self.limit = OutOfDistributionDetector.of(spec, about(policy)), Limits(spec)
        self._statistics = self.detector.statistics if self.detector else None
        self.range_check = RangeCheck(spec, self._statistics)
        self.pace, self.horizon = Pace.of(spec, speed, control_hz), checked_horizon(spec, action_horizon)
        self.served = ServerOptions(self.pace.speed, control_hz, action_horizon, ease_in, record is not None)
        self.new_easing()  # Raises now if this policy cannot be eased in, and not when a client connects.
        self.recorder = None if record is None else Recorder.into(record, spec, about(policy))
        self.recording: Client | None = None
        """The client whose trial is being recorded. Only one trial is recorded at a time."""
        self.last_recorded: Client | None = None
        """The client whose trial was recorded last, and who may still mark it."""

    def new_easing(self) -> Easing | None:
        return Easing(self.spec, self._statistics, self.limit) if self.served.ease_in else None

    def close(self) -> None:
        if self.recorder:
            self.recorder.close()


class Client:
    """One connection. The protocol has no reset, so a trial begins with the connection and after each silence.

    The robot is eased in only once, since a silence may also be a stall in the middle of a task.
    """

    def __init__(self, service: Service) -> None:
        self.service, self._easing = service, service.new_easing()
        # The server sees one observation for each chunk, and a dataset needs one for each step.
        every_step = service.horizon == 1 and math.isclose(service.pace.calls(1) * service.pace.advance, 1)
        self._start = Start(service.pace.speed, service.pace.control_hz, service.horizon, every_step)
        self._trial: TrialLog | None = None
        self._still_easing = self._easing is not None
        self.end_episode()
        self._episode_deadline = -math.inf
        """The monotonic time at which the episode counts as over, unless another request has come."""

    def begin_request(self) -> None:
        if time.monotonic() > self._episode_deadline:
            self.end_episode()
        self._episode_deadline = max(self._episode_deadline, time.monotonic() + EPISODE_GAP_S)

    def end_episode(self) -> None:
        if self.service.recording is self and self.service.recorder:
            self.service.recorder.add(End())
            self.service.recording = None
        self._trial, self._alarms = None, set[str]()
        self._motion: tuple[np.ndarray, np.ndarray] | None = None
        """The last command of the latest interpolated chunk and its change per step, each (batch, action size)."""
        self._nearest, self._stalled = math.inf, 0
        if self._easing:
            self._easing.reset()

    def easing_chunk(self, history: Arrays, steps: int) -> tuple[np.ndarray, np.ndarray] | None:
        """A chunk (1, steps, size) towards the demonstrated start, and the current pose (1, size). None on arrival."""
        if not (self._easing and self._still_easing):
            return None
        latest = {name: each[0, -1] for name, each in history.items()}
        if len(next(iter(history.values()))) > 1:
            raise MessageError(f"This server eases one robot a connection to its start. Leave out {wire.BATCH}.")
        here = self._easing.standing(latest)
        remaining = self._easing.remaining(here)
        if remaining.max() < self._nearest - MIN_PROGRESS:
            self._nearest, self._stalled = remaining.max(), 0
        else:
            self._stalled += 1
        if remaining.max() < MIN_PROGRESS or (remaining.max() <= 1 and self._stalled >= SETTLING_REQUESTS):
            self._still_easing = False
            return None
        if self._stalled > SETTLING_REQUESTS + self._easing.patience / steps:
            raise self._easing.blocked(int(remaining.argmax()))
        path = [here]  # Start from the observed pose: the client may not have played all of the last chunk.
        for _ in range(steps):
            path.append(self._easing.towards_start(path[-1]))
        return np.stack(path[1:])[None], here[None]

    def last_target(self, history: Arrays, wanted: np.ndarray) -> np.ndarray:
        """The command that the robot was probably sent last, (batch, size), inferred from its state.

        An interpolated chunk starts from that command. Ignoring the robot's lag would make it start with a step back.
        """
        spec = self.service.spec
        if self._motion is None or self._motion[0].shape != wanted.shape:
            return last_target(spec, history, wanted)
        end, speed = self._motion
        return last_target(spec, history, np.where(seen_entries(spec), end, wanted), speed)

    def commands(self, chunks: np.ndarray, start: np.ndarray) -> np.ndarray:
        """The commands for the client to send, (batch, calls, size), for guarded `chunks` that follow `start`."""
        pace, action = self.service.pace, self.service.spec.action
        self._episode_deadline = time.monotonic() + self._seconds(chunks.shape[1]) + EPISODE_GAP_S
        if pace.as_demonstrated:
            return chunks
        commands = self.service.limit.scaled(pace.along(action, chunks, start))
        last_step = difference(action, chunks[:, -1], chunks[:, -2] if chunks.shape[1] > 1 else start)
        self._motion = commands[:, -1], pace.speed * last_step
        return commands

    def record(
        self, history: Arrays, plan: np.ndarray | None, action: np.ndarray, commands: np.ndarray, alarms: dict[str, str]
    ) -> None:
        """Record one robot's request. `plan` is None while it is eased in, and `alarms` maps messages to causes."""
        if not (trial := self._own_trial()):
            return
        for message, cause in alarms.items():
            if cause not in self._alarms:
                trial.event("alarm", message, cause)
        self._alarms |= set(alarms.values())
        if plan is not None:
            trial.plan(plan)
        trial.step(
            {name: np.array(each[0, -1]) for name, each in history.items()}, action, holding=False, easing=plan is None
        )
        trial.sent(commands)

    def record_refusal(self, message: str) -> None:
        if self._trial and self.service.recording is self:
            self._trial.event("error", message)

    def store(self, packed: Any) -> None:
        """Record the entries that a controller has sent."""
        service = self.service
        if not service.recorder or not isinstance(packed, list):
            raise MessageError(f"{wire.TRIAL} is a list of entries, for a server that was started with --record.")
        for entry in [read_entry(service.spec, each) for each in packed]:
            if isinstance(entry, End):
                self.end_episode()
                service.recorder.flush()  # A mark from elsewhere finds the trial as soon as the client has closed it.
                continue
            if isinstance(entry, Start):
                self._take_recorder()
            if service.recording is not self and not (isinstance(entry, Mark) and service.last_recorded is self):
                raise OutputError("The server is recording another client's trial. Run one robot at a time.")
            if isinstance(entry, Mark):
                service.recorder.mark(entry.success)
            else:
                service.recorder.add(entry)
        service.recorder.raise_if_stopped()
        self._episode_deadline = time.monotonic() + EPISODE_GAP_S

    def _own_trial(self) -> TrialLog | None:
        service = self.service
        if service.recorder and self._trial is None:
            if not (free := self._take_recorder()):
                log.warning("Another client's trial is being recorded, so this one's is not. Run one robot at a time.")
            self._trial = TrialLog([service.recorder] if free else [], self._start)
        return self._trial if service.recording is self else None

    def _take_recorder(self) -> bool:
        other = self.service.recording
        if other is None or other is self or time.monotonic() > other._episode_deadline:
            self.service.recording = self.service.last_recorded = self
        return self.service.recording is self

    def _seconds(self, steps: int) -> float:
        return steps / (self.service.pace.speed * (self.service.spec.control_hz or DEFAULT_HZ))
