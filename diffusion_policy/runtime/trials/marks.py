"""Marking trials as successes or failures, from code or from the keyboard.

Each mark is a file of its own, so any process may set one at any time.
"""

import json
import os
import re
import signal
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from diffusion_policy.errors import DataError, SettingsError, UserError
from diffusion_policy.runtime.trials.arrays import stored_rows
from diffusion_policy.storage import write_json

ATTRIBUTE = "trials"
"""The root attribute that makes a zarr a set of trials."""
ENDS = "meta/episode_ends"
NOTHING_TO_MARK = "No step of this trial was recorded, so it cannot be marked. Run it first."
OUTCOMES = {"s": True, "success": True, "f": False, "failure": False, "u": None, "unmarked": None}
KEYBOARD_HELP = (
    "After each trial, type s for a success or f for a failure, and Enter. `f 3` marks trial 3, and u unmarks."
)


def description_file(trial: int) -> str:
    return f"trials/{trial:06d}.json"


def mark_file(trial: int) -> str:
    return f"trials/{trial:06d}.mark.json"


def count_trials(folder: Path) -> int:
    """How many trials have begun, with any that is still running."""
    try:
        count = stored_rows(folder / ENDS) if ATTRIBUTE in json.loads((folder / ".zattrs").read_bytes()) else 0
    except (KeyError, OSError, TypeError, ValueError):
        count = 0
    if not count:
        raise DataError(f"{folder} holds no trials. Name the folder that the option `record` was given, after a run.")
    return count


def require_trials(folder: Path, trials: Iterable[int]) -> None:
    count = count_trials(folder)
    for trial in trials:
        if not isinstance(trial, int | np.integer) or not 0 <= trial < count:
            raise SettingsError(f"{folder} has no trial {trial!r}. Choose from 0 to {count - 1}.")


def require_outcome(success: object) -> bool:
    if not isinstance(success, bool | np.bool_):
        raise SettingsError(f"success is {success!r}. Give True or False.")
    return bool(success)


def mark_trial(folder: str | os.PathLike[str], success: bool | None, trial: int | None = None) -> int:
    """Mark a trial, by default the latest, as a success or a failure, and return its number. None removes the mark.

    Reversing a mark requires `trial`. If the last run recorded no step, the latest trial belongs to an earlier run, and
    would be changed by mistake.
    """
    path = Path(folder).expanduser()
    success = None if success is None else require_outcome(success)
    if trial is None:
        marks = read_marks(path)
        trial = len(marks) - 1
        if {marks[trial], success} == {True, False}:
            raise SettingsError(
                f"The latest trial in {path} is number {trial}, and it is already marked as a "
                f"{'failure' if success else 'success'}. If a later run left no step, it has no trial. To change this "
                f"mark, give its number, as in `{'s' if success else 'f'} {trial}`."
            )
    require_trials(path, [trial])
    write_json(path / mark_file(trial), {"success": success})
    return int(trial)


def read_marks(folder: Path) -> list[bool | None]:
    """Each trial's outcome, or None where it has no mark that can be read."""
    marks: list[bool | None] = [None] * count_trials(folder)
    for trial in range(len(marks)):
        with suppress(AttributeError, OSError, ValueError):
            marks[trial] = json.loads((folder / mark_file(trial)).read_bytes()).get("success")
    return marks


def tally(folder: Path) -> str:
    """A sentence that gives the successes among the marked trials in `folder`, and lists the unmarked trials."""
    marks = read_marks(folder)
    unmarked = [trial for trial, success in enumerate(marks) if success is None]
    rest = f" Not marked: {', '.join(map(str, unmarked[-10:]))}{' and others' * (len(unmarked) > 10)}." * bool(unmarked)
    return f"So far {marks.count(True)} of {len(marks) - len(unmarked)} succeeded.{rest}"


def mark_from_keyboard(folder: Path) -> None:
    """Mark the latest trial at each line that is typed, until the input ends."""
    print(KEYBOARD_HELP, flush=True)
    if hasattr(signal, "SIGTTIN") and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # Reading would otherwise suspend a server in the background.
    with suppress(OSError):
        for line in filter(None, map(str.strip, sys.stdin)):
            typed = re.fullmatch(r"([a-z]+)\s*(\d{1,9})?", line.lower())
            if not typed or typed[1] not in OUTCOMES:
                print(KEYBOARD_HELP, flush=True)
                continue
            try:
                mark_and_say(folder, OUTCOMES[typed[1]], [None if typed[2] is None else int(typed[2])])
            except UserError as error:
                print(f"error: {error}", file=sys.stderr, flush=True)


def ask_about(folder: Path, trials: Sequence[int]) -> None:
    """Ask on the terminal whether each of `trials` succeeded, and store the marks."""
    with suppress(EOFError, KeyboardInterrupt, OSError):
        for trial in trials:
            question = f"Did trial {trial} in {folder} succeed? Type s, f, or nothing to mark it later: "
            while (typed := input(question).strip().lower() or "u") not in OUTCOMES:
                pass
            mark_and_say(folder, OUTCOMES[typed], [trial])


def mark_and_say(folder: Path, success: bool | None, trials: Sequence[int | None]) -> None:
    marked = [mark_trial(folder, success, trial) for trial in trials]
    outcome = {True: "success", False: "failure", None: "unmarked"}[success]
    print(f"Trial{'s' * (len(marked) > 1)} {', '.join(map(str, marked))}: {outcome}. {tally(folder)}", flush=True)
