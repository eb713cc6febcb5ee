"""What a column's name says of its role."""

import re
from collections.abc import Collection, Iterable

_ACTION_PART = re.compile(r"actions?[./].+")
_ACTION_COPY = re.compile(r"actions?[./].+|(.+[./])?((last|prev|previous|processed)_)?actions?")
_BOOKKEEPING = re.compile(
    r"(next|annotation)[./].+|next_(obs|state).*"
    r"|(.+[./_])?(timestamps?|rewards?|(frame|episode|task|subtask|step)_(index|idx|id))"
    r"|index|step|time|dones?|terminals?|terminated|truncated|success|discount|is_(first|last|terminal|success)"
    r"|n_contacts|robot\d+_demo_(start|end)_pose"  # UMI repeats each episode's last pose on all its rows
)


def action_keys(vectors: Collection[str]) -> tuple[str, ...]:
    """Of the vector columns, those named as the whole action or, failing that, as its parts."""
    whole = tuple(key for key in ("action", "actions") if key in vectors)
    return whole or tuple(key for key in vectors if _ACTION_PART.fullmatch(key))


def bookkeeping(keys: Iterable[str], actions: Collection[str]) -> frozenset[str]:
    """Columns that a running robot lacks, or that give the answer away."""
    named = (key for key in keys if _BOOKKEEPING.fullmatch(key) or _ACTION_COPY.fullmatch(key))
    return frozenset(named).difference(actions)
