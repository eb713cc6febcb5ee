"""Frozen dataclasses as configs: building them from plain values, and overriding their fields.

msgspec checks each field by its annotation, ranges included.
"""

import json
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta

from diffusion_policy import kinds
from diffusion_policy.errors import SettingsError

T = TypeVar("T")
SamplerName = Literal["euler", "ddpm", "ddim"]
Count = Annotated[int, Meta(ge=1)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Width = Annotated[int, Meta(ge=2, le=4096)]


class PartConfig:
    """The config of one part of a policy. Each subclass is a frozen dataclass, whose `kind` is its name in `table`."""

    table: ClassVar[str]
    traces: ClassVar[bool] = False
    """Whether the module is small and never branches on its input, so that tracing it is faster and still correct.

    Such a module may train on several threads, so it draws any random numbers through `models/layers/__init__.py`.
    """
    kind: str


def read_config(kind: type[T], plain: Any) -> T:
    """Build a config of type `kind` from plain values. Raises `msgspec.ValidationError`."""
    return msgspec.convert(plain, kind, dec_hook=_read_part)


def _read_part(role: type[PartConfig], plain: Any) -> PartConfig:
    return read_config(kinds.find(role.table, str(dict(plain).get("kind"))), plain)


def require_known(changes: Iterable[str], names: list[str], where: str = "") -> None:
    for name in changes:
        if name not in names:
            nearest = get_close_matches(name, names, 1, cutoff=0)[0]
            raise SettingsError(f"There is no setting {name!r}{where}. The nearest is {nearest!r}.")


def with_changes(config: T, changes: Mapping[str, Any], prefix: str = "") -> T:
    """Copy `config` with `changes`, checked by name, type and range. A string may stand for a list of one string."""
    before = vars(config)
    require_known(changes, list(before))
    changes = {
        name: [value] if isinstance(before[name], tuple) and isinstance(value, str) else value
        for name, value in changes.items()
    }
    try:
        plain = msgspec.to_builtins({**before, **changes}, enc_hook=_from_numpy)
        # Round-trip through JSON, so that settings equal their saved form: a tuple in env_kwargs becomes a list.
        return read_config(type(config), json.loads(json.dumps(plain)))
    except (msgspec.ValidationError, TypeError) as error:
        if isinstance(error.__cause__, SettingsError):
            raise error.__cause__ from None
        problem, _, path = str(error).replace("`", "").partition(" - at $.")
        name = path.partition("[")[0]
        stated = f"{prefix}{name} is {changes[name]!r}" if name in changes else "A setting has the wrong type"
        raise SettingsError(f"{stated}. {problem}.") from error


def _from_numpy(value: object) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"A {type(value).__name__} is not a plain value")
