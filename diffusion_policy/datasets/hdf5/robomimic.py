"""The files of robomimic and Isaac Lab: a group for each demo, with `actions` and `obs/<key>`."""

import json
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from diffusion_policy.datasets.hdf5.demos import Demo, describe, is_observation
from diffusion_policy.datasets.hdf5.source import Hdf5Source, blaming, open_file
from diffusion_policy.datasets.hdf5.tree import child, is_group, plausible
from diffusion_policy.datasets.plausible import valid_fps
from diffusion_policy.errors import DataError

LAYOUT = "a robomimic or Isaac Lab file, with data/demo_0/actions and data/demo_0/obs/"
MULTI_HUMAN = "multi_human"
"""The attribute that marks robomimic's multi-human sets, which sort their demos by the operator's skill."""


class RobomimicSource(Hdf5Source):
    def __init__(self, path: Path) -> None:
        with ExitStack() as on_failure, blaming(str(path)):
            self._file = on_failure.enter_context(open_file(path))
            demos = _demos(child(self._file, "data"))
            if not demos:
                raise DataError(f"{path} has no demos under data/. Pass {LAYOUT}.")
            super().__init__(path, demos, LAYOUT, fps=_control_rate(arguments := _environment_arguments(self._file)))
            self.attributes = {"env_args": arguments} if arguments else {}
            if any(child(child(self._file, "mask"), skill) is not None for skill in ("better", "okay", "worse")):
                self.attributes = {**self.attributes, MULTI_HUMAN: True}
            self.validation_episodes = _validation_episodes(self._file, self._demos)
            on_failure.pop_all()
        if not any(map(is_observation, self.columns)):
            self.warn(f"{path} has no observations under obs/. robomimic's dataset_states_to_obs.py makes them.")

    def close(self) -> None:
        self._file.close()

    def _group(self, demo: Demo) -> Any:
        return child(child(self._file, "data"), demo.name)


def _demos(data: Any) -> list[Demo]:
    """In numeric order."""
    names = [name for name in data if re.fullmatch(r"\D*\d{1,18}", name)] if is_group(data) else []
    numbered = sorted((int(re.sub(r"\D", "", name)), name) for name in names)
    return [describe(name, number, group) for number, name in numbered if is_group(group := child(data, name))]


def _validation_episodes(file: Any, demos: list[Demo]) -> tuple[int, ...] | None:
    """Those in `mask/valid` or, without it, those not in `mask/train`."""
    for name in ("valid", "validation", "val", "train"):
        mask = child(child(file, "mask"), name)
        if len(getattr(mask, "shape", None) or ()) == 1:
            listed = {each.decode(errors="replace") for each in plausible(mask)[:].tolist() if isinstance(each, bytes)}
            held = tuple(number for number, demo in enumerate(demos) if (demo.name in listed) != (name == "train"))
            return held if 0 < len(held) < len(demos) else None
    return None


def _environment_arguments(file: Any) -> dict[str, Any]:
    """The file's `env_args`, which say what simulator recorded it. Empty if it has none that can be read."""
    try:
        arguments = json.loads(child(file, "data").attrs["env_args"])
        json.dumps(arguments, allow_nan=False)  # They are copied into files that hold no NaN.
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        return {}
    return arguments if isinstance(arguments, dict) else {}


def _control_rate(arguments: dict[str, Any]) -> float | None:
    """robosuite records the rate, and Isaac Lab the physics step and how many of them make a control step."""
    try:
        if simulation := arguments.get("sim_args"):
            return valid_fps(1 / (float(simulation["dt"]) * float(simulation["decimation"])))
        return valid_fps(arguments["env_kwargs"]["control_freq"])
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError):
        return None
