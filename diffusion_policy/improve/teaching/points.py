"""What a teacher reads of a simulator: the few points that matter, which it finds in successful episodes.

A point that is no part of a robot is a thing if its place varies, and differently from that of each thing before it. A
robot's hand is its point that comes nearest to the things. The teacher gets the gap g between each pair of these, and
each one's place, as (g - c) / s and tanh(CLOSE_GAIN (g - c) / s). Here s is how far the hands move, and c is the gap
when it matters: when a hand is nearest to a thing, and otherwise at the end of an episode.
"""

import math
from dataclasses import dataclass
from itertools import combinations, product
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from diffusion_policy.encoders.base import Demonstrations, Encoder, EncoderConfig
from diffusion_policy.encoders.hand.camera import state_feature
from diffusion_policy.encoders.hand.finding import StateFeatures
from diffusion_policy.layers import Tensors
from diffusion_policy.layers.poses import read_rotation
from diffusion_policy.layers.precision import full_precision
from diffusion_policy.spec import Rotation, Spec
from diffusion_policy.tasks.scene import NO_ROBOT, SCENE, SceneLayout
from diffusion_policy.transforms.base import Batch
from diffusion_policy.transforms.carrying import carried
from diffusion_policy.transforms.displacement import Displacement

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
