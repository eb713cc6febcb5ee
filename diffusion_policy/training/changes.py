"""Laying a user's changes over a dataclass of settings."""

import json
from collections.abc import Container, Iterable, Mapping
from difflib import get_close_matches
from typing import Any, TypeVar

import msgspec
import numpy as np

from diffusion_policy.errors import SettingsError

T = TypeVar("T")


def require_known(changes: Iterable[str], names: list[str], where: str = "") -> None:
    for name in changes:
        if name not in names:
            nearest = get_close_matches(name, names, 1, cutoff=0)[0]
            raise SettingsError(f"There is no setting {name!r}{where}. The nearest is {nearest!r}.")


def with_changes(settings: T, changes: Mapping[str, Any]) -> T:
    """`settings` with some fields replaced, checked by name, type and range. One word may stand for a list of one."""
    before = vars(settings)
    require_known(changes, list(before))
    changes = {
        name: [value] if isinstance(before[name], tuple) and isinstance(value, str) else value
        for name, value in changes.items()
    }
    try:
        plain = msgspec.to_builtins({**before, **changes}, enc_hook=_from_numpy)
        # Through JSON, so that settings equal their stored selves: a tuple in env_kwargs comes back as a list.
        return msgspec.convert(json.loads(json.dumps(plain)), type(settings))
    except (msgspec.ValidationError, TypeError) as error:
        if isinstance(error.__cause__, SettingsError):
            raise error.__cause__ from None
        raise SettingsError(f"A setting has the wrong type: {str(error).replace('$.', '')}.") from error


def resumed_settings(stored: T, changes: Mapping[str, Any], free: Container[str]) -> T:
    """Only the settings in `free` may differ from those that the run began with."""
    settings = with_changes(stored, changes)
    for name in changes:
        if name not in free and getattr(settings, name) != getattr(stored, name):
            raise SettingsError(
                f"The run began with {name}={getattr(stored, name)!r}, and resuming cannot change that to "
                f"{getattr(settings, name)!r}. Leave it out, or start a new run."
            )
    return settings


def _from_numpy(value: object) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} is not a plain value")
