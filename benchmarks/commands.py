"""Time everything that users call, as a command and from Python, beside the least that the work could take.

    python benchmarks/commands.py SMALL LARGE

SMALL and LARGE are LeRobot datasets with videos. It needs the `lerobot`, `onnx`, `serve` and `view` extras. A command
is timed in a new process with an empty cache, so its floor includes starting Python and importing the libraries that
any such program needs. The Python form is timed after those imports, and its floor leaves them out.
"""

import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
import tyro
from numcodecs import Zstd

import diffusion_policy
from deploy import served
from diffusion_policy.datasets.writer import QUICK_LEVEL
from diffusion_policy.evaluation.result import Result
from diffusion_policy.runtime.observations import blank_history
from pusht_sim import PushTImageEnv
from timing import seconds

COMMAND = (sys.executable, "-m", "diffusion_policy")
PUSHT_POLICY, PUSHT_EPISODES = "pusht-image", {"small": 10, "large": 200}
SMALLEST_EXPORT = "torch.onnx.export(torch.nn.Linear(2, 2).eval(), (torch.zeros(1, 2),), dynamo=True, verbose=False)"
TRAINING_UPDATES = 5


class FirstUpdateError(Exception):
    """Raised from the metrics callback, to stop a training run at its first update."""


@dataclass
class Table:
    """Times one row after another, each with a folder and a cache of its own, and prints it."""

    folder: Path
    numbers = count()

    def new_path(self, suffix: str = "") -> Path:
        return self.folder / f"{next(self.numbers)}{suffix}"

    def cold_seconds(self, work: Callable[[], object]) -> float:
        os.environ["DIFFUSION_POLICY_CACHE"] = str(self.new_path())
        return seconds(work, 1, 0)

    def row(
        self,
        label: str,
        floor: str,
        imports_s: float,
        work_s: float,
        command: Callable[[], object] | None,
        python: Callable[[], object] | None = None,
    ) -> None:
        """`imports_s` and `work_s` are the two parts of the floor."""
        cells = []
        for form, floor_s in ((command, imports_s + work_s), (python, work_s)):
            spent_s = self.cold_seconds(form) if form else 0
            ratio = f" ({spent_s / floor_s:.1f})" if floor_s else ""
            cells.append(f"{spent_s:.2f} s{ratio}" if form else "")
        print(f"| {label} | {floor}: {imports_s:.2f} + {work_s:.2f} s | {' | '.join(cells)} |", flush=True)


def run(*words: object) -> None:
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)


def script_seconds(code: str) -> float:
    return seconds(lambda: run(sys.executable, "-c", code), 1)


def decoding_seconds(videos: list[Path], compress: Callable[[np.ndarray], object] = len) -> float:
    """The time to decode every frame to RGB and `compress` it, with a video on each core."""

    def decode(video: Path) -> None:
        with av.open(str(video)) as container:
            container.streams.video[0].codec_context.thread_count = 1
            converter = av.video.reformatter.VideoReformatter()
            for frame in container.decode(video=0):
                compress(converter.reformat(frame, format="rgb24").to_ndarray())

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return seconds(lambda: list(pool.map(decode, videos)), 1, 0)


def simulator_seconds(result: Result) -> float:
    """The time that the simulator takes to play and draw as many steps as the result's episodes had."""
    env = PushTImageEnv(legacy=True)

    def play() -> None:
        for episode in result.episodes:
            env.reset(seed=episode.seed)
            for action in np.linspace([100, 100], [400, 400], episode.length):
                env.step(action)

    return seconds(play, 1, 0)


def train_command_to_first_update(data: Path, out: Path) -> None:
    metrics = out / "metrics.jsonl"
    with subprocess.Popen([*COMMAND, "train", "--data", data, "--out", out], stderr=subprocess.DEVNULL) as process:
        while not (metrics.exists() and metrics.stat().st_size):
            if process.poll() is not None:
                raise SystemExit(f"`train --data {data}` ended before its first update. Run it to see why.")
            time.sleep(0.02)
        process.kill()


def train_to_first_update(data: Path, out: Path) -> None:
    def stop(_: dict[str, Any]) -> None:
        raise FirstUpdateError

    with suppress(FirstUpdateError):
        diffusion_policy.train(data, out=out, progress=False, on_metrics=stop)


def print_request(size: str, run_folder: Path) -> None:
    policy = diffusion_policy.load(run_folder, device="cpu")
    history = blank_history(policy.spec)
    local_ms = 1e3 * seconds(lambda: policy.predict(history, seed=0), 100, 3)

    def cell(url: str) -> str:
        with diffusion_policy.load(url) as remote:
            served_ms = 1e3 * seconds(lambda: remote.predict(history, seed=0), 100, 3)
        return f"{served_ms:.1f} ms ({served_ms / local_ms:.1f})"

    with served(str(run_folder)) as (url, _):
        command = cell(url)
    with diffusion_policy.PolicyServer(policy, port=0) as server:
        print(f"| A served request, {size} | `predict`: {local_ms:.1f} ms | {command} | {cell(server.url)} |")


def measure(table: Table, size: str, data: Path, imports_s: dict[str, float]) -> None:
    new, row, videos = table.new_path, table.row, sorted(data.rglob("*.mp4"))
    decoding_s = decoding_seconds(videos)
    row(f"`inspect`, {size}", "Decoding", imports_s["data"], decoding_s, lambda: run(*COMMAND, "inspect", data))
    row(
        f"`convert`, {size}",
        "Decoding and zstd",
        imports_s["data"],
        decoding_seconds(videos, Zstd(QUICK_LEVEL).encode),
        lambda: run(*COMMAND, "convert", data, new()),
    )
    row(
        f"`train` to its first update, {size}",
        "Decoding",
        imports_s["training"],
        decoding_s,
        lambda: train_command_to_first_update(data, new()),
        lambda: train_to_first_update(data, new()),
    )

    episodes = PUSHT_EPISODES[size]
    row(
        f"`eval`, {episodes} episodes of Push-T",
        "The simulator",
        imports_s["torch"],
        simulator_seconds(diffusion_policy.evaluate(PUSHT_POLICY, episodes, progress=False)),
        lambda: run(*COMMAND, "eval", PUSHT_POLICY, "--episodes", episodes, "--out", new()),
        lambda: diffusion_policy.evaluate(PUSHT_POLICY, episodes, progress=False),
    )

    trained = diffusion_policy.train(data, out=new(), steps=TRAINING_UPDATES, holdout=0.2, progress=False).out
    row(
        f"`eval --data`, {size}",
        "Decoding",
        imports_s["torch"],
        decoding_s,
        lambda: run(*COMMAND, "eval", trained, "--data", data, "--out", new()),
        lambda: diffusion_policy.evaluate_on_data(trained, data, progress=False),
    )
    row(
        f"`export`, {size}",
        "Exporting one layer",
        imports_s["export"],
        0,
        lambda: run(*COMMAND, "export", trained, "--out", new()),
        lambda: diffusion_policy.export(trained, new()),
    )
    row(
        f"`load`, {size}",
        "Importing torch",
        imports_s["torch"],
        0,
        lambda: run(sys.executable, "-c", "import diffusion_policy, sys; diffusion_policy.load(sys.argv[1])", trained),
        lambda: diffusion_policy.load(trained),
    )
    print_request(size, trained)
    row(
        f"`view --save`, {size}",
        "Decoding and JPEG",
        imports_s["viewer"],
        decoding_seconds(videos, lambda frame: cv2.imencode(".jpeg", frame)),
        lambda: run(*COMMAND, "view", data, "--save", new(".rrd")),
        lambda: diffusion_policy.view(data, save=new(".rrd"), progress=False),
    )


def main(small: Path, large: Path, /) -> None:
    logging.disable(logging.WARNING)
    imports_s = {
        "data": script_seconds("import av, numpy, pyarrow.parquet"),
        "torch": script_seconds("import torch"),
        "training": script_seconds("import av, pyarrow.parquet, torch; torch.optim.AdamW([torch.zeros(1)])"),
        "export": script_seconds(f"import torch; {SMALLEST_EXPORT}"),
        "viewer": script_seconds("import av, pyarrow.parquet, rerun"),
    }
    print("| | Floor: imports + work | Command (over its floor) | Python (over its floor) |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for size, data in (("small", small), ("large", large)):
            measure(Table(Path(folder)), size, data, imports_s)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
