"""Push-T as a task: recognising its datasets, choosing its own encoders and codecs for a policy, and its simulators."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from diffusion_policy.actions.codecs import OffsetsConfig, ScaleConfig
from diffusion_policy.datasets.checks.findings import outlier_values
from diffusion_policy.datasets.layout import ColumnView, Layout, default_action, describe_columns, view_of
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.encoders.base import EncoderConfig
from diffusion_policy.encoders.camera import CameraConfig
from diffusion_policy.encoders.keypoints import KeypointsConfig
from diffusion_policy.errors import DataError, SettingsError
from diffusion_policy.models.augmentation import Transform
from diffusion_policy.models.config import Choosing, Environment, PolicyConfig
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.policy import Policy
from diffusion_policy.spec import Feature, Spec
from diffusion_policy.tasks.keys import MappedSimulator, Matches, match_keys
from diffusion_policy.tasks.pusht import simulators
from diffusion_policy.tasks.pusht.body import BodyConfig, BodyFrameConfig, ContactsConfig, PartnersConfig
from diffusion_policy.tasks.pusht.scene import POSE, Mirror, PlanarConfig, Scene
from diffusion_policy.tasks.simulator import Simulator, SimulatorName
from diffusion_policy.tasks.task import INTERVENTION, Adviser, Published, Task
from pusht_sim import PushTEnv, drawing, geometry
from pusht_sim.geometry import WORLD_SIZE

if TYPE_CHECKING:
    from matplotlib.figure import Figure


IMAGE_SIZE = 96
LARGE_TURN_RAD = 0.5
"""The block seldom turns by more than this in one timestep. Larger changes suggest that an angle is not in radians."""
_STATE = Feature("vector", (5,), ("pusher_x", "pusher_y", "block_x", "block_y", "block_angle"))
_POSE = Feature("vector", (3,))
_POSITION = Feature("vector", (2,), ("pusher_x", "pusher_y"))
_ACTION = Feature("vector", (2,), ("target_x", "target_y"))
PARTNER = "partner_pos"
_DEFAULTS = {"legacy": True, "goal_pose": list(geometry.GOAL_POSE), "block_cog": None, "damping": None}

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


def _data_layout(source: EpisodeSource, *, images: bool) -> Layout:
    action = view_of(source, default_action(source)).selection
    state, position, image = _state_column(source), _position_column(source), _image_column(source)
    pose = {POSE: _entries(source, state, _POSE, 2)} if state else {}
    if action.shape != _ACTION.shape:
        needed = "an action of 2 numbers. Use --env none for another task"
    elif not images:
        if state:
            view = replace(_entries(source, state, _STATE), angles=(4,))
            return Layout({"state": view}, ColumnView(action, _ACTION), pose, "pusht")
        needed = "a column 'state' of 5 numbers to train without images. Use --preset fast"
    elif not position:
        needed = "the pusher's position, as 'agent_pos' or at the start of 'state'. Add it, or use --env none"
    elif not image:
        needed = "a column 'img' of square frames. Add it, or use --preset state"
    else:
        views = {"image": view_of(source, image), "agent_pos": _entries(source, position, _POSITION)}
        return Layout(views, ColumnView(action, _ACTION), pose, "pusht")
    raise DataError(f"{source.path} has {describe_columns(source)}, but Push-T needs {needed}.")


def _entries(source: EpisodeSource, column: str, feature: Feature, start: int = 0) -> ColumnView:
    whole = source.columns[column].shape == feature.shape
    return ColumnView(
        view_of(source, column if whole else f"{column}[{start}:{start + feature.shape[0]}]").selection, feature
    )


def _looks_like_pusht(source: EpisodeSource) -> bool:
    """Whether the columns are Push-T's, and the positions are pixels of its world rather than, say, metres."""
    position, image = _position_column(source), _image_column(source)
    cameras = [column.shape for column in source.columns.values() if column.kind == "image"]
    if not position or _vector_column(source, ("action", "actions"), 2) is None:
        return False
    if not (cameras == [(IMAGE_SIZE, IMAGE_SIZE, 3)] and image if cameras else _state_column(source)):
        return False
    values = source.read_all(position)
    values = values[~outlier_values(values, source.episode_ends).any(axis=1)]
    pusher = values[:, :2]
    in_world = len(pusher) and pusher.min() > -0.1 * WORLD_SIZE and 0.1 * WORLD_SIZE < pusher.max() < 1.1 * WORLD_SIZE
    return bool(in_world) and _in_radians(values[:, 4:].ravel())


def _in_radians(angles: np.ndarray) -> bool:
    """Whether `angles` are within one turn or, if they are not wrapped, change too slowly to be degrees or pixels."""
    if (np.abs(angles) < math.tau + 1e-3).all():
        return True
    turns = np.abs(np.diff(angles))
    return bool(np.quantile(turns[turns > 1e-3] if (turns > 1e-3).any() else 0, 0.75) < LARGE_TURN_RAD)


def _vector_column(source: EpisodeSource, names: tuple[str, ...], size: int) -> str | None:
    names = tuple(prefix + name for name in names for prefix in ("", "observation.", "obs/"))
    return next((name for name in names if name in source.columns and source.columns[name].shape == (size,)), None)


def _state_column(source: EpisodeSource) -> str | None:
    return _vector_column(source, ("state",), 5)


def _position_column(source: EpisodeSource) -> str | None:
    return _state_column(source) or _vector_column(source, ("agent_pos", "state"), 2)


def _image_column(source: EpisodeSource) -> str | None:
    frames = {name: column.shape for name, column in source.columns.items() if column.kind == "image"}
    square = [name for name, shape in frames.items() if shape[0] == shape[1]]
    return next((name for name in ("img", "image") if name in square), square[0] if len(square) == 1 else None)


class _PushTAdviser(Adviser):
    preset = "fast"

    def __init__(self, goal: tuple[float, float, float], block_cog: tuple[float, float], symmetric: bool) -> None:
        points = ((-60.0, 0.0), (60.0, 0.0), (0.0, 30.0), (0.0, 120.0))
        self.scene = Scene(size=geometry.WORLD_SIZE, reach=60.0, stride=15.0, body_points=points, goal=goal)
        self.block_cog, self.symmetric = block_cog, symmetric

    def obstacle(
        self, layout: Layout, *, encoder: str, augmented: bool, own_features: bool, relative_actions: bool
    ) -> str | None:
        obstacles = {
            "the features are not the task's own": not (layout.task and own_features),
            "the data does not hold the body's pose": POSE not in layout.extras,
            "it needs relative actions": not relative_actions,
            "it takes no crop, jitter or other encoder": augmented or encoder not in (KeypointsConfig.kind, "none"),
        }
        return next((reason for reason, holds in obstacles.items() if holds), None)

    def parts(
        self, config: PolicyConfig, *, body_frame: bool, relative_actions: bool, relative_points: bool
    ) -> PolicyConfig:
        spec, scene, effector = config.spec, self.scene, config.spec.vectors[0]
        if relative_actions:
            offsets = OffsetsConfig(feature=effector, start=0, stop=2)
            config = replace(config, codecs=(offsets, ScaleConfig(by=scene.reach), *[BodyFrameConfig()] * body_frame))
        if body_frame:
            return replace(config, encoders=(BodyConfig(features=(effector, *spec.images), scene=scene),))
        if not (relative_actions or relative_points):
            return config
        encoders = [_on_white(encoder) for encoder in config.encoders]
        points = encoders[0].points(spec) if isinstance(encoders[0], KeypointsConfig) else 0
        cameras = dict.fromkeys(spec.images, points)
        if relative_points and all(cameras.values()) and (cameras or encoders[0].kind == "vector"):
            encoders[len(cameras) :] = [PlanarConfig(features=(effector,), scene=scene, cameras=cameras)]
        return replace(config, encoders=tuple(encoders))

    def fine_tuned(self, encoder: EncoderConfig) -> EncoderConfig:
        return replace(encoder, scene=self.scene) if isinstance(encoder, BodyConfig | PlanarConfig) else encoder

    def transforms(self) -> list[Transform]:
        return [Mirror()] if self.symmetric else []

    def choosing(self, config: PolicyConfig, choosing: Choosing) -> Choosing:
        body, team = config.encoders[0], choosing.team
        if not isinstance(body, BodyConfig):
            return choosing
        if team and PARTNER in team.extras:
            partners = PartnersConfig(features=(body.features[0], PARTNER), scene=body.scene)
            team = replace(team, encoders=(*(each for each in team.encoders if PARTNER not in each.features), partners))
        shapes = {"boxes": geometry.BLOCK_BOXES, "effector_radius": float(geometry.PUSHER_RADIUS)}
        contacts = ContactsConfig(**shapes, centre_of_gravity=self.block_cog, reach=body.scene.reach)  # type: ignore[arg-type]
        return replace(choosing, describer=contacts, team=team)


def _on_white(encoder: EncoderConfig) -> EncoderConfig:
    """Invert a camera's levels: with the white background at zero, an encoder learns sooner."""
    if isinstance(encoder, CameraConfig) and encoder.levels == "unit":
        return replace(encoder, levels="inverted")
    return encoder


class PushT(Task):
    family = id = "pusht"
    name, team_env = "Push-T", "pusht-pair"
    max_steps, most_side_by_side, control_hz = geometry.MAX_STEPS, 4096, float(geometry.CONTROL_HZ)
    action_low, action_high = (0.0, 0.0), (float(WORLD_SIZE), float(WORLD_SIZE))
    corrector, millions_of_steps = "the mouse", True
    practice_reward = "success"
    """Practice uses success: the environment's reward is paid each step until success, so it rewards never
    finishing."""

    def __init__(self, environment: Environment) -> None:
        kwargs = environment.kwargs
        if unknown := sorted(kwargs.keys() - _DEFAULTS.keys()):
            raise SettingsError(f"Push-T has no option {unknown[0]!r}. --env-kwargs takes {', '.join(_DEFAULTS)}.")
        self._options: dict[str, Any] = {**_DEFAULTS, **kwargs}
        try:
            if not isinstance(self._options["legacy"], bool):
                raise ValueError("legacy must be true or false")
            env = PushTEnv(**self._options)
        except (TypeError, ValueError) as error:
            raise SettingsError(f"Push-T cannot use these --env-kwargs: {error}.") from error
        self.environment = Environment(self.id, kwargs, environment.keys)
        x, y, angle = self.goal = tuple(env.goal_pose.tolist())
        on_diagonal = abs(x + y - WORLD_SIZE) < 1e-3 and abs(math.sin(angle - math.pi / 4)) < 1e-3
        self.adviser = _PushTAdviser((x, y, angle), env.block_cog, symmetric=on_diagonal and env.block_cog[0] == 0)

    @classmethod
    def recognise(cls, source: EpisodeSource) -> str | None:
        return "pusht" if _looks_like_pusht(source) else None

    @classmethod
    def recorded_kwargs(cls, source: EpisodeSource) -> dict[str, Any]:
        return recorded if isinstance(recorded := source.attributes.get("env_kwargs"), dict) else {}

    def layout(self, source: EpisodeSource, *, images: bool) -> Layout:
        return _data_layout(source, images=images)

    def simulator(self, spec: Spec, name: SimulatorName | None) -> MappedSimulator:
        size = spec.observations[spec.images[0]].shape[0] if spec.images else None
        return MappedSimulator(self._simulator(spec, name, size), self._matches(spec))

    def _matches(self, spec: Spec) -> Matches:
        size = spec.observations[spec.images[0]].shape[0] if spec.images else IMAGE_SIZE
        return match_keys(spec, {"state": (5,), "agent_pos": (2,), "image": (size, size, 3)}, self.environment.keys)

    def _simulator(self, spec: Spec, name: SimulatorName | None, size: int | None) -> Simulator:
        if spec.action_size != 2:
            raise SettingsError(f"The policy's action has size {spec.action_size}, and Push-T takes 2. Check --env.")
        if name not in ("reference", "fast", None):
            raise SettingsError(f"There is no simulator {name!r}. Use reference or fast.")
        compiled = size in (None, IMAGE_SIZE) and self._options["block_cog"] is None and not self._options["damping"]
        if name == "fast" and not compiled:
            raise SettingsError(
                f"The fast simulator draws {IMAGE_SIZE} x {IMAGE_SIZE} frames only, and has no block_cog or damping. "
                "Use --sim reference."
            )
        pushers = len(self.agents) or 1
        if compiled and name != "reference":
            return simulators.FastSimulator(self.goal, self._options["legacy"], draws=size is not None, pushers=pushers)
        return simulators.ReferenceSimulator(self._options, size, pushers)

    def protocol(self) -> dict[str, Any]:
        return {**_DEFAULTS, **self.environment.kwargs, "success_coverage": geometry.SUCCESS_COVERAGE}

    def published(self, spec: Spec) -> list[Published]:
        standard = np.allclose(self.goal, geometry.GOAL_POSE, rtol=0, atol=1e-3) and self._options["legacy"]
        if not standard or self._options["block_cog"] is not None or self._options["damping"]:
            return []
        return _PUBLISHED_IMAGE if spec.images else _PUBLISHED_STATE

    def success(self) -> str | None:
        return "share of episodes that reach the goal within max_steps"

    def film(
        self, seed: int, snapshots: np.ndarray, actions: np.ndarray, plans: Sequence[np.ndarray]
    ) -> Iterator[np.ndarray]:
        return (simulators.draw_plan(state, self.goal, plan) for state, plan in zip(snapshots, plans, strict=True))

    def places(self, actions: np.ndarray) -> np.ndarray:
        return actions.reshape(*actions.shape[:-1], -1, 2) / WORLD_SIZE

    def plot_starts(self, figure: "Figure", starts: np.ndarray, successes: np.ndarray) -> None:
        simulators.plot_starts(figure, self.goal, starts, successes)

    def demonstrate(self, seeds: Sequence[int], saved: int) -> Generator[Arrays, None, None]:
        for states, actions, _ in simulators.with_the_mouse(PushTEnv(**self._options), seeds, saved):
            yield self.demonstration(states, actions)

    def correct(
        self, policy: Policy, seeds: Sequence[int], saved: int, failure: Callable[[int], np.ndarray | None]
    ) -> Generator[Arrays, None, None]:
        pilot = simulators.Pilot(policy, self._matches(policy.spec), self.goal)
        for states, actions, taken_over in simulators.with_the_mouse(PushTEnv(**self._options), seeds, saved, pilot):
            yield self.demonstration(states, actions) | {INTERVENTION: taken_over[:, None]}

    def demonstration(self, snapshots: np.ndarray, actions: np.ndarray) -> Arrays:
        frames = np.stack([drawing.draw(state, self.goal, IMAGE_SIZE) for state in snapshots])
        return {"img": frames, "state": snapshots.astype(np.float32), "action": actions.astype(np.float32)}


class PushTPair(PushT):
    id, name, agents = "pusht-pair", "Push-T with two pushers", geometry.AGENTS

    def offered(self, spec: Spec) -> dict[str, tuple[int, ...]]:
        return {"state": (5,), PARTNER: (2,)}

    def simulator(self, spec: Spec, name: SimulatorName | None) -> MappedSimulator:
        if spec.images:
            raise SettingsError("Two pushers observe the state, not a camera. Use a state policy such as pusht-state.")
        matches = match_keys(spec, self.offered(spec), self.environment.keys)
        return _OwnViews(self._simulator(spec, name, None), matches, len(self.agents))

    def split(self, snapshots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return snapshots, np.ones((len(snapshots), len(self.agents)), bool)

    def published(self, spec: Spec) -> list[Published]:
        return []


class _OwnViews(MappedSimulator):
    def _offered(self, rows: np.ndarray) -> Arrays:
        return geometry.own_views(self.snapshot(rows))
