"""An update of `arm`: its share of the cores' arithmetic limit, what more cores add, and LeRobot beside it."""

import argparse
import itertools
import json
import os
from pathlib import Path

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from diffusion_policy.models.torch_policy import TorchPolicy
from diffusion_policy.training.parallel import ProcessGroup
from diffusion_policy.training.setup import prepare
from timing import script_figures, seconds

LEROBOT_UPDATES, LEROBOT_BATCH_SIZE = 100_000, 8
"""The defaults of `lerobot-train`."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="metaworld/pick-place")
    parser.add_argument("--lerobot", type=Path, help="the Python of an environment with LeRobot")
    arguments = parser.parse_args()
    cores, square, learners = torch.get_num_threads(), torch.randn(1024, 1024), {}
    for threads in sorted({1, cores}, reverse=True):  # A learner shares its batches among the threads that it finds.
        torch.set_num_threads(threads)
        learners[threads], _ = prepare({"preset": "arm", "data": [arguments.data]}, ProcessGroup(torch.device("cpu")))
    learner = learners[1]
    spec, batch, steps = learner.data.spec, learner.settings.batch_size, itertools.count()

    def update() -> None:
        learners[torch.get_num_threads()].update(next(steps), 1e-4)

    with FlopCounterMode(display=False) as counter:
        update()
    flops, spent_s = counter.get_total_flops(), {}
    print(f"{os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}")
    print(f"{arguments.data}: {flops / 1e9:.2f} GFLOP an update of {batch} windows\n")
    print("| What | Measured | Ratio |\n|---|---|---|")
    for threads in sorted({1, cores}):
        torch.set_num_threads(threads)
        limit, spent_s[threads] = 2 * 1024**3 / seconds(lambda: square @ square, 15), seconds(update, 100, 10)
        ratios = f"{flops / spent_s[threads] / limit:.0%} of the float32 limit, {limit / 1e9:.0f} GFLOP/s"
        ratios += f"; {spent_s[1] / spent_s[threads]:.2f} x one core" * (threads > 1)
        print(f"| Update, threads: {threads} | {1e3 * spent_s[threads]:.1f} ms | {ratios} |", flush=True)

    torch.set_num_threads(1)
    policy = TorchPolicy(learner.ema.network)
    history = {
        name: np.zeros((1, spec.obs_horizon, *feature.shape), np.uint8 if feature.kind == "image" else np.float32)
        for name, feature in spec.observations.items()
    }
    print(f"| Chunk, one thread | {1e3 * seconds(lambda: policy.predict(history, seed=0), 100, 3):.1f} ms | |")
    second_s = seconds(lambda: learner.update(next(steps), 1e-4, progress=0.99), 100, 10)
    windows = f"{learner.settings.stored_batch_size} windows"
    print(f"| Update on stored features, one thread | {1e3 * second_s:.1f} ms | {windows} |", flush=True)
    for kind in ("act", "diffusion") if arguments.lerobot else ():
        state = sum(spec.observations[name].shape[0] for name in spec.vectors)
        shapes = {"frame": spec.observations[spec.images[0]].shape[:2], "state": state, "action": spec.action_size}
        plain = json.dumps(shapes | {"batch": LEROBOT_BATCH_SIZE})
        theirs = script_figures(arguments.lerobot, "peers/lerobot_speed.py", kind, plain, one_core=True)
        whole_s, ours_s = LEROBOT_UPDATES * theirs["update_s"], 60 * (learner.settings.minutes or 0)
        ratio = f"Its {LEROBOT_UPDATES:,} updates take {whole_s / 3600:.0f} hours, {whole_s / ours_s:,.0f} x our budget"
        name = f"LeRobot {theirs['version']}'s {kind}"
        print(f"| Update of {name}, one thread | {theirs['update_s']:.2f} s | {ratio} |")
        print(f"| Chunk of {name}, one thread | {theirs['chunk_s']:.2f} s | |", flush=True)


if __name__ == "__main__":
    main()
