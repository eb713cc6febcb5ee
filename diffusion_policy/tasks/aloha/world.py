"""gym-aloha's cube transfer, without the three large frames that it draws at every step."""

import logging
import sys
from dataclasses import replace
from importlib.util import find_spec

import numpy as np

from diffusion_policy.errors import UserError
from diffusion_policy.extras import require
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.tasks.aloha.script import transfer_cube
from diffusion_policy.tasks.arms.headless import EXTRA, import_mujoco
from diffusion_policy.tasks.arms.renderer import Camera
from diffusion_policy.tasks.arms.world import Script, ScriptedWorld

CAMERA = Camera("top", 240, 320)


class Aloha(ScriptedWorld):
    action_size = 14
    steps_after_success = 40
    """Until the right hand has let go."""

    def __init__(self, *, nudged: bool = False) -> None:
        if sys.version_info >= (3, 13) and not find_spec("gym_aloha"):
            raise UserError("ALOHA needs gym-aloha, which has no wheels after Python 3.12. Use Python 3.11 or 3.12.")
        import_mujoco()
        handlers = logging.root.handlers.copy()
        self._aloha = require("gym_aloha.env", EXTRA)
        logging.root.handlers[:] = handlers  # One of its dependencies adds one, which would print each line twice.
        self._physics = self._aloha.mujoco.Physics.from_xml_path(
            str(self._aloha.ASSETS_DIR / "bimanual_viperx_transfer_cube.xml")
        )
        self._task = self._aloha.TransferCubeTask()
        self._substeps = round(self._aloha.DT / self._physics.timestep())
        film = replace(CAMERA, name="angle", height=384, width=512)
        super().__init__(self._physics.model.ptr, self._physics.data.ptr, {"top": CAMERA}, film, nudged)

    def vectors(self) -> Arrays:
        return {"joints": self._task.get_qpos(self._physics)}

    def script(self) -> Script:
        return transfer_cube(self.model, self.data, self.vectors()["joints"])

    def _reset(self, seed: int) -> None:
        self._unstable = False
        self._aloha.BOX_POSE[0] = self._aloha.sample_box_pose(seed)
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
