"""The errors that a user can cause, and helpers that raise or word them.

Each message names the cause and the remedy. Commands print it and exit with status 2.
"""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

COPY_AGAIN = "Copy or download the dataset again."


class UserError(Exception):
    """The base class of every error that the caller can fix."""


class DataError(UserError, ValueError):
    """A dataset is missing, damaged or unusable."""


class SettingsError(UserError, ValueError):
    """An option is out of range, or does not go with another."""


class CheckpointError(UserError, ValueError):
    """A checkpoint or a run folder is missing, damaged, or from a newer release."""


class ObservationError(UserError, ValueError):
    """An observation does not fit the policy's spec."""


class OutputError(UserError):
    """An output path is in use or cannot be written."""


class OutOfMemoryError(UserError, MemoryError):
    """The machine has too little free memory for what was asked."""


class NonFiniteError(UserError, ArithmeticError):
    """A loss or an action came out as NaN or infinity."""


class MessageError(UserError, ValueError):
    """A message between a policy server and a client is not well formed."""


class RemoteError(UserError, ConnectionError):
    """A policy server cannot be reached, or refuses."""


class UnsafePlanError(UserError):
    """A predicted chunk lies so far outside the action limits that none of it is executed."""


class LatePlanError(UserError, TimeoutError):
    """A controller has no action left, and the next plan has not arrived."""


class SimulatorError(UserError, RuntimeError):
    """An environment crashed or hung."""


class AlarmError(UserError, RuntimeError):
    """A controller's out-of-distribution alarm went off, and its `on_alarm` is "raise"."""


def require_range(name: str, value: float, low: float, high: float = float("inf")) -> None:
    """Check the range of a function's argument. A config's fields carry their ranges in their annotations."""
    if not low <= value <= high or value == float("inf"):
        allowed = f"at least {low:g}" if high == float("inf") else f"{low:g} to {high:g}"
        raise SettingsError(f"{name} is {value}. Use {allowed}.")


def require(module_name: str, extra: str) -> ModuleType:
    """Import a module that only an `extra` installs, or raise an error that gives the install command."""
    try:
        return import_module(module_name)
    except ImportError as error:
        raise UserError(
            f"This needs {module_name.partition('.')[0]}, which cannot be imported ({error}). "
            f'In the checkout, run: pip install ".[{extra}]"'
        ) from error


def some(items: Sequence[object], most: int = 5) -> str:
    """List the first few items for a message, and count the rest."""
    return f"{list(items[:most])}" + f" and {len(items) - most:,} more" * (len(items) > most)


def printable(text: str) -> str:
    """Escape control characters, so that a name that came from a file cannot drive the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
