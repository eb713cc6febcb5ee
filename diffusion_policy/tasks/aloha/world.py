"""gym-aloha's two tasks, without the three large frames that it draws at every step, and a scripted cube transfer."""

import logging
import math
import sys
from dataclasses import replace
from importlib.util import find_spec
from itertools import chain, pairwise, repeat
from typing import Any, Literal, NamedTuple

import numpy as np

from diffusion_policy.errors import UserError, require
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.tasks.arms import EXTRA, import_mujoco
from diffusion_policy.tasks.arms.renderer import RenderCamera
from diffusion_policy.tasks.arms.room import STANDARD_ROOM, Room, Workspace
from diffusion_policy.tasks.arms.world import Script, ScriptedWorld, World

CAMERA = RenderCamera("top", 240, 320)
POSE_SIZE = 7
Scene = Literal["transfer_cube", "insertion"]

OPEN, SHUT = 1.0, 0.0
ARM_JOINTS = 6
HANDOVER_M = np.array([0.0, 0.5, 0.25])
GRASP_HEIGHT_M = 0.02
GRASP_DEPTH_M = 0.135
"""The distance from the wrist's last joint to the point between the finger pads."""


class AlohaWorld(World):
    """One ALOHA scene. With `older_collisions`, MuJoCo finds contacts as it did for the public demonstrations."""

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
        """Shift each object along the table after a reset. `shifts_m` is (2, 2); a lone cube takes the first row."""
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
        except self._aloha.control.PhysicsError:  # MuJoCo has reset its state, so the episode can only fail.
            self._unstable = True
        if self._unstable:
            return 0.0, False
        reward = self._task.get_reward(self._physics)
        return float(reward), reward == self._task.max_reward


class Aloha(AlohaWorld, ScriptedWorld):
    """The cube transfer, with our script as its demonstrator."""

    steps_after_success = 40
    """A demonstration goes on until the right hand has let go."""

    def script(self) -> Script:
        return _transfer_cube_script(self.model, self.data, self.vectors()["joints"])


class _Waypoint(NamedTuple):
    step: int
    position_m: np.ndarray
    """The position of the point between the finger pads."""
    yaw_pitch_roll: tuple[float, float, float]
    """The hand's orientation, in radians. At zero it points along x, with its fingers side by side."""
    grip: float


def _transfer_cube_script(model: Any, data: Any, start: np.ndarray) -> Script:
    """Script the right arm to pick the cube up, and the left arm to take it in mid-air.

    The motion is planned once, from the cube's position and the 14 joints in `start`, and is played without feedback.
    """
    cube = np.append(data.body("box").xpos[:2], GRASP_HEIGHT_M)
    down, level, rolled = (math.pi, math.radians(60), 0.0), (math.pi, 0.0, 0.0), (0.0, 0.0, math.pi / 2)
    up, along = np.array([0.0, 0.0, 1.0]), np.array([1.0, 0.0, 0.0])
    giver = [
        _Waypoint(70, cube + 0.09 * up, down, OPEN),
        _Waypoint(110, cube, down, OPEN),
        _Waypoint(140, cube, down, SHUT),
        _Waypoint(165, cube + 0.09 * up, down, SHUT),
        _Waypoint(215, HANDOVER_M, level, SHUT),
        _Waypoint(295, HANDOVER_M, level, SHUT),
        _Waypoint(315, HANDOVER_M, level, OPEN),
    ]
    taker = [
        _Waypoint(100, HANDOVER_M - 0.13 * along, rolled, OPEN),
        _Waypoint(220, HANDOVER_M - 0.13 * along, rolled, OPEN),
        _Waypoint(265, HANDOVER_M - 0.01 * along, rolled, OPEN),
        _Waypoint(295, HANDOVER_M - 0.01 * along, rolled, SHUT),
        _Waypoint(315, HANDOVER_M - 0.01 * along, rolled, SHUT),
    ]
    left, right = np.split(start, 2)
    actions = np.hstack([_path(model, "vx300s_left", left, taker), _path(model, "vx300s_right", right, giver)])
    return chain(actions, repeat(actions[-1])).__next__


def _path(model: Any, arm: str, start: np.ndarray, waypoints: list[_Waypoint]) -> np.ndarray:
    """Return one arm's joint targets and grip, (steps, 7), easing from each waypoint to the next."""
    stops = [(0, start)]
    for waypoint in waypoints:
        angles = _inverse_kinematics(model, arm, waypoint, stops[-1][1][:ARM_JOINTS])
        stops.append((waypoint.step, np.append(angles, waypoint.grip)))
    legs = []
    for (first, origin), (last, target) in pairwise(stops):
        eased = (1 - np.cos(np.linspace(0, math.pi, last - first + 1)[1:, None])) / 2
        legs.append(origin + eased * (target - origin))
    return np.concatenate(legs)


def _inverse_kinematics(model: Any, arm: str, waypoint: _Waypoint, near: np.ndarray) -> np.ndarray:
    from scipy.optimize import least_squares
    from scipy.spatial.transform import Rotation

    mujoco = import_mujoco()
    data, first = mujoco.MjData(model), model.joint(f"{arm}/waist").id
    joints, hand = slice(first, first + ARM_JOINTS), data.body(f"{arm}/gripper_link")
    wanted = Rotation.from_euler("ZYX", waypoint.yaw_pitch_roll).as_matrix()

    def errors(angles: np.ndarray) -> np.ndarray:
        data.qpos[joints] = angles
        mujoco.mj_kinematics(model, data)
        axes = hand.xmat.reshape(3, 3)
        missed_m = hand.xpos + GRASP_DEPTH_M * axes[:, 0] - waypoint.position_m
        # The last term keeps the forearm from rolling, which near a straight wrist it could do freely.
        return np.concatenate([missed_m, 0.05 * (axes - wanted).ravel(), 0.02 * angles[3:4]])

    return least_squares(errors, near, bounds=model.jnt_range[joints].T).x
