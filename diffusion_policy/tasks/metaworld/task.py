"""The task and dataset `metaworld/TASK` and its variants. TASK may also be several, joined by commas, or `all`."""

from collections.abc import Callable, Generator, Sequence
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from diffusion_policy.errors import SettingsError
from diffusion_policy.models.config import Environment
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.policy import Policy
from diffusion_policy.spec import INSTRUCTION, Spec
from diffusion_policy.tasks.arms.demonstrations import corrected_episode
from diffusion_policy.tasks.arms.task import ScriptedTask
from diffusion_policy.tasks.metaworld.names import INSTRUCTIONS, TIER_OF
from diffusion_policy.tasks.metaworld.world import CAMERA_M, MetaWorld, MultiTaskWorld

ALL = "all"
RECORDED = {
    "metaworld-joints": ("image", "joints"),
    "metaworld-depth": ("depth", "hand"),
    "metaworld-points": ("points", "hand"),
}
"""The observations stored in each variant's demonstrations. Variants not listed store "image" and "hand". The simulator
offers depth and points in every variant."""


class MetaWorldTask(ScriptedTask):
    packages = ("metaworld",)
    options = (*ScriptedTask.options, "reworded")
    demonstrations = 10
    corrector = "a script"
    max_steps = 200
    camera_m = CAMERA_M
    control_hz = 80.0
    action_low, action_high = (-1.0,) * 4, (1.0,) * 4
    action_roles = ("step", "step", "step", "gripper")

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        self._suite, _, words = environment.id.partition("/")
        self.tasks = tuple(TIER_OF) if words == ALL else tuple(dict.fromkeys(words.split(",")))
        if unknown := [task for task in self.tasks if task not in TIER_OF]:
            hints = get_close_matches(unknown[0], TIER_OF) or TIER_OF
            raise SettingsError(f"Meta-World has no task {unknown[0]!r}. After {self._suite}/, try {', '.join(hints)}.")
        self._recorded = RECORDED.get(self._suite, ("image", "hand"))
        self._reworded = self._bool_option("reworded", default=False)

    def blueprint(self, spec: Spec | None) -> Callable[[], MetaWorld]:
        joints = "joints" in self._recorded
        make = partial(MetaWorld, camera_m=self.camera_m, joints=joints, room=self.room, reworded=self._reworded)
        if len(self.tasks) == 1:
            return partial(make, self.tasks[0])
        return cast(Callable[[], MetaWorld], partial(MultiTaskWorld, self.tasks, make))

    def in_playing_order(self, seeds: Sequence[int]) -> Sequence[int]:
        return sorted(seeds, key=lambda seed: seed % len(self.tasks))

    def dataset_contents(self) -> tuple[Sequence[str] | None, dict[str, Any]]:
        return self._recorded, {INSTRUCTION: INSTRUCTIONS[self.tasks[0]]}

    def correct(
        self, policy: Policy, seeds: Sequence[int], saved: int, failure: Callable[[int], np.ndarray | None]
    ) -> Generator[Arrays, None, None]:
        world = cast(MetaWorld, self.world(policy.spec))
        keys = (*self._recorded, INSTRUCTION) if self.tasks[1:] else self._recorded
        for seed in seeds:
            played = failure(seed)
            if played is not None and (episode := corrected_episode(world, seed, played, self.max_steps, keys)):
                yield episode

    @classmethod
    def data(cls, name: str, *, moved: bool = False) -> Path | list[Path]:
        """Return the cached demonstrations of `name`, which are one file for each task."""
        task = cls(Environment(name))
        files = [cls(Environment(f"{task._suite}/{each}")).dataset_path(moved=moved) for each in task.tasks]
        return files if files[1:] else files[0]

    @classmethod
    def multi_task_env(cls, envs: Sequence[str]) -> str | None:
        suites, _, words = zip(*(env.partition("/") for env in envs), strict=True)
        tasks = tuple(dict.fromkeys(words))
        return f"{suites[0]}/{ALL if tasks == tuple(TIER_OF) else ','.join(tasks)}" if len(set(suites)) == 1 else None


class Mt50Task(MetaWorldTask):
    """MT50: the usual protocol for training one policy on all fifty tasks."""

    demonstrations = 50
    max_steps = 500
    camera_m = (0.75, 0.075, 0.7)
