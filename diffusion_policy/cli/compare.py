"""`diffusion-policy compare`."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import tyro

from diffusion_policy.cli.parsing import parse
from diffusion_policy.errors import DataError

if TYPE_CHECKING:
    from diffusion_policy.evaluation.comparison import Comparison
    from diffusion_policy.evaluation.on_data.data_comparison import DataComparison


@dataclass(frozen=True)
class Options:
    """Pair two results by seed or by recorded episode, and say whether they differ by more than noise."""

    a: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="A")]
    """An eval.json, its folder, or a run folder with one evaluation."""
    b: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="B")]
    """The other."""
    json: bool = False
    """Print only JSON."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "compare", arguments)

    from diffusion_policy.evaluation.comparison import compare
    from diffusion_policy.evaluation.on_data.data_comparison import DataComparison, compare_on_data, read_either
    from diffusion_policy.evaluation.on_data.data_result import DataResult
    from diffusion_policy.evaluation.result import Result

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


def _print_errors(outcome: "DataComparison") -> None:
    from diffusion_policy.datasets.source import printable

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
