"""`moved:DATA`: simulated demonstrations of which every second one is recorded with the camera moved."""

import inspect
from pathlib import Path

from diffusion_policy import kinds
from diffusion_policy.errors import DataError

PREFIX = "moved:"


def moved_data(name: str) -> Path | list[Path]:
    """The states and the actions are those of DATA. Only the frames differ."""
    make = kinds.lookup("datasets", inner := name.removeprefix(PREFIX))
    if make is None or "moved" not in inspect.signature(make).parameters:
        raise DataError(
            f"The camera of {inner!r} cannot be moved, because its frames are not drawn here. After {PREFIX} give "
            "a simulated arm's demonstrations, such as metaworld/push, replayed:DATA or drawn:FILE."
        )
    return make(inner, moved=True)
