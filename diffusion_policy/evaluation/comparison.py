"""Whether two results differ by more than the luck of their episodes. Pairing by seed removes that of the starts."""

import math
from dataclasses import dataclass

import numpy as np

from diffusion_policy.errors import DataError
from diffusion_policy.evaluation.result import Result
from diffusion_policy.evaluation.statistics import bootstrap_interval

LEVEL = 0.05
PERMUTATIONS = 10_000


@dataclass(frozen=True)
class Difference:
    a: float
    b: float
    difference: float
    """B minus A."""
    interval: tuple[float, float]
    p_value: float
    significant: bool


@dataclass(frozen=True)
class Comparison:
    episodes: int
    """The seeds that both played."""
    score: Difference
    success_rate: Difference | None
    """None if the environment does not report success, as are the two counts."""
    mean_length: Difference
    only_a_succeeds: int | None
    only_b_succeeds: int | None
    notes: list[str]


def compare(a: Result, b: Result) -> Comparison:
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
    if a.protocol.get("simulator") != b.protocol.get("simulator"):
        notes.append("The two were played in different simulators.")
    if a.protocol.get("latency", 0) != b.protocol.get("latency", 0):
        notes.append("The two were played with different latencies.")
    if a.protocol.get("speed", 1) != b.protocol.get("speed", 1):
        notes.append("The two were played at different speeds, and the slower had more steps.")
    if a.protocol.get("after_practice", False) != b.protocol.get("after_practice", False):
        notes.append("One of the two has practised, and the other is imitation alone.")
    score, length = (_difference(pairs, sign_flip_p_value(pairs[1] - pairs[0])) for pairs in (scores, lengths))
    # Some environments report success only when it comes, so where one result has any, the other has failed.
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
    """Two-sided: how often a mean this far from 0 comes up if each pair's order is a coin's toss."""
    generator, observed = np.random.default_rng(0), abs(differences.sum())
    differences = differences[differences != 0]
    sums = [(2.0 * generator.integers(2, size=len(differences)) - 1) @ differences for _ in range(PERMUTATIONS)]
    return (1 + int((np.abs(sums) >= observed - 1e-12).sum())) / (1 + PERMUTATIONS)


def mcnemar_p_value(only_a: int, only_b: int) -> float:
    """The exact two-sided test: a binomial one on the pairs that disagree."""
    total = only_a + only_b
    scale = math.lgamma(total + 1) - total * math.log(2)
    terms = (scale - math.lgamma(k + 1) - math.lgamma(total - k + 1) for k in range(min(only_a, only_b) + 1))
    return min(1.0, 2 * sum(map(math.exp, terms)))
