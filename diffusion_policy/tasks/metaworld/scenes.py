"""Several Meta-World tasks as one world. The seed chooses among them in turn."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from diffusion_policy.tasks.metaworld.world import MetaWorld

SNAPSHOT_SIZE = 32
"""No scene has as many joints."""


class Scenes:
    """Only one scene is loaded at a time, so seeds of one task should follow one another."""

    def __init__(self, tasks: Sequence[str], make: Callable[[str], MetaWorld]) -> None:
        self._tasks, self._make = tasks, make
        self._task, self._world = tasks[0], make(tasks[0])

    def __getattr__(self, name: str) -> Any:
        return getattr(self._world, name)

    def reset(self, seed: int) -> None:
        if (task := self._tasks[seed % len(self._tasks)]) != self._task:
            self._world.close()
            self._task, self._world = task, self._make(task)
        self._world.reset(seed)

    def snapshot(self) -> np.ndarray:
        joints = self._world.snapshot()
        return np.pad(joints, (0, SNAPSHOT_SIZE - len(joints)))

    def pose(self, snapshot: np.ndarray) -> None:
        self._world.pose(snapshot[: self._world.model.nq])
