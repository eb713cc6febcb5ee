"""How closely the demonstrations cover the places that the task takes the robot to. The policy plays no part."""

from dataclasses import dataclass

import numpy as np

from diffusion_policy.evaluation.on_data.paths import Paths, arm_entries, by_task
from diffusion_policy.evaluation.on_data.replay import Replay

MOST_EPISODES, MOST_TASKS = 500, 8


@dataclass(frozen=True)
class Coverage:
    episodes: int
    """The number of the task's episodes in this data that the policy was trained on."""
    gap: float
    """The mean distance from one of them to the nearest other, as a fraction of the extent of the robot's path."""


def measure_coverage(replay: Replay) -> Coverage | None:
    """That of the worst covered task, by where the robot meets the objects and where it ends. None if none is known."""
    if not arm_entries(replay):
        return None
    tasks = sorted((each[replay.trained[each]] for each in by_task(replay)), key=len)
    found = []
    for episodes in [each for each in tasks if len(each) > 1][:MOST_TASKS]:
        paths = Paths(replay, episodes[:MOST_EPISODES], warped=False)
        points = np.hstack([paths.places[paths.at_the_objects].mean(0), paths.places[-1]])
        distances = np.linalg.norm(points[:, None] - points, axis=-1) / 2**0.5
        if paths.extent:
            found.append(Coverage(len(episodes), float(np.sort(distances)[:, 1].mean()) / paths.extent))
    return max(found, key=lambda each: each.gap, default=None)
