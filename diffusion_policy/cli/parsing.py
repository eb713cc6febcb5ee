"""What the commands' parsers share."""

import json
from typing import Annotated, Any, TypeVar

import tyro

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


def parse(options: type[T], command: str, arguments: list[str], **settings: Any) -> T:
    return tyro.cli(options, prog=f"diffusion-policy {command}", args=arguments, **settings)


def typed_flags(arguments: list[str]) -> list[str]:
    """The names of the fields that these words set."""
    return [word[2:].partition("=")[0].replace("-", "_").removeprefix("no_") for word in arguments if word[:2] == "--"]
