"""Where the recordings go: into Rerun's window, or into one .rrd file.

Either way they are piped to Rerun's own program, so a slow reader holds the writer back and nothing piles up in memory.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from diffusion_policy.errors import OutputError
from diffusion_policy.storage import make_folder, move_into_place, scratch_path

Write = Callable[[bytes], object]
RERUN = (sys.executable, "-m", "rerun")
WINDOW_ARGUMENTS = ("-", "--bind", "127.0.0.1", "--port", "auto", "--hide-welcome-screen", "--expect-data-soon")


def require_new_file(path: Path) -> None:
    if path.suffix != ".rrd":
        raise OutputError(f"Rerun opens a recording by its suffix, and {path} has another. End it in .rrd.")
    if os.path.lexists(path):
        raise OutputError(f"{path} already exists, and nothing is overwritten. Choose another with --save.")


@contextmanager
def to_file(path: Path) -> Iterator[Write]:
    """The file appears only when it is complete."""
    try:
        make_folder(path.parent)
        # Each episode arrives as a stream with an index of its own. `filter` rewrites them under one index.
        with scratch_path(path) as partial:
            arguments = ("rrd", "filter", "--output", str(partial.absolute()))
            with _rerun(arguments, f"Cannot write {path}", "Check space and permissions.") as write:
                yield write
            move_into_place(partial, path)
    except OSError as error:
        raise OutputError(f"Cannot write {path}: {error.strerror or error}. Check space and permissions.") from error


@contextmanager
def to_window() -> Iterator[Write]:
    """The block ends early if the window is closed, and otherwise waits for that."""
    remedy = "Without a screen or a graphics driver, add --save FILE.rrd, and open that on another computer."
    with _rerun(WINDOW_ARGUMENTS, "Rerun's window failed", remedy) as write:
        yield write


@contextmanager
def _rerun(arguments: tuple[str, ...], failure: str, remedy: str) -> Iterator[Write]:
    import psutil

    # Rerun sends no usage statistics where CI is set. Its only other switch would change the user's own settings.
    environment = {**os.environ, "CI": "1", "NO_COLOR": "1"}
    environment.pop("FORCE_RERUN_ANALYTICS", None)
    with tempfile.TemporaryFile() as said:
        process = psutil.Popen([*RERUN, *arguments], stdin=subprocess.PIPE, stdout=said, stderr=said, env=environment)

        def write(data: bytes) -> None:
            process.stdin.write(data)
            process.stdin.flush()

        try:
            with suppress(BrokenPipeError):  # Its exit status tells whether it was closed or has failed.
                yield write
                process.stdin.close()
            status = process.wait()
        except BaseException:
            with suppress(psutil.NoSuchProcess):  # `python -m rerun` only launches the program itself.
                for each in (*process.children(recursive=True), process):
                    each.kill()
            process.wait()
            raise
        finally:
            with suppress(OSError):
                process.stdin.close()
        if status:
            said.seek(0)
            lines = said.read().decode(errors="replace").strip().splitlines() or [f"exit status {status}"]
            cause = next((line for line in reversed(lines) if "error" in line.lower()), lines[-1])
            raise OutputError(f"{failure} ({cause.strip()}). {remedy}")
