"""Whether two sets of a robot's trials differ by more than luck. No seed pairs them, so they are independent."""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist

from diffusion_policy.datasets.messages import some
from diffusion_policy.datasets.zarr.trials import TrialSource
from diffusion_policy.errors import DataError
from diffusion_policy.evaluation.statistics import Z_95, wilson_interval

POWER = 0.8
SMALLEST_DIFFERENCE = 0.1
"""A smaller difference than this would take more trials than anybody runs, so the count is for this one."""


@dataclass(frozen=True)
class Score:
    successes: int
    trials: int
    """Those that are marked."""
    rate: float
    interval: tuple[float, float]

    @classmethod
    def of(cls, successes: int, trials: int) -> "Score":
        return cls(successes, trials, successes / trials, wilson_interval(successes, trials))


@dataclass(frozen=True)
class MoreTrials:
    """With so many more of each, a true `difference` shows four times in five."""

    a: int
    b: int
    difference: float


@dataclass(frozen=True)
class TrialComparison:
    a: Score
    b: Score
    difference: float
    """B's success rate minus A's."""
    interval: tuple[float, float]
    significant: bool
    more_trials: MoreTrials | None
    """None if the difference is significant, or enough were run to have shown one."""
    notes: list[str]


def compare_trials(a: Path, b: Path) -> TrialComparison:
    scores, policies, speeds, notes = [], set(), [], []
    for label, path in {"A": a, "B": b}.items():
        with TrialSource(path) as source:
            trials = source.trials
            policies.add(source.policy)
        marked = [each for each in trials if each.success is not None]
        if not marked:
            raise DataError(f"None of the {len(trials)} trials in {path} is marked. Use `diffusion-policy mark` first.")
        if unmarked := [number for number, each in enumerate(trials) if each.success is None]:
            notes.append(f"Trials {some(unmarked)} of {label} are not marked, and are left out. Mark failures too.")
        scores.append(Score.of(sum(bool(each.success) for each in marked), len(marked)))
        speeds.append(sorted({each.speed for each in marked}))
    if speeds[0] != speeds[1] or speeds[0][1:]:
        listed = [" and ".join(f"{speed:g}" for speed in each) for each in speeds]
        notes.append(f"The trials ran at different speeds: A at {listed[0]}, and B at {listed[1]}.")
    if len(policies) == 1:
        notes.append("Both sets are of one policy.")
    return compare_scores(scores[0], scores[1], notes)


def compare_scores(a: Score, b: Score, notes: list[str]) -> TrialComparison:
    """The interval is Newcombe's (1998, method 10), which joins the two Wilson intervals and suits few trials."""
    difference = b.rate - a.rate
    low = difference - math.hypot(b.rate - b.interval[0], a.interval[1] - a.rate)
    high = difference + math.hypot(b.interval[1] - b.rate, a.rate - a.interval[0])
    significant = low > 0 or high < 0
    return TrialComparison(a, b, difference, (low, high), significant, None if significant else _more(a, b), notes)


def _more(a: Score, b: Score) -> MoreTrials | None:
    """By the usual size of a test of two proportions, at the observed rates."""
    gap = max(abs(b.rate - a.rate), SMALLEST_DIFFERENCE)
    mean = min(max((a.rate + b.rate) / 2, gap / 2), 1 - gap / 2)
    spread = math.sqrt(sum(rate * (1 - rate) for rate in (mean - gap / 2, mean + gap / 2)))
    each = math.ceil(((Z_95 * math.sqrt(2 * mean * (1 - mean)) + NormalDist().inv_cdf(POWER) * spread) / gap) ** 2)
    more = MoreTrials(max(each - a.trials, 0), max(each - b.trials, 0), gap)
    return more if more.a or more.b else None
