"""One robot's trials, as its controller or its server sees them."""

import os
import time
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from diffusion_policy.errors import SettingsError
from diffusion_policy.runtime.predictor import Predictor
from diffusion_policy.runtime.served import Served
from diffusion_policy.runtime.trials.entries import End, Entry, Event, Sent, Start, Step
from diffusion_policy.runtime.trials.marks import NOTHING_TO_MARK
from diffusion_policy.runtime.trials.recorder import Recorder


def recorders_for(policy: Predictor, folder: str | os.PathLike[str] | None) -> list[Recorder]:
    """One for the `folder` if there is one, and one for the policy's server if that records."""
    about, link = getattr(policy, "about", {}), getattr(policy, "link_for_trials", None)
    own = [] if folder is None else [Recorder.into(folder, policy.spec, about)]
    if link and Served.of(about).records:
        return [*own, Recorder.taking_over(getattr(policy, "url", ""), link, policy.spec)]
    return own


class TrialLog:
    """A trial begins with the first thing that happens after `end`. Without `recorders`, nothing is kept."""

    def __init__(self, recorders: Sequence[Recorder], start: Start) -> None:
        self._recorders, self._start = recorders, start
        self._began_at: float | None = None
        self._plan: np.ndarray | None = None
        self._last_event: Event | None = None
        self._has_steps = False
        """Whether the latest trial has any."""

    def plan(self, actions: np.ndarray) -> None:
        """The plan (steps, action size) that takes over in the coming step."""
        self._plan = actions

    def step(self, observation: dict[str, Any], action: np.ndarray, *, holding: bool, easing: bool) -> None:
        """The arrays are not copied, and must not change afterwards."""
        self._add(Step(self._time_s(), observation, action, self._plan, holding, easing))
        self._plan, self._last_event, self._has_steps = None, self._last_event if holding else None, True

    def sent(self, commands: np.ndarray) -> None:
        self._add(Sent(self._time_s(), commands))

    def event(self, kind: Literal["alarm", "hold", "pause", "error"], message: str, cause: str | None = None) -> None:
        """A hold or an error that goes on is listed once."""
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
