"""`diffusion-policy inspect`: describe a dataset, rank its episodes and print its warnings."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from diffusion_policy.cli.parsing import EpisodeOptions, parse, print_next
from diffusion_policy.spec import Spec
from diffusion_policy.storage import require_unused

# Limits on how much is printed. The JSON output has everything.
MAX_RANGES = 8
MAX_NAMES = 64
MAX_TASKS = 50
MIN_RANKED, MAX_RANKED = 10, 30


@dataclass(frozen=True)
class Options(EpisodeOptions):
    """Describe a dataset and its robot, rank its episodes, and warn of what would spoil training."""

    data: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="DATA")]
    """The dataset: a path, a Hub id or a named dataset."""
    profile: tuple[str, ...] = ()
    """Override parts of the robot profile (what each action entry commands), as train's --profile does, to see the
    effect before training."""
    json: bool = False
    """Print the full summary as JSON, and nothing else."""
    out: Path | None = None
    """A new or empty folder for contact sheets and plots. They show any flagged episodes first."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "inspect", arguments)

    from diffusion_policy.datasets.subset import as_ranges
    from diffusion_policy.errors import printable
    from diffusion_policy.evaluation.inspection import inspect
    from diffusion_policy.tasks.named_data import open_data

    out, pictures = options.out and options.out.expanduser(), []
    if out:
        require_unused(out)
    with open_data(options.data, episodes=options.episodes, skip_episodes=options.skip_episodes) as source:
        summary = inspect(source, options.profile)
        if out:
            from diffusion_policy.evaluation.inspection_plots import write_pictures

            pictures = [str(path) for path in write_pictures(source, summary["action"], out, summary["flagged"])]
    if options.json:
        print(json.dumps({**summary, "pictures": pictures}, indent=2))
        return
    lines = [*_describe(summary), *_profile(summary), *_ranking(summary, options.skip_episodes)]
    lines += [f"warnings: {len(summary['warnings']) or 'none'}", *(f"  {text}" for text in summary["warnings"])]
    lines.append(f"pictures: {', '.join(pictures) or 'add --out DIR to get them'}")
    print("\n".join(map(printable, lines)))
    if summary["flagged"]:
        print_next("view", options.data, "--episodes", as_ranges(summary["flagged"][:MAX_RANKED]))


def _describe(summary: dict[str, Any]) -> list[str]:
    lines = [f"episodes: {summary['episodes']}", f"steps: {summary['steps']}"]
    lines.append("lengths: {min} to {max}, median {median:g}".format(**summary["lengths"]))
    lines += [f"source: {summary['source']}"] * bool(summary["source"]) + ["features:"]
    width = max(map(len, summary["features"]))
    for name, feature in summary["features"].items():
        low, high = feature["min"], feature["max"]
        names = feature.get("names") if low and feature["kind"] == "vector" and 1 < len(low) <= MAX_NAMES else None
        if low is None:
            ranges = {"other": "not used in training", "text": ""}.get(feature["kind"], "see the warning")
        elif feature["kind"] != "vector":
            ranges = f"{low:.5g} to {high:.5g}"
        elif names or len(low) > MAX_RANGES:
            ranges = f"{min(low):.4g} to {max(high):.4g} overall"
        else:
            ranges = ", ".join(f"{first:.4g} to {last:.4g}" for first, last in zip(low, high, strict=True))
        kind = "action" if f"+{name}+" in f"+{summary['action']}+" else feature["kind"]
        ranges += " (not observed by default)" * (name in summary["bookkeeping"])
        lines.append(f"  {name:<{width}}  {kind:<6}  {tuple(feature['shape'])!s:<14} {ranges}")
        for entry, first, last in zip(names, low, high, strict=False) if names else ():
            lines.append(f"    {entry:<{width + 22}} {first:.4g} to {last:.4g}")
    if tasks := summary["tasks"]:
        lines.append(f"tasks: {len(tasks):,}")
        lines += [f"  {text!r}: episodes {count:,}" for text, count in list(tasks.items())[:MAX_TASKS]]
    return lines


def _profile(summary: dict[str, Any]) -> list[str]:
    from diffusion_policy.datasets.profile.statements import profile_table

    table = profile_table(Spec.from_plain(summary["profile"])) if summary["profile"] else []
    return ["profile:", *(f"  {line}" for line in table)] if table else []


def _ranking(summary: dict[str, Any], skipped: str | None) -> list[str]:
    from diffusion_policy.datasets.subset import as_ranges

    if summary["idle_share"] is None:
        return ["ranking: none, since there is no action to read"]
    lines = ["idle: {idle_share:.0%} of the steps, {trimmed_share:.0%} in starts and ends".format(**summary)]
    if (lag := summary["lag_steps"]) is not None:
        seconds = f" ({lag / summary['fps']:z.2f} s)" if summary["fps"] else ""
        lines.append(f"lag: an action shows in the state after {lag:z.1f} steps{seconds}")
    if not summary["ranking"]:
        return [*lines, "ranking: none, since too few episodes move to tell what is usual"]
    suspects = summary["skip_episodes"]
    lines.append("ranking, the worst first (a score counts deviations from the usual episode; --json has all):")
    for each in summary["ranking"][: min(max(MIN_RANKED, len(suspects)), MAX_RANKED)]:
        faults = "; ".join(each["faults"].values()) or "nothing stands out"
        lines.append(
            f" {'*' if each['episode'] in suspects else ' '}episode {each['episode']:<4} {each['score']:5.1f}  {faults}"
        )
    if not suspects:
        return [*lines, "  None is worth skipping."]
    flag = ",".join(filter(None, ["".join((skipped or "").split()), as_ranges(suspects)]))
    return [*lines, f"  Look at those with a *. To train without them: --skip-episodes {flag}"]
