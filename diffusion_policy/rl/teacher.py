"""The teacher: a small diffusion policy with the camera policy's actions, which reads the simulator's points."""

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
from diffusion_policy.rl.imitation_learner import WindowLearner
from diffusion_policy.rl.settings import PracticeSettings
from diffusion_policy.spec import Rotation, Spec
from diffusion_policy.tasks.simulator import NO_ROBOT, SCENE, SceneLayout
from diffusion_policy.training.recipes.presets import PRESETS
from diffusion_policy.training.recipes.settings import Settings

# MERGED What a teacher reads of a simulator: the few points that matter, which it finds in successful episodes.
# MERGED A point that is no part of a robot is a thing if its place varies, and differently from that of each thing before it. A
# MERGED robot's hand is its point that comes nearest to the things. The teacher gets the gap g between each pair of these, and
# MERGED each one's place, as (g - c) / s and tanh(CLOSE_GAIN (g - c) / s). Here s is how far the hands move, and c is the gap
# MERGED when it matters: when a hand is nearest to a thing, and otherwise at the end of an episode.


MOST_THINGS = 6
LEAST_VARIATION = 0.03
"""A point counts if it varies by this fraction of what the liveliest point of a robot does."""
NEAREST_SHARE = 0.2
"""A hand is at a thing in this share of the steps, those in which it is nearest."""
CLOSE_GAIN = 6.0
RIDGE = 1e-5
HOLDERS = "which hand carries which of the simulator's points"
NOT_YET = "which of the simulator's points do not matter yet"
LEAST_MOVE = 0.1
"""A thing has moved once it has covered this fraction of the longest way that any does in the episode."""
BLUR = math.sqrt(2)
"""In spreads of a thing's place: as far as it lies from its place in another episode."""


def _points(scenes: Tensor) -> Tensor:
    return scenes.unflatten(-1, (-1, 3))


@dataclass(frozen=True, kw_only=True)
class ScenePointsConfig(EncoderConfig):
    traces = True
    kind: str = "simulator-points"
    features: tuple[str, ...] = (SCENE,)
    things: tuple[int, ...]
    hands: tuple[int, ...]
    hand_frames: tuple[tuple[str, Rotation], ...] = ()
    """The observed orientations along whose axes the actions are learnt. The gaps are also given along those."""

    @classmethod
    def found(cls, layout: SceneLayout, scenes: Tensor) -> Self:
        """From the scenes (steps, 3 * points) of some episodes."""
        points, robots = _points(scenes), torch.tensor(layout.robots)

        def variation(places: Tensor) -> Tensor:
            return places.var(0, correction=0).sum(-1).sqrt()

        spreads = variation(points)
        least = LEAST_VARIATION * float((spreads * (robots != NO_ROBOT)).max())
        unexplained, things = spreads * (robots == NO_ROBOT), list[int]()
        while len(things) < MOST_THINGS and unexplained.max() > least:
            things.append(int(unexplained.argmax()))
            unexplained = unexplained.minimum(variation(points - points[:, things[-1:]]))
        nearness = -spreads  # Without things, a robot's liveliest point is its hand.
        if things:
            nearness = torch.cdist(points, points[:, things]).amin(-1).quantile(NEAREST_SHARE, dim=0)
        moving = robots.where(spreads > least, NO_ROBOT)
        hands = [nearness.where(moving == robot, torch.inf).argmin() for robot in moving.unique() if robot != NO_ROBOT]
        return cls(things=tuple(things), hands=tuple(map(int, hands)))

    def build(self, spec: Spec) -> Encoder:
        return ScenePoints(self)


class ScenePoints(Encoder):
    differences: Tensor
    """(gaps, points): from the chosen points to the gaps."""
    usual: Tensor
    spread: Tensor

    def __init__(self, config: ScenePointsConfig) -> None:
        super().__init__()
        self.config, self.chosen = config, [*config.things, *config.hands]
        things, hands = torch.eye(len(self.chosen)).split([len(config.things), len(config.hands)])
        reaches = [thing - hand for thing, hand in product(things, hands)]
        gaps = [*reaches, *(one - other for one, other in combinations(things, 2)), *things, *hands]
        self.reaches, self.size = len(reaches), 6 * (len(gaps) + len(reaches) * len(config.hand_frames))
        self.register_buffer("differences", torch.stack(gaps), persistent=False)
        self.register_buffer("usual", torch.zeros(self.size // 6, 3))
        self.register_buffer("spread", torch.ones(()))

    def _gaps(self, latest: Tensors) -> Tensor:
        """(batch, gaps, 3): first those from hands to things, in each frame, and then the others."""
        gaps = self.differences @ _points(latest[SCENE])[:, self.chosen]
        turned = [gaps[:, : self.reaches] @ read_rotation(latest[name], each) for name, each in self.config.hand_frames]
        return torch.cat([*turned, gaps], 1)

    def fit(self, data: Demonstrations) -> None:
        gaps, reaches = self._gaps(data.rows), self.reaches * (1 + len(self.config.hand_frames))
        self.usual.copy_(gaps[data.stretches[:, 1] - 1].median(0).values)
        nearest = gaps[:, :reaches].norm(dim=-1).argsort(0)[: 1 + int(NEAREST_SHARE * len(gaps))]
        self.usual[:reaches] = gaps[:, :reaches].take_along_dim(nearest[..., None], 0).median(0).values
        moving = _points(data.rows[SCENE])[:, self.config.hands or self.chosen]
        self.spread.copy_(moving.var(0, correction=0).sum(-1).max().sqrt().clamp(min=1e-6))

    def forward(self, seen: Tensors) -> Tensor:
        latest = {name: seen[name][:, -1] for name in (SCENE, *dict(self.config.hand_frames))}
        with full_precision(self.usual):
            scaled = (self._gaps(latest) - self.usual) / self.spread
        return torch.cat([scaled, (CLOSE_GAIN * scaled).tanh()], -1).flatten(1)


class PointsDisplacement:
    """Displaces the robot as in training, and with it the hands' points and the things that they carry.

    It also blurs a thing that never moves, such as a goal, until another has moved. Otherwise a teacher learns from
    few episodes whatever happened to hold in them, such as to grasp higher when the goal is high.
    """

    random: ClassVar[bool] = True

    def __init__(self, displacement: Displacement, config: ScenePointsConfig, spec: Spec, rows: Tensors) -> None:
        """A ridge regression over `rows`, each vector (rows, size), tells how the hands move with the state."""
        self._displacement, self._config = displacement, config
        self._features = StateFeatures(state_feature(spec, [*displacement.sizes]))
        self._features.fit(states := self._states(rows))
        known, hands = self._features(states).double(), _points(rows[SCENE])[:, config.hands].flatten(1).double()
        products = known.T @ known + RIDGE * len(known) * torch.eye(known.shape[1])
        self._weights = torch.linalg.solve(products, known.T @ hands).float()
        self._blur = BLUR * _points(rows[SCENE])[:, config.things].std(0, correction=0)

    def _states(self, vectors: Tensors) -> Tensor:
        return torch.cat([vectors[name] for name in self._displacement.sizes], -1)

    def columns(self, vectors: Tensors, stretches: np.ndarray) -> Tensors:
        points = _points(vectors[SCENE])
        things = points[:, self._config.things]
        holders = carried(things, points[:, self._config.hands], stretches).float()
        not_yet = torch.cat([before_they_matter(things[start:stop]) for start, stop in stretches.tolist()])
        return self._displacement.columns(vectors, stretches) | {HOLDERS: holders, NOT_YET: not_yet}

    def __call__(self, batch: Batch) -> None:
        device, before = batch.actions.device, self._states(batch.history)[:, -1]
        self._features, self._weights = self._features.to(device), self._weights.to(device)
        self._displacement(batch)
        shifts = _points((self._features(self._states(batch.history)[:, -1]) - self._features(before)) @ self._weights)
        latest = _points(batch.history[SCENE])[:, -1]
        latest[:, self._config.hands] += shifts
        blur = self._blur.to(device) * torch.randn(len(latest), *self._blur.shape, device=device)
        latest[:, self._config.things] += batch.history[HOLDERS] @ shifts + batch.history[NOT_YET][..., None] * blur


def before_they_matter(things: Tensor) -> Tensor:
    """bool (steps, things), from one episode's (steps, things, 3): those that never move, until another does."""
    ways = (things - things[0]).norm(dim=-1).cummax(0).values
    moved = ways > LEAST_MOVE * ways.max() if ways.numel() else ways.bool()
    return ~moved[-1] & ~moved.any(1, keepdim=True) & moved[-1].any()


WIDTH, BATCH_SIZE, AVERAGE_RATE = 192, 256, 0.01
LEARNT_STEPS = 24
FIRST_UPDATES = 500
"""The teacher makes at least so many before it first plays."""
CHOOSER_REUSE = 32.0


def chooser_settings(settings: PracticeSettings) -> PracticeSettings:
    """For the teacher's practice by Ape-X or IMPALA. The batch and the rates that were given are the policy's."""
    own = {name: getattr(PracticeSettings, name) for name in ("batch_size", "learning_rate", "average_rate")}
    reuse = CHOOSER_REUSE if settings.teacher_algo == "apex" else None
    return replace(settings, algo=settings.teacher_algo, teacher_algo="self", reward_scale=1.0, reuse=reuse, **own)


def new_teacher(
    student: PolicyNetwork,
    layout: SceneLayout,
    windows: Columns,
    lengths: np.ndarray,
    settings: PracticeSettings,
    displacement: Displacement | None,
) -> tuple[WindowLearner, ScenePointsConfig]:
    """Its learner and what it reads, from the `windows` of some successes, which have `lengths` windows each."""
    arm, spec = PRESETS["arm"], student.config.spec
    vectors = {name: spec.observations[name] for name in spec.vectors}
    spec = layout.observed_by(replace(spec, observations=vectors))
    history = {name: torch.from_numpy(windows[name]) for name in spec.vectors}
    rows = {name: values[:, -1] for name, values in history.items()}
    turns = [hand for codec in student.codecs if isinstance(codec, Targets) for hand in codec.hands]
    frames = tuple((each.response.feature, each.rotation) for each in turns if each.rotation)
    points = replace(ScenePointsConfig.found(layout, rows[SCENE]), hand_frames=frames)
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
    displaced = PointsDisplacement(displacement, points, spec, rows) if displacement and points.hands else None
    network = network.to(next(student.parameters()).device)
    learner = WindowLearner(network, settings, recipe, None, displaced, stored=False)
    learner.begin_with(windows, lengths, FIRST_UPDATES)
    return learner, points
