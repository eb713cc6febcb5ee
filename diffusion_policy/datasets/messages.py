"""Wording that messages about datasets share."""

from collections.abc import Sequence

COPY_AGAIN = "Copy or download the dataset again."


def some(items: Sequence[object], most: int = 5) -> str:
    """The first few, for a message."""
    return f"{list(items[:most])}" + f" and {len(items) - most:,} more" * (len(items) > most)


def printable(text: str) -> str:
    """Names come from the file, and must not drive the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
