"""`robomimic/TASK`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from diffusion_policy.datasets.layout import Layout, chosen_layout
from diffusion_policy.datasets.plausible import valid_fps
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import SettingsError
from diffusion_policy.policy.config import Environment
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.arms.renderer import Camera
from diffusion_policy.tasks.arms.task import ArmTask
from diffusion_policy.tasks.robomimic import recording
from diffusion_policy.tasks.robomimic.world import Robosuite

MAX_EPISODE_STEPS = 100_000
MAX_CONTROL_HZ = 500
"""That of the physics."""


class RobomimicTask(ArmTask):
    packages = ("robosuite",)
    options = (*ArmTask.options, "object_pose_first", "absolute_actions", "max_steps", *recording.PHYSICAL_OPTIONS)

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        self._env_name = name = recording.env_name(environment.id)
        self.max_steps = environment.kwargs.get("max_steps", recording.step_limit(environment.id))
        if type(self.max_steps) is not int or not 1 <= self.max_steps <= MAX_EPISODE_STEPS:
            raise SettingsError(f"In --env-kwargs, max_steps is {self.max_steps!r}. Use 1 to {MAX_EPISODE_STEPS}.")
        self._pose_first = self._switch("object_pose_first", default=name.startswith(recording.REORDERED))
        self._absolute_actions = self._switch("absolute_actions", default=False)
        self._options = recording.with_defaults(environment.id, environment.kwargs)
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
        absolute = self._absolute_actions or (spec is not None and self._commands_goals(spec))
        options = {"object_pose_first": self._pose_first, "absolute_actions": absolute}
        return partial(Robosuite, self._env_name, self._options, cameras, room=self.room, **options)

    def protocol(self) -> dict[str, Any]:
        # A policy that commands poses and one that commands steps play the same task, and can be compared.
        settings = {key: value for key, value in super().protocol().items() if key != "absolute_actions"}
        return settings | {"lite_physics": self._options["lite_physics"]}

    def _commands_goals(self, spec: Spec) -> bool:
        """Whether the policy learnt absolute poses, perhaps from another column than the file's `actions`."""
        action, keys = spec.action, self.environment.keys
        hands = [each for name, each in spec.observations.items() if keys.get(name, name) == recording.HAND]
        if not (hands and action.low and action.high and hands[0].low and hands[0].high):
            return False
        return recording.are_goals([action.low, action.high], [hands[0].low, hands[0].high])
