"""A typical first dataset: fifty episodes of 20 seconds from two 480 x 640 cameras. Needs the `lerobot` extra.

It gives the time from the command to the first update, before and after `inspect`, beside the time that decoding alone
takes. The dataset is made up: a fixed camera sees a hand move over a table, and a wrist camera sees the table go by.
Its videos have sensor noise, and LeRobot's quality and key frames. All episodes share one video of each camera, so
there is a hand to find and no object. `--data` measures on a dataset of your own instead.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import av
import cv2
import numpy as np
import tyro

from timing import seconds

CAMERAS = ("observation.images.front", "observation.images.wrist")
EPISODES, LENGTH, FPS, HEIGHT, WIDTH = 50, 600, 30, 480, 640
ENCODING = {"g": "2", "crf": "30", "preset": "veryfast"}
FLOOR_S = 3
"""Decoding alone is timed for so long on one core, and the rest is extrapolated."""
LATER_UPDATES = 20
"""Training goes on for so many, so that the peak of memory includes the optimiser's."""


def hand_path() -> np.ndarray:
    """(LENGTH + 1, 6): joints, of which the first two are the hand's x and y, from -1 to 1."""
    times_s = np.arange(LENGTH + 1)[:, None] / FPS
    return np.sin(times_s * [0.9, 1.3, 0.5, 0.7, 1.1, 0.3] + np.arange(6))


def frames_of(camera: str) -> Iterator[np.ndarray]:
    generator = np.random.default_rng(0)

    def texture(height: int, width: int) -> np.ndarray:
        layers = (generator.integers(256, size=(height // cell, width // cell, 3), dtype=np.uint8) for cell in (40, 8))
        coarse, fine = (cv2.resize(each, (width, height), interpolation=cv2.INTER_CUBIC) for each in layers)
        return cv2.addWeighted(coarse, 0.8, fine, 0.2, 0)

    table, hand = texture(2 * HEIGHT, 2 * WIDTH), 255 - texture(160, 160)[::2, ::2]
    noise = generator.integers(7, size=(7, HEIGHT, WIDTH, 3), dtype=np.uint8)
    for step, (x, y) in enumerate(np.rint(hand_path()[:-1, :2] * [200, 150] + [280, 200]).astype(int)):
        if camera == CAMERAS[0]:
            frame = table[:HEIGHT, :WIDTH].copy()
            frame[y : y + len(hand), x : x + len(hand)] = hand
        else:
            frame = table[y : y + HEIGHT, x : x + WIDTH]
        yield cv2.add(frame, noise[step % len(noise)])


def make_dataset(root: Path) -> None:
    """In LeRobot 2.1's layout."""
    import pyarrow
    from pyarrow import parquet

    for name in ("meta", "data", *CAMERAS):
        (root / name).mkdir(parents=True)
    for camera in CAMERAS:
        with av.open(str(first := root / camera / "0.mp4"), "w") as container:
            stream = container.add_stream("libx264", FPS, options=ENCODING)
            stream.height, stream.width = HEIGHT, WIDTH
            for frame in frames_of(camera):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
            container.mux(stream.encode())
        for episode in range(1, EPISODES):
            shutil.copyfile(first, first.with_stem(str(episode)))
    for episode in range(EPISODES):
        joints = (hand_path() + np.random.default_rng(episode).normal(0, 0.001, (LENGTH + 1, 6))).astype(np.float32)
        columns = {"observation.state": list(joints[:-1]), "action": list(joints[1:])}
        table = pyarrow.table(columns | {"episode_index": [episode] * LENGTH})
        parquet.write_table(table, root / "data" / f"{episode}.parquet")
    lines = (json.dumps({"episode_index": episode, "length": LENGTH}) for episode in range(EPISODES))
    (root / "meta/episodes.jsonl").write_text("\n".join(lines))
    features = {camera: {"dtype": "video", "shape": (HEIGHT, WIDTH, 3)} for camera in CAMERAS}
    features |= {name: {"dtype": "float32", "shape": (6,)} for name in ("observation.state", "action")}
    paths = {"data_path": "data/{episode_index}.parquet", "video_path": "{video_key}/{episode_index}.mp4"}
    info = {"codebase_version": "v2.1", "fps": FPS, "chunks_size": 1000, "features": features, **paths}
    (root / "meta/info.json").write_text(json.dumps(info))


def decoding_alone(data: Path) -> tuple[int, float]:
    """The frames of all videos, and the seconds that one core takes to decode them, with no conversion."""
    files, total, decoded = sorted(data.rglob("*.mp4")), 0, 0
    for file in files:
        with av.open(str(file)) as container:
            total += container.streams.video[0].frames
    began = time.process_time()
    for file in (files[each] for each in np.random.default_rng(0).permutation(len(files))):
        with av.open(str(file)) as container:
            container.streams.video[0].codec_context.thread_count = 1
            for _ in container.decode(video=0):
                decoded += 1
                if time.process_time() - began > FLOOR_S:
                    return total, FLOOR_S * total / decoded
    return total, time.process_time() - began


def watch(arguments: list[str]) -> None:
    """Run a command in this process, and print when its first update was made. Training ends a little later."""
    from diffusion_policy.cli import main

    figures: dict[str, float] = {}

    def report() -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(
            json.dumps({"at": time.time(), "cpu_s": time.process_time(), "peak_mb": peak / 1e6} | figures), flush=True
        )

    if arguments[0] == "train":
        from diffusion_policy.training.learner import Learner

        def update(learner: Learner, step: int, rate: float, progress: float) -> object:
            losses = original(learner, step, rate, progress)
            if not step:
                figures.update(at=time.time(), cpu_s=time.process_time())
            if step == LATER_UPDATES:
                report()
                os._exit(0)  # At once, without the last check, which would wait for the rest of the videos.
            return losses

        original, Learner.update = Learner.update, update  # type: ignore[assignment,method-assign]
    if main(arguments):
        raise SystemExit(1)
    report()


def measure(label: str, *arguments: object) -> None:
    began = time.time()
    done = subprocess.run([sys.executable, __file__, "watch", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    found = json.loads(done.stdout.splitlines()[-1])
    print(
        f"| {label} | {found['at'] - began:.1f} s | {found['cpu_s']:.1f} s | {found['peak_mb']:,.0f} MB |", flush=True
    )


def chunk_seconds(run: Path) -> float:
    import torch

    import diffusion_policy
    from diffusion_policy.runtime.observations import blank_history

    torch.set_num_threads(1)
    policy = diffusion_policy.load(run, device="cpu")
    history = blank_history(policy.spec)
    return seconds(lambda: policy.predict(history, seed=0), 100, 3)


def main(data: Path | None = None) -> None:
    """Args:
    data: A LeRobot dataset with videos. If the folder does not exist, the made-up one is kept there.
    """
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["DIFFUSION_POLICY_CACHE"] = str(folder / "cache")
        if not (data := data or folder / "data").exists():
            make_dataset(data)
        (frames, alone_s), cores = decoding_alone(data), cv2.getNumberOfCPUs()
        print(f"{frames:,} frames, {cores} cores\n\n| | Wall clock | CPU time | Peak memory |\n|---|---|---|---|")
        print(f"| Decoding alone, extrapolated | {alone_s / cores:.1f} s | {alone_s:.1f} s | |", flush=True)
        measure("A first `train`, to its first update", "train", "--data", data, "--out", folder / "first")
        shutil.rmtree(folder / "cache")
        measure("`inspect`", "inspect", data)
        measure("`train` after that, to its first update", "train", "--data", data, "--out", folder / "second")
        print(f"\nA chunk on one thread: {1e3 * chunk_seconds(folder / 'second'):.1f} ms.")


if __name__ == "__main__":
    watch(sys.argv[2:]) if sys.argv[1:2] == ["watch"] else tyro.cli(main)
