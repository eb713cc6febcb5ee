"""ALOHA's tasks and datasets: the scripted `aloha/transfer-cube`, `aloha-human/TASK` and `replayed:DATA`.

The human demonstrations are those that Zhao et al. (2023) recorded with leader arms, as LeRobot publishes them. Their
joint targets are replayed in the simulator that scores the policy, so that training and scoring use frames that were
drawn in the same way.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from diffusion_policy.datasets.download import digest
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import DataError, SettingsError
from diffusion_policy.models.config import Environment
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.aloha.world import Aloha, AlohaWorld, Scene
from diffusion_policy.tasks.arms.demonstrations import STATES, cached_dataset, record_episode
from diffusion_policy.tasks.arms.room import room_of_demonstration
from diffusion_policy.tasks.arms.task import ArmTask, ScriptedTask
from diffusion_policy.tasks.named_data import open_data

log = logging.getLogger(__name__)

REPLAYED = "replayed:"
HUMAN_TASKS: dict[str, tuple[Scene, int]] = {
    "aloha-human/transfer-cube": ("transfer_cube", 400),
    "aloha-human/insertion": ("insertion", 500),
}
"""The scene and the episode length, in steps, of each task."""
START_SEEDS = sorted(range(50), key=str)
"""The seed of each episode's start. The public datasets list the recordings in the order of their file names."""
ATTEMPTS, LARGEST_SHIFT_M = 30, 0.002
"""The number of tries to replay a demonstration, and the largest random shift of the objects on a retry. Insertions are
so tight that half fail when replayed from their exact start."""


class TransferCube(ScriptedTask):
    packages = ("gym-aloha",)
    demonstrations = 50
    max_steps = 400
    """The step limit that ACT (Zhao et al., 2023) uses. gym-aloha registers 300."""
    control_hz = 50.0
    action_roles = (("position",) * 6 + ("gripper",)) * 2

    def blueprint(self, spec: Spec | None) -> Callable[[], Aloha]:
        return partial(Aloha, room=self.room)


class HumanTask(ArmTask):
    """The cube transfer or the insertion, simulated as it was when people demonstrated it."""

    packages = ("gym-aloha",)
    control_hz = 50.0

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        if self.name not in HUMAN_TASKS:
            raise SettingsError(f"There is no task {self.name!r}. Use {' or '.join(HUMAN_TASKS)}.")
        self._scene, self.max_steps = HUMAN_TASKS[self.name]

    def blueprint(self, spec: Spec | None) -> Callable[[], AlohaWorld]:
        return partial(AlohaWorld, self._scene, older_collisions=True, room=self.room)

    @classmethod
    def recognise(cls, source: EpisodeSource) -> str | None:
        envs = [part.attributes.get("env") for part in source.parts]
        return next((name for name in HUMAN_TASKS if all(env == name for env in envs)), None)


def replayed_data(name: str, *, moved: bool = False) -> Path:
    """Make the dataset `replayed:DATA` in the cache: the episodes that succeed when replayed, with new frames."""
    with open_data(name.removeprefix(REPLAYED)) as source:
        lengths = np.diff(source.episode_ends, prepend=0).tolist()
        env = next((env for env, (_, steps) in HUMAN_TASKS.items() if lengths == [steps] * len(START_SEEDS)), None)
        if env is None or "action" not in source.columns or source.columns["action"].shape != (AlohaWorld.action_size,):
            raise DataError(
                f"{source.path} cannot be played again: that needs the 50 episodes of LeRobot's "
                f"aloha_sim_transfer_cube_human or aloha_sim_insertion_human. For other data, leave out {REPLAYED}"
            )
        recordings, content = np.split(source.read_all("action"), len(START_SEEDS)), digest(source, ["action"])
        names = source.columns["action"].names

    def episodes() -> Iterator[Arrays]:
        kept = 0
        with closing(HumanTask(Environment(env)).blueprint(None)()) as world:
            for seed, actions in zip(START_SEEDS, recordings, strict=True):
                if (shifts_m := _successful_start(world, seed, actions)) is not None:
                    world.room = room_of_demonstration(kept, moved)
                    world.reset(seed)
                    world.move_objects(shifts_m)
                    yield record_episode(world, actions, [*world.shapes(), STATES])
                    kept += 1
                elif not kept and seed == START_SEEDS[4]:
                    raise DataError(f"The first five episodes of {name} fail at {env}. Use the dataset as published.")
        log.info("%d of the %d demonstrations succeed when they are played again, and are kept.", kept, len(recordings))

    attributes = {"source": "human", "env": env, "fps": HumanTask.control_hz}
    attributes |= {"names": {"action": list(names), "joints": list(names)}} if names else {}
    return cached_dataset(f"{env}-{content[:16]}", episodes(), len(recordings), attributes, moved=moved)


def _successful_start(world: AlohaWorld, seed: int, actions: np.ndarray) -> np.ndarray | None:
    """Find (x, y) shifts of the two objects, (2, 2) in metres, with which `actions` succeed. Zero is tried first."""
    random = np.random.default_rng(seed)
    for attempt in range(ATTEMPTS):
        shifts_m = random.uniform(-LARGEST_SHIFT_M, LARGEST_SHIFT_M, (2, 2)) * (attempt > 0)
        world.reset(seed)
        world.move_objects(shifts_m)
        if any(world.step(action)[1] for action in actions):
            return shifts_m
    return None
