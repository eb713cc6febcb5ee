"""Push-T: its dataset layout, its scene, its mirror, and how to simulate and draw it."""

import math
from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import DataError, SettingsError
from diffusion_policy.features.scene import PlanarScene
from diffusion_policy.policy.body import GOAL, POSE
from diffusion_policy.policy.config import Environment
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.spec import Feature, Spec
from diffusion_policy.tasks import pusht_pictures
from diffusion_policy.tasks.layouts import action_column, describe_columns
from diffusion_policy.tasks.pusht_simulators import FastSimulator, ReferenceSimulator
from diffusion_policy.tasks.task import Layout, Published, Simulator, SimulatorName, Symmetry, View
from pusht_sim import PushTEnv, drawing, geometry
from pusht_sim.geometry import WORLD_SIZE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STATE_ID, IMAGE_ID = "pusht_sim/PushT-v0", "pusht_sim/PushTImage-v0"
IDS = ("pusht", STATE_ID, IMAGE_ID)
IMAGE_SIZE = 96

_DEFAULTS = {"legacy": True, "goal_pose": list(geometry.GOAL_POSE), "block_cog": None, "damping": None}
_STATE = Feature("vector", (5,), ("pusher_x", "pusher_y", "block_x", "block_y", "block_angle"))
_POSE = Feature("vector", (3,))
_POSITION = Feature("vector", (2,), ("pusher_x", "pusher_y"))
_ACTION = Feature("vector", (2,), ("target_x", "target_y"))

_PUBLISHED_IMAGE = [
    Published("LeRobot diffusion_pusht", 0.955, 0.654, 500, "about 7 h on an RTX 3090"),
    Published("Chi et al. (2023), CNN, best checkpoint", 0.91, None, 50, "3,000 epochs on 90 demonstrations"),
    Published("Chi et al. (2023), CNN, last ten checkpoints", 0.84, None, 50, "the same"),
]
_PUBLISHED_STATE = [
    Published(
        "Chi et al. (2023), CNN on keypoints, best checkpoint", 0.95, None, 50, "4,500 epochs on 90 demonstrations"
    ),
    Published("Chi et al. (2023), CNN on keypoints, last ten checkpoints", 0.91, None, 50, "the same"),
]


class PushT:
    name = "Push-T"
    max_steps = geometry.MAX_STEPS
    control_hz = float(geometry.CONTROL_HZ)
    action_low: tuple[float, ...] = (0.0, 0.0)
    action_high: tuple[float, ...] = (float(WORLD_SIZE), float(WORLD_SIZE))

    def __init__(self, kwargs: dict[str, Any]) -> None:
        if unknown := sorted(kwargs.keys() - _DEFAULTS.keys()):
            raise SettingsError(f"Push-T has no option {unknown[0]!r}. --env-kwargs takes {', '.join(_DEFAULTS)}.")
        self._options: dict[str, Any] = {**_DEFAULTS, **kwargs}
        try:
            if not isinstance(self._options["legacy"], bool):
                raise ValueError("legacy must be true or false")
            env = PushTEnv(**self._options)
        except (TypeError, ValueError) as error:
            raise SettingsError(f"Push-T cannot use these --env-kwargs: {error}.") from error
        self.environment = Environment("pusht", {key: np.asarray(value).tolist() for key, value in kwargs.items()})
        x, y, angle = self._goal = tuple(env.goal_pose.tolist())
        self.scene: PlanarScene | None = PlanarScene(
            size=WORLD_SIZE,
            reach=60.0,
            stride=15.0,
            body_points=((-60.0, 0.0), (60.0, 0.0), (0.0, 30.0), (0.0, 120.0)),
            goal=(x, y, angle),
            white_background=True,
        )
        on_diagonal = abs(x + y - WORLD_SIZE) < 1e-3 and abs(math.sin(angle - math.pi / 4)) < 1e-3
        self.symmetry: Symmetry | None = mirror if on_diagonal and env.block_cog[0] == 0 else None

    def layout(self, source: EpisodeSource, *, images: bool) -> Layout:
        action = action_column(source)
        state, position, image = _state_column(source), _position_column(source), _image_column(source)
        pose = View(state, _POSE, start=2) if state else None
        if source.columns[action].shape != _ACTION.shape:
            needed = "an action of 2 numbers. Use --env none for another task"
        elif not images:
            if state:
                return Layout({"state": View(state, _STATE)}, View(action, _ACTION), pose)
            needed = "a column 'state' of 5 numbers to train without images. Use --preset fast"
        elif not position:
            needed = "the pusher's position, as 'agent_pos' or at the start of 'state'. Add it, or use --env none"
        elif not image:
            needed = "a column 'img' of square frames. Add it, or use --preset state"
        else:
            frames = View(image, Feature("image", source.columns[image].shape))
            return Layout({"image": frames, "agent_pos": View(position, _POSITION)}, View(action, _ACTION), pose)
        raise DataError(f"{source.path} has {describe_columns(source)}, but Push-T needs {needed}.")

    def simulator(self, spec: Spec, name: SimulatorName | None) -> Simulator:
        shapes = {key: feature.shape for key, feature in spec.observations.items()}
        size = shapes["image"][0] if "image" in shapes else None
        offered = {"state": _STATE.shape, "agent_pos": _POSITION.shape, "image": (size, size, 3)}
        if spec.action.shape != _ACTION.shape or not shapes.items() <= offered.items():
            raise SettingsError(
                f"The policy observes {shapes} and has an action of size {spec.action_size}. Push-T offers state (5,), "
                "agent_pos (2,) and a square image, and takes 2 numbers. Train with --env pusht to evaluate there."
            )
        if name not in ("reference", "fast", None):
            raise SettingsError(f"There is no simulator {name!r}. Use reference or fast.")
        compiled = size in (None, IMAGE_SIZE) and self._options["block_cog"] is None and not self._options["damping"]
        if name == "fast" and not compiled:
            raise SettingsError(
                f"The fast simulator draws {IMAGE_SIZE} x {IMAGE_SIZE} frames only, and has no block_cog or damping. "
                "Use --sim reference."
            )
        if compiled and name != "reference":
            return FastSimulator(self._goal, self._options["legacy"], draws=size is not None)
        return ReferenceSimulator(self._options, size)

    def protocol(self) -> dict[str, Any]:
        return {**_DEFAULTS, **self.environment.kwargs, "success_coverage": geometry.SUCCESS_COVERAGE}

    def published(self, spec: Spec) -> list[Published]:
        standard = np.allclose(self._goal, geometry.GOAL_POSE, rtol=0, atol=1e-3) and self._options["legacy"]
        if not standard or self._options["block_cog"] is not None or self._options["damping"]:
            return []
        return _PUBLISHED_IMAGE if spec.images else _PUBLISHED_STATE

    def draw(self, snapshot: np.ndarray, plan: np.ndarray) -> np.ndarray:
        return pusht_pictures.draw_plan(snapshot, self._goal, plan)

    def plot_starts(self, figure: "Figure", starts: np.ndarray, successes: np.ndarray) -> None:
        pusht_pictures.plot_starts(figure, self._goal, starts, successes)

    def demonstrate(self, seeds: Sequence[int], saved: int) -> Generator[Arrays, None, None]:
        from pusht_sim import mouse

        try:
            for states, actions in mouse.demonstrations(PushTEnv(**self._options), seeds, saved):
                yield self.demonstration(states, actions)
        except mouse.NoDisplayError as error:
            raise SettingsError(
                f"There is no display to open a window on ({error}). Run this on a desktop, or record a policy's "
                "rollouts with --policy."
            ) from error

    def demonstration(self, snapshots: np.ndarray, actions: np.ndarray) -> Arrays:
        frames = np.stack([drawing.draw(state, self._goal, IMAGE_SIZE) for state in snapshots])
        return {"img": frames, "state": snapshots.astype(np.float32), "action": actions.astype(np.float32)}


def looks_like_pusht(source: EpisodeSource) -> bool:
    """Whether the columns are Push-T's, and the positions are pixels of its world rather than, say, metres."""
    position, image = _position_column(source), _image_column(source)
    cameras = [column.shape for column in source.columns.values() if column.kind == "image"]
    if not position or _vector_column(source, ("action", "actions"), 2) is None:
        return False
    if not (cameras == [(IMAGE_SIZE, IMAGE_SIZE, 3)] and image if cameras else _state_column(source)):
        return False
    values = source.read_all(position)
    pusher, angles = values[:, :2], values[:, 4:]
    in_world = pusher.min() > -0.1 * WORLD_SIZE and 0.1 * WORLD_SIZE < pusher.max() < 1.1 * WORLD_SIZE
    return bool(in_world and (np.abs(angles) < math.tau + 1e-3).all())


def _vector_column(source: EpisodeSource, names: tuple[str, ...], size: int) -> str | None:
    return next((name for name in names if name in source.columns and source.columns[name].shape == (size,)), None)


def _state_column(source: EpisodeSource) -> str | None:
    return _vector_column(source, ("state",), 5)


def _position_column(source: EpisodeSource) -> str | None:
    return _state_column(source) or _vector_column(source, ("agent_pos", "state"), 2)


def _image_column(source: EpisodeSource) -> str | None:
    frames = {name: column.shape for name, column in source.columns.items() if column.kind == "image"}
    square = [name for name, shape in frames.items() if shape[0] == shape[1]]
    return next((name for name in ("img", "image") if name in square), square[0] if len(square) == 1 else None)


def mirror(history: dict[str, Tensor], actions: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """Reflect in the diagonal on which the goal lies: (x, y) becomes (512 - y, 512 - x)."""

    def points(xy: Tensor) -> Tensor:
        return WORLD_SIZE - xy.flip(-1)

    def reflect(name: str, value: Tensor) -> Tensor:
        if name == "image":
            return value.flip(-3, -2).transpose(-3, -2)
        if name == "state":
            return torch.cat([points(value[..., :2]), reflect(POSE, value[..., 2:])], -1)
        if name in (POSE, GOAL):
            return torch.cat([points(value[..., :2]), (math.pi / 2 - value[..., 2:]) % math.tau], -1)
        return points(value)

    return {name: reflect(name, value) for name, value in history.items()}, points(actions)
