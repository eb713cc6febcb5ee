"""The layout of ALOHA and ACT: a folder of `episode_N.hdf5`, each with `action` and `observations/`."""

import re
from pathlib import Path
from typing import Any

from diffusion_policy.datasets.hdf5.demos import Demo, describe
from diffusion_policy.datasets.hdf5.source import Hdf5Source, blaming, is_hdf5, open_file
from diffusion_policy.datasets.hdf5.tree import child, is_group
from diffusion_policy.datasets.messages import some
from diffusion_policy.datasets.plausible import valid_fps
from diffusion_policy.datasets.signature import signature
from diffusion_policy.errors import DataError

LAYOUT = "a folder of episode_N.hdf5, each with action and observations/"
FPS = 50.0
_EPISODE = re.compile(r"episode_?(\d{1,9})\.(hdf5|h5)", re.IGNORECASE)


def is_aloha(path: Path) -> bool:
    """Such a folder, or one of its files."""
    if path.is_dir():
        return any(_EPISODE.fullmatch(file.name) for file in path.iterdir())
    if not is_hdf5(path):
        return False
    with blaming(str(path)), open_file(path) as file:
        return is_group(child(file, "observations")) and child(file, "data") is None


class AlohaSource(Hdf5Source):
    """Holds one file open at a time. An episode has the number that its file has."""

    def __init__(self, path: Path) -> None:
        self._folder = path if path.is_dir() else path.parent
        self._file: Any = None
        self._name = ""
        files, warnings = _episode_files(path) if path.is_dir() else ({0: path}, [])
        demos, faults, fps = [], [], None
        for number, file in files.items():
            try:
                with blaming(str(file)), open_file(file) as opened:
                    demos.append(describe(file.name, number, opened))
                    fps = fps or valid_fps(opened.attrs.get("fps", opened.attrs.get("frame_rate")))
            except DataError as error:
                faults.append((file.name, error))
        if not demos:
            raise faults[0][1]
        if faults:
            warnings.append(f"{some([name for name, _ in faults])} of {path} are left out. {faults[0][1]}")
        super().__init__(path, demos, LAYOUT, fps=fps or FPS, warnings=warnings)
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
    """The files by their rising numbers, and warnings of those that are missing or misnamed."""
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
