"""Timing work here, and in other processes."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
ONE_THREAD = {
    "NUMBA_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
}


def seconds(work: Callable[[], object], repeats: int, warm_ups: int = 1) -> float:
    """The median time of `work`."""
    times = []
    for _ in range(warm_ups + repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times[warm_ups:])


def script_figures(python: str | Path, script: str, *arguments: object, one_core: bool = False) -> dict[str, Any]:
    """The JSON that a script in this folder prints last."""
    environment = {**os.environ, "SDL_VIDEODRIVER": "dummy", **(ONE_THREAD if one_core else {})}
    words = [str(word) for word in (python, FOLDER / script, *arguments)]
    output = subprocess.run(words, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def command(*arguments: object) -> tuple[float, float]:
    """The seconds and the peak megabytes of a whole `diffusion-policy` command."""
    words = [sys.executable, str(FOLDER / "peak_memory.py"), *map(str, arguments)]
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return time.perf_counter() - began, float(done.stdout.splitlines()[-1])
