"""A robosuite task, with its observations named as in a robomimic file."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from diffusion_policy.errors import SettingsError, UserError
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.tasks.arms import import_mujoco
from diffusion_policy.tasks.arms.renderer import RenderCamera
from diffusion_policy.tasks.arms.room import STANDARD_ROOM, Room, Workspace
from diffusion_policy.tasks.arms.world import World
from diffusion_policy.tasks.robomimic.recording import controller_configs

INSTALL = 'pip install ".[arms]" && pip install --no-deps robosuite==1.5.2'
FILM = RenderCamera("agentview", 256, 256)
POSE_SIZE = 7
_FIXED = {
    "has_renderer": False,
    "has_offscreen_renderer": False,
    "renderer": "mujoco",
    "use_camera_obs": False,
    "use_object_obs": True,
    "ignore_done": True,
    "hard_reset": False,  # A hard reset would build the model again for each episode.
    "seed": 0,
}


class Robosuite(World):
    hidden_groups = (0,)
    """Group 0 holds the collision shapes."""

    def __init__(
        self,
        env_name: str,
        options: Mapping[str, Any],
        cameras: Mapping[str, RenderCamera],
        *,
        object_pose_first: bool = False,
        absolute_actions: bool = False,
        room: Room = STANDARD_ROOM,
    ) -> None:
        """Make the task. `object_pose_first` puts the object's world pose before its pose relative to the hand.

        That is the order of `obs/object` before robosuite 1.5.
        """
        self._roll = POSE_SIZE * object_pose_first
        with _quiet():
            robosuite = _import_robosuite()
            try:
                configs = controller_configs(robosuite, options, absolute_actions=absolute_actions)
                self._env = robosuite.make(env_name, **{**options, "controller_configs": configs} | _FIXED)
                self._seen = self._env.reset()
                for camera in cameras.values():
                    self._env.sim.model.camera_name2id(camera.name)
            except Exception as error:  # Its constructors raise anything.
                raise SettingsError(f"robosuite cannot make {env_name!r} ({error}). Check --env-kwargs.") from error
        super().__init__(self._env.sim.model._model, self._env.sim.data._data, cameras, FILM, room)

    @property
    def action_size(self) -> int:
        return self._env.action_dim

    def vectors(self) -> Arrays:
        if self._roll:
            # robosuite 1.5 computes the pose relative to the hand from the object's previous pose, so update twice.
            self._env._update_observables(force=True)
            self._seen = self._env._get_observations(force_update=True)
        own = {f"obs/{key}": np.atleast_1d(value) for key, value in self._seen.items() if key.startswith("robot")}
        return own | {"obs/object": np.roll(self._seen["object-state"], self._roll)}

    def workspace(self) -> Workspace:
        model, data = self.model, self.data
        hands = [value for key, value in self._seen.items() if key.endswith("_eef_pos")]
        objects = data.xpos[model.jnt_bodyid[model.jnt_type == import_mujoco().mjtJoint.mjJNT_FREE]]
        pegs = [data.xpos[body] for body in range(model.nbody) if model.body(body).name.startswith("peg")]
        return Workspace((-0.35, -1.0), (0.35, 1.0), np.stack([*hands, *objects, *pegs]))

    def _reset(self, seed: int) -> None:
        # In place, because the samplers of positions hold this generator too.
        self._env.rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state
        with _quiet():
            self._seen = self._env.reset()

    def _step(self, action: np.ndarray) -> tuple[float, bool]:
        self._seen, reward, _, _ = self._env.step(action.astype(np.float64))
        return float(reward), bool(self._env._check_success())


def _import_robosuite() -> Any:
    import_mujoco()
    try:
        import robosuite
    except ImportError as error:
        raise UserError(
            f"This needs robosuite, which cannot be imported ({error}). In the checkout, run: {INSTALL}"
        ) from error
    return robosuite


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence robosuite, which warns of optional parts on import and reports each controller that it loads."""
    logger = logging.getLogger("robosuite_logs")
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = False
