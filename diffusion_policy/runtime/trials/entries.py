"""What a recorder is told, in the order in which it happens."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True)
class Start:
    """A new trial begins, and the one before it ends."""

    speed: float
    control_hz: float | None
    """The rate of the robot's loop."""
    action_horizon: int
    every_step: bool = True
    """False if only some steps are seen, as when a server's client plays whole chunks by itself."""


@dataclass(frozen=True)
class Step:
    """One step of the policy, which is one step of the demonstrations however slowly it is carried out."""

    time_s: float
    observation: dict[str, Any]
    """Checked arrays. On its way to the disk, a large frame becomes the bytes of a JPEG."""
    action: np.ndarray
    """(action size,): after the guards, and at the demonstrated speed."""
    plan: np.ndarray | None = None
    """(steps, action size): the plan that takes over at this step, if one does."""
    holding: bool = False
    easing: bool = False


@dataclass(frozen=True)
class Sent:
    """The commands (count, action size) that the robot was given in the latest step, from `time_s` on."""

    time_s: float
    actions: np.ndarray


@dataclass(frozen=True)
class Event:
    """Something that happened in the coming step. A `gap` is a stretch of steps that could not be recorded."""

    kind: Literal["alarm", "hold", "pause", "error", "gap"]
    message: str
    cause: str | None = None
    """An alarm's cause."""


@dataclass(frozen=True)
class End:
    """The trial is over."""


@dataclass(frozen=True)
class Mark:
    """The outcome of the latest trial."""

    success: bool


Entry = Start | Step | Sent | Event | End | Mark
