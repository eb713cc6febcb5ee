"""Testing whether two policies differ by more than chance: in rollouts, in a robot's trials, or on recorded data."""

import math
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist

import msgspec
import numpy as np

from diffusion_policy.datasets.formats.zarr.trials import TrialSource
from diffusion_policy.errors import DataError, some
from diffusion_policy.evaluation.offline.result import DataResult
from diffusion_policy.evaluation.result import FORMAT_VERSION, Result, find_result, read_result
from diffusion_policy.evaluation.statistics import (
    FEWEST_EPISODES,
    Ratio,
    bootstrap_interval,
    paired_ratio,
    wilson_interval,
)
from diffusion_policy.storage import read_versioned_json

LEVEL = 0.05
Z_95 = NormalDist().inv_cdf(1 - LEVEL / 2)
PERMUTATIONS = 10_000


@dataclass(frozen=True)
class Difference:
    a: float
    b: float
    difference: float
    """B's mean minus A's."""
    interval: tuple[float, float]
    p_value: float
    significant: bool


@dataclass(frozen=True)
class Comparison:
    episodes: int
    """The number of seeds that both policies played."""
    score: Difference
    success_rate: Difference | None
    """None if the environment does not report success, as are `only_a_succeeds` and `only_b_succeeds`."""
    mean_length: Difference
    only_a_succeeds: int | None
    only_b_succeeds: int | None
    notes: list[str]


def compare(a: Result, b: Result) -> Comparison:
    """Compare two results of rollouts. Pairing the episodes by seed removes the variance due to start states."""
    for key in ("env", "env_kwargs", "max_steps"):
        if a.protocol.get(key) != b.protocol.get(key):
            raise DataError(
                f"The results are of different tasks: {key} is {a.protocol.get(key)} in one and {b.protocol.get(key)} "
                "in the other. Evaluate both policies with the same --env and --env-kwargs."
            )
    by_seed = [
        {each.seed: (each.score, bool(each.success), each.length) for each in result.episodes} for result in (a, b)
    ]
    seeds = sorted(by_seed[0].keys() & by_seed[1].keys())
    if not seeds:
        raise DataError("The results have no seed in common. Evaluate both policies with the same --seed.")
    scores, successes, lengths = np.array([[played[seed] for seed in seeds] for played in by_seed]).transpose(2, 0, 1)
    only_a, only_b = int((successes[0] > successes[1]).sum()), int((successes[1] > successes[0]).sum())
    notes = []
    if unpaired := len(by_seed[0].keys() ^ by_seed[1].keys()):
        notes.append(f"Episodes that only one of the two played are left out: {unpaired}.")
    for key, default, note in [
        ("simulator", None, "The two were played in different simulators."),
        ("latency", 0, "The two were played with different latencies."),
        ("speed", 1, "The two were played at different speeds, and the slower had more steps."),
        ("after_practice", False, "One of the two has practised, and the other is imitation alone."),
    ]:
        if a.protocol.get(key, default) != b.protocol.get(key, default):
            notes.append(note)
    score, length = (_difference(pairs, sign_flip_p_value(pairs[1] - pairs[0])) for pairs in (scores, lengths))
    # Some environments report success only when it happens, so if just one result has a rate, the other's rate is 0.
    if a.success_rate is None and b.success_rate is None:
        return Comparison(len(seeds), score, None, length, None, None, notes)
    success = _difference(successes, mcnemar_p_value(only_a, only_b))
    return Comparison(len(seeds), score, success, length, only_a, only_b, notes)


def _difference(pairs: np.ndarray, p_value: float) -> Difference:
    a, b = pairs.mean(1).tolist()
    widest = max(1.0, abs(a), abs(b), abs(b - a))  # One pair says nothing about the spread.
    interval = bootstrap_interval((pairs[1] - pairs[0]).tolist()) if pairs.shape[1] > 1 else (-widest, widest)
    return Difference(a, b, b - a, interval, p_value, p_value < LEVEL)


def sign_flip_p_value(differences: np.ndarray) -> float:
    """A two-sided permutation test: how often a mean this far from 0 comes up if each difference's sign is random."""
    generator, observed = np.random.default_rng(0), abs(differences.sum())
    differences = differences[differences != 0]
    sums = [(2.0 * generator.integers(2, size=len(differences)) - 1) @ differences for _ in range(PERMUTATIONS)]
    return (1 + int((np.abs(sums) >= observed - 1e-12).sum())) / (1 + PERMUTATIONS)


def mcnemar_p_value(only_a: int, only_b: int) -> float:
    """McNemar's exact two-sided test, which is a binomial test on the pairs that disagree."""
    from scipy.special import bdtr  # The binomial distribution function, without the slow import of scipy.stats.

    return min(1.0, 2 * float(bdtr(min(only_a, only_b), only_a + only_b, 0.5)))


POWER = 0.8
SMALLEST_DIFFERENCE = 0.1
"""The smallest difference in success rate that extra trials are sized to detect. A smaller one needs too many."""


@dataclass(frozen=True)
class Score:
    successes: int
    trials: int
    """The number of trials that are marked as a success or a failure."""
    rate: float
    interval: tuple[float, float]

    @classmethod
    def of(cls, successes: int, trials: int) -> "Score":
        return cls(successes, trials, successes / trials, wilson_interval(successes, trials))


@dataclass(frozen=True)
class MoreTrials:
    """The extra trials of policies A and B needed to detect a true `difference` in success rate with 80% power."""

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
    """The extra trials to run. None if the difference is significant, or if there were enough trials to detect one."""
    notes: list[str]


def compare_trials(a: Path, b: Path) -> TrialComparison:
    """Compare two folders of a robot's trials. No seed pairs them, so they are independent samples."""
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
    """Compare two success rates by Newcombe's interval (1998, method 10), which suits few trials."""
    difference = b.rate - a.rate
    low = difference - math.hypot(b.rate - b.interval[0], a.interval[1] - a.rate)
    high = difference + math.hypot(b.interval[1] - b.rate, a.rate - a.interval[0])
    significant = low > 0 or high < 0
    return TrialComparison(
        a, b, difference, (low, high), significant, None if significant else _more_trials(a, b), notes
    )


def _more_trials(a: Score, b: Score) -> MoreTrials | None:
    """Compute the extra trials needed, from the sample size of a two-proportion test at the observed rates."""
    gap = max(abs(b.rate - a.rate), SMALLEST_DIFFERENCE)
    mean = min(max((a.rate + b.rate) / 2, gap / 2), 1 - gap / 2)
    spread = math.sqrt(sum(rate * (1 - rate) for rate in (mean - gap / 2, mean + gap / 2)))
    each = math.ceil(((Z_95 * math.sqrt(2 * mean * (1 - mean)) + NormalDist().inv_cdf(POWER) * spread) / gap) ** 2)
    more = MoreTrials(max(each - a.trials, 0), max(each - b.trials, 0), gap)
    return more if more.a or more.b else None


@dataclass(frozen=True)
class ErrorRatio:
    a: float
    b: float
    ratio: Ratio
    """B's error divided by A's."""
    significant: bool


@dataclass(frozen=True)
class DataComparison:
    episodes: int
    """The number of episodes that both policies were measured on."""
    errors: dict[str, ErrorRatio]
    """The errors of "joints" and "gripper", or only of "action" if the two results split the action differently."""
    notes: list[str]


def read_either(path: Path) -> Result | DataResult:
    """Read a result of either kind: from rollouts, or from recorded data."""
    content = read_versioned_json(file := find_result(path), FORMAT_VERSION)
    try:
        return msgspec.convert(content, DataResult) if "errors_by_dimension" in content else read_result(file)
    except msgspec.ValidationError as error:
        raise DataError(f"{file} is not a result ({error}). Evaluate the policy again.") from error


def compare_on_data(a: DataResult, b: DataResult) -> DataComparison:
    """Compare two policies' errors on the same recorded episodes, which are paired by their hashes."""
    if len(a.errors_by_dimension) != len(b.errors_by_dimension) or (a.names and b.names and a.names != b.names):
        raise DataError("The results are of different actions. Compare policies that predict the same columns.")
    notes = [
        f"{name} may have been trained on these episodes, which flatters it."
        for name, result in zip("AB", (a, b), strict=True)
        if not result.held_out
    ]
    if not (a.by_episode and b.by_episode):
        notes.append("A result lists no episodes, so they may not be the same. Evaluate it again for an interval.")
        return DataComparison(0, {"action": _error_ratio(np.array([[a.error], [b.error]]))}, notes)
    episodes = [{each.mark: each.errors_by_step for each in result.by_episode} for result in (a, b)]
    if not (hashes := sorted(episodes[0].keys() & episodes[1].keys())):
        raise DataError("The results have no episode in common. Evaluate both on episodes that neither was trained on.")
    if unpaired := len(episodes[0].keys() ^ episodes[1].keys()):
        notes.append(f"Episodes that only one of the two was measured on are left out: {unpaired}.")
    if len(hashes) < FEWEST_EPISODES:
        notes.append(f"An interval needs {FEWEST_EPISODES} episodes. Evaluate both on more.")
    try:
        # (episodes, steps) for each part.
        tables = [
            {name: np.array([own[each][name] for each in hashes]) for name in result.parts}
            for result, own in zip((a, b), episodes, strict=True)
        ]
        steps, most = (pick(each.shape[1] for table in tables for each in table.values()) for pick in (min, max))
    except (KeyError, ValueError) as error:
        raise DataError("A result's by_episode does not match its parts. Evaluate the policy again.") from error
    if steps < most:
        notes.append(f"The chunks differ in length, so only the first {steps} steps of each count.")
    entries = [[part.entries for part in result.parts.values()] for result in (a, b)]
    if entries[0] != entries[1] or tables[0].keys() != tables[1].keys():
        tables = [
            {"action": np.average(list(table.values()), 0, [len(part) for part in parts])}
            for parts, table in zip(entries, tables, strict=True)
        ]
    errors = {name: _error_ratio(np.stack([table[name][:, :steps].mean(1) for table in tables])) for name in tables[0]}
    return DataComparison(len(hashes), errors, notes)


def _error_ratio(errors: np.ndarray) -> ErrorRatio:
    """Compare A's and B's `errors`, (2, episodes)."""
    a, b = errors.clip(min=1e-12)
    ratio = paired_ratio(b, a, np.arange(len(a)))
    significant = bool(ratio.interval) and (ratio.above(1) or ratio.below(1))
    return ErrorRatio(float(errors[0].mean()), float(errors[1].mean()), ratio, significant)
