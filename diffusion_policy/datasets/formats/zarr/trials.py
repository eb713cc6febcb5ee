"""Reading trials, the policy rollouts that a controller or server recorded: all to view, and successes to train on."""

import os
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from diffusion_policy.datasets.formats.zarr.array import StoredArray, read_header
from diffusion_policy.datasets.formats.zarr.files import find_root, open_files
from diffusion_policy.datasets.formats.zarr.source import ZarrSource
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.subset import Subset
from diffusion_policy.errors import COPY_AGAIN, DataError, some
from diffusion_policy.runtime.trials.arrays import is_stored_as_jpeg
from diffusion_policy.runtime.trials.folder import EASING, FORMAT_VERSION, HOLDING
from diffusion_policy.runtime.trials.marks import ATTRIBUTE, description_file, mark_file
from diffusion_policy.spec import Feature


@dataclass(frozen=True)
class TrialEvent:
    step: int
    """The step, counted from the trial's first row. An error that ended the trial lies one past its last row."""
    kind: str
    """One of alarm, hold, pause, error and gap."""
    message: str
    cause: str | None = None


@dataclass(frozen=True)
class Trial:
    started: str
    speed: float
    control_hz: float | None
    action_horizon: int
    every_step: bool
    ended: bool
    """False if the trial is still running, or its program was killed."""
    events: tuple[TrialEvent, ...]
    success: bool | None = None
    """None if nobody has marked the trial as a success or a failure."""


class Plans(NamedTuple):
    steps: np.ndarray
    """(count,): the step of the trial at which each plan (predicted action chunk) began to be executed."""
    actions: np.ndarray
    """(count, full_horizon, action size): each plan from its first step, before the safety guards, padded with NaN."""


class Commands(NamedTuple):
    steps: np.ndarray
    """(count,): the step of the trial in which each command was sent."""
    time_s: np.ndarray
    actions: np.ndarray
    """(count, action size)."""


@dataclass(frozen=True)
class _Declared:
    format_version: int
    policy: str
    columns: dict[str, str]


def holds_trials(source: EpisodeSource) -> bool:
    return isinstance(source, ZarrSource) and ATTRIBUTE in source.attributes


def is_trials(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is a folder or a zip of trials. Anything that cannot be read as a zarr is not."""
    try:
        with closing(open_files(Path(path).expanduser())) as files:
            return ATTRIBUTE in files.json(f"{find_root(files)}.zattrs")
    except (DataError, OSError):
        return False


class TrialSource(ZarrSource):
    """Reads every recorded trial as an episode, whatever its outcome, under the training data's column names."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(Path(path).expanduser())
        try:
            if not holds_trials(self):
                raise DataError(f"{self.path} holds no trials. Name the folder that the option `record` was given.")
            declared = self._parsed(self.attributes[ATTRIBUTE], _Declared, ".zattrs")
            if declared.format_version > FORMAT_VERSION:
                raise DataError(f"The trials in {self.path} are from a newer release. Upgrade this one.")
            described = self._files.entries(f"{self._root}trials/")
            self.trials = [self._trial(number, described) for number in range(len(self.episode_ends))]
        except DataError:
            self.close()
            raise
        self.policy = declared.policy
        """A hash that identifies the policy that ran the trials."""
        self.column_of = {key: declared.columns.get(key, key) for key in self.columns}
        """The column name of each of the policy's observations, and of "action"."""
        self._arrays = {self.column_of[key]: array for key, array in self._arrays.items()}
        self.columns = {self.column_of[key]: column for key, column in self.columns.items()}
        self.action_keys = tuple(self.column_of[key] for key in self.action_keys)
        self.attributes = {key: self.attributes[key] for key in ("source", "fps") if self.attributes.get(key)}
        frames = (Feature("image", each.shape) for each in self.columns.values() if each.kind == "image")
        self.quick_to_read = not any(map(is_stored_as_jpeg, frames))

    def plans(self, trial: int) -> Plans:
        return Plans(*self._rows_of(trial, "plans", "actions"))

    def sent(self, trial: int) -> Commands:
        """The commands sent to the robot in a trial. At a lower speed or in a faster loop, each step has several."""
        return Commands(*self._rows_of(trial, "sent", "time_s", "action"))

    def _rows_of(self, trial: int, group: str, *names: str) -> list[np.ndarray]:
        first, end = np.append(0, self.episode_ends)[trial : trial + 2]
        rows = self._array(f"{group}/row").read()
        own = slice(*np.searchsorted(rows, [first, end]).tolist())
        return [rows[own] - first, *(self._array(f"{group}/{name}").read(own) for name in names)]

    def _array(self, name: str) -> StoredArray:
        if (header := read_header(self._files, folder := f"{self._root}{name}/")) is None:
            raise DataError(f"{self.path} has lost {name}. {COPY_AGAIN}")
        return StoredArray(self._files, folder, header)

    def _trial(self, number: int, described: set[str]) -> Trial:
        name, mark = description_file(number), mark_file(number)
        trial = self._parsed(self._files.json(self._root + name), Trial, name)
        outcome = self._files.json(self._root + mark).get("success") if Path(mark).name in described else None
        return replace(trial, success=self._parsed(outcome, bool | None, mark))

    def _parsed(self, plain: Any, kind: Any, name: str) -> Any:
        try:
            return msgspec.convert(plain, kind)
        except msgspec.ValidationError as error:
            raise DataError(f"{name} in {self.path} is damaged ({error}). {COPY_AGAIN}") from error


class Successes(Subset):
    """The successful trials of `whole`, without the steps in which the controller eased in or held the robot still."""

    def __init__(self, whole: EpisodeSource, trials: list[Trial]) -> None:
        trials, lengths = [trials[number] for number in whole.episode_numbers], np.diff(whole.episode_ends, prepend=0)
        moving = ~(whole.read_all(HOLDING) + whole.read_all(EASING))[:, 0].astype(bool)
        counts = np.add.reduceat(moving, whole.episode_ends - lengths, dtype=np.int64)
        reasons = {
            "failed": [each.success is False for each in trials],
            "are not marked": [each.success is None for each in trials],
            "lack some of their steps": [
                bool(each.success and not (each.every_step and count))
                for each, count in zip(trials, counts, strict=True)
            ],
            "were paused, when the robot may have been moved": [
                bool(each.success and any(event.kind == "pause" for event in each.events)) for each in trials
            ],
        }
        kept = ~np.any(list(reasons.values()), 0)
        left_out = "; ".join(
            f"{some(whole.episode_numbers[own].tolist())} {reason}" for reason, own in reasons.items() if any(own)
        )
        if not kept.any():
            raise DataError(
                f"No trial in {whole.path} is data, since only whole, successful ones are: {left_out}. Mark those "
                "that succeeded with `diffusion-policy mark`, or look at them with `diffusion-policy view`."
            )
        super().__init__(whole, kept)
        self._mask = moving & np.repeat(kept, lengths)
        self._rows = np.flatnonzero(self._mask)
        self.episode_ends, self.steps = np.cumsum(counts[kept]), len(self._rows)
        if left_out:
            self.warn(f"Only {kept.sum()} of the {len(kept)} trials in {whole.path} are data: {left_out}.")

    def _kept_rows(self) -> np.ndarray:
        return self._mask

    def _spans(self, start: int, stop: int) -> list[tuple[int, int]]:
        rows = self._rows[start:stop]
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
        return [(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)] or [(0, 0)]
