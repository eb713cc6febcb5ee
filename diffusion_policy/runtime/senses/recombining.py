"""Noticing that a new instruction is pieced together from known ones, and so may ask for another task than any."""

import re
from collections.abc import Sequence

ARTICLES = frozenset(["a", "an", "the", "please", "and", "then"])
LINKS = ARTICLES | frozenset(
    ["at", "by", "for", "from", "in", "into", "is", "it", "its", "of", "on", "onto", "that", "to", "with"]
)


def spliced_from(text: str, known: Sequence[str]) -> list[int]:
    """The places in `known` of the instructions whose pieces make up all of `text`. Empty if it is no such splice.

    A splice is the start of one, the end of one, and at most one stretch of another between. Texts are in lower case.
    """
    words, others = _words(text, ARTICLES), [_words(each, ARTICLES) for each in known]
    if any(_in_order_within(words, each) for each in others):
        return []
    head, first = max((_shared_start(words, each), place) for place, each in enumerate(others))
    tail, last = max((_shared_start(words[::-1], each[::-1]), place) for place, each in enumerate(others))
    if not (head and tail):
        return []
    between = " ".join(words[head : len(words) - tail])
    if not between:
        return list(dict.fromkeys([first, last])) if first != last else []
    middle = next((place for place, each in enumerate(others) if f" {between} " in f" {' '.join(each)} "), None)
    # With a word added to a whole instruction, as in "open up the drawer", nothing of it has been replaced.
    only_added = any(_in_order_within(each, words) for each in (others[first], others[last]))
    pieces = [] if middle is None or only_added else list(dict.fromkeys([first, middle, last]))
    return pieces if len(pieces) > 1 else []


def borrowed_words(text: str, nearest: str, other: str) -> list[str]:
    """The words of `text` that only `other` has, if it also has one that only `nearest` has."""
    words, own, theirs = (_words(each, LINKS) for each in (text, nearest, other))
    if not set(words) & set(own) - set(theirs):
        return []
    return [word for word in dict.fromkeys(words) if word in theirs and word not in own]


def _words(text: str, ignored: frozenset[str]) -> list[str]:
    return [word for word in re.findall(r"\w+", text) if word not in ignored]


def _shared_start(one: list[str], other: list[str]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((place for place, (mine, theirs) in pairs if mine != theirs), min(len(one), len(other)))


def _in_order_within(part: list[str], whole: list[str]) -> bool:
    rest = iter(whole)
    return all(word in rest for word in part)
