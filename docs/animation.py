"""Remake the README's animation: `python docs/animation.py`. It shows the benchmark's first four seeds, unpicked."""

from pathlib import Path

import numpy as np
from PIL import Image

import diffusion_policy
from diffusion_policy.evaluation.evaluate import task_for_policy
from diffusion_policy.evaluation.rollout import roll_out
from diffusion_policy.evaluation.seeds import REPORTING_SEEDS

SIDE, SPEED_UP = 192, 2

if __name__ == "__main__":
    policy = diffusion_policy.load("pusht-image")
    task = task_for_policy(policy, None, None)
    rollouts = list(roll_out(policy, task.simulator(policy.spec, "reference"), REPORTING_SEEDS[:4], task.max_steps))
    films, frames = [list(rollout.film(task)) for rollout in rollouts], []
    for step in range(0, max(rollout.episode.length for rollout in rollouts) + 20, SPEED_UP):
        panels = [film[min(step, len(film) - 1)] for film in films]
        frames.append(Image.fromarray(np.hstack(panels)).resize((len(panels) * SIDE, SIDE), Image.Resampling.BOX))
    palette = frames[0].quantize(24, Image.Quantize.FASTOCTREE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(Path(__file__).with_name("pusht.gif"), save_all=True, append_images=rest, duration=100, loop=0)
