"""`robomimic/TASK`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from diffusion_policy.datasets.layout import Layout, chosen_layout
from diffusion_policy.datasets.source import EpisodeSource, valid_fps
from diffusion_policy.errors import SettingsError
from diffusion_policy.policy.config import Environment
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.arms.renderer import Camera
from diffusion_policy.tasks.arms.task import ArmTask
from diffusion_policy.tasks.robomimic import recording
from diffusion_policy.tasks.robomimic.world import Robosuite

LONG_TASKS = ("TwoArmTransport", "ToolHang")
MAX_CONTROL_HZ = 500
"""That of the physics."""


class RobomimicTask(ArmTask):
    packages = ("robosuite",)
    options = (*ArmTask.options, "object_pose_first", *recording.PHYSICAL_OPTIONS)

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        self._env_name = name = recording.env_name(environment.id)
        self.max_steps = 700 if name in LONG_TASKS else 400
        self._pose_first = self._switch("object_pose_first", default=name.startswith(recording.REORDERED))
        given = {key: value for key, value in environment.kwargs.items() if key in recording.PHYSICAL_OPTIONS}
        self._options = recording.default_options(environment.id) | given
        self.control_hz = valid_fps(self._options["control_freq"])
        if not self.control_hz or not 1 <= self.control_hz <= MAX_CONTROL_HZ:
            raise SettingsError(f"control_freq is {self._options['control_freq']!r}. Use 1 to {MAX_CONTROL_HZ}.")

    @classmethod
    def recognise(cls, source: EpisodeSource) -> str | None:
        return recording.recorded_env(source)

    @classmethod
    def recorded_kwargs(cls, source: EpisodeSource) -> dict[str, Any]:
        env = recording.recorded_env(source)
        return recording.recorded_options(source, env) if env else {}

    def layout(self, source: EpisodeSource, *, images: bool) -> Layout:
        """robomimic's choice for its own tasks: the hand and the gripper, with the cameras or else with the object."""
        robot = [*filter(recording.ROBOT_STATE.fullmatch, source.columns)]
        scene = [key for key, column in source.columns.items() if images and column.kind == "image"]
        scene = scene or [key for key in source.columns if key == "obs/object"]
        standard = robot and scene and self._env_name in recording.ENV_NAMES.values()
        return chosen_layout(source, sorted(robot + scene) if standard else (), (), images=images)

    def blueprint(self, spec: Spec | None) -> Callable[[], Robosuite]:
        cameras, images = {}, {name: spec.observations[name].shape for name in spec.images} if spec else {}
        for name, (height, width, _) in images.items():
            if match := recording.IMAGE_KEY.fullmatch(key := self.environment.keys.get(name, name)):
                cameras[key] = Camera(match[1], height, width)
        if len(cameras) < len(images):  # Under other names: offer the usual ones, for --env-keys.
            cameras = recording.standard_cameras(self.name) | cameras
        options = {"object_pose_first": self._pose_first, "nudged": self.nudged}
        return partial(Robosuite, self._env_name, self._options, cameras, **options)
