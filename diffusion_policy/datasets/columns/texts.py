"""Columns of text, and which text tells the robot what to do."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from diffusion_policy.runtime.senses.instructions import plain

TASK_NUMBER = "task_index"
_INSTRUCTION = re.compile(
    r"(.+[./])?((natural_)?language_|task_)?(task|instruction|prompt|language|lang|description)s?", re.IGNORECASE
)


@dataclass(frozen=True)
class Texts:
    distinct: tuple[str, ...]
    numbers: np.ndarray
    """(steps,): each row's place among them."""

    @classmethod
    def of(cls, texts: Iterable[str | bytes | None], numbers: np.ndarray | None = None) -> Self:
        """From each row's text or, with `numbers`, from a list in which some may be unused or the same."""
        places: dict[str | bytes | None, int] = {}
        rows = np.array([places.setdefault(text, len(places)) for text in texts], np.int64)
        used, rows = np.unique(rows if numbers is None else rows[numbers], return_inverse=True)
        listed = [text.decode(errors="replace") if isinstance(text, bytes) else text or "" for text in places]
        return cls(tuple(listed[number] for number in used), rows)

    @classmethod
    def joined(cls, parts: Sequence["Texts"]) -> Self:
        starts = np.cumsum([0, *(len(part.distinct) for part in parts)])
        numbers = np.concatenate([part.numbers + start for part, start in zip(parts, starts, strict=False)])
        return cls.of([text for part in parts for text in part.distinct], numbers)

    def at(self, rows: np.ndarray) -> Self:
        return self.of(self.distinct, self.numbers[rows])

    def merged(self) -> Self:
        """With the first spelling of each instruction standing for all."""
        first: dict[str, str] = {}
        return self.of([first.setdefault(plain(text), text.strip()) for text in self.distinct], self.numbers)


def instruction_key(keys: Iterable[str]) -> str | None:
    """Of text columns, the one whose name says that it is an instruction."""
    return min(filter(_INSTRUCTION.fullmatch, keys), key=len, default=None)
