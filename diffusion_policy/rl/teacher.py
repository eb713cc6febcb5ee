"""The teacher: a small diffusion policy with the camera policy's actions, which reads 3D points from the simulator."""

import math
from dataclasses import dataclass, replace
from itertools import combinations, product
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from diffusion_policy.actions.codecs import Targets
from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.encoders.base import Demonstrations, Encoder, EncoderConfig
from diffusion_policy.encoders.hand.camera import state_feature
from diffusion_policy.encoders.hand.finding import StateFeatures
from diffusion_policy.encoders.vector import ProprioceptionConfig
from diffusion_policy.models.augmentation import ACTIONS, Batch
from diffusion_policy.models.augmentation.state import Displacement, carried
from diffusion_policy.models.config import ConditionConfig, PolicyConfig
from diffusion_policy.models.denoisers.mlp import MlpConfig
from diffusion_policy.models.layers import Tensors, full_precision
from diffusion_policy.models.layers.poses import read_rotation
from diffusion_policy.models.network import PolicyNetwork
from diffusion_policy.models.objectives import CoarseFlow
from diffusion_policy.rl.experience import Columns
from diffusion_policy.rl.imitation_learner import ImitationLearner
from diffusion_policy.rl.settings import PracticeSettings
from diffusion_policy.spec import Rotation, Spec
from diffusion_policy.tasks.simulator import NO_ROBOT, SCENE, SceneLayout
from diffusion_policy.training.recipes.presets import PRESETS
from diffusion_policy.training.recipes.settings import Settings

MAX_OBJECTS = 6
MIN_VARIATION = 0.03
"""A point is relevant if its standard deviation is at least this fraction of that of the most mobile robot point."""
NEAREST_FRACTION = 0.2
"""A hand counts as being at an object in the steps where their distance is below this quantile."""
CLOSE_GAIN = 6.0
RIDGE = 1e-5
HOLDERS = "teacher/holders"
IRRELEVANT = "teacher/not_yet_relevant"
MIN_MOVE = 0.1
"""An object has moved once it has covered this fraction of the longest distance that any covers in the episode."""
NOISE_SCALE = math.sqrt(2)
"""The noise on an object's position, in its standard deviations. This is the typical gap between two episodes."""


def _points(scenes: Tensor) -> Tensor:
    return scenes.unflatten(-1, (-1, 3))


@dataclass(frozen=True, kw_only=True)
class ScenePointsConfig(EncoderConfig):
    """Which of the simulator's points the teacher reads: the indices of the `objects` and of the `hands`."""

    traces = True
    kind: str = "simulator-points"
    features: tuple[str, ...] = (SCENE,)
    objects: tuple[int, ...]
    hands: tuple[int, ...]
    hand_frames: tuple[tuple[str, Rotation], ...] = ()
    """The observed orientations that define the actions' frames. Hand-to-object vectors are also given in each."""

    @classmethod
    def fitted(cls, layout: SceneLayout, scenes: Tensor) -> Self:
        """Pick the relevant points from `scenes` (steps, 3 * points) of successful episodes.

        A point outside the robots is an object if its position varies, also relative to each object picked before it. A
        robot's hand is its point that comes nearest to the objects.
        """
        points, robots = _points(scenes), torch.tensor(layout.robots)

        def variation(positions: Tensor) -> Tensor:
            return positions.var(0, correction=0).sum(-1).sqrt()

        spreads = variation(points)
        least = MIN_VARIATION * float((spreads * (robots != NO_ROBOT)).max())
        unexplained, objects = spreads * (robots == NO_ROBOT), list[int]()
        while len(objects) < MAX_OBJECTS and unexplained.max() > least:
            objects.append(int(unexplained.argmax()))
            unexplained = unexplained.minimum(variation(points - points[:, objects[-1:]]))
        nearness = -spreads  # Without objects, a robot's most mobile point is its hand.
        if objects:
            nearness = torch.cdist(points, points[:, objects]).amin(-1).quantile(NEAREST_FRACTION, dim=0)
        moving = robots.where(spreads > least, NO_ROBOT)
        hands = [nearness.where(moving == robot, torch.inf).argmin() for robot in moving.unique() if robot != NO_ROBOT]
        return cls(objects=tuple(objects), hands=tuple(map(int, hands)))

    def build(self, spec: Spec) -> Encoder:
        return ScenePoints(self)


class ScenePoints(Encoder):
    """Encodes each gap g, a 3D vector from a hand to an object, between two objects, or from the origin to a point, as

        (g - c) / s  and  tanh(CLOSE_GAIN (g - c) / s)

    s (`spread`) is the standard deviation of the most mobile hand's position. c (`usual`) is the gap's median: over the
    steps where the hand is nearest to the object, or for the other gaps over the episodes' last steps.
    """

    differences: Tensor
    """The matrix (gaps, points) that turns the chosen points into gaps."""
    usual: Tensor
    spread: Tensor

    def __init__(self, config: ScenePointsConfig) -> None:
        super().__init__()
        self.config, self.chosen = config, [*config.objects, *config.hands]
        objects, hands = torch.eye(len(self.chosen)).split([len(config.objects), len(config.hands)])
        reaches = [target - hand for target, hand in product(objects, hands)]
        gaps = [*reaches, *(one - other for one, other in combinations(objects, 2)), *objects, *hands]
        self.reaches, self.size = len(reaches), 6 * (len(gaps) + len(reaches) * len(config.hand_frames))
        self.register_buffer("differences", torch.stack(gaps), persistent=False)
        self.register_buffer("usual", torch.zeros(self.size // 6, 3))
        self.register_buffer("spread", torch.ones(()))

    def _gaps(self, latest: Tensors) -> Tensor:
        """Return the gaps (batch, gaps, 3): hand to object in each of `hand_frames`, then all in the world frame."""
        gaps = self.differences @ _points(latest[SCENE])[:, self.chosen]
        turned = [gaps[:, : self.reaches] @ read_rotation(latest[name], each) for name, each in self.config.hand_frames]
        return torch.cat([*turned, gaps], 1)

    def fit(self, data: Demonstrations) -> None:
        gaps, reaches = self._gaps(data.rows), self.reaches * (1 + len(self.config.hand_frames))
        self.usual.copy_(gaps[data.segments[:, 1] - 1].median(0).values)
        nearest = gaps[:, :reaches].norm(dim=-1).argsort(0)[: 1 + int(NEAREST_FRACTION * len(gaps))]
        self.usual[:reaches] = gaps[:, :reaches].take_along_dim(nearest[..., None], 0).median(0).values
        moving = _points(data.rows[SCENE])[:, self.config.hands or self.chosen]
        self.spread.copy_(moving.var(0, correction=0).sum(-1).max().sqrt().clamp(min=1e-6))

    def forward(self, seen: Tensors) -> Tensor:
        latest = {name: seen[name][:, -1] for name in (SCENE, *dict(self.config.hand_frames))}
        with full_precision(self.usual):
            scaled = (self._gaps(latest) - self.usual) / self.spread
        return torch.cat([scaled, (CLOSE_GAIN * scaled).tanh()], -1).flatten(1)


class _PointsDisplacement:
    """Displaces the robot as in training, and with it the hands' points and the objects that they carry.

    It also adds noise to an object that never moves, such as a goal, until another has moved. Otherwise a teacher
    learns spurious correlations from few episodes, such as grasping higher when the goal is high.
    """

    random: ClassVar[bool] = True

    def __init__(self, displacement: Displacement, config: ScenePointsConfig, spec: Spec, rows: Tensors) -> None:
        """Fit the hands' points to the robot's state by ridge regression over `rows`, each (rows, size)."""
        self._displacement, self._config = displacement, config
        self._features = StateFeatures(state_feature(spec, [*displacement.sizes]))
        self._features.fit(states := self._states(rows))
        known, hands = self._features(states).double(), _points(rows[SCENE])[:, config.hands].flatten(1).double()
        products = known.T @ known + RIDGE * len(known) * torch.eye(known.shape[1])
        self._weights = torch.linalg.solve(products, known.T @ hands).float()
        self._noise_std = NOISE_SCALE * _points(rows[SCENE])[:, config.objects].std(0, correction=0)

    def _states(self, vectors: Tensors) -> Tensor:
        return torch.cat([vectors[name] for name in self._displacement.sizes], -1)

    def columns(self, vectors: Tensors, segments: np.ndarray) -> Tensors:
        points = _points(vectors[SCENE])
        objects = points[:, self._config.objects]
        holders = carried(objects, points[:, self._config.hands], segments).float()
        not_yet = torch.cat([not_yet_relevant(objects[start:stop]) for start, stop in segments.tolist()])
        return self._displacement.columns(vectors, segments) | {HOLDERS: holders, IRRELEVANT: not_yet}

    def __call__(self, batch: Batch) -> None:
        device, before = batch.actions.device, self._states(batch.history)[:, -1]
        self._features, self._weights = self._features.to(device), self._weights.to(device)
        self._displacement(batch)
        shifts = _points((self._features(self._states(batch.history)[:, -1]) - self._features(before)) @ self._weights)
        latest = _points(batch.history[SCENE])[:, -1]
        latest[:, self._config.hands] += shifts
        noise = self._noise_std.to(device) * torch.randn(len(latest), *self._noise_std.shape, device=device)
        carried_along = batch.history[HOLDERS] @ shifts
        latest[:, self._config.objects] += carried_along + batch.history[IRRELEVANT][..., None] * noise


def not_yet_relevant(objects: Tensor) -> Tensor:
    """Mask, bool (steps, objects), the objects that never move, until another moves. Input: (steps, objects, 3)."""
    distances = (objects - objects[0]).norm(dim=-1).cummax(0).values
    moved = distances > MIN_MOVE * distances.max() if distances.numel() else distances.bool()
    return ~moved[-1] & ~moved.any(1, keepdim=True) & moved[-1].any()


WIDTH, BATCH_SIZE, AVERAGE_RATE = 192, 256, 0.01
LEARNT_STEPS = 24
FIRST_UPDATES = 500
"""The teacher makes at least this many updates before it first plays."""
CHOOSER_REUSE = 32.0


def chooser_settings(settings: PracticeSettings) -> PracticeSettings:
    """Return the settings of the teacher's Ape-X or IMPALA, with default batch size and rates, not the policy's."""
    own = {name: getattr(PracticeSettings, name) for name in ("batch_size", "learning_rate", "average_rate")}
    reuse = CHOOSER_REUSE if settings.teacher_algo == "apex" else None
    return replace(settings, algo=settings.teacher_algo, teacher_algo="self", reward_scale=1.0, reuse=reuse, **own)


def make_teacher(
    student: PolicyNetwork,
    layout: SceneLayout,
    windows: Columns,
    lengths: np.ndarray,
    settings: PracticeSettings,
    displacement: Displacement | None,
) -> tuple[ImitationLearner, ScenePointsConfig]:
    """Return a new teacher's learner and the points it reads, fitted to successes' `windows`, `lengths` per episode."""
    arm, spec = PRESETS["arm"].changes, student.config.spec
    vectors = {name: spec.observations[name] for name in spec.vectors}
    spec = layout.observed_by(replace(spec, observations=vectors))
    history = {name: torch.from_numpy(windows[name]) for name in spec.vectors}
    rows = {name: values[:, -1] for name, values in history.items()}
    targets = [hand for codec in student.codecs if isinstance(codec, Targets) for hand in codec.hands]
    frames = tuple((each.response.feature, each.rotation) for each in targets if each.rotation)
    points = replace(ScenePointsConfig.fitted(layout, rows[SCENE]), hand_frames=frames)
    state = [ProprioceptionConfig(features=tuple(vectors), reads_rotations=True)] if vectors else []
    stride = max(1, round(spec.pred_horizon / LEARNT_STEPS))
    config = PolicyConfig(
        spec=spec,
        encoders=(*state, points),
        condition=ConditionConfig(width=WIDTH, layers=2),
        denoiser=MlpConfig(width=WIDTH, blocks=2, muon=True, stride=stride),
        objective=CoarseFlow(last_time=arm["coarse.last_time"], settling=arm["coarse.settling"]),
        codecs=student.config.codecs,
    )
    network, spans = PolicyNetwork(config), episode_spans(lengths.cumsum())
    seen = Demonstrations(rows, history, torch.from_numpy(windows[ACTIONS]), spans, lambda name, at: rows[name][at])
    for encoder in network.encoders:
        encoder.fit(seen)
    for own, learnt in zip(network.codecs, student.codecs, strict=True):
        own.load_state_dict(learnt.state_dict())
    recipe = Settings(preset="arm", **{name: arm[name] for name in ("muon_rows", "muon_steps", "learning_rate")})
    rates: dict = {"learning_rate": recipe.learning_rate, "average_rate": AVERAGE_RATE}
    settings = replace(settings, batch_size=BATCH_SIZE, reuse=None, **rates)
    displaced = _PointsDisplacement(displacement, points, spec, rows) if displacement and points.hands else None
    network = network.to(next(student.parameters()).device)
    learner = ImitationLearner(network, settings, recipe, None, displaced, frozen_sensors=False)
    learner.begin_with(windows, lengths, FIRST_UPDATES)
    return learner, points
