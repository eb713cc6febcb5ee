"""Remake the README's arms from a bench's videos: `python docs/arm_animation.py runs/bench-metaworld`.

It shows the success that was filmed of each task.
"""

import sys
from pathlib import Path

import av
import numpy as np
from PIL import Image

from diffusion_policy.evaluation.result import read_result

TASKS = ("assembly", "hammer", "basketball", "stick-push")
SIDE, CAPTION_PX, SPEED_UP = 200, 20, 4


def success(folder: Path) -> list[np.ndarray]:
    videos = (folder / "videos" / f"seed-{each.seed}.mp4" for each in read_result(folder).episodes if each.success)
    with av.open(next(filter(Path.exists, videos))) as video:
        frames = (frame.to_ndarray(width=SIDE, height=SIDE, format="rgb24") for frame in video.decode(video=0))
        return [frame[CAPTION_PX:] for frame in frames]


if __name__ == "__main__":
    films = [success(Path(sys.argv[1], task, "eval")) for task in TASKS]
    steps = range(0, max(map(len, films)) + 30, SPEED_UP)
    frames = [Image.fromarray(np.hstack([film[min(step, len(film) - 1)] for film in films])) for step in steps]
    palette = frames[0].quantize(96, Image.Quantize.FASTOCTREE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(Path(__file__).with_name("arm.gif"), save_all=True, append_images=rest, duration=100, loop=0)
