"""`diffusion-policy view`: show a dataset or a set of trials in Rerun."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro

from diffusion_policy.cli.parsing import EpisodeOptions, parse, print_next
from diffusion_policy.terminal import tidy_when_killed

MAX_PRINTED_ALARMS = 20


@dataclass(frozen=True)
class Options(EpisodeOptions):
    """Watch a dataset or a set of trials in Rerun: its cameras, and each joint's state against its action."""

    data: Annotated[str, tyro.conf.Positional, tyro.conf.arg(metavar="DATA")]
    """What to show: a dataset's path, Hub id or name, a folder of trials, or a saved .rrd file."""
    policy: str | None = None
    """Also show this policy's image crops, detected hands and objects, predicted actions and run-time alarms."""
    instruction: str | None = None
    """The instruction for a multi-task policy. It replaces the one that the dataset gives."""
    save: Path | None = None
    """Save the recording to this new .rrd file, and open no window."""


@tidy_when_killed()
def main(arguments: list[str]) -> None:
    options = parse(Options, "view", arguments)

    from diffusion_policy.errors import printable
    from diffusion_policy.evaluation.viewer.view import view

    viewed = view(**vars(options))
    alarms = [(number, each) for number, events in viewed.events.items() for each in events if each.kind == "alarm"]
    for number, alarm in alarms[:MAX_PRINTED_ALARMS]:
        print(printable(f"Alarm in episode {number}, step {alarm.step}: {alarm.message}"))
    if len(alarms) > MAX_PRINTED_ALARMS:
        print(f"The recordings have {len(alarms) - MAX_PRINTED_ALARMS:,} more alarms.")
    if viewed.path:
        count, size_mb = len(viewed.events), viewed.path.stat().st_size / 1e6
        print(f"Wrote {count} episode{'s' * (count > 1)}, {size_mb:.1f} MB, to {viewed.path}")
        print_next("view", viewed.path)
