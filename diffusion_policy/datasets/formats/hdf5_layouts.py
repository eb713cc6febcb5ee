"""The readers of the HDF5 layouts of robomimic and Isaac Lab, ALOHA and ACT, and ManiSkill."""

import json
import re
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from diffusion_policy.datasets.files import valid_fps
from diffusion_policy.datasets.formats.hdf5 import (
    Demo,
    Hdf5Source,
    as_data_error,
    checked_size,
    child,
    describe_demo,
    is_group,
    is_hdf5,
    is_observation,
    open_file,
)
from diffusion_policy.datasets.identity import signature
from diffusion_policy.datasets.source import Column
from diffusion_policy.errors import DataError, some

ROBOMIMIC = "a robomimic or Isaac Lab file, with data/demo_0/actions and data/demo_0/obs/"
MULTI_HUMAN = "multi_human"
"""The attribute that marks robomimic's multi-human sets, which sort their demos by the operator's skill."""


class RobomimicSource(Hdf5Source):
    """A robomimic or Isaac Lab file: a group for each demo, with `actions` and `obs/<key>`."""

    def __init__(self, path: Path) -> None:
        with ExitStack() as on_failure, as_data_error(str(path)):
            self._file = on_failure.enter_context(open_file(path))
            demos = _demos(child(self._file, "data"))
            if not demos:
                raise DataError(f"{path} has no demos under data/. Pass {ROBOMIMIC}.")
            super().__init__(path, demos, ROBOMIMIC, fps=_control_rate(arguments := _environment_arguments(self._file)))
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
    """Describe the demos in the group `data`, in numeric order."""
    names = [name for name in data if re.fullmatch(r"\D*\d{1,18}", name)] if is_group(data) else []
    numbered = sorted((int(re.sub(r"\D", "", name)), name) for name in names)
    return [describe_demo(name, number, group) for number, name in numbered if is_group(group := child(data, name))]


def _validation_episodes(file: Any, demos: list[Demo]) -> tuple[int, ...] | None:
    """The indices of the demos in `mask/valid` or, without it, of those not in `mask/train`."""
    for name in ("valid", "validation", "val", "train"):
        mask = child(child(file, "mask"), name)
        if len(getattr(mask, "shape", None) or ()) == 1:
            listed = {
                each.decode(errors="replace") for each in checked_size(mask)[:].tolist() if isinstance(each, bytes)
            }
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
    """The control rate in Hz. robosuite records it, and Isaac Lab records the physics step and the decimation."""
    try:
        if simulation := arguments.get("sim_args"):
            return valid_fps(1 / (float(simulation["dt"]) * float(simulation["decimation"])))
        return valid_fps(arguments["env_kwargs"]["control_freq"])
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError):
        return None


ALOHA = "a folder of episode_N.hdf5, each with action and observations/"
ALOHA_FPS = 50.0
_EPISODE = re.compile(r"episode_?(\d{1,9})\.(hdf5|h5)", re.IGNORECASE)


def is_aloha(path: Path) -> bool:
    """Whether `path` is a folder of `episode_N.hdf5` files, or one such file."""
    if path.is_dir():
        return any(_EPISODE.fullmatch(file.name) for file in path.iterdir())
    if not is_hdf5(path):
        return False
    with as_data_error(str(path)), open_file(path) as file:
        return is_group(child(file, "observations")) and child(file, "data") is None


class AlohaSource(Hdf5Source):
    """An ALOHA or ACT folder of `episode_N.hdf5` files, each with `action` and `observations/`.

    One file is open at a time. An episode has the number in its file's name.
    """

    def __init__(self, path: Path) -> None:
        self._folder = path if path.is_dir() else path.parent
        self._file: Any = None
        self._name = ""
        files, warnings = _episode_files(path) if path.is_dir() else ({0: path}, [])
        demos, faults, fps = [], [], None
        for number, file in files.items():
            try:
                with as_data_error(str(file)), open_file(file) as opened:
                    demos.append(describe_demo(file.name, number, opened))
                    fps = fps or valid_fps(opened.attrs.get("fps", opened.attrs.get("frame_rate")))
            except DataError as error:
                faults.append((file.name, error))
        if not demos:
            raise faults[0][1]
        if faults:
            warnings.append(f"{some([name for name, _ in faults])} of {path} are left out. {faults[0][1]}")
        super().__init__(path, demos, ALOHA, fps=fps or ALOHA_FPS, warnings=warnings)
        self.next_number = max(files) + 1
        if self.action_keys == ("action",) and "base_action" in self.columns:  # Mobile ALOHA also drives its base.
            self.action_keys += ("base_action",)
            self.bookkeeping -= {"base_action"}

    def signature(self, key: str | None = None) -> str:
        return signature(*(self._folder / demo.name for demo in self._demos))

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _group(self, demo: Demo) -> Any:
        if not self._file or self._name != demo.name:
            self.close()
            self._file, self._name = open_file(self._folder / demo.name), demo.name
        return self._file


def _episode_files(folder: Path) -> tuple[dict[int, Path], list[str]]:
    """Map episode numbers to their files, in order. Also returns warnings of missing or misnamed files."""
    files: dict[int, Path] = {}
    others = []
    for file in sorted(folder.iterdir()):
        if (match := _EPISODE.fullmatch(file.name)) and int(match[1]) not in files:
            files[int(match[1])] = file
        elif re.match(r"\.?episode.*\.(hdf5|h5)", file.name, re.IGNORECASE):
            others.append(file.name)
    warnings = []
    if others:
        warnings.append(f"{some(others)} of {folder} are left out. Name each episode_N.hdf5, with its own number.")
    if skips := [number + 1 for number in sorted(files)[:-1] if number + 1 not in files]:
        warnings.append(f"{folder} has no file for episodes {some(skips)}. Unless you removed those, copy it again.")
    return dict(sorted(files.items())), warnings


MANISKILL = "a ManiSkill file, with traj_0/actions and traj_0/obs"
CLOUD = "obs/pointcloud"
MOST_JSON_BYTES = 2**28
_TRAJECTORY = re.compile(r"traj_(\d{1,18})")
_SIMULATOR_STATES = frozenset({"env_states", "env_init_state"})
_UNOBSERVED = re.compile(r"obs/(sensor|camera)_param/.+|.+/[Ss]egmentation")
"""The columns that are not observed by default: camera calibrations and segmentation masks."""


def is_maniskill(path: Path) -> bool:
    if is_hdf5(path):
        with as_data_error(str(path)), open_file(path) as file:
            return any(map(_TRAJECTORY.fullmatch, file))
    return False


class ManiSkillSource(Hdf5Source):
    """A ManiSkill file: a group `traj_<id>` for each episode, listed in a JSON file of the same name.

    An episode has one observation more than it has actions. The last observation is left out.
    """

    def __init__(self, path: Path) -> None:
        self._listing = path.with_suffix(".json")
        about, warnings = _read_listing(self._listing)
        with ExitStack() as on_failure, as_data_error(str(path)):
            self._file = on_failure.enter_context(open_file(path))
            listed = {each["episode_id"]: each for each in about.get("episodes", ())}
            numbered = sorted(
                (int(match[1]), match[0]) for match in filter(None, map(_TRAJECTORY.fullmatch, self._file))
            )
            demos = [
                _demo(name, number, group, listed.get(number, {}))
                for number, name in numbered
                if is_group(group := child(self._file, name))
            ]
            mode = _control_mode(path, [listed.get(demo.number, {}) for demo in demos])
            super().__init__(path, demos, MANISKILL, fps=_maniskill_rate(about), warnings=warnings)
            on_failure.pop_all()
        facts = {"env_info": about.get("env_info"), "control_mode": mode, "source": about.get("source_type")}
        self.attributes = {name: fact for name, fact in facts.items() if fact}
        self._join_point_cloud()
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

    def _join_point_cloud(self) -> None:
        """Join the cloud's positions and colours, which are stored apart, into one column of points."""
        if (shape := self._shapes.get(f"{CLOUD}/xyzw", ()))[1:] == (4,):
            parts = ["xyzw", *["rgb"] * (self._shapes.get(f"{CLOUD}/rgb") == (shape[0], 3))]
            for part in parts:
                del self.columns[f"{CLOUD}/{part}"]
            self.columns[CLOUD], self._dtypes[CLOUD] = Column("points", (shape[0], 3 * len(parts))), np.dtype("f4")

    def _read(self, key: str, start: int, stop: int) -> np.ndarray:
        if key != CLOUD:
            return super()._read(key, start, stop)
        positions = super()._read(f"{CLOUD}/xyzw", start, stop)
        colours = [super()._read(f"{CLOUD}/rgb", start, stop)] if self.columns[key].shape[1] > 3 else []
        points = np.concatenate([positions[..., :3], *colours], -1, dtype=np.float32)
        points[positions[..., 3] == 0] = 0  # These lie beyond the camera's range, and become padding.
        return points

    def _rows_stored_together(self, key: str) -> int:
        return super()._rows_stored_together(key) if key != CLOUD else 1


def _demo(name: str, number: int, group: Any, listed: dict[str, Any]) -> Demo:
    """Describe a trajectory. As in ManiSkill's own loader, its last step says whether it succeeded."""
    demo = describe_demo(name, number, group, ignored=_SIMULATOR_STATES, final_observation=True)
    if demo.length and demo.shapes.get("success") == ():
        return replace(demo, failed=not child(group, "success")[demo.length - 1])
    return replace(demo, failed=listed.get("success") is False)


def _read_listing(file: Path) -> tuple[dict[str, Any], list[str]]:
    """Read ManiSkill's JSON file of episodes: (content, warnings). A missing or damaged file only gives a warning."""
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


def _maniskill_rate(about: dict[str, Any]) -> float | None:
    """The control rate in Hz, which the file gives only if the recording changed the task's default."""
    with suppress(AttributeError, KeyError, TypeError):
        arguments = about["env_info"]["env_kwargs"]
        return valid_fps((arguments.get("sim_config") or arguments)["control_freq"])
    return None
