"""`diffusion-policy compare`: test whether two evaluations, or two sets of trials, differ by more than noise."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from diffusion_policy.cli.parsing import parse
from diffusion_policy.errors import DataError

if TYPE_CHECKING:
    from diffusion_policy.evaluation.comparison import Comparison, DataComparison, TrialComparison


@dataclass(frozen=True)
class Options:
    """Say whether two results, or two sets of a robot's trials, differ by more than noise."""

    a: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="A")]
    """The first result: an eval.json, its folder, a run folder with one evaluation, or a folder of trials."""
    b: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="B")]
    """The second result, which must be of the same kind as the first."""
    json: bool = False
    """Print the comparison as JSON, and nothing else."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "compare", arguments)

    from diffusion_policy.datasets.formats.zarr.trials import is_trials
    from diffusion_policy.evaluation.comparison import (
        DataComparison,
        compare,
        compare_on_data,
        compare_trials,
        read_either,
    )
    from diffusion_policy.evaluation.offline.result import DataResult
    from diffusion_policy.evaluation.result import Result

    if is_trials(options.a) or is_trials(options.b):
        _print_trials(compare_trials(options.a, options.b), options)
        return
    a, b = read_either(options.a.expanduser()), read_either(options.b.expanduser())
    outcome: Comparison | DataComparison
    if isinstance(a, Result) and isinstance(b, Result):
        outcome = compare(a, b)
    elif isinstance(a, DataResult) and isinstance(b, DataResult):
        outcome = compare_on_data(a, b)
    else:
        raise DataError(
            "One result is of rollouts and the other of recorded data. Evaluate both with --data, or neither."
        )
    if options.json:
        print(json.dumps(asdict(outcome), indent=2))
        return
    print(f"A: {options.a}\nB: {options.b}")
    if isinstance(outcome, DataComparison):
        _print_errors(outcome)
    else:
        _print_rollouts(outcome)
    print(
        *outcome.notes, "This compares two policies. To compare two recipes, train each with several seeds.", sep="\n"
    )


def _print_trials(outcome: "TrialComparison", options: Options) -> None:
    if options.json:
        print(json.dumps(asdict(outcome), indent=2))
        return
    for label, path, score in [("A", options.a, outcome.a), ("B", options.b, outcome.b)]:
        rate = "{:.0%} (95%: {:.0%} to {:.0%})".format(score.rate, *score.interval)
        print(f"{label}: {path}: {score.successes} of {score.trials} trials succeeded, {rate}.")
    points = "{:+.0f} points (95%: {:+.0f} to {:+.0f})".format(
        *(100 * each for each in (outcome.difference, *outcome.interval))
    )
    winner = "B" if outcome.difference > 0 else "A"
    print(
        f"\nB - A: {points}.",
        f"{winner} is better by more than noise." if outcome.significant else "That is within noise.",
    )
    if more := outcome.more_trials:
        print(
            f"About {more.a} more trials of A and {more.b} of B would settle it: if the true difference is "
            f"{100 * more.difference:.0f} points, they show it four times in five. Run them all first."
        )
    for note in [*outcome.notes, "Alternate the two policies, since the light and the robot change during a day."]:
        print(note)


def _print_errors(outcome: "DataComparison") -> None:
    from diffusion_policy.errors import printable

    print(f"Recorded episodes paired: {outcome.episodes}\n")
    for name, figure in outcome.errors.items():
        verdict = "The difference is within noise" if figure.ratio.interval else "That may be noise"
        if figure.significant:
            verdict = f"{'B' if figure.b < figure.a else 'A'} is nearer to the recordings by more than noise"
        print(
            f"Error of the {printable(name)}: A {figure.a:.4g}, B {figure.b:.4g}. B's is {figure.ratio} A's. {verdict}."
        )
    print("A lower error does not prove more success.")


def _print_rollouts(outcome: "Comparison") -> None:
    print(f"Episodes paired by seed: {outcome.episodes}\n")
    rows = [("Score", outcome.score, ".3f", "better"), ("Success", outcome.success_rate, ".1%", "better")]
    for name, figure, form, more in [*rows, ("Mean length", outcome.mean_length, ".1f", "longer")]:
        if figure is None:
            print(f"{name}: not reported.")
            continue
        low, high = figure.interval
        winner = "B" if figure.difference > 0 else "A"
        verdict = f"{winner} is {more} by more than noise" if figure.significant else "The difference is within noise"
        print(f"{name}: A {figure.a:{form}}, B {figure.b:{form}}, B - A {figure.difference:+{form}}", end=" ")
        print(f"(95%: {low:+{form}} to {high:+{form}}). {verdict} (p = {figure.p_value:.2g}).")
    if outcome.success_rate:
        print(f"Episodes in which only A succeeds: {outcome.only_a_succeeds}. Only B: {outcome.only_b_succeeds}.")
