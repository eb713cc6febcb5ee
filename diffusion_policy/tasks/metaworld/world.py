"""Meta-World's simulator under the protocol of the DP3 paper (Ze et al., 2024), for one task or several."""

import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from diffusion_policy.errors import require
from diffusion_policy.runtime.clouds import CLOUD_POINTS, points_from_depth
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.spec import INSTRUCTION
from diffusion_policy.tasks.arms import EXTRA, import_mujoco
from diffusion_policy.tasks.arms.renderer import RenderCamera
from diffusion_policy.tasks.arms.room import STANDARD_ROOM, Room, Workspace
from diffusion_policy.tasks.arms.world import Script, ScriptedWorld
from diffusion_policy.tasks.metaworld.names import INSTRUCTIONS, REWORDINGS

CAMERA = RenderCamera("corner2", 128, 128, upside_down=True)
CAMERA_M = (0.6, 0.295, 0.8)
CROP_M = ((-0.6, 0.3, 0.004), (0.6, 0.97, 0.45))
"""The corners of the box that crops every point cloud to what stands on the table within the arm's reach."""
ARM_JOINTS = 7
SNAPSHOT_SIZE = 32
"""Snapshots of different tasks are padded to this size. No scene has as many joints."""


class MetaWorld(ScriptedWorld):
    """One Meta-World task. With `joints`, the state is joint angles and grip width, not hand and finger positions."""

    action_size = 4
    steps_after_success = 10

    def __init__(
        self,
        task: str,
        *,
        camera_m: Sequence[float] = CAMERA_M,
        joints: bool = False,
        room: Room = STANDARD_ROOM,
        reworded: bool = False,
    ) -> None:
        import_mujoco()
        self._id, self._joints = f"{task}-v3", joints
        self._instruction = (REWORDINGS if reworded else INSTRUCTIONS)[task]
        self._env = env = require("metaworld.env_dict", EXTRA).ALL_V3_ENVIRONMENTS[self._id]()
        # New positions in each episode. The goal is in the environment's own observation, which only the script reads.
        env._freeze_rand_vec, env.seeded_rand_vec, env._set_task_called = False, True, True
        env._partially_observable = False
        del env.sawyer_observation_space  # It is cached, and would clip the goal to zero.
        env.model.camera(CAMERA.name).pos = camera_m
        # Saved so that `_reset` can restore them: Meta-World's reset depends on positions that the previous one wrote.
        self._placed = [(array, array.copy()) for array in (env.model.body_pos, env.model.site_pos)]
        super().__init__(env.model, env.data, {"image": CAMERA}, replace(CAMERA, height=256, width=256), room)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return super().shapes() | {"depth": (CAMERA.height, CAMERA.width), "points": (CLOUD_POINTS, 6), INSTRUCTION: ()}

    def observe(self, keys: Collection[str]) -> Arrays:
        """Return the observations `keys`. Depth is in metres; points are world (x, y, z) and RGB from 0 to 255."""
        further = {INSTRUCTION: np.array(self._instruction)}
        if {"depth", "points"} & set(keys):
            further["image"], further["depth"] = self.frame_and_depth("image")
        if "points" in keys:
            lens, pose = self.calibration("image")
            further["points"] = points_from_depth(
                further["depth"], lens, colour=further["image"], camera_pose=pose, crop=CROP_M
            )
        seen = super().observe([key for key in keys if key not in further]) | further
        return {key: seen[key] for key in keys}

    def vectors(self) -> Arrays:
        tips = [self.data.site(name).xpos for name in ("rightEndEffector", "leftEndEffector")]
        if self._joints:
            # By name: in some scenes an object's joints come before the arm's.
            angles = [self.data.joint(f"right_j{number}").qpos[0] for number in range(ARM_JOINTS)]
            return {"joints": np.append(angles, np.linalg.norm(tips[0] - tips[1]))}
        return {"hand": np.concatenate([self._env.get_endeff_pos(), *tips])}

    def workspace(self) -> Workspace:
        # Meta-World's own observation has the hand, two objects and the goal. A missing object is at the origin.
        places = np.stack([self._privileged[start : start + 3] for start in (0, 4, 11, 36)])
        return Workspace((-0.45, 0.35), (0.45, 0.92), places)

    def script(self) -> Script:
        """Return Meta-World's own scripted policy for the task."""
        policy = require("metaworld.policies", EXTRA).ENV_POLICY_MAP[self._id]()

        def act() -> np.ndarray:
            with warnings.catch_warnings(action="ignore"):  # The script warns of actions beyond the range.
                return policy.get_action(self._privileged.copy()).clip(-1, 1)

        return act

    def _reset(self, seed: int) -> None:
        for array, values in self._placed:
            array[:] = values
        import_mujoco().mj_resetData(self.model, self.data)
        self._env.seed(seed)
        self._privileged, _ = self._env.reset()
        import_mujoco().mj_forward(self.model, self.data)  # Or the first frame would show the goal where it was.

    def _step(self, action: np.ndarray) -> tuple[float, bool]:
        self._privileged, reward, _, _, info = self._env.step(action.clip(-1, 1))
        return float(reward), bool(info["success"])


class MultiTaskWorld:
    """Several tasks as one world, in which the seed modulo the number of tasks chooses the task.

    Only one scene is loaded at a time, so the seeds of one task should follow one another.
    """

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
