"""The command that another prints when it is done, ready to be pasted."""

import shlex
from pathlib import Path

from diffusion_policy import kinds


def print_next(*words: str | Path, placeholder: tuple[str, str] | None = None) -> None:
    """`placeholder` is a word among `words` that only the user can fill in, and what belongs there."""
    opening = "Next, with {1} in place of {0}:".format(*placeholder) if placeholder else "Next:"
    print(
        opening,
        shlex.join(["diffusion-policy", *(_as_path(each) if isinstance(each, Path) else each for each in words)]),
    )


def _as_path(path: Path) -> str:
    """So that it is not taken for a bundled policy, a named dataset or a flag."""
    text = str(path)
    taken = text in kinds.find("bundles", "policies") or kinds.lookup("datasets", text) or text.startswith("-")
    return f"./{text}" if taken else text
