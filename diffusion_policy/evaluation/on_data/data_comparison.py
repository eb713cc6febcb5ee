"""Whether two policies' errors on the same recorded episodes differ by more than the luck of those episodes."""

from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from diffusion_policy.errors import DataError
from diffusion_policy.evaluation.on_data.data_result import DataResult
from diffusion_policy.evaluation.on_data.ratios import FEWEST_EPISODES, Ratio, paired_ratio
from diffusion_policy.evaluation.result import FORMAT_VERSION, Result, find_result, read_result
from diffusion_policy.storage import read_versioned_json


@dataclass(frozen=True)
class ErrorRatio:
    a: float
    b: float
    ratio: Ratio
    """B over A."""
    significant: bool


@dataclass(frozen=True)
class DataComparison:
    episodes: int
    """Those that both were measured on."""
    errors: dict[str, ErrorRatio]
    """For the joints and the gripper, or for all entries if the results cannot be paired by those."""
    notes: list[str]


def read_either(path: Path) -> Result | DataResult:
    """A result of rollouts, or of recorded data."""
    content = read_versioned_json(file := find_result(path), FORMAT_VERSION)
    try:
        return msgspec.convert(content, DataResult) if "errors_by_dimension" in content else read_result(file)
    except msgspec.ValidationError as error:
        raise DataError(f"{file} is not a result ({error}). Evaluate the policy again.") from error


def compare_on_data(a: DataResult, b: DataResult) -> DataComparison:
    if len(a.errors_by_dimension) != len(b.errors_by_dimension) or (a.names and b.names and a.names != b.names):
        raise DataError("The results are of different actions. Compare policies that predict the same columns.")
    notes = [
        f"{name} may have been trained on these episodes, which flatters it."
        for name, result in zip("AB", (a, b), strict=True)
        if not result.held_out
    ]
    if not (a.by_episode and b.by_episode):
        notes.append("A result lists no episodes, so they may not be the same. Evaluate it again for an interval.")
        return DataComparison(0, {"action": _compared(np.array([[a.error], [b.error]]))}, notes)
    episodes = [{each.mark: each.errors_by_step for each in result.by_episode} for result in (a, b)]
    if not (marks := sorted(episodes[0].keys() & episodes[1].keys())):
        raise DataError("The results have no episode in common. Evaluate both on episodes that neither was trained on.")
    if unpaired := len(episodes[0].keys() ^ episodes[1].keys()):
        notes.append(f"Episodes that only one of the two was measured on are left out: {unpaired}.")
    if len(marks) < FEWEST_EPISODES:
        notes.append(f"An interval needs {FEWEST_EPISODES} episodes. Evaluate both on more.")
    try:
        # (episodes, steps) for each part.
        tables = [
            {name: np.array([own[mark][name] for mark in marks]) for name in result.parts}
            for result, own in zip((a, b), episodes, strict=True)
        ]
        steps, most = (pick(each.shape[1] for table in tables for each in table.values()) for pick in (min, max))
    except (KeyError, ValueError) as error:
        raise DataError("A result's by_episode does not match its parts. Evaluate the policy again.") from error
    if steps < most:
        notes.append(f"The chunks differ in length, so only the first {steps} steps of each count.")
    if [part.entries for part in a.parts.values()] != [part.entries for part in b.parts.values()] or tables[
        0
    ].keys() != tables[1].keys():
        tables = [
            {"action": np.average(list(table.values()), 0, [len(part.entries) for part in result.parts.values()])}
            for result, table in zip((a, b), tables, strict=True)
        ]
    errors = {name: _compared(np.stack([table[name][:, :steps].mean(1) for table in tables])) for name in tables[0]}
    return DataComparison(len(marks), errors, notes)


def _compared(errors: np.ndarray) -> ErrorRatio:
    """From (2, episodes)."""
    a, b = errors.clip(min=1e-12)
    ratio = paired_ratio(b, a, np.arange(len(a)))
    significant = bool(ratio.interval) and (ratio.above(1) or ratio.below(1))
    return ErrorRatio(float(errors[0].mean()), float(errors[1].mean()), ratio, significant)
