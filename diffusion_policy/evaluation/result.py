"""An evaluation's outcome, and the `eval.json` that holds it."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
import numpy as np

from diffusion_policy.errors import DataError
from diffusion_policy.evaluation.rollout import Episode, Rollout
from diffusion_policy.evaluation.statistics import bootstrap_interval, wilson_interval
from diffusion_policy.storage import read_versioned_json, write_json

FORMAT_VERSION = 1
RESULT_FILE = "eval.json"


@dataclass(frozen=True)
class Smoothness:
    """Mean Euclidean norms of the action's changes, in its own units. Each is None if no episode was long enough."""

    jump: float | None = None
    """The change from the last action of one chunk to the first of the next."""
    step: float | None = None
    """The change from one action to the next within a chunk."""
    acceleration: float | None = None
    """The second difference of the actions over all steps. It also reveals a jump that is blended over several
    steps."""


class SmoothnessMeter:
    def __init__(self) -> None:
        self._sums, self._counts = np.zeros(3), np.zeros(3, int)

    def add(self, rollout: Rollout) -> None:
        steps, accelerations = (np.linalg.norm(np.diff(rollout.actions, n, 0), axis=1) for n in (1, 2))
        joins = rollout.switches[1:] - 1
        parts = steps[joins], np.delete(steps, joins), accelerations
        self._sums += [part.sum() for part in parts]
        self._counts += [len(part) for part in parts]

    def result(self) -> Smoothness:
        pairs = zip(self._sums.tolist(), self._counts.tolist(), strict=True)
        return Smoothness(*(total / count if count else None for total, count in pairs))


@dataclass(frozen=True)
class TaskFigures:
    """The outcome of the episodes that had one instruction."""

    episodes: int
    score: float
    success_rate: float | None
    success_interval: tuple[float, float] | None

    def __str__(self) -> str:
        if self.success_rate is None or self.success_interval is None:
            return f"score {self.score:.3f} in {self.episodes} episodes"
        interval = "{:.0%} to {:.0%}".format(*self.success_interval)
        return f"success {self.success_rate:.0%} of {self.episodes} (95%: {interval})"


@dataclass(frozen=True, kw_only=True)
class Result:
    score: float
    """The mean over episodes of the best reward."""
    score_interval: tuple[float, float]
    success_rate: float | None
    """The fraction of episodes that reached the goal. None if the environment does not report success."""
    success_interval: tuple[float, float] | None
    mean_length: float
    mean_total_reward: float = 0.0
    smoothness: Smoothness = field(default_factory=Smoothness)
    by_task: dict[str, TaskFigures] = field(default_factory=dict)
    """The outcome for each instruction that the environment gave."""
    protocol: dict[str, Any]
    episodes: tuple[Episode, ...]
    out: Path | None = None
    videos: tuple[Path, ...] = ()

    def __str__(self) -> str:
        success = "not reported"
        if self.success_rate is not None and self.success_interval:
            success = "{:.1%} (95%: {:.1%} to {:.1%})".format(self.success_rate, *self.success_interval)
        return (
            f"score {self.score:.3f} (95%: {self.score_interval[0]:.3f} to {self.score_interval[1]:.3f}), "
            f"success {success}, mean length {self.mean_length:.0f} steps, episodes {len(self.episodes)}"
        )

    def __repr__(self) -> str:
        return f"<Result: {self}>"


def summarise(episodes: Sequence[Episode], protocol: dict[str, Any]) -> Result:
    scores, successes = [episode.score for episode in episodes], sum(bool(each.success) for each in episodes)
    result = Result(
        score=fmean(scores),
        score_interval=bootstrap_interval(scores),
        success_rate=successes / len(episodes),
        success_interval=wilson_interval(successes, len(episodes)),
        mean_length=fmean(episode.length for episode in episodes),
        mean_total_reward=fmean(episode.total_reward for episode in episodes),
        by_task=_by_task(episodes),
        protocol=protocol,
        episodes=tuple(episodes),
    )
    return _as_reported(result)


def _by_task(episodes: Sequence[Episode]) -> dict[str, TaskFigures]:
    figures = {}
    for task in sorted({episode.task for episode in episodes if episode.task is not None}):
        own = [episode for episode in episodes if episode.task == task]
        successes, score = sum(bool(each.success) for each in own), fmean(each.score for each in own)
        figures[task] = TaskFigures(len(own), score, successes / len(own), wilson_interval(successes, len(own)))
    return figures


def _as_reported(result: Result) -> Result:
    """Set every success to None if the environment does not report success, so that it does not read as failure."""
    if result.success_rate or result.protocol.get("success", True):
        return result
    episodes = tuple(replace(episode, success=None) for episode in result.episodes)
    by_task = {task: replace(each, success_rate=None, success_interval=None) for task, each in result.by_task.items()}
    return replace(result, success_rate=None, success_interval=None, episodes=episodes, by_task=by_task)


def write_result(result: Result, folder: Path) -> None:
    content = {key: value for key, value in asdict(result).items() if key not in ("out", "videos")}
    write_json(folder / RESULT_FILE, {"format_version": FORMAT_VERSION, **content})


def find_result(path: Path) -> Path:
    """Find the `eval.json` at `path`: the file itself, its folder, or a run folder that has been evaluated once."""
    found = [file for file in (path, path / RESULT_FILE) if file.is_file()] or sorted(path.glob(f"*/{RESULT_FILE}"))
    if not found:
        raise DataError(f"There is no {RESULT_FILE} at {path}. Give the folder that `diffusion-policy eval` wrote.")
    if len(found) > 1:
        raise DataError(f"{path} holds several results. Give one of {', '.join(str(file.parent) for file in found)}.")
    return found[0]


def read_result(path: Path) -> Result:
    content = read_versioned_json(file := find_result(path), FORMAT_VERSION)
    try:
        result = msgspec.convert(content | {"out": None, "videos": ()}, Result)
    except msgspec.ValidationError as error:
        raise DataError(f"{file} is not a result ({error}). Evaluate the policy again.") from error
    if not all(math.isfinite(episode.score) for episode in result.episodes):
        raise DataError(f"{file} holds a score that is not finite. Evaluate the policy again.")
    return _as_reported(result)  # Files of version 0.1 give an unreported success as 0.
