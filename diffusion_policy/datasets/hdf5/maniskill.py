"""ManiSkill's trajectories: a group `traj_<id>` for each episode, and a JSON file of the same name that lists them."""

import json
import re
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from diffusion_policy.datasets.hdf5.demos import Demo, describe, is_observation
from diffusion_policy.datasets.hdf5.source import Hdf5Source, blaming, is_hdf5, open_file
from diffusion_policy.datasets.hdf5.tree import child, is_group
from diffusion_policy.datasets.messages import some
from diffusion_policy.datasets.plausible import valid_fps
from diffusion_policy.datasets.signature import signature
from diffusion_policy.datasets.source import Column
from diffusion_policy.errors import DataError

LAYOUT = "a ManiSkill file, with traj_0/actions and traj_0/obs"
CLOUD = "obs/pointcloud"
MOST_JSON_BYTES = 2**28
_EPISODE = re.compile(r"traj_(\d{1,18})")
_SIMULATOR_STATES = frozenset({"env_states", "env_init_state"})
_UNOBSERVED = re.compile(r"obs/(sensor|camera)_param/.+|.+/[Ss]egmentation")
"""A camera's calibration, and the simulator's labels for its pixels."""


def is_maniskill(path: Path) -> bool:
    if is_hdf5(path):
        with blaming(str(path)), open_file(path) as file:
            return any(map(_EPISODE.fullmatch, file))
    return False


class ManiSkillSource(Hdf5Source):
    """An episode has one observation more than it has actions. That last one is left out."""

    def __init__(self, path: Path) -> None:
        self._listing = path.with_suffix(".json")
        about, warnings = _read_listing(self._listing)
        with ExitStack() as on_failure, blaming(str(path)):
            self._file = on_failure.enter_context(open_file(path))
            listed = {each["episode_id"]: each for each in about.get("episodes", ())}
            numbered = sorted((int(match[1]), match[0]) for match in filter(None, map(_EPISODE.fullmatch, self._file)))
            demos = [
                _demo(name, number, group, listed.get(number, {}))
                for number, name in numbered
                if is_group(group := child(self._file, name))
            ]
            mode = _control_mode(path, [listed.get(demo.number, {}) for demo in demos])
            super().__init__(path, demos, LAYOUT, fps=_control_rate(about), warnings=warnings)
            on_failure.pop_all()
        facts = {"env_info": about.get("env_info"), "control_mode": mode, "source": about.get("source_type")}
        self.attributes = {name: fact for name, fact in facts.items() if fact}
        self._join_the_cloud()
        self.bookkeeping = frozenset({*self.bookkeeping, *filter(_UNOBSERVED.fullmatch, self.columns)})
        if not any(map(is_observation, self.columns)):
            self.warn(
                f"{path} has no observations. ManiSkill draws them: python -m mani_skill.trajectory.replay_trajectory "
                "--traj-path FILE --use-first-env-state --obs-mode rgb --save-traj"
            )

    def signature(self, key: str | None = None) -> str:
        return signature(self.path, self._listing)

    def close(self) -> None:
        self._file.close()

    def _group(self, demo: Demo) -> Any:
        return child(self._file, demo.name)

    def _join_the_cloud(self) -> None:
        """Its places and its colours are stored apart, and become one column of points."""
        if (shape := self._shapes.get(f"{CLOUD}/xyzw", ()))[1:] == (4,):
            parts = ["xyzw", *["rgb"] * (self._shapes.get(f"{CLOUD}/rgb") == (shape[0], 3))]
            for part in parts:
                del self.columns[f"{CLOUD}/{part}"]
            self.columns[CLOUD], self._dtypes[CLOUD] = Column("points", (shape[0], 3 * len(parts))), np.dtype("f4")

    def _read(self, key: str, start: int, stop: int) -> np.ndarray:
        if key != CLOUD:
            return super()._read(key, start, stop)
        places = super()._read(f"{CLOUD}/xyzw", start, stop)
        colours = [super()._read(f"{CLOUD}/rgb", start, stop)] if self.columns[key].shape[1] > 3 else []
        points = np.concatenate([places[..., :3], *colours], -1, dtype=np.float32)
        points[places[..., 3] == 0] = 0  # These lie beyond the camera's range, and become padding.
        return points

    def _rows_stored_together(self, key: str) -> int:
        return super()._rows_stored_together(key) if key != CLOUD else 1


def _demo(name: str, number: int, group: Any, listed: dict[str, Any]) -> Demo:
    """As in ManiSkill's own loader, it is the last step that says whether an episode succeeded."""
    demo = describe(name, number, group, ignored=_SIMULATOR_STATES, final_observation=True)
    if demo.length and demo.shapes.get("success") == ():
        return replace(demo, failed=not child(group, "success")[demo.length - 1])
    return replace(demo, failed=listed.get("success") is False)


def _read_listing(file: Path) -> tuple[dict[str, Any], list[str]]:
    """The JSON file's content, and a warning if it is of no use. The steps can be read without it."""
    try:
        if file.stat().st_size > MOST_JSON_BYTES:
            raise ValueError("it is too large")
        about = json.loads(file.read_bytes(), parse_constant=lambda _: None)
        if not all(isinstance(each["episode_id"], int) for each in about["episodes"]):
            raise ValueError("an episode has no id")
    except (KeyError, OSError, RecursionError, TypeError, ValueError) as error:
        fault = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({error})"
        return {}, [f"{file} {fault}, so the task and the controller are not known. Copy it beside the trajectories."]
    return about, []


def _control_mode(path: Path, listed: list[dict[str, Any]]) -> str | None:
    modes = {str(each["control_mode"]) for each in listed if each.get("control_mode")}
    if len(modes) > 1:
        raise DataError(
            f"The actions of {path} are for several controllers, {some(sorted(modes))}, and a policy drives one. "
            "Convert them with: python -m mani_skill.trajectory.replay_trajectory --target-control-mode MODE"
        )
    return next(iter(modes), None)


def _control_rate(about: dict[str, Any]) -> float | None:
    """Each task has a rate of its own, which the file gives only if the recording changed it."""
    with suppress(AttributeError, KeyError, TypeError):
        arguments = about["env_info"]["env_kwargs"]
        return valid_fps((arguments.get("sim_config") or arguments)["control_freq"])
    return None
