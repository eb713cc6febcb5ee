"""The outcome of an evaluation on recorded data. A field with a default may be absent from an older `eval.json`."""

import textwrap
from dataclasses import dataclass, field
from typing import Literal

from diffusion_policy.errors import printable
from diffusion_policy.evaluation.statistics import Ratio

Status = Literal["good", "problem", "unsure", "note"]
WIDTH = 100


@dataclass(frozen=True)
class Finding:
    """One point of the verdict on a policy."""

    topic: str
    status: Status
    text: str
    advice: str = ""
    """What the user should do next."""


@dataclass(frozen=True)
class PartErrors:
    """The errors in one part of the action: the joints, or the gripper."""

    entries: list[int]
    error: float
    interval: tuple[float, float] | None
    baseline_error: float
    repeat_error: float
    over_baseline: Ratio
    over_repeat: Ratio


@dataclass(frozen=True)
class EpisodeErrors:
    episode: int
    mark: str
    """A hash of the episode's actions, by which two results are paired."""
    windows: int
    errors_by_step: dict[str, list[float]]
    """The mean error at each timestep of the chunk, for each part of the action ("joints" and "gripper")."""


@dataclass(frozen=True)
class DatasetErrors:
    """The errors on one of several datasets. They are None if none of its episodes was measured."""

    name: str
    episodes: int
    error: float | None
    baseline_error: float | None

    def __str__(self) -> str:
        if not self.episodes:
            return "not measured, since it has no unseen episode or --windows is too low"
        episodes = f"{self.episodes} episode{'s' * (self.episodes > 1)}"
        return f"{self.error:.4g} on {episodes}, against {self.baseline_error:.4g} for the baseline"


@dataclass(frozen=True, kw_only=True)
class DataResult:
    """The result of an offline evaluation. Errors are mean absolute errors of the executed actions, in their units."""

    action_error: float | None
    """The error on windows that training did not see. None if there are none, or if that is not known."""
    seen_action_error: float | None = None
    """The error on windows that training saw or may have seen. It is given only if `action_error` is None."""
    repeat_last_action_error: float
    shuffled_camera_errors: dict[str, float]
    """The action error for each camera when its frames are replaced by those of another window."""
    errors_by_dimension: list[float]
    repeat_errors_by_dimension: list[float]
    errors_by_task: dict[str, float] = field(default_factory=dict)
    repeat_errors_by_task: dict[str, float] = field(default_factory=dict)
    by_dataset: list[DatasetErrors] = field(default_factory=list)
    held_out: bool
    """Whether training is known not to have seen these windows."""
    windows: int
    names: list[str] = field(default_factory=list)
    baseline_errors_by_dimension: list[float] = field(default_factory=list)
    """The error in each action dimension of the baseline, a linear fit from the vectors that the policy observes."""
    parts: dict[str, PartErrors] = field(default_factory=dict)
    by_episode: list[EpisodeErrors] = field(default_factory=list)
    reaction: float | None = None
    """How far the policy turns towards the objects, as a fraction of how far the demonstrator did. None if unknown."""
    verdict: str = ""
    findings: list[Finding] = field(default_factory=list)

    @property
    def error(self) -> float:
        """The action error, whether the windows were held out or not."""
        return (self.seen_action_error or 0.0) if self.action_error is None else self.action_error

    def __str__(self) -> str:
        windows = f"{self.windows} windows of {len(self.by_episode)} episode{'s' * (len(self.by_episode) != 1)}"
        lines = [
            f"Held-out action error over {windows}: {self.error:.4g}"
            if self.held_out
            else f"No held-out figure. On {windows}, perhaps trained on: {self.error:.4g}",
            f"Repeating the last action: {self.repeat_last_action_error:.4g}",
        ]
        lines += [f"With {name} shuffled: {error:.4g}" for name, error in self.shuffled_camera_errors.items()]
        for task, error in self.errors_by_task.items():
            lines.append(f"  {task!r}: {error:.4g}, against {self.repeat_errors_by_task[task]:.4g} for repeating")
        lines += [f"  In {each.name}: {each}" for each in self.by_dataset]
        lines += ["", *self._table(), "", f"Verdict: {self.verdict}"]
        for each in self.findings:
            lines += _wrapped(each.text, f"  {each.status:<9}")
            lines += _wrapped(f"Next: {each.advice}", " " * 11) if each.advice else []
        return "\n".join(map(printable, lines))

    def _table(self) -> list[str]:
        width = max([8, *(len(name) + 2 for name in self.names)])
        lines = [f"{'':<{width}}  {'policy':<10} {'baseline':<10} repeating"]
        columns = self.errors_by_dimension, self.baseline_errors_by_dimension, self.repeat_errors_by_dimension
        for name, part in self.parts.items():
            interval = "(policy, 95%: {:.3g} to {:.3g})".format(*part.interval) if part.interval else ""
            rows = [(name, [part.error, part.baseline_error, part.repeat_error], interval)]
            if len(part.entries) > 1 or self.names[part.entries[0]] != name:
                rows += [(f"  {self.names[entry]}", [each[entry] for each in columns], "") for entry in part.entries]
            for title, errors, note in rows:
                lines.append(f"{title:<{width}}  {' '.join(f'{each:<10.3g}' for each in errors)} {note}".rstrip())
        return lines


def _wrapped(text: str, lead: str) -> list[str]:
    return textwrap.wrap(text, WIDTH, initial_indent=lead, subsequent_indent=" " * len(lead), break_on_hyphens=False)
