"""The errors a user can cause. Each message names the cause and the remedy; commands print it and exit with 2."""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType


class UserError(Exception):
    """Something the caller can put right."""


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


class WildPlanError(UserError):
    """A plan lies so far outside the guards that none of it is executed."""


class LatePlanError(UserError, TimeoutError):
    """A controller has no action left, and the next plan has not arrived."""


class SimulatorError(UserError, RuntimeError):
    """An environment crashed or hung."""


class AlarmError(UserError, RuntimeError):
    """A controller's alarm went off, and it was asked to stop for that."""


def require_range(name: str, value: float, low: float, high: float = float("inf")) -> None:
    """For a function's argument. The fields of a config carry their ranges in their annotations."""
    if not low <= value <= high or value == float("inf"):
        allowed = f"at least {low:g}" if high == float("inf") else f"{low:g} to {high:g}"
        raise SettingsError(f"{name} is {value}. Use {allowed}.")


# MERGED Importing the packages that only an extra installs.


def require(module_name: str, extra: str) -> ModuleType:
    try:
        return import_module(module_name)
    except ImportError as error:
        raise UserError(
            f"This needs {module_name.partition('.')[0]}, which cannot be imported ({error}). "
            f'In the checkout, run: pip install ".[{extra}]"'
        ) from error


# MERGED Wording that messages about datasets share.


COPY_AGAIN = "Copy or download the dataset again."


def some(items: Sequence[object], most: int = 5) -> str:
    """The first few, for a message."""
    return f"{list(items[:most])}" + f" and {len(items) - most:,} more" * (len(items) > most)


def printable(text: str) -> str:
    """Names come from the file, and must not drive the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
