"""Memory and waiting time when training on two cameras of video that decode to 20 GB. Needs the `lerobot` extra.

The dataset is made up, in LeRobot 2.1's layout: every episode has the same moving picture and its own numbers.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pyarrow
from pyarrow import parquet

from diffusion_policy.evaluation.video import write_video
from timing import command

CAMERAS = ("observation.images.front", "observation.images.wrist")
EPISODES, LENGTH, FPS, SHAPE = 44, 250, 30, (480, 640, 3)
STEPS = 30


def make_dataset(root: Path, episodes: int = EPISODES, length: int = LENGTH) -> None:
    generator = np.random.default_rng(0)
    for name in ("meta", "data", *CAMERAS):
        (root / name).mkdir(parents=True)
    picture = generator.integers(256, size=(30, 40, 3), dtype=np.uint8).repeat(16, 0).repeat(16, 1)
    clip = root.with_name("clip.mp4")
    write_video(clip, (np.roll(picture, 2 * step, 1) for step in range(length)), FPS)
    for episode in range(episodes):
        joints = generator.normal(size=(length + 1, 7)).cumsum(0).astype(np.float32)
        columns = {
            "observation.state": list(joints[:-1]),
            "action": list(joints[1:]),
            "episode_index": [episode] * length,
        }
        parquet.write_table(pyarrow.table(columns), root / "data" / f"{episode}.parquet")
        for camera in CAMERAS:
            shutil.copyfile(clip, root / camera / f"{episode}.mp4")
    features = {camera: {"dtype": "video", "shape": SHAPE} for camera in CAMERAS}
    features |= {name: {"dtype": "float32", "shape": (7,)} for name in ("observation.state", "action")}
    paths = {"data_path": "data/{episode_index}.parquet", "video_path": "{video_key}/{episode_index}.mp4"}
    info = {"codebase_version": "v2.1", "fps": FPS, "chunks_size": 1000, "features": features, **paths}
    (root / "meta/info.json").write_text(json.dumps(info))
    lines = (json.dumps({"episode_index": episode, "length": length}) for episode in range(episodes))
    (root / "meta/episodes.jsonl").write_text("\n".join(lines))


def main() -> None:
    print(f"{len(CAMERAS) * EPISODES * LENGTH * np.prod(SHAPE) / 1e9:.1f} GB when decoded; {STEPS} updates a run\n")
    print("| Flags | Whole command | Peak memory | Waiting for data |\n|---|---|---|---|")
    runs = ["", "--preset camera", "--frames-in-memory-gb 0 --preset fast"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["DIFFUSION_POLICY_CACHE"] = str(folder / "cache")
        make_dataset(folder / "data")
        for number, flags in enumerate(runs):
            out = folder / f"run-{number}"
            if hasattr(os, "posix_fadvise"):  # So that cached frames come from the disk, not from the system's memory.
                for path in folder.glob("cache/frames/*.bytes"):
                    with path.open("rb") as file:
                        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            words = ["--data", folder / "data", "--steps", STEPS, "--checks", 1, "--out", out, *flags.split()]
            spent_s, peak_mb = command("train", *words)
            waited = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1]).get("data_wait_share")
            share = "held in memory" if waited is None else f"{waited:.1%}"
            print(f"| {flags or 'none, with decoding'} | {spent_s:.0f} s | {peak_mb:,.0f} MB | {share} |", flush=True)


if __name__ == "__main__":
    main()
