"""What a server asks of the controllers that use its policy, so that its flags hold for every kind of client."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

KEY = "served"
"""Their place among the plain facts that a policy carries."""


@dataclass(frozen=True)
class Served:
    """A controller's own options replace these, but it never moves faster than `speed`."""

    speed: float = 1.0
    control_hz: float | None = None
    action_horizon: int | None = None
    ease_in: bool = False
    records: bool = False
    """Whether the server stores the trials that controllers send it."""

    @classmethod
    def of(cls, about: Mapping[str, Any]) -> "Served":
        plain = about.get(KEY) or {}
        return cls(**{each.name: plain[each.name] for each in fields(cls) if each.name in plain})
