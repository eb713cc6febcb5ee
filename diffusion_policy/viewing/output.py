"""Rerun's own program, which joins the recordings into one .rrd file and shows such a file in its window."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from diffusion_policy.errors import OutputError
from diffusion_policy.storage import move_into_place, scratch_path

Write = Callable[[bytes], object]
RERUN = (sys.executable, "-P", "-m", "rerun_cli")
"""With -P, a file of that name in the current folder is not run in its place."""
WINDOW_ARGUMENTS = ("--bind", "127.0.0.1", "--port", "auto", "--hide-welcome-screen", "--expect-data-soon")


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
    """Returns once the window is closed. Rerun gets the path: on its input, a file over 100 MB hangs it."""
    remedy = "Without a screen or a graphics driver, use --save FILE.rrd, and view that on another computer."
    with _rerun((str(path.absolute()), *WINDOW_ARGUMENTS), "Rerun's window failed", remedy):
        pass


@contextmanager
def _rerun(arguments: tuple[str, ...], failure: str, remedy: str) -> Iterator[Write]:
    import psutil

    # Rerun sends no usage statistics where CI is set. Its only other switch would change the user's own settings.
    environment = {**os.environ, "CI": "1", "NO_COLOR": "1"}
    environment.pop("FORCE_RERUN_ANALYTICS", None)
    with tempfile.TemporaryFile() as said:
        process = psutil.Popen([*RERUN, *arguments], stdin=subprocess.PIPE, stdout=said, stderr=said, env=environment)
        all_taken = False
        try:
            with suppress(BrokenPipeError), process.stdin:  # It has ended early, and has said why.
                yield process.stdin.write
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
