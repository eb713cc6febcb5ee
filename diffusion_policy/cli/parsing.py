"""Flag types, options and helpers that the commands share, for parsing and for suggesting the next command."""

import json
import shlex
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_type_hints

import tyro

from diffusion_policy import kinds
from diffusion_policy.errors import SettingsError

T = TypeVar("T")


def _json_object(words: list[str]) -> dict[str, Any]:
    try:
        value = json.loads(words[0])
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ValueError("""it must be a JSON object, such as '{"goal_pose": [256, 256, 0.785]}'""")
    return value


JsonObject = Annotated[
    dict[str, Any],
    tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="JSON",
        instance_from_str=_json_object,
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda value: [json.dumps(value)],
    ),
]


def _assignments(words: list[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, equals, text in (word.partition("=") for word in words):
        if not equals:
            raise ValueError("write each as PART.FIELD=VALUE, such as denoiser.layers=4")
        values[name] = text
        with suppress(ValueError):
            values[name] = json.loads(text)
    return values


Assignments = Annotated[
    dict[str, Any],
    tyro.constructors.PrimitiveConstructorSpec(
        nargs="*",
        metavar="PART.FIELD=VALUE",
        instance_from_str=_assignments,
        is_instance=lambda value: isinstance(value, dict),
        str_from_instance=lambda values: [f"{name}={json.dumps(value)}" for name, value in values.items()],
    ),
]


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The flags that `train` and `improve` take in addition to their settings."""

    out: Path | None = None
    """The run folder, which must be new or empty. By default, one is made under runs/."""
    resume: bool = False
    """Resume the interrupted run in --out. No other flag is needed."""
    env_kwargs: JsonObject = field(default_factory=dict)
    """Keyword arguments for the environment, as JSON. They override any stored with the data or the policy."""
    env_keys: JsonObject = field(default_factory=dict)
    """A JSON map from the policy's features to the environment's observation keys, such as {"img": "pixels"}."""

    def __post_init__(self) -> None:
        """Skip the settings' checks, which run once the flags have been merged with the preset or the resumed run."""


@dataclass(frozen=True, kw_only=True)
class EpisodeOptions:
    episodes: str | None = None
    """Use only these episodes, such as 0-9,20."""
    skip_episodes: str | None = None
    """Leave out these episodes, such as 3,7."""


def parse(options: type[T], command: str, arguments: list[str], **settings: Any) -> T:
    """Parse `arguments` into the dataclass `options`. `settings` are passed on to `tyro.cli`."""
    for name in ("episodes", "skip_episodes", "holdout_episodes"):
        # Messages say to add --skip-episodes, to a command that may have it. In eval, --episodes is only a count.
        if typed_flags(arguments).count(name) > 1 and get_type_hints(options).get(name) == str | None:
            flag = f"--{name.replace('_', '-')}"
            raise SettingsError(f"{flag} is given twice, and only the last would count. Join them, as in {flag} 3,7.")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="tyro")  # It warns of None, our default for automatic flags.
        return tyro.cli(options, prog=f"diffusion-policy {command}", args=arguments, **settings)


def typed_flags(arguments: list[str]) -> list[str]:
    """Return the name of the field that each flag in `arguments` sets, in order and with repeats."""
    return [word[2:].partition("=")[0].replace("-", "_").removeprefix("no_") for word in arguments if word[:2] == "--"]


def print_next(*words: str | Path, placeholder: tuple[str, str] | None = None) -> None:
    """Print the command to run next, quoted so that it can be pasted into a shell.

    `placeholder` is a word among `words` that only the user can fill in, and a description of what belongs there.
    """
    opening = "Next, with {1} in place of {0}:".format(*placeholder) if placeholder else "Next:"
    arguments = [_as_path(each) if isinstance(each, Path) else each for each in words]
    print(opening, shlex.join(["diffusion-policy", *arguments]))


def _as_path(path: Path) -> str:
    """Put ./ before a path that would be mistaken for a bundled policy, a named dataset or a flag."""
    text = str(path)
    taken = text in kinds.find("bundles", "policies") or kinds.lookup("datasets", text) or text.startswith("-")
    return f"./{text}" if taken else text
