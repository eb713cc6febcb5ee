"""A typical first dataset: fifty episodes of 20 seconds from two 480 x 640 cameras, made up as in `large_data.py`."""

import os
import tempfile
from pathlib import Path

import torch

import diffusion_policy
from diffusion_policy.runtime.observations import blank_history
from large_data import FPS, make_dataset
from timing import command, seconds

STEPS = 1000


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["DIFFUSION_POLICY_CACHE"] = str(folder / "cache")
        make_dataset(folder / "data", 50, 20 * FPS)
        spent_s, peak_mb = command("train", "--data", folder / "data", "--steps", STEPS, "--out", folder / "run")
        policy = diffusion_policy.load(folder / "run", device="cpu")
    torch.set_num_threads(1)
    history = blank_history(policy.spec)
    chunk_s = seconds(lambda: policy.predict(history, seed=0), 100, 3)
    print(f"Decoding and {STEPS:,} updates: {spent_s:.0f} s, and at most {peak_mb:,.0f} MB.")
    print(f"A chunk on one thread: {1e3 * chunk_s:.1f} ms.")


if __name__ == "__main__":
    main()
