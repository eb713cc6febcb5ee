"""`diffusion-policy mark`: label a robot's recorded trials as successes or failures."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

import tyro

from diffusion_policy.cli.parsing import parse
from diffusion_policy.errors import SettingsError


@dataclass(frozen=True)
class Options:
    """Mark recorded trials as successes or failures. It can run in a second terminal while they are recorded."""

    folder: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="TRIALS")]
    """The folder of trials that was given to --record."""
    outcome: Annotated[
        Literal["success", "failure", "unmarked"] | None, tyro.conf.Positional, tyro.conf.arg(metavar="OUTCOME")
    ] = None
    """The label: success, failure or unmarked. If it is left out, each line that you type marks the latest trial."""
    trials: tuple[int, ...] = ()
    """The numbers of the trials to mark, counted from 0. By default, the latest trial is marked."""


def main(arguments: list[str]) -> None:
    options = parse(Options, "mark", arguments)

    from diffusion_policy.runtime.trials.marks import OUTCOMES, mark_and_say, mark_from_keyboard, require_trials

    folder = options.folder.expanduser()
    if options.outcome:
        require_trials(folder, options.trials)  # So that a wrong number changes no mark.
        mark_and_say(folder, OUTCOMES[options.outcome], options.trials or [None])
    elif options.trials:
        raise SettingsError("--trials needs an outcome. Put success, failure or unmarked after the folder.")
    else:
        mark_from_keyboard(folder)
