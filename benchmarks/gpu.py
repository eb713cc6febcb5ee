"""Check a GPU: learn a task there and score it; then train, resume and export each preset, and compare it with the CPU.

    python benchmarks/gpu.py                 # CUDA; or --device mps
    python benchmarks/gpu.py --device cpu --presets fast state --task none

It needs the `arms` and `onnx` extras and no network, and ends within --minutes. Other flags, such as --batch-size, go
to each preset's `train`. The exit status is 1 if the task is not learnt, or if any preset fails, disagrees with the CPU
or runs out of time.
"""

import argparse
import json
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

import diffusion_policy
from diffusion_policy.cli import main as command
from diffusion_policy.deploy.export import sample_history
from diffusion_policy.encoders.resnet import ResNet18
from diffusion_policy.evaluation.seeds import SELECTION_SEEDS
from diffusion_policy.models.devices import pick_device
from diffusion_policy.models.torch_policy import TorchPolicy
from diffusion_policy.tasks.loading import load_torch
from diffusion_policy.training.learner import Learner
from diffusion_policy.training.recipes.presets import PRESETS
from timing import seconds

SHORT_SAMPLING = 2
"""Steps for the export and for the CPU, where a hundred DDPM steps of a large UNet would take minutes."""
MOST_DIFFERENCE = {"chunks vs CPU": 0.01, "gradient vs CPU": 0.1}
"""Shares of the chunks' range, and of the length of the gradient of the tensor that differs most."""
NEGLIGIBLE = 1e-5
"""A gradient below this share of the longest is only rounding, as that of a bias before a softmax is."""
LEARNING = "learning"
LEARNING_STEPS, EPISODES, LEAST_SUCCESS = 1500, 20, 0.5
"""A policy that cannot see still reaches a healthy loss, so only its success tells."""


def learn_and_score(task: str, device: torch.device, run: Path) -> dict[str, float]:
    """Train the default recipe on the device, and play the same episodes there and on the CPU."""
    diffusion_policy.open_data(task).close()  # This makes the demonstrations, which is no part of training.
    began = time.monotonic()
    diffusion_policy.train(task, steps=LEARNING_STEPS, device=str(device), out=run, progress=False)
    figures = {"training, s": time.monotonic() - began}
    for name, where in {"success": str(device), "success on the CPU": "cpu"}.items():
        result = diffusion_policy.evaluate(run, EPISODES, seed=SELECTION_SEEDS.start, device=where, progress=False)
        figures[name] = result.success_rate or 0.0
    return figures


def train_in_two_halves(preset: str, device: torch.device, steps: int, flags: list[str], run: Path) -> dict[str, float]:
    update, times = Learner.update, []

    def timed_update(learner: Learner, *arguments: Any) -> dict[str, torch.Tensor]:
        began = time.perf_counter()
        losses = update(learner, *arguments)
        getattr(torch, device.type).synchronize()
        times.append(time.perf_counter() - began)
        if len(times) == steps // 2:
            signal.raise_signal(signal.SIGINT)
        return losses

    if PRESETS[preset].changes.get("encoder") == "pretrained":  # Random weights take as long, and need no download.
        torch.save(ResNet18(pretrained=True).state_dict(), weights := run.with_name("resnet.pt"))
        flags = ["--encoder-weights", str(weights), *flags]
    start = f"--preset {preset} --device {device} --steps {steps} --checks 1 --rollouts 0 --save-every-s 600"
    with patch.object(Learner, "update", timed_update):
        statuses = [command(["train", "--out", str(run), *start.split(), *flags])]
        statuses += [command(["train", "--out", str(run), "--resume"])] if statuses == [130] else []
    if statuses != [130, 0]:
        sys.exit(2)  # The command has said why.
    if len(times) != steps:
        sys.exit(f"The two halves took {len(times)} updates in place of {steps}.")
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_bytes().splitlines()]
    return {
        "update, ms": 1000 * statistics.median(times),
        "first loss": lines[0]["loss"],
        "last loss": lines[-1]["loss"],
    }


def shortened(policy: TorchPolicy) -> TorchPolicy:
    return policy.with_sampler("euler" if policy.sampler == "euler" else "ddim", SHORT_SAMPLING)


def gradients(policy: TorchPolicy, history: dict[str, np.ndarray]) -> list[torch.Tensor]:
    """Of the actions, through every layer. Outside training no crop or dropout is drawn, so devices can agree."""
    network = policy.network.requires_grad_(True)
    tensors = {name: values.to(policy.device) for name, values in policy.tensors(history).items()}
    shape = (len(next(iter(history.values()))), *network.noise_shape(policy.sample))
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(policy.device)
    network(tensors, noise, policy.sample)[0].mean().backward()
    return [weights.grad.cpu() for weights in network.parameters() if weights.grad is not None]


def compare_with_cpu(run: Path, device: torch.device) -> dict[str, float]:
    policy = load_torch(run, device=str(device))
    there, here = shortened(policy), shortened(load_torch(run, device="cpu"))
    history = {name: values[:4] for name, values in sample_history(here).items()}
    row = {name: values[:1] for name, values in history.items()}
    latency_s = seconds(lambda: policy.predict(row, seed=0), repeats=3)
    chunks, expected = there.predict(history, seed=0), here.predict(history, seed=0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # By default CUDA's convolutions keep 10 bits.
        pairs = list(zip(gradients(there, history), gradients(here, history), strict=True))
    floor = NEGLIGIBLE * max(float(right.norm()) for _, right in pairs)
    return {
        "chunk, ms": 1000 * latency_s,
        "chunks vs CPU": float(np.abs(chunks - expected).max() / np.ptp(expected)),
        "gradient vs CPU": float(np.max([(found - right).norm() / (right.norm() + floor) for found, right in pairs])),
    }


def measure(preset: str, device: torch.device, steps: int, flags: list[str], folder: Path) -> dict[str, float]:
    figures = train_in_two_halves(preset, device, steps, flags, folder / "run") | compare_with_cpu(
        folder / "run", device
    )
    exported = diffusion_policy.export(shortened(load_torch(folder / "run", device=str(device))), folder / "onnx")
    return figures | {"ONNX vs torch": exported.error}  # An export that disagrees has raised.


def measure_apart(check: str, allowed_s: float) -> tuple[dict[str, float], str]:
    """The figures and the verdict, from a process of its own: after a CUDA error nothing else would run in it."""
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        words = [sys.executable, __file__, *sys.argv[1:], "--one", check, folder]
        try:
            done = subprocess.run(words, capture_output=True, text=True, timeout=allowed_s)
        except subprocess.TimeoutExpired:
            return {}, "out of time"
    if done.returncode:
        print(done.stderr, file=sys.stderr)
        return {}, f"failed with status {done.returncode}"
    figures = json.loads(done.stdout.splitlines()[-1]) | {"in all, s": time.monotonic() - began}
    if check == LEARNING:
        learnt = min(figures["success"], figures["success on the CPU"]) >= LEAST_SUCCESS
        return figures, "ok" if learnt else "not learnt"
    wrong = [name for name, most in MOST_DIFFERENCE.items() if not figures[name] <= most]
    return figures, f"too far apart: {', '.join(wrong)}" if wrong else "ok"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--task", default="metaworld/assembly", help="the data to learn from and score on, or none")
    parser.add_argument("--presets", nargs="*", choices=list(PRESETS), default=list(PRESETS))
    parser.add_argument("--steps", type=int, help="updates a preset: by default 100, or 4 on a CPU")
    parser.add_argument("--minutes", type=float, default=9.5, help="for everything")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    arguments, flags = parser.parse_known_args()
    deadline = time.monotonic() + 60 * arguments.minutes
    try:
        device = pick_device(arguments.device)
    except diffusion_policy.UserError as error:
        parser.error(str(error))
    steps = max(2, arguments.steps or (4 if device.type == "cpu" else 100))
    if arguments.one:
        check, folder = arguments.one[0], Path(arguments.one[1])
        if check == LEARNING:
            print(json.dumps(learn_and_score(arguments.task, device, folder / "run")))
        else:
            print(json.dumps(measure(check, device, steps, flags, folder)))
        return

    learnt, results = "ok", {}
    if arguments.task != "none":
        figures, learnt = measure_apart(LEARNING, deadline - time.monotonic())
        told = [f"{name} {value:.3g}" for name, value in figures.items()]
        print(f"{arguments.task}: {'; '.join([learnt, *told])}", flush=True)
    for preset in arguments.presets:
        results[preset] = measure_apart(preset, deadline - time.monotonic())
        print(f"{preset}: {results[preset][1]}", flush=True)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    columns = next((list(figures) for figures, _ in results.values() if figures), [])
    table = Table("preset", *columns, "verdict", title=f"{hardware}, torch {torch.__version__}, {steps} updates")
    for preset, (figures, verdict) in results.items():
        table.add_row(preset, *(f"{figures[name]:.3g}" if figures else "" for name in columns), verdict)
    if results:
        Console(width=160).print(table)
    sys.exit(learnt != "ok" or any(verdict != "ok" for _, verdict in results.values()))


if __name__ == "__main__":
    main()
