"""Learning the robot's names and units from LeRobot's two commands.

LeRobot hands a policy bare tensors, and where the robot's names are not exactly the policy's, it falls back on their
positions without a word. So the function of each command that holds both the policy and the names is wrapped. If
either is ever bypassed, the policy has met no robot and refuses to act.
"""

import atexit
import sys
from collections.abc import Callable
from functools import cache, wraps
from inspect import signature
from pathlib import Path
from types import TracebackType
from typing import Any

from diffusion_policy.deploy.lerobot_robot import STATE, declared_degrees
from diffusion_policy.errors import DataError, UserError
from diffusion_policy.runtime.trials.marks import ask_about, read_marks


def _on_robot(
    policy: Any, robot_wrapper: Any, dataset_features: dict, ordered_action_keys: list[str], fps: float, **_: Any
) -> None:
    """Tell the policy the robot's joints, units and rate. lerobot-rollout gets here before it connects the robot."""
    robot, observed = robot_wrapper.inner, dataset_features.get(STATE, {}).get("names", ())
    simulated = isinstance(robot, sys.modules["lerobot.rollout.context"].SimRobot)
    use_degrees = declared_degrees(getattr(robot, "config", None))
    takeovers = "intervention" in dataset_features
    policy.meet(
        observed, ordered_action_keys, fps=fps, use_degrees=use_degrees, simulated=simulated, takeovers=takeovers
    )
    if (folder := policy.config.controller_options["record"]) and sys.stdin and sys.stdin.isatty():
        path = Path(folder).expanduser()
        atexit.register(_ask_about_trials, policy, path, len(_marks(path)))


def _ask_about_trials(policy: Any, folder: Path, earlier: int) -> None:
    """Ask which of the new trials succeeded, once LeRobot has parked the robot and let go of the keyboard."""
    policy.reset()
    ask_about(folder, [trial for trial, mark in enumerate(_marks(folder)) if trial >= earlier and mark is None])


def _marks(folder: Path) -> list[bool | None]:
    try:
        return read_marks(folder)
    except DataError:  # No trial has begun yet.
        return []


def _in_simulator(policy: Any, env: Any, seeds: list[int] | None = None, **_: Any) -> None:
    if descriptor := getattr(env, "descriptor", None):
        observed = next((feature.names for feature in descriptor.features if feature.name == STATE), ())
        policy.meet(observed, descriptor.action_feature.names, seeds=seeds, simulated=True)


def install(policy_class: type) -> None:
    """Hook into whichever of LeRobot's commands is running. Other policies pass through untouched."""
    hooks: list[tuple[str, str, Callable[..., None]]] = [
        ("lerobot.rollout.context", "create_inference_engine", _on_robot),
        ("lerobot.scripts.lerobot_eval", "rollout", _in_simulator),
    ]
    for name, function, hook in hooks:
        if name in sys.modules:
            _precede(name, function, hook, policy_class)
    if sys.modules.keys() & {"lerobot.scripts.lerobot_rollout", "lerobot.scripts.lerobot_eval"}:
        _report_mistakes_plainly()


@cache  # Once, however many policies are made.
def _precede(module: str, name: str, hook: Callable[..., None], policy_class: type) -> None:
    function = getattr(sys.modules[module], name)

    @wraps(function)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        arguments = signature(function).bind(*args, **kwargs).arguments
        if isinstance(arguments["policy"], policy_class):
            hook(**arguments)
        return function(*args, **kwargs)

    setattr(sys.modules[module], name, hooked)


@cache
def _report_mistakes_plainly() -> None:
    """Print a user's mistake without a traceback, once LeRobot has parked and released the robot."""
    usual = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if isinstance(error, UserError):
            print(f"error: {error}", file=sys.stderr)
            sys.exit(2)
        usual(kind, error, traceback)

    sys.excepthook = report
