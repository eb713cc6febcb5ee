"""The controller settings under which robosuite 1.5 reads an action as the version that recorded it did."""

from collections.abc import Mapping
from typing import Any

POSE_CONTROLLERS = ("OSC_POSE", "OSC_POSITION")


def predates_1_5(options: Mapping[str, Any]) -> bool:
    """Whether `options` lack the composite controller that robosuite 1.5 introduced, as robomimic's first files do."""
    configs = options.get("controller_configs")
    return not any(isinstance(each, dict) and "body_parts" in each for each in _listed(configs))


def controller_configs(robosuite: Any, options: Mapping[str, Any], *, absolute_actions: bool) -> list[dict[str, Any]]:
    """One composite controller for each robot. With `absolute_actions`, an action is a pose in the world frame."""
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
    """robosuite takes one value for all robots, or a list with a value for each."""
    return [*value] if isinstance(value, list) else [value]
