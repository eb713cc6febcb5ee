"""The notation that picks a feature out of named arrays: `state`, `state[0:2]`, `state[6]` or `arm+gripper`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from diffusion_policy.errors import SettingsError

Shapes = Mapping[str, tuple[int, ...]]

_SLICED = re.compile(r"(.+)\[\s*(-?\d{1,9})?\s*(:)?\s*(-?\d{1,9})?\s*\]", re.DOTALL)


@dataclass(frozen=True)
class Slice:
    key: str
    span: tuple[int, int] | None = None
    """The start and the stop along the last axis, or None for everything."""

    @property
    def entries(self) -> slice:
        return slice(*self.span) if self.span else slice(None)


@dataclass(frozen=True)
class Selection:
    """Slices of named arrays that are concatenated into one feature of `shape`."""

    parts: tuple[Slice, ...]
    shape: tuple[int, ...]

    def take(self, array: Callable[[str], np.ndarray]) -> np.ndarray:
        """Gather the selection from the arrays that `array(key)` returns, which may have any leading axes."""
        pieces = [array(part.key)[..., part.entries] for part in self.parts]
        return np.concatenate(pieces, -1) if len(pieces) > 1 else np.ascontiguousarray(pieces[0])

    def __str__(self) -> str:
        return "+".join(part.key + ("[{}:{}]".format(*part.span) if part.span else "") for part in self.parts)


def listing(shapes: Shapes) -> str:
    return ", ".join(f"{key} {shape}" for key, shape in shapes.items()) or "nothing"


def select(text: str, shapes: Shapes, owner: str) -> Selection:
    """Parse `text` against the `shapes` of the arrays that `owner` has. A key that exists is taken literally."""
    words = [text] if text in shapes else map(str.strip, text.split("+"))
    parts = tuple(_parse_slice(word, shapes, owner) for word in words)
    if len(parts) == 1 and parts[0].span is None:
        return Selection(parts, shapes[parts[0].key])
    for part in parts:
        if len(shapes[part.key]) != 1:
            raise SettingsError(f"{part.key!r} has shape {shapes[part.key]}. Only vectors can be sliced or joined.")
    return Selection(parts, (sum(len(range(shapes[part.key][0])[part.entries]) for part in parts),))


def _parse_slice(word: str, shapes: Shapes, owner: str) -> Slice:
    if word in shapes:
        return Slice(word)
    match = _SLICED.fullmatch(word)
    if not match or match[1] not in shapes or not (match[2] or match[3]):
        raise SettingsError(f"{owner} has no {word!r}. Choose from {listing(shapes)}; slice a vector as name[0:2].")
    key, first, colon, last = match.groups()
    size = shapes[key][-1]
    start, stop = (int(bound) + size * (int(bound) < 0) if bound else end for bound, end in [(first, 0), (last, size)])
    stop = stop if colon else start + 1
    if not 0 <= start < stop <= size:
        raise SettingsError(f"{word!r} is empty or out of range: {key!r} has {size} entries. Use 0 to {size}.")
    return Slice(key, (start, stop))
