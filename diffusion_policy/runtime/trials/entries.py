"""The log entries that make up a recorded trial, and the messages in which a controller sends them to a server.

The names of the entries' classes and fields go over the wire, so they must not change.
"""

import io
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np

from diffusion_policy.errors import MessageError, RemoteError
from diffusion_policy.runtime import wire
from diffusion_policy.runtime.instructions import fault_of
from diffusion_policy.runtime.trials.arrays import is_stored_as_jpeg
from diffusion_policy.spec import Feature, Spec

MOST_BATCH_BYTES = 2**20
"""The size of a batch of entries, well within a server's limit. Without batches, a round trip may outlast a step."""
MOST_TEXT = 2000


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
    """The observation from `conform`. The recorder replaces each large frame by JPEG bytes."""
    action: np.ndarray
    """(action size,): the action after the guards, at the demonstrated speed."""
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
    """An event, which belongs to the next recorded step. A `gap` is a run of steps that could not be recorded."""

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


class Connection(Protocol):
    url: str
    spec: Spec

    def exchange(self, request: dict[str, Any]) -> dict[str, Any]: ...
    def close(self) -> None: ...


class ServerLink:
    """Sends a recorder's entries to a server, over a connection of its own so that no plan waits behind a frame."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._batch, self._bytes = connection, list[bytes](), 0

    def __str__(self) -> str:
        return f"the folder of {self._connection.url}"

    def write(self, entry: Entry) -> None:
        fields = dict(vars(entry))
        if isinstance(entry, Step):
            texts = self._connection.spec.of_kind("text")
            fields["observation"] = entry.observation | {name: entry.observation[name].item() for name in texts}
        packed = wire.pack({"entry": type(entry).__name__, **fields})
        if self._bytes + len(packed) > MOST_BATCH_BYTES:
            self.commit()
        self._batch.append(packed)
        self._bytes += len(packed)

    def commit(self) -> None:
        batch, self._batch, self._bytes = self._batch, [], 0
        if batch and not self._connection.exchange({wire.TRIAL: batch}).get("recorded"):
            raise RemoteError("The server does not record. Start it with --record.")

    def close(self) -> None:
        self.write(End())
        self.commit()
        self.abandon()

    def abandon(self) -> None:
        self._connection.close()


def read_entry(spec: Spec, packed: object) -> Entry:
    """The entry that a client sent, checked against the spec."""
    if not isinstance(packed, bytes):
        raise MessageError(f"{wire.TRIAL} is a list of packed entries. Record through a controller.")
    plain, size = wire.unpack(packed), spec.action_size
    try:
        match plain["entry"]:
            case "Start":
                rate = plain["control_hz"] and _number(plain["control_hz"])
                return Start(_number(plain["speed"]), rate, int(_number(plain["action_horizon"])))
            case "Step":
                seen = {
                    name: _observed(name, each, plain["observation"][name]) for name, each in spec.observations.items()
                }
                plan = None if plain["plan"] is None else _array("plan", plain["plan"], (None, size))
                flags = bool(plain["holding"]), bool(plain["easing"])
                return Step(_number(plain["time_s"]), seen, _array("action", plain["action"], (size,)), plan, *flags)
            case "Sent":
                return Sent(_number(plain["time_s"]), _array("actions", plain["actions"], (None, size)))
            case "Event" if plain["kind"] in ("alarm", "hold", "pause", "error", "gap"):
                cause = str(plain["cause"])[:MOST_TEXT] if plain["cause"] else None
                return Event(plain["kind"], str(plain["message"])[:MOST_TEXT], cause)
            case "End":
                return End()
            case "Mark" if isinstance(plain["success"], bool):
                return Mark(plain["success"])
        raise ValueError("it is of no known kind")
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise MessageError(f"An entry of a trial cannot be read ({error}). Use one release on both sides.") from error


def _observed(name: str, feature: Feature, value: Any) -> np.ndarray | bytes:
    if feature.kind == "text":
        if not isinstance(value, str) or fault_of(value):
            raise ValueError(f"{name!r} is no instruction")
        return np.array(value)
    if not is_stored_as_jpeg(feature):
        return _array(name, value, feature.shape)
    from PIL import Image  # A client has no use for it.

    with Image.open(io.BytesIO(value), formats=("JPEG",)) as picture:
        if (picture.height, picture.width, len(picture.getbands())) != feature.shape:
            raise ValueError(f"{name!r} is not of shape {feature.shape}")
    return value


def _array(name: str, value: Any, shape: tuple[int | None, ...]) -> np.ndarray:
    """Decode a finite array of `shape`, in which None stands for any size."""
    array = wire.as_numbers(name, value)
    fits = isinstance(array, np.ndarray) and array.ndim == len(shape) and np.isfinite(array).all()
    if not (fits and all(wanted in (None, size) for wanted, size in zip(shape, array.shape, strict=True))):
        raise ValueError(f"{name!r} is not a finite array of shape {shape}")
    return array


def _number(value: Any) -> float:
    if not 0 <= (number := float(value)) < 1e9:
        raise ValueError(f"{number} is out of range")
    return number
