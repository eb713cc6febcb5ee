"""`diffusion-policy inspect`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from diffusion_policy.cli.parsing import EpisodeOptions, parse
from diffusion_policy.storage import require_unused

MOST_RANGES = 8
MOST_TASKS = 50


@dataclass(frozen=True)
class Options(EpisodeOptions):
    """Describe a dataset, and warn of what would spoil training."""

    data: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="DATA")]
    """A dataset's path, Hub id or name."""
    json: bool = False
    """Print only JSON."""
    out: Path | None = None
    """A new or empty folder for a contact sheet of each camera, and plots of the actions and the lengths."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "inspect", arguments)

    from diffusion_policy.datasets.source import printable
    from diffusion_policy.evaluation.on_data.inspection import inspect
    from diffusion_policy.tasks.named_data import open_data

    out, pictures = options.out and options.out.expanduser(), []
    if out:
        require_unused(out)
    with open_data(options.data, episodes=options.episodes, skip_episodes=options.skip_episodes) as source:
        summary = inspect(source)
        if out:
            from diffusion_policy.evaluation.on_data.inspection_plots import write_pictures

            pictures = [str(path) for path in write_pictures(source, summary["action"], out)]
    if options.json:
        print(json.dumps({**summary, "pictures": pictures}, indent=2))
        return
    lines = [*_describe(summary), f"pictures: {', '.join(pictures) or 'add --out DIR to get them'}"]
    print("\n".join(map(printable, lines)))


def _describe(summary: dict[str, Any]) -> list[str]:
    lines = [f"episodes: {summary['episodes']}", f"steps: {summary['steps']}"]
    lines.append("lengths: {min} to {max}, median {median:g}".format(**summary["lengths"]))
    lines += [f"source: {summary['source']}"] * bool(summary["source"]) + ["features:"]
    width = max(map(len, summary["features"]))
    for name, feature in summary["features"].items():
        low, high = feature["min"], feature["max"]
        if low is None:
            ranges = {"other": "not used in training", "text": ""}.get(feature["kind"], "see the warning")
        elif feature["kind"] != "vector":
            ranges = f"{low:.5g} to {high:.5g}"
        elif len(low) > MOST_RANGES:
            ranges = f"{min(low):.4g} to {max(high):.4g} overall"
        else:
            ranges = ", ".join(f"{first:.4g} to {last:.4g}" for first, last in zip(low, high, strict=True))
        kind = "action" if f"+{name}+" in f"+{summary['action']}+" else feature["kind"]
        ranges += " (not observed by default)" * (name in summary["bookkeeping"])
        lines.append(f"  {name:<{width}}  {kind:<6}  {tuple(feature['shape'])!s:<14} {ranges}")
    if tasks := summary["tasks"]:
        lines.append(f"tasks: {len(tasks):,}")
        lines += [f"  {text!r}: episodes {count:,}" for text, count in list(tasks.items())[:MOST_TASKS]]
    return [*lines, f"warnings: {len(summary['warnings']) or 'none'}", *(f"  {text}" for text in summary["warnings"])]
