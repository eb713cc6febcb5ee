"""What recording trials costs a control loop, in time and in memory. Linux and macOS.

    python benchmarks/recording.py

The time is for two cameras of 480 x 640 in a loop at 30 Hz. The hour's worth of steps runs as fast as it can, and with
small frames that are stored in the same way, unless --full-size is given.
"""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from diffusion_policy import Controller, Feature, Spec

HZ, CAMERAS, FULL_SIZE, SMALL_SIZE = 30, ("front", "wrist"), (480, 640), (120, 160)


class Waving:
    """A policy that takes no time, so that only the controller is measured."""

    def __init__(self, size: tuple[int, int]) -> None:
        cameras = dict.fromkeys(CAMERAS, Feature("image", (*size, 3)))
        joints = Feature("vector", (6,), roles=("position",) * 6)
        observations = cameras | {"state": Feature("vector", (6,))}
        self.spec = Spec(observations=observations, action=joints, pred_horizon=61, action_horizon=30, control_hz=HZ)
        self._random = np.random.default_rng(0)
        rows, columns = np.mgrid[: size[0], : size[1]][..., None]
        scene = 128 + 80 * np.sin(rows / 23 + np.arange(3)) * np.cos(columns / 31)
        self._frames = (scene + self._random.normal(0, 4, (8, *size, 3))).astype(np.uint8)  # With a sensor's noise.

    def predict(self, history: Any, seed: Any = None, **_: Any) -> np.ndarray:
        return self._random.normal(size=(1, 30, 6))

    def observation(self, step: int) -> dict[str, np.ndarray]:
        frames = {name: self._frames[(step + at) % 8] for at, name in enumerate(CAMERAS)}
        return frames | {"state": self._random.normal(size=6)}


def loop_ms(folder: Path | None, seconds: float) -> np.ndarray:
    """(steps, 2): each call's time by the clock, and the CPU time of the loop's thread."""
    policy = Waving(FULL_SIZE)
    controller, times, began = Controller(policy, record=folder), [], time.perf_counter()
    for step in range(round(seconds * HZ)):
        observation = policy.observation(step)
        time.sleep(max(began + step / HZ - time.perf_counter(), 0))
        before = np.array([time.perf_counter(), time.thread_time()])
        controller.act(observation)
        times.append(np.array([time.perf_counter(), time.thread_time()]) - before)
    controller.close()
    return 1000 * np.array(times[HZ // 3 :])


def report_time(folder: Path, seconds: float) -> None:
    plain, recording, cpu_s = [], [], 0.0
    for _ in range(3):  # In turns, so that other work on the machine weighs on both.
        plain.append(loop_ms(None, seconds / 3))
        others_s = time.process_time() - time.thread_time()
        recording.append(loop_ms(folder, seconds / 3))
        cpu_s += time.process_time() - time.thread_time() - others_s
    for label, times in {"Without recording": np.vstack(plain), "Recording": np.vstack(recording)}.items():
        median, slow = np.quantile(times[:, 0], [0.5, 0.99])
        mean, cpu = times.mean(0)
        print(f"{label}: median {median:.2f} ms a step, mean {mean:.2f}, 99% within {slow:.2f}; {cpu:.2f} ms of CPU.")
    megabytes = sum(file.stat().st_size for file in folder.rglob("*")) / 1e6
    print(f"The recorder's thread takes {cpu_s / seconds:.0%} of a core, and writes {megabytes / seconds:.1f} MB/s.")


def report_memory(folder: Path, minutes: int, size: tuple[int, int]) -> None:
    policy = Waving(size)
    controller, peaks = Controller(policy, record=folder), []
    for second in range(60 * minutes):
        for step in range(HZ):
            controller.act(policy.observation(step))
        controller.mark(False)  # It waits for the disk, which cannot keep up with a loop that never sleeps.
        if second % 60 == 59:
            peaks.append(
                resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
            )
    controller.close()
    steps = len(list((folder / "data" / CAMERAS[0]).glob("*.0")))
    print(f"One trial of {steps:,} steps: {peaks[0]:.1f} MB after a minute's worth, {peaks[-1]:.1f} MB at its end.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=21, help="of the timed loop, with recording and without")
    parser.add_argument("--minutes", type=int, default=60, help="the worth of steps over which memory is followed")
    parser.add_argument(
        "--full-size", action="store_true", help="follow memory with frames of 480 x 640: 20 GB of disk"
    )
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if flags.minutes:  # First, or the larger frames would set the peak.
            report_memory(Path(scratch, "long"), flags.minutes, FULL_SIZE if flags.full_size else SMALL_SIZE)
        if flags.seconds:
            report_time(Path(scratch, "timed"), flags.seconds)
