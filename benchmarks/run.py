"""`make bench`: time us and our peers one after another on the same cores, and print the ratios."""

import argparse
import math
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import diffusion_policy
import pusht_data
from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.datasets.writer import write_episodes
from diffusion_policy.models.torch_policy import TorchPolicy
from diffusion_policy.training.learner import Learner
from diffusion_policy.training.parallel import ProcessGroup
from diffusion_policy.training.recipes.presets import PRESETS
from diffusion_policy.training.setup import prepare
from timing import command, script_figures, seconds

Rows = Iterator[tuple[str, str, str]]

WORKLOAD_STEPS = 50
NOTEBOOK_UPDATES = 100 * math.ceil(24_208 / 64)
"""100 epochs of the windows of the 206 demonstrations."""
LEROBOT_UPDATES = 200_000
CPU = ProcessGroup(torch.device("cpu"))


def bundled_episodes() -> list[dict[str, np.ndarray]]:
    with open_source(pusht_data.DEMONSTRATIONS) as source:
        columns = {name: np.split(source.read_all(name), source.episode_ends[:-1]) for name in source.columns}
    return [dict(zip(columns, arrays, strict=True)) for arrays in zip(*columns.values(), strict=True)]


def simulators(peer: Path, folder: Path) -> Rows:
    """All three replay the same pushes, so all three meet the same contacts."""
    episodes = [episode for episode in bundled_episodes() if len(episode["action"]) >= WORKLOAD_STEPS]
    workload = folder / "workload.npz"
    starts = np.array([episode["state"][0] for episode in episodes], float)
    np.savez(
        workload, starts=starts, actions=np.array([episode["action"][:WORKLOAD_STEPS] for episode in episodes], float)
    )
    theirs = script_figures(peer, "peers/gym_pusht_speed.py", workload, one_core=True)
    ours = script_figures(sys.executable, "simulator_speed.py", workload, one_core=True)
    everywhere = script_figures(sys.executable, "simulator_speed.py", workload)["compiled"]
    for obs in ("state", "image"):
        rates = {
            f"gym-pusht {theirs['version']}, one core": theirs[obs],
            "reference, one core": ours["reference"][obs],
            "compiled, one core": ours["compiled"][obs],
            "compiled, all cores": everywhere[obs],
        }
        for name, rate in rates.items():
            yield f"Simulator, {obs}: {name}", f"{rate:,.0f} steps/s", f"{rate / theirs[obs]:,.1f} x gym-pusht"
    frames = np.empty((256, 96, 96, 3), np.uint8)
    copies = len(frames) / seconds(frames.copy, 50)
    yield (
        "Limit: copying frames, one core",
        f"{copies:,.0f} frames/s",
        f"drawing is at {ours['compiled']['image'] / copies:.0%}",
    )


def history(rows: int) -> dict[str, np.ndarray]:
    episode = bundled_episodes()[0]
    steps = np.arange(rows)[:, None] % 20 + np.arange(2)
    return {"image": episode["img"][steps], "agent_pos": episode["state"][steps, :2]}


def update_s(learner: Learner, repeats: int, warm_ups: int) -> float:
    steps = iter(range(repeats + warm_ups))
    return seconds(lambda: learner.update(next(steps), 1e-4), repeats, warm_ups)


def policies(lerobot: Path | None) -> Rows:
    one, many = history(1), history(512)
    notebook, _ = prepare({"preset": "notebook"}, CPU)
    notebook_s, baseline = update_s(notebook, 3, 1), TorchPolicy(notebook.ema.network)
    baseline_s = seconds(lambda: baseline.predict(one, seed=0), 3, warm_ups=0)
    yield "Update: notebook", f"{notebook_s:.2f} s", f"{notebook_s * NOTEBOOK_UPDATES / 3600:.1f} h a run, extrapolated"
    yield "Chunk: notebook", f"{baseline_s:.2f} s", ""

    if lerobot:
        theirs = script_figures(lerobot, "peers/lerobot_speed.py")
        name, hours = f"LeRobot {theirs['version']}", theirs["update_s"] * LEROBOT_UPDATES / 3600
        yield f"Update: {name}", f"{theirs['update_s']:.2f} s", f"{hours:.0f} h a run, extrapolated"
        yield f"Chunk: {name}", f"{theirs['chunk_s']:.2f} s", f"{baseline_s / theirs['chunk_s']:.2f} x notebook"

    square = torch.randn(2048, 2048)
    peak = 2 * 2048**3 / seconds(lambda: square @ square, 7)
    yield "Limit: a large float32 product", f"{peak / 1e9:.0f} GFLOP/s", ""

    def of_peak(flops: float, spent_s: float) -> str:
        return f"{flops / spent_s / peak:.0%} of the limit"

    learner, _ = prepare({"preset": "fast"}, CPU)
    fast_s, threads = update_s(learner, 200, 10), torch.get_num_threads()
    torch.set_num_threads(1)  # The counter sees this thread only.
    alone_s = update_s(learner, 100, 10)
    with FlopCounterMode(display=False) as counter:
        learner.update(0, 1e-4)
    torch.set_num_threads(threads)
    share = notebook_s * NOTEBOOK_UPDATES / (60 * PRESETS["fast"].changes["minutes"])
    yield (
        "Update: fast",
        f"{1e3 * fast_s:.1f} ms",
        f"a run takes 1/{share:,.0f} of notebook's; {of_peak(counter.get_total_flops(), fast_s)}",
    )
    yield "Update: fast, one core", f"{1e3 * alone_s:.1f} ms", f"all cores are {alone_s / fast_s:.2f} x as fast"

    bundled = diffusion_policy.load("pusht-image", device="cpu")
    for name, policy in {"fast": TorchPolicy(learner.ema.network), "pusht-image": bundled}.items():
        with FlopCounterMode(display=False) as counter:
            policy.predict(many, seed=0)
        flops = counter.get_total_flops() / 512
        for batch, rows, repeats in ((one, 1, 500), (many, 512, 7)):
            chunk_s = seconds(lambda: policy.predict(batch, seed=0), repeats, 3) / rows  # noqa: B023
            ratios = f"{baseline_s / chunk_s:,.0f} x notebook; {of_peak(flops, chunk_s)}"
            yield f"Chunk: {name}, batch {rows}", f"{1e3 * chunk_s:.2f} ms", ratios


def scaling(folder: Path) -> Rows:
    """Whole commands, start-up included."""

    def tenfold(title: str, unit: str, count: int, small: tuple[float, float], large: tuple[float, float]) -> Rows:
        yield f"{title}, {count:,} {unit}", f"{small[0]:.1f} s, {small[1]:,.0f} MB", ""
        ratios = f"{large[0] / small[0]:.1f} x the time, {large[1] / small[1]:.2f} x the memory"
        yield f"{title}, {10 * count:,} {unit}", f"{large[0]:.1f} s, {large[1]:,.0f} MB", ratios

    small, large = (command("eval", "pusht-image", "--sim", "fast", "--episodes", count) for count in (500, 5000))
    yield from tenfold("eval pusht-image --sim fast", "episodes", 500, small, large)

    episodes = bundled_episodes()[:100]
    for copies in (1, 10):
        write_episodes(folder / f"{copies}.zarr", episodes * copies, {})
    small, large = (
        command("train", "--data", folder / f"{copies}.zarr", "--epochs", 10, "--rollouts", 0) for copies in (1, 10)
    )
    yield from tenfold("train --epochs 10 --rollouts 0", "episodes", 100, small, large)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gym-pusht", type=Path, required=True, help="the Python of an environment with gym-pusht")
    parser.add_argument("--lerobot", type=Path, help="the Python of an environment with LeRobot")
    arguments = parser.parse_args()
    print(f"{os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}\n")
    print("| What | Measured | Ratio |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        for rows in (simulators(arguments.gym_pusht, Path(name)), policies(arguments.lerobot), scaling(Path(name))):
            for row in rows:
                print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
