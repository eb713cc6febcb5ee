"""Noticing that one English instruction may ask for the opposite of another, which a sentence model hardly does."""

import re

NEGATIONS = "not no never dont cannot stop"
REVERSING_PREFIXES = ("un", "dis", "de")
ANTONYMS = (
    ("open", "close shut"),
    ("on onto", "off"),
    ("in into inside insert", "out outside remove extract"),
    ("up upward raise lift", "down downward lower"),
    ("push shove", "pull"),
    ("left", "right"),
    ("forward front", "backward back"),
    ("toward", "away"),
    ("top above over", "bottom below under beneath"),
    ("clockwise", "counterclockwise anticlockwise"),
    ("grasp grab", "release drop"),
    ("tighten", "loosen"),
    ("attach", "detach"),
    ("fill", "empty"),
    ("enable", "disable"),
    ("increase", "decrease"),
)
"""Each pair has the words for one direction, and those for the other."""


def opposed(one: str, other: str) -> bool:
    """Whether only one of two texts in lower case is negated, or each has a word that reverses one of the other's."""
    first, second = _stems(one), _stems(other)
    if first.isdisjoint(_stems(NEGATIONS)) != second.isdisjoint(_stems(NEGATIONS)):
        return True
    antonyms = ((_stems(forth), _stems(back)) for forth, back in ANTONYMS)
    if any(_direction(first, *pair) * _direction(second, *pair) < 0 for pair in antonyms):
        return True
    # A prefix does not reverse a noun: to pull the plug is to unplug.
    first, second = (_stems(re.sub(r"\bthe \w+\b(?<!ed)", "", text)) for text in (one, other))
    prefixed = (({stem}, {prefix + stem}) for stem in first | second for prefix in REVERSING_PREFIXES)
    return any(_direction(first, *pair) * _direction(second, *pair) < 0 for pair in prefixed)


def _direction(stems: set[str], forth: set[str], back: set[str]) -> int:
    """1 or -1, or 0 for a text that names both directions or neither."""
    return bool(stems & forth) - bool(stems & back)


def _stems(text: str) -> set[str]:
    """The forms of a word are one: close and closing, plug and plugged, unlock and un-lock."""
    joined = re.sub(r"\b(un|dis|de|anti|counter)-|(?<=\bcounter) (?=clockwise)|['\u2019]", r"\1", text)
    words = (re.sub(r"(?<=...)(ing|ed|es|e|s)$", "", word) for word in re.findall(r"\w+", joined))
    return {re.sub(r"(?<=..)(.)\1$", r"\1", word) for word in words}
