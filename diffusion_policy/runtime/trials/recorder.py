"""Recording trials without blocking a control loop. The loop only queues its arrays, and a thread writes them."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Protocol, Self
from weakref import WeakValueDictionary

import numpy as np

from diffusion_policy.errors import OutputError, RemoteError, SettingsError, require
from diffusion_policy.runtime.predictor import Predictor, ServerOptions
from diffusion_policy.runtime.trials.arrays import as_jpeg, is_stored_as_jpeg
from diffusion_policy.runtime.trials.entries import End, Entry, Event, Mark, Sent, Start, Step
from diffusion_policy.runtime.trials.folder import TrialFolder
from diffusion_policy.runtime.trials.marks import NOTHING_TO_MARK, require_outcome
from diffusion_policy.spec import Spec

log = logging.getLogger(__name__)

COMMIT_S = 0.25
"""The seconds between commits to disk, which is about how much recording a killed process loses."""
MOST_WAITING_BYTES = 2**27
"""Beyond this backlog steps are dropped, as the loop must not wait. It is over 2 s of two VGA cameras at 30 Hz."""

_recording: WeakValueDictionary[str, "Recorder"] = WeakValueDictionary()


class Destination(Protocol):
    """A `TrialFolder`, or a server that has one."""

    def write(self, entry: Entry) -> None: ...
    def commit(self) -> None: ...
    def close(self) -> None: ...
    def abandon(self) -> None: ...


class Recorder:
    """Writes entries in a thread. A failure to write is logged and ends the recording, but never reaches the loop."""

    def __init__(self, destination: Destination, spec: Spec) -> None:
        self._destination = destination
        self._jpeg = [name for name, feature in spec.observations.items() if is_stored_as_jpeg(feature)]
        if self._jpeg:
            require("cv2", "all")
        self._waiting: deque[tuple[Entry | None, Future[None] | None]] = deque()
        self._steps_added = self._steps_written = 0
        self._dropping = self._closing = self._unsaved = False
        self._committed_at = 0.0
        self._stopped: str | None = None
        """The reason why the recording has stopped, or None while it runs."""
        self._wake, self._finished = threading.Event(), Future[None]()
        self._thread = threading.Thread(target=self._work, name="recorder", daemon=True)
        self._thread.start()

    @classmethod
    def into(cls, folder: str | os.PathLike[str], spec: Spec, about: Mapping[str, Any]) -> Self:
        if not isinstance(folder, str | os.PathLike) or not str(folder).strip():
            raise SettingsError(f"record is {folder!r}. Give the path of a folder, such as trials/a.")
        path = Path(folder).expanduser().resolve()
        return cls.taking_over(str(path), lambda: TrialFolder(path, spec, about), spec)

    @classmethod
    def taking_over(cls, place: str, open_destination: Callable[[], Destination], spec: Spec) -> Self:
        """Make a recorder, first closing this process's earlier one for `place`: each trial may have a controller."""
        if earlier := _recording.get(place):
            earlier.close()
        _recording[place] = recorder = cls(open_destination(), spec)
        return recorder

    def add(self, entry: Entry) -> None:
        """Queue an entry and return at once. Its arrays are not copied, and must not change afterwards."""
        if self._closing and not self._stopped:
            self._stop(f"Another controller now records into {self._destination}, so this one does not.")
        if self._stopped:
            return
        if isinstance(entry, Step):
            size = sum(len(each) if isinstance(each, bytes) else each.nbytes for each in entry.observation.values())
            if (self._steps_added - self._steps_written) * size > MOST_WAITING_BYTES:
                self._drop()
                return
            self._steps_added += 1
        self._dropping &= not isinstance(entry, Start)
        self._waiting.append((entry, None))

    def mark(self, success: bool) -> None:
        """Mark the latest trial, and wait until that is stored."""
        self._wait_for(Mark(require_outcome(success)))

    def flush(self) -> None:
        """Wait until all that was added is stored."""
        self._wait_for(None)

    def raise_if_stopped(self) -> None:
        if self._stopped:
            raise OutputError(self._stopped)

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        if threading.current_thread() is not self._thread:  # Garbage collection can run in any thread.
            self._thread.join()

    def _wait_for(self, entry: Entry | None) -> None:
        done: Future[None] = Future()
        self._waiting.append((entry, done))
        self._wake.set()
        wait([done, self._finished], return_when=FIRST_COMPLETED)
        if not done.done():
            raise OutputError(self._stopped or f"The recording into {self._destination} is closed. Use mark_trial.")
        done.result()

    def _drop(self) -> None:
        if not self._dropping:
            message = "The recording cannot keep up, so steps are left out, and this trial will not be trained on."
            log.warning("%s Record onto a faster disk.", message)
            self._waiting.append((Event("gap", message), None))
        self._dropping = True

    def _stop(self, why: str) -> None:
        self._stopped = why
        log.error("%s", why)

    def _work(self) -> None:
        try:
            while not self._closing:
                self._wake.wait(COMMIT_S / 5)
                self._wake.clear()
                self._write_waiting()
            self._write_waiting()
            self._destination.close()
        except Exception as error:
            self._stop(f"The recording into {self._destination} has stopped, and the robot goes on: {error}")
            self._destination.abandon()
            self._waiting.clear()
        finally:
            self._finished.set_result(None)

    def _write_waiting(self) -> None:
        while self._waiting:
            entry, done = self._waiting.popleft()
            try:
                if entry:
                    self._destination.write(self._encoded(entry))
                self._steps_written += isinstance(entry, Step)
                self._unsaved = True
                self._commit(now=bool(done))
            except (RemoteError, SettingsError) as error:  # A mark that is refused does not end the recording.
                if not done:
                    raise
                done.set_exception(error)
            else:
                if done:
                    done.set_result(None)
        self._commit(now=False)

    def _commit(self, *, now: bool) -> None:
        if self._unsaved and (now or time.monotonic() > self._committed_at + COMMIT_S):
            self._destination.commit()
            self._unsaved, self._committed_at = False, time.monotonic()

    def _encoded(self, entry: Entry) -> Entry:
        if not isinstance(entry, Step):
            return entry
        seen = entry.observation
        frames = {name: as_jpeg(seen[name]) for name in self._jpeg if not isinstance(seen[name], bytes)}
        return replace(entry, observation=seen | frames)


def recorders_for(policy: Predictor, folder: str | os.PathLike[str] | None) -> list[Recorder]:
    """A recorder for the `folder`, if one is given, and one for the policy's server, if that records."""
    about, link = getattr(policy, "about", {}), getattr(policy, "link_for_trials", None)
    own = [] if folder is None else [Recorder.into(folder, policy.spec, about)]
    if link and ServerOptions.of(about).records:
        return [*own, Recorder.taking_over(getattr(policy, "url", ""), link, policy.spec)]
    return own


class TrialLog:
    """Turns what one robot's controller or server sees into entries for the `recorders`, of which there may be none.

    A trial begins with the first thing that happens after `end`.
    """

    def __init__(self, recorders: Sequence[Recorder], start: Start) -> None:
        self._recorders, self._start = recorders, start
        self._began_at: float | None = None
        self._plan: np.ndarray | None = None
        self._last_event: Event | None = None
        self._has_steps = False
        """Whether the latest trial has any steps."""

    def plan(self, actions: np.ndarray) -> None:
        """Note the plan (steps, action size) that takes over in the coming step."""
        self._plan = actions

    def step(self, observation: dict[str, Any], action: np.ndarray, *, holding: bool, easing: bool) -> None:
        """Record one step. The arrays are not copied, and must not change afterwards."""
        self._add(Step(self._time_s(), observation, action, self._plan, holding, easing))
        self._plan, self._last_event, self._has_steps = None, self._last_event if holding else None, True

    def sent(self, commands: np.ndarray) -> None:
        self._add(Sent(self._time_s(), commands))

    def event(self, kind: Literal["alarm", "hold", "pause", "error"], message: str, cause: str | None = None) -> None:
        """Record an event. A hold or an error that lasts for several steps is recorded once."""
        if kind == "alarm" or not self._last_event or self._last_event.kind != kind:
            self._time_s()
            self._add(event := Event(kind, message, cause))
            self._last_event = self._last_event if kind == "alarm" else event

    def end(self) -> None:
        if self._began_at is not None:
            self._add(End())
        self._began_at = self._plan = self._last_event = None

    def mark(self, success: bool) -> None:
        if not self._recorders:
            raise SettingsError("This controller records no trials, so none can be marked. Give it record=FOLDER.")
        if not self._has_steps:
            raise SettingsError(NOTHING_TO_MARK)
        for recorder in self._recorders:
            recorder.mark(success)

    def close(self) -> None:
        for recorder in self._recorders:
            recorder.close()

    def _time_s(self) -> float:
        if self._began_at is None:
            self._began_at, self._has_steps = time.monotonic(), False
            self._add(self._start)
        return time.monotonic() - self._began_at

    def _add(self, entry: Entry) -> None:
        for recorder in self._recorders:
            recorder.add(entry)
