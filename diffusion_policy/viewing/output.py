"""Rerun's own program, which joins the recordings into one .rrd file and shows such a file in its window."""

import logging
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from diffusion_policy.errors import DataError, OutputError
from diffusion_policy.storage import move_into_place, scratch_path

log = logging.getLogger(__name__)

Write = Callable[[bytes], object]
RERUN = (sys.executable, "-P", "-m", "rerun_cli")
"""With -P, a file of that name in the current folder is not run in its place."""
WINDOW_ARGUMENTS = ("--bind", "127.0.0.1", "--port", "auto", "--hide-welcome-screen", "--expect-data-soon")
MOST_LOADED_BYTES = 2**30
"""From its input, Rerun loads a file whole. Given the path, it loads an episode only when that is chosen, but first
takes a time that grows with the square of their number. So only larger files are given by their path."""


def require_new_file(path: Path) -> None:
    if path.suffix != ".rrd":
        raise OutputError(f"Rerun opens a recording by its suffix, and {path} has another. End it in .rrd.")
    if os.path.lexists(path):
        raise OutputError(f"{path} already exists, and nothing is overwritten. Choose another with --save.")


@contextmanager
def writing(path: Path) -> Iterator[Write]:
    """Yield a function that takes encoded recordings. The file appears only when it is complete."""
    remedy = "Check space and permissions, or choose another place with --save."
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Each piece arrives with an index of its own, which cannot simply be appended. `filter` streams them under one.
        with scratch_path(path) as partial:
            with _rerun(
                ("rrd", "filter", "--output", str(partial.absolute())), f"Cannot write {path}", remedy
            ) as write:
                yield write
            move_into_place(partial, path)
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror or error}. {remedy}") from error


def show(path: Path) -> None:
    """Returns once the window is closed."""
    remedy = "Without a screen or a graphics driver, use --save FILE.rrd, and view that on another computer."
    try:
        with path.open("rb") as file:
            whole = path.stat().st_size <= MOST_LOADED_BYTES
            place = "are listed on Rerun's left" if whole else "open from the dataset's name at Rerun's top left"
            log.info("The episodes %s. Close its window to end this.", place)
            arguments = ("-" if whole else str(path.absolute()), *WINDOW_ARGUMENTS)
            with _rerun(arguments, "Rerun's window failed", remedy, file):
                pass
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror or error}. Check its permissions.") from error


@contextmanager
def _rerun(arguments: tuple[str, ...], failure: str, remedy: str, file: BinaryIO | None = None) -> Iterator[Write]:
    """Its input is `file`, or else what is written to the function that this yields."""
    import psutil

    # Rerun sends no usage statistics where CI is set. Its only other switch would change the user's own settings.
    environment = {**os.environ, "CI": "1", "NO_COLOR": "1"}
    environment.pop("FORCE_RERUN_ANALYTICS", None)
    with tempfile.TemporaryFile() as said:
        process = psutil.Popen(
            [*RERUN, *arguments], stdin=file or subprocess.PIPE, stdout=said, stderr=said, env=environment
        )
        all_taken = False
        try:
            with suppress(BrokenPipeError), file or process.stdin as stream:  # It has ended early, and has said why.
                yield stream.write
                all_taken = True
            status = process.wait()
        except BaseException:
            with suppress(psutil.NoSuchProcess):  # That Python only launches the program itself.
                for each in (*process.children(recursive=True), process):
                    each.kill()
            process.wait()
            raise
        if status or not all_taken:
            said.seek(0)
            lines = said.read().decode(errors="replace").strip().splitlines() or [f"exit status {status}"]
            cause = next((line for line in reversed(lines) if "error" in line.lower()), lines[-1])
            cause = re.sub(r"^.*\.rs:\d+: ", "", cause).strip(" .")  # Its place in Rerun's source helps nobody.
            raise OutputError(f"{failure} ({cause}). {remedy}")
