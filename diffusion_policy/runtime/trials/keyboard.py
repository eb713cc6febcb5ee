"""Marking trials by typing."""

import re
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from diffusion_policy.errors import UserError
from diffusion_policy.runtime.trials.marks import mark_trial, tally

OUTCOMES = {"s": True, "success": True, "f": False, "failure": False, "u": None, "unmarked": None}
HOW = "After each trial, type s for a success or f for a failure, and Enter. `f 3` marks trial 3, and u unmarks."


def mark_from_keyboard(folder: Path) -> None:
    """Mark the latest trial at each line that is typed, until the input ends."""
    print(HOW, flush=True)
    if hasattr(signal, "SIGTTIN") and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTTIN, signal.SIG_IGN)  # Reading would otherwise suspend a server in the background.
    with suppress(OSError):
        for line in filter(None, map(str.strip, sys.stdin)):
            typed = re.fullmatch(r"([a-z]+)\s*(\d{1,9})?", line.lower())
            if not typed or typed[1] not in OUTCOMES:
                print(HOW, flush=True)
                continue
            try:
                mark_and_say(folder, OUTCOMES[typed[1]], [None if typed[2] is None else int(typed[2])])
            except UserError as error:
                print(f"error: {error}", file=sys.stderr, flush=True)


def ask_about(folder: Path, trials: Sequence[int]) -> None:
    """Ask how each of these trials went."""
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
