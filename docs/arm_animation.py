"""Remake the README's arms from a bench's videos: `python docs/arm_animation.py runs/bench-metaworld`.

It shows each task's quickest success.
"""

import sys
from pathlib import Path

import av
import numpy as np
from PIL import Image

from diffusion_policy.evaluation.result import read_result

TASKS = ("assembly", "hammer", "coffee-pull", "bin-picking")
SIDE, SPEED_UP = 192, 4


def quickest(folder: Path) -> list[np.ndarray]:
    episode = min((each for each in read_result(folder).episodes if each.success), key=lambda each: each.length)
    with av.open(folder / "videos" / f"seed-{episode.seed}.mp4") as video:
        return [frame.to_ndarray(width=SIDE, height=SIDE, format="rgb24") for frame in video.decode(video=0)]


if __name__ == "__main__":
    films = [quickest(Path(sys.argv[1], task, "eval")) for task in TASKS]
    steps = range(0, max(map(len, films)) + 30, SPEED_UP)
    frames = [Image.fromarray(np.hstack([film[min(step, len(film) - 1)] for film in films])) for step in steps]
    palette = frames[0].quantize(96, Image.Quantize.FASTOCTREE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(Path(__file__).with_name("arm.gif"), save_all=True, append_images=rest, duration=100, loop=0)
