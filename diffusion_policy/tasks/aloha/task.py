"""`aloha/transfer-cube`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from diffusion_policy.datasets.download import digest
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import DataError, SettingsError
from diffusion_policy.models.config import Environment
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.aloha.world import Aloha, AlohaWorld, Scene
from diffusion_policy.tasks.arms.demonstrations import made_once
from diffusion_policy.tasks.arms.room import room_of_demonstration
from diffusion_policy.tasks.arms.task import ArmTask, ScriptedTask
from diffusion_policy.tasks.named_data import open_data

log = logging.getLogger(__name__)


class TransferCube(ScriptedTask):
    packages = ("gym-aloha",)
    demonstrations = 50
    max_steps = 400
    """ACT's. gym-aloha registers 300."""
    control_hz = 50.0
    action_roles = (("position",) * 6 + ("gripper",)) * 2

    def blueprint(self, spec: Spec | None) -> Callable[[], Aloha]:
        return partial(Aloha, room=self.room)


# MERGED ALOHA's two tasks as people demonstrated them with leader arms: `aloha-human/TASK`, and `replayed:DATA`.
# MERGED The demonstrations are those of Zhao et al. (2023), as LeRobot publishes them. Their joint targets are played again in
# MERGED the simulator that scores the policy, so that it is trained and scored on frames that were drawn in the same way.


class Protocol(NamedTuple):
    scene: Scene
    steps: int


PREFIX = "replayed:"
TASKS = {
    "aloha-human/transfer-cube": Protocol("transfer_cube", 400),
    "aloha-human/insertion": Protocol("insertion", 500),
}
START_SEEDS = sorted(range(50), key=str)
"""The seed of each episode's start. The public datasets list the recordings in the order of their file names."""
ATTEMPTS, LARGEST_SHIFT_M = 30, 0.002
"""Insertions are so tight that half fail when they are played again. Those are retried with the objects moved."""


class HumanTask(ArmTask):
    packages = ("gym-aloha",)
    control_hz = 50.0

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        if self.name not in TASKS:
            raise SettingsError(f"There is no task {self.name!r}. Use {' or '.join(TASKS)}.")
        self._scene, self.max_steps = TASKS[self.name]

    def blueprint(self, spec: Spec | None) -> Callable[[], AlohaWorld]:
        return partial(AlohaWorld, self._scene, older_collisions=True, room=self.room)

    @classmethod
    def recognise(cls, source: EpisodeSource) -> str | None:
        return next((name for name in TASKS if all(part.attributes.get("env") == name for part in source.parts)), None)


def replayed_data(name: str, *, moved: bool = False) -> Path:
    """The episodes that succeed when they are played again, with their frames. They are made once, in the cache."""
    with open_data(name.removeprefix(PREFIX)) as source:
        lengths = np.diff(source.episode_ends, prepend=0).tolist()
        env = next((env for env, task in TASKS.items() if lengths == [task.steps] * len(START_SEEDS)), None)
        if env is None or "action" not in source.columns or source.columns["action"].shape != (AlohaWorld.action_size,):
            raise DataError(
                f"{source.path} cannot be played again: that needs the 50 episodes of LeRobot's "
                f"aloha_sim_transfer_cube_human or aloha_sim_insertion_human. For other data, leave out {PREFIX}"
            )
        recordings, content = np.split(source.read_all("action"), len(START_SEEDS)), digest(source, ["action"])
        names = source.columns["action"].names

    def episodes() -> Iterator[Arrays]:
        kept = 0
        with closing(HumanTask(Environment(env)).blueprint(None)()) as world:
            for seed, actions in zip(START_SEEDS, recordings, strict=True):
                if (shifts_m := _successful_start(world, seed, actions)) is not None:
                    world.room = room_of_demonstration(kept, moved)
                    yield _drawn_episode(world, seed, shifts_m, actions)
                    kept += 1
                elif not kept and seed == START_SEEDS[4]:
                    raise DataError(f"The first five episodes of {name} fail at {env}. Use the dataset as published.")
        log.info("%d of the %d demonstrations succeed when they are played again, and are kept.", kept, len(recordings))

    attributes = {"source": "human", "env": env, "fps": HumanTask.control_hz}
    attributes |= {"names": {"action": list(names), "joints": list(names)}} if names else {}
    return made_once(f"{env}-{content[:16]}", episodes(), len(recordings), attributes, moved=moved)


def _successful_start(world: AlohaWorld, seed: int, actions: np.ndarray) -> np.ndarray | None:
    """How far to move the objects from the seed's start, so that `actions` succeed. The first try moves nothing."""
    random = np.random.default_rng(seed)
    for attempt in range(ATTEMPTS):
        shifts_m = random.uniform(-LARGEST_SHIFT_M, LARGEST_SHIFT_M, (2, 2)) * (attempt > 0)
        world.reset(seed)
        world.move_objects(shifts_m)
        if any(world.step(action)[1] for action in actions):
            return shifts_m
    return None


def _drawn_episode(world: AlohaWorld, seed: int, shifts_m: np.ndarray, actions: np.ndarray) -> Arrays:
    world.reset(seed)
    world.move_objects(shifts_m)
    steps, keys = [], [*world.shapes()]
    for action in actions:
        steps.append(world.observe(keys))
        world.step(action)
    return {key: np.stack([step[key] for step in steps]) for key in keys} | {"action": actions}
