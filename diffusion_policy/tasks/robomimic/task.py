"""The task `robomimic/TASK`, and the dataset `drawn:FILE`, which adds rendered camera frames to a robomimic file."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from diffusion_policy.datasets.download import digest
from diffusion_policy.datasets.files import valid_fps
from diffusion_policy.datasets.formats.hdf5_layouts import MULTI_HUMAN
from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.datasets.formats.zarr.source import to_attributes
from diffusion_policy.datasets.layout import Layout, chosen_layout
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import DataError, SettingsError
from diffusion_policy.models.config import Environment
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.arms.demonstrations import STATES, cached_dataset
from diffusion_policy.tasks.arms.renderer import RenderCamera
from diffusion_policy.tasks.arms.room import room_of_demonstration
from diffusion_policy.tasks.arms.task import ArmTask
from diffusion_policy.tasks.robomimic import recording
from diffusion_policy.tasks.robomimic.world import Robosuite

MAX_EPISODE_STEPS = 100_000
MAX_CONTROL_HZ = 500
"""The highest control rate allowed, which is the rate of the physics steps."""
DRAWN = "drawn:"


class RobomimicTask(ArmTask):
    packages = ("robosuite",)
    options = (*ArmTask.options, "object_pose_first", "absolute_actions", "max_steps", *recording.PHYSICAL_OPTIONS)

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        self._env_name = name = recording.env_name(environment.id)
        self.max_steps = environment.kwargs.get("max_steps", recording.step_limit(environment.id))
        if type(self.max_steps) is not int or not 1 <= self.max_steps <= MAX_EPISODE_STEPS:
            raise SettingsError(f"In --env-kwargs, max_steps is {self.max_steps!r}. Use 1 to {MAX_EPISODE_STEPS}.")
        self._pose_first = self._bool_option("object_pose_first", default=name.startswith(recording.REORDERED))
        self._absolute_actions = self._bool_option("absolute_actions", default=False)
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
        """Choose robomimic's own observations: the hand and the gripper, with the cameras or else with the object."""
        robot = [*filter(recording.ROBOT_STATE.fullmatch, source.columns)]
        scene = [key for key, column in source.columns.items() if images and column.kind == "image"]
        scene = scene or [key for key in source.columns if key == "obs/object"]
        standard = robot and scene and self._env_name in recording.ENV_NAMES.values()
        return chosen_layout(source, sorted(robot + scene) if standard else (), (), images=images)

    def blueprint(self, spec: Spec | None) -> Callable[[], Robosuite]:
        cameras, images = {}, {name: spec.observations[name].shape for name in spec.images} if spec else {}
        for name, (height, width, _) in images.items():
            if match := recording.IMAGE_KEY.fullmatch(key := self.environment.keys.get(name, name)):
                cameras[key] = RenderCamera(match[1], height, width)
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


def drawn_data(name: str, *, moved: bool = False) -> Path:
    """Make `drawn:FILE`, in which frames rendered from the simulator's states replace the object's pose.

    The cache is keyed by a hash of the file's contents, so the file may be moved.
    """
    with open_source(name.removeprefix(DRAWN)) as source:
        if (env := recording.recorded_env(source)) is None or "states" not in source.columns:
            raise DataError(
                f"Frames cannot be drawn for {source.path}: that needs its `states`, and `env_args` that name a "
                f"robosuite task. Use the file as robomimic gives it, or leave out {DRAWN}"
            )
        recorded, cameras = recording.recorded_options(source, env), recording.standard_cameras(env)
        options = {key: value for key, value in recorded.items() if key in recording.PHYSICAL_OPTIONS}
        kept = [*filter(recording.ROBOT_STATE.fullmatch, source.columns), *source.action_keys]
        arguments = {"env_name": recording.env_name(env), "type": recording.ROBOSUITE_TYPE, "env_kwargs": options}
        attributes = to_attributes(source, kept) | {"env_args": arguments}
        identity = [arguments, source.validation_episodes, digest(source, ["states", *kept]), STATES]
        content = json.dumps(identity + [MULTI_HUMAN] * (MULTI_HUMAN in attributes), sort_keys=True)

        def episodes() -> Iterator[Arrays]:
            with closing(Robosuite(recording.env_name(env), recording.with_defaults(env, options), cameras)) as world:
                world.reset(0)
                positions, size = world.model.nq, 1 + world.model.nq + world.model.nv
                if source.columns["states"].shape != (size,):
                    raise DataError(
                        f"The states of {source.path} have shape {source.columns['states'].shape}, and {env} has "
                        f"{size} numbers. Use a file that robosuite 1.2 to 1.5 recorded."
                    )
                for number, (start, stop) in enumerate(pairwise([0, *source.episode_ends.tolist()])):
                    if moved:
                        world.room = room_of_demonstration(number, moved)
                        world.reset(number)
                    steps = []
                    for state in (states := source.read("states", start, stop)):
                        world.pose(state[1 : 1 + positions])  # After the time, and before the velocities.
                        steps.append(world.observe(cameras))
                    frames = {key: np.stack([step[key] for step in steps]) for key in cameras}
                    yield frames | {key: source.read(key, start, stop) for key in kept} | {STATES: states}

        cached = f"{env}-{hashlib.sha256(content.encode()).hexdigest()[:16]}"
        return cached_dataset(cached, episodes(), len(source.episode_ends), attributes, moved=moved)
