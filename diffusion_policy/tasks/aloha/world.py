"""gym-aloha's cube transfer and insertion, without the three large frames that it draws at every step."""

import logging
import sys
from dataclasses import replace
from importlib.util import find_spec
from typing import Literal

import numpy as np

from diffusion_policy.errors import UserError
from diffusion_policy.extras import require
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.tasks.aloha.script import transfer_cube
from diffusion_policy.tasks.arms.headless import EXTRA, import_mujoco
from diffusion_policy.tasks.arms.renderer import Camera
from diffusion_policy.tasks.arms.room import STANDARD_ROOM, Room, Workspace
from diffusion_policy.tasks.arms.world import Script, ScriptedWorld, World

CAMERA = Camera("top", 240, 320)
POSE_SIZE = 7
Scene = Literal["transfer_cube", "insertion"]


class AlohaWorld(World):
    """With `older_collisions`, MuJoCo finds contacts as it did when people recorded the public demonstrations."""

    action_size = 14

    def __init__(
        self, scene: Scene = "transfer_cube", *, older_collisions: bool = False, room: Room = STANDARD_ROOM
    ) -> None:
        if sys.version_info >= (3, 13) and not find_spec("gym_aloha"):
            raise UserError("ALOHA needs gym-aloha, which has no wheels after Python 3.12. Use Python 3.11 or 3.12.")
        mujoco = import_mujoco()
        handlers = logging.root.handlers.copy()
        self._aloha = aloha = require("gym_aloha.env", EXTRA)
        logging.root.handlers[:] = handlers  # One of its dependencies adds one, which would print each line twice.
        self._physics = aloha.mujoco.Physics.from_xml_path(str(aloha.ASSETS_DIR / f"bimanual_viperx_{scene}.xml"))
        if older_collisions:
            self._physics.model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_NATIVECCD.value
        self._task = aloha.InsertionTask() if scene == "insertion" else aloha.TransferCubeTask()
        self._sample_poses = aloha.sample_insertion_pose if scene == "insertion" else aloha.sample_box_pose
        self._substeps = round(aloha.DT / self._physics.timestep())
        film = replace(CAMERA, name="angle", height=384, width=512)
        super().__init__(self._physics.model.ptr, self._physics.data.ptr, {"top": CAMERA}, film, room)

    def vectors(self) -> Arrays:
        return {"joints": self._task.get_qpos(self._physics)}

    def workspace(self) -> Workspace:
        fingers = [self.data.body(f"vx300s_{side}/left_finger_link").xpos for side in ("left", "right")]
        objects = np.reshape(self._aloha.BOX_POSE[0], (-1, POSE_SIZE))[:, :3]
        meeting_place = np.mean(fingers, axis=0)
        return Workspace((-0.45, 0.27), (0.45, 0.9), np.stack([*fingers, *objects, meeting_place]))

    def move_objects(self, shifts_m: np.ndarray) -> None:
        """Just after a reset, move each object along the table. Of `shifts_m` (2, 2), a lone cube takes the first."""
        poses = np.reshape(self._aloha.BOX_POSE[0], (-1, POSE_SIZE))
        poses[:, :2] += shifts_m[: len(poses)]
        self._start_with(poses.ravel())

    def _reset(self, seed: int) -> None:
        self._start_with(np.ravel(self._sample_poses(seed)))

    def _start_with(self, object_poses: np.ndarray) -> None:
        self._unstable = False
        self._aloha.BOX_POSE[0] = object_poses
        with self._physics.reset_context():
            self._task.initialize_episode(self._physics)

    def _step(self, action: np.ndarray) -> tuple[float, bool]:
        self._task.before_step(action, self._physics)  # Not clipped: the declared box leaves out valid joint angles.
        try:
            self._physics.step(self._substeps)
        except self._aloha.control.PhysicsError:  # MuJoCo has put everything back, so the episode can only fail.
            self._unstable = True
        if self._unstable:
            return 0.0, False
        reward = self._task.get_reward(self._physics)
        return float(reward), reward == self._task.max_reward


class Aloha(AlohaWorld, ScriptedWorld):
    """The cube transfer, with our script as its demonstrator."""

    steps_after_success = 40
    """Until the right hand has let go."""

    def script(self) -> Script:
        return transfer_cube(self.model, self.data, self.vectors()["joints"])
