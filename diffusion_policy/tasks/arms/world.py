"""`World`: one simulated episode at a time, in which nothing is rendered until it is observed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.tasks.arms import import_mujoco
from diffusion_policy.tasks.arms.renderer import RenderCamera, Renderer
from diffusion_policy.tasks.arms.room import STANDARD_ROOM, Appearance, Room, Workspace

Script = Callable[[], np.ndarray]
"""A scripted demonstrator. Each call returns the next action, and may read anything in the simulator."""


class World(ABC):
    """A MuJoCo scene with cameras. Subclasses implement `action_size`, `vectors`, `workspace`, `_reset` and `_step`."""

    hidden_groups: tuple[int, ...] = ()
    """The groups of geoms to hide, in addition to those that MuJoCo hides by default."""

    def __init__(
        self, model: Any, data: Any, cameras: Mapping[str, RenderCamera], film: RenderCamera, room: Room
    ) -> None:
        self.model, self.data, self.cameras = model, data, cameras
        self.room = room
        """The visual changes to apply. A new room takes effect at the next reset."""
        self.appearance: Appearance | None = None
        """How this episode differs from the standard scene, if it does."""
        self._film, self._steps = film, 0

    def reset(self, seed: int) -> None:
        """Start an episode, which depends on the seed alone and not on earlier episodes."""
        self._reset(seed)
        self.appearance, self._steps = None, 0
        if self.room != STANDARD_ROOM:
            self.appearance = Appearance(self.room, seed, self.model, self.data, self.workspace())
        if "_renderer" in vars(self):
            self._renderer.start_episode(self.appearance)

    def step(self, action: np.ndarray) -> tuple[float, bool]:
        """Apply an action. Returns the reward, and whether the task has succeeded."""
        self._steps += 1
        return self._step(action)

    def observe(self, keys: Collection[str]) -> Arrays:
        vectors = self.vectors() if set(keys) - self.cameras.keys() else {}
        return {
            key: self.frame_and_depth(key)[0] if key in self.cameras else vectors[key].astype(np.float32)
            for key in keys
        }

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each available observation."""
        cameras = {key: (camera.height, camera.width, 3) for key, camera in self.cameras.items()}
        return cameras | {key: value.shape for key, value in self.vectors().items()}

    def frame_and_depth(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        frame, depth = self._renderer.draw(self.cameras[key])
        nudge = self.appearance.nudge if self.appearance else None
        return nudge.degrade(frame, self._steps, list(self.cameras).index(key)) if nudge else frame, depth

    def calibration(self, key: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a camera's intrinsics (fx, fy, cx, cy) and (4, 4) pose, ignoring camera moves made by `room`."""
        camera = self.cameras[key]
        index, pose = self.model.camera(camera.name).id, np.eye(4)
        focal = camera.height / 2 / np.tan(np.radians(self.model.cam_fovy[index]) / 2)
        pose[:3, :3] = self.data.cam_xmat[index].reshape(3, 3) * ((-1, 1, -1) if camera.upside_down else (1, -1, -1))
        pose[:3, 3] = self.data.cam_xpos[index]
        return np.array([focal, focal, (camera.width - 1) / 2, (camera.height - 1) / 2]), pose

    def snapshot(self) -> np.ndarray:
        """Return the position of every joint, of the robot and of the objects."""
        return self.data.qpos.copy()

    def pose(self, snapshot: np.ndarray) -> None:
        """Put the joints at a snapshot's positions, for rendering only. Reset before stepping again."""
        mujoco = import_mujoco()
        self.data.qpos[:] = snapshot
        for stage in (mujoco.mj_kinematics, mujoco.mj_comPos, mujoco.mj_camlight, mujoco.mj_tendon):
            stage(self.model, self.data)

    def picture(self) -> np.ndarray:
        """Render a frame from the video camera."""
        return self._renderer.draw(self._film)[0]

    def close(self) -> None:
        if renderer := vars(self).pop("_renderer", None):
            renderer.close()

    @property
    @abstractmethod
    def action_size(self) -> int: ...

    @abstractmethod
    def vectors(self) -> Arrays:
        """Return every observation that needs no camera."""

    @abstractmethod
    def workspace(self) -> Workspace:
        """Return the area where clutter may stand in the episode that has just been reset."""

    @abstractmethod
    def _reset(self, seed: int) -> None: ...

    @abstractmethod
    def _step(self, action: np.ndarray) -> tuple[float, bool]: ...

    @cached_property
    def _renderer(self) -> Renderer:
        side = max(max(camera.height, camera.width) for camera in [self._film, *self.cameras.values()])
        renderer = Renderer(self.model, self.data, side, self.hidden_groups)
        renderer.start_episode(self.appearance)
        return renderer


class ScriptedWorld(World):
    steps_after_success: int
    """The number of steps for which a demonstration goes on after it has succeeded."""

    @abstractmethod
    def script(self) -> Script:
        """Return a demonstrator for the episode that has just been reset."""
