"""Progress on the terminal. It goes to standard error, so that standard output holds only results."""

import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

LINE_EVERY_S = 30.0
"""The seconds between the plain progress lines that replace the bar when output is a file or a pipe."""


@contextmanager
def tidy_when_killed() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into a normal exit within the block, so that unfinished files are removed."""
    names = ("SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ()
    numbers = [each for each in signal.Signals if each.name in names and signal.getsignal(each) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def progress_bar(title: str, total: float, *, enabled: bool = True) -> Iterator[Callable[[float, str], None]]:
    """Yield `update(done, note)`. The time left comes from the pace since the first update."""
    console = Console(stderr=True)
    live = console.is_terminal or console.is_jupyter
    columns = TextColumn(title), BarColumn(24), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    started = printed = time.monotonic()
    done_at_start: float | None = None

    def update(done: float, note: str) -> None:
        nonlocal started, printed, done_at_start
        now = time.monotonic()
        if done_at_start is None:
            started, done_at_start = now, done
        if done > done_at_start and now > started + 1:
            seconds_left = (now - started) * max(total - done, 0) / (done - done_at_start)
            note = f"ETA {timedelta(seconds=round(seconds_left))}  {note}"
        bar.update(task, completed=done, description=note)
        if enabled and not live and now > printed + LINE_EVERY_S:
            print(f"{title} {min(done / total, 1):4.0%}  {note}", file=sys.stderr, flush=True)
            printed = now

    bar = Progress(*columns, console=console, disable=not (enabled and live), refresh_per_second=2)
    task = bar.add_task("", total=total)
    if bar.disable:
        yield update
    else:
        with bar:
            yield update
