"""Working out, from a robomimic file, the robosuite task and settings that recorded it."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.datasets.formats.hdf5_layouts import MULTI_HUMAN
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import DataError
from diffusion_policy.tasks.arms.renderer import RenderCamera

PREFIX = "robomimic/"
ENV_NAMES = {
    "lift": "Lift",
    "can": "PickPlaceCan",
    "square": "NutAssemblySquare",
    "transport": "TwoArmTransport",
    "tool-hang": "ToolHang",
}
"""robosuite's name for each of robomimic's tasks. Any other task goes by robosuite's name."""
ROBOSUITE_TYPE = 1
PHYSICAL_OPTIONS = (
    "robots",
    "controller_configs",
    "control_freq",
    "env_configuration",
    "gripper_types",
    "initialization_noise",
    "lite_physics",
    "single_object_mode",
    "nut_type",
    "object_type",
    "table_friction",
    "table_full_size",
)
"""The arguments of `robosuite.make` that a file may set. The others concern drawing and rewards."""
REORDERED = ("NutAssembly", "PickPlace")
"""The tasks whose `object` observation changed its order in robosuite 1.5."""
HAND = "obs/robot0_eef_pos"
GOAL_DISTANCE_M = 0.25
"""Actions count as absolute if their minimum and maximum lie within this distance of those of the hand's position."""
ROBOT_STATE = re.compile(r"obs/robot\d+_(eef_pos|eef_quat|gripper_qpos)")
IMAGE_KEY = re.compile(r"obs/(.+)_image")
_DEFAULT_CONTROLLER_1_5 = {"type": "OSC_POSE", "input_ref_frame": "base", "interpolation": None}
_SQUARE_SHAPES = {"states": (45,), "obs/object": (14,), "obs/robot0_eef_pos": (3,), "actions": (7,)}
POSE_CONTROLLERS = ("OSC_POSE", "OSC_POSITION")


def recorded_env(source: EpisodeSource) -> str | None:
    """Return the task that the file's `env_args` name or, without them, Square if the columns have its sizes."""
    arguments = source.attributes.get("env_args")
    if not isinstance(arguments, dict):
        shapes = {key: column.shape for key, column in source.columns.items()}
        return f"{PREFIX}square" if shapes.items() >= _SQUARE_SHAPES.items() else None
    name = arguments.get("env_name")
    if arguments.get("type") != ROBOSUITE_TYPE or not (isinstance(name, str) and name.isidentifier()):
        return None
    return PREFIX + next((short for short, full in ENV_NAMES.items() if full == name), name)


def env_name(env: str) -> str:
    return ENV_NAMES.get(name := env.removeprefix(PREFIX), name)


def recorded_options(source: EpisodeSource, env: str) -> dict[str, Any]:
    """Return the `--env-kwargs` under which `env` behaves as it did when this data was recorded."""
    arguments, options = source.attributes.get("env_args"), {}
    if isinstance(arguments, dict) and recorded_env(source) == env and isinstance(arguments.get("env_kwargs"), dict):
        options = {key: value for key, value in arguments["env_kwargs"].items() if key in PHYSICAL_OPTIONS}
        if not options.get("controller_configs") and str(arguments.get("env_version")).startswith("1.5"):
            options = {"lite_physics": True} | options | {"controller_configs": _DEFAULT_CONTROLLER_1_5}
    if _has_absolute_actions(source):
        options["absolute_actions"] = True
    if any(part.attributes.get(MULTI_HUMAN) for part in source.parts):
        options["max_steps"] = step_limit(env, multi_human=True)
    if env_name(env).startswith(REORDERED) and {"states", "obs/object"} <= source.columns.keys():
        # A position in the world frame appears in the simulator's state, and one relative to the hand does not.
        row = int(source.episode_ends[0]) - 1
        state, seen = (source.read(key, row, row + 1)[0] for key in ("states", "obs/object"))
        triples = np.lib.stride_tricks.sliding_window_view(np.pad(state, (0, 2)), 3)
        options["object_pose_first"] = bool((np.abs(triples - np.resize(seen, 3)).max(axis=1) < 5e-3).any())
    return options


def are_goals(action_range: ArrayLike, hand_range: ArrayLike) -> bool:
    """Whether the first three action entries are an absolute hand position. Each range is (2, size): min and max.

    Relative actions lie around zero, while the hand stays above a table that is 0.8 m high.
    """
    goals, hand = np.asarray(action_range)[:, :3], np.asarray(hand_range)
    return goals.shape == hand.shape and bool(np.abs(goals - hand).max() < GOAL_DISTANCE_M)


def _has_absolute_actions(source: EpisodeSource) -> bool:
    """Whether actions are poses, as in Diffusion Policy's `*_abs.hdf5` files, whose `env_args` declare deltas."""
    found = {}
    for part in source.parts:
        if HAND in part.columns and part.action_keys:
            columns = (part.read_all(key) for key in (part.action_keys[0], HAND))
            found[are_goals(*([each.min(axis=0), each.max(axis=0)] for each in columns))] = part.path
    if len(found) > 1:
        raise DataError(
            f"The actions of {found[True]} are absolute poses, and those of {found[False]} are steps. "
            "Train on files of one kind."
        )
    return True in found


def step_limit(env: str, *, multi_human: bool = False) -> int:
    """Return the length of robomimic's evaluation episodes, which is greater for its multi-human datasets."""
    name = env_name(env)
    if multi_human and name != "ToolHang":
        return 1100 if name == "TwoArmTransport" else 500
    return 700 if name in ("TwoArmTransport", "ToolHang") else 400


def with_defaults(env: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments for `robosuite.make`: those in `options`, with defaults from robomimic's own datasets."""
    given = {key: value for key, value in options.items() if key in PHYSICAL_OPTIONS}
    robots = ["Panda"] * (1 + env_name(env).startswith("TwoArm"))
    return {"robots": robots, "control_freq": 20, "lite_physics": not predates_1_5(given)} | given


def standard_cameras(env: str) -> dict[str, RenderCamera]:
    """Return the cameras of robomimic's own image datasets, by observation key."""
    names, side = ["agentview", "robot0_eye_in_hand"], 84
    if env_name(env) == "ToolHang":
        names, side = ["sideview", "robot0_eye_in_hand"], 240
    elif env_name(env) == "TwoArmTransport":
        names = ["shouldercamera0", "shouldercamera1", "robot0_eye_in_hand", "robot1_eye_in_hand"]
    return {f"obs/{name}_image": RenderCamera(name, side, side) for name in names}


def predates_1_5(options: Mapping[str, Any]) -> bool:
    """Whether `options` lack the composite controller that robosuite 1.5 introduced, as robomimic's first files do."""
    configs = options.get("controller_configs")
    return not any(isinstance(each, dict) and "body_parts" in each for each in _listed(configs))


def controller_configs(robosuite: Any, options: Mapping[str, Any], *, absolute_actions: bool) -> list[dict[str, Any]]:
    """Return one composite controller per robot, with which robosuite 1.5 reads actions as the recording version did.

    With `absolute_actions`, an action is a pose in the world frame.
    """
    robots, configs = _listed(options["robots"]), _listed(options.get("controller_configs"))
    if len(configs) == 1:
        configs *= len(robots)
    return [
        _composite(robosuite, robot, config, absolute_actions) for robot, config in zip(robots, configs, strict=True)
    ]


def _composite(robosuite: Any, robot: str, config: dict[str, Any] | None, absolute_actions: bool) -> dict[str, Any]:
    factory = robosuite.controllers.composite.composite_controller_factory
    # Before 1.5, one arm's controller served every arm, and its actions were in the world frame. Now the default is
    # the frame of the robot's base, which is turned by 90 degrees in the tasks with two robots.
    stated = config.get("input_ref_frame", "world") if config else "world"
    frame = {} if config and "body_parts" in config else {"input_ref_frame": stated}
    arms = robosuite.models.robots.robot_model.REGISTERED_ROBOTS[robot].arms
    config = config or factory.load_composite_controller_config(robot=robot)
    composite = factory.refactor_composite_controller_config(config, robot, arms)
    parts = {
        name: _pose_controller(part | frame, absolute_actions) if part.get("type") in POSE_CONTROLLERS else part
        for name, part in composite["body_parts"].items()
    }
    return composite | {"body_parts": parts}


def _pose_controller(config: dict[str, Any], absolute_actions: bool) -> dict[str, Any]:
    if absolute_actions and config.get("input_type") != "absolute":
        return config | {"input_type": "absolute", "input_ref_frame": "world"}
    # robosuite 1.5 accepts `control_delta` and ignores it.
    return {"input_type": "delta" if config.get("control_delta", True) else "absolute"} | config


def _listed(value: Any) -> list[Any]:
    """Return `value` as a list. robosuite takes one value for all robots, or a list with a value for each."""
    return [*value] if isinstance(value, list) else [value]
