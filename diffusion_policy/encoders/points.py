"""The point-cloud encoder. It centres the cloud on the hand, if the robot's state holds the hand's position in it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn

from diffusion_policy.configs import Fraction, Width
from diffusion_policy.encoders.base import Demonstrations, Encoder, Frames, Survey, SurveyedConfig
from diffusion_policy.errors import SettingsError
from diffusion_policy.models.layers import Tensors, full_precision, normal, uniform
from diffusion_policy.spec import Spec

log = logging.getLogger(__name__)

MAX_HAND_RADII, MIN_CONTRAST = 0.4, 1.5
"""Three state entries count as the hand's position if they lie within `MAX_HAND_RADII` cloud radii of a point in the
same timestep's cloud, and `MIN_CONTRAST` times as far from other timesteps' clouds."""
CLOSE_GAIN = 4.0
"""Each scaled position x is also given as tanh(CLOSE_GAIN x), which resolves the hand's surroundings finely."""
SHIFT_RADII, NOISE_RADII = 0.015, 0.005
"""The standard deviations of a whole cloud's shift and of each point's noise in training, in cloud radii."""
TRAINING_POINTS = 384
LOGIT_GAIN = 4.0


@dataclass(frozen=True, kw_only=True)
class PointsConfig(SurveyedConfig):
    traces = storable = True
    selectable = False
    kind: str = "points"
    features: tuple[str, ...]
    """The point cloud's name, followed by the names of the state vectors that may hold the hand's position."""
    hand: Annotated[int, Meta(ge=-1)] | None = None
    """Where the hand's x, y and z start in the concatenated vectors. -1 means nowhere, and None searches the data."""
    channels: Width = 32
    keypoints: Annotated[int, Meta(ge=1, le=512)] = 16
    colour_jitter: Fraction = 0.25

    def frames(self, spec: Spec) -> dict[str, Frames]:
        count, size = spec.observations[self.features[0]].shape
        return {self.features[0]: Frames(1, (count, size))}

    def survey(self, data: Demonstrations, earlier: Sequence[Survey]) -> Survey:
        if self.hand is not None:
            return Survey(self)
        cloud, *vectors = self.features
        rows = data.spread_rows()
        hand = _find_hand(data.take(cloud, rows)[..., :3], data.joined(vectors)[rows]) if vectors else -1
        if hand < 0:
            log.info("The state holds no position in the cloud %s, so the cloud is not centred on a hand.", cloud)
        else:
            entries = f"{'+'.join(vectors)}[{hand}:{hand + 3}]"
            log.info("%s moves with the cloud %r, so the cloud is centred on that position.", entries, cloud)
        return Survey(replace(self, hand=hand))

    def build(self, spec: Spec) -> Encoder:
        size = sum(spec.observations[name].shape[0] for name in self.features[1:])
        if self.hand is not None and self.hand >= max(size - 2, 0):
            raise SettingsError(f"points.hand is {self.hand}, and the vectors have {size} numbers. Lower it.")
        return Points(self, spec.observations[self.features[0]].shape[1] - 3)


def _find_hand(clouds: Tensor, states: Tensor) -> int:
    """The first index in `states` (steps, size) of a position that moves with `clouds` (steps, points, 3), or -1."""
    filled = clouds.flatten(1).any(1)
    clouds, states = clouds[filled], states[filled]
    if len(clouds) < 2 or states.shape[1] < 3:
        return -1
    padding, positions = ~clouds.any(-1), states.unfold(1, 3, 1)

    def distances(shift: int) -> Tensor:
        nearest = torch.cdist(positions.roll(shift, 0), clouds).masked_fill(padding[:, None], np.inf).amin(-1)
        return nearest.quantile(0.6, 0)  # The hand may leave the view or the crop for a while.

    own, others = distances(0), torch.stack([distances(shift) for shift in range(1, min(len(clouds), 5))]).mean(0)
    fits = (own < MAX_HAND_RADII * _radius(clouds[~padding])) & (others > MIN_CONTRAST * own)
    return int(fits.int().argmax()) if fits.any() else -1


def _radius(positions: Tensor) -> Tensor:
    """The median distance of `positions` (points, 3) from their median, which outliers and far walls do not affect."""
    return (positions - positions.median(0).values).norm(dim=1).median().clamp(min=1e-20)


class Points(Encoder):
    """A small MLP scores each point for each keypoint. A keypoint is the softmax-weighted mean of the positions."""

    mean: Tensor
    spread: Tensor

    def __init__(self, config: PointsConfig, colours: int) -> None:
        super().__init__()
        self.config, (self.name, *self.vectors), width = config, config.features, config.channels
        self.register_buffer("mean", torch.zeros(3 + colours))
        self.register_buffer("spread", torch.ones(3 + colours))
        self.first = nn.Linear(6 + colours, width)
        self.body = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(width, width), nn.ReLU(inplace=True))
        self.heat = nn.Linear(width, config.keypoints, bias=False)
        self.size = 6 * config.keypoints

    def fit(self, data: Demonstrations) -> None:
        points = data.take(self.name, data.spread_rows()).flatten(0, 1)
        if len(points := points[points[:, :3].any(1)]):
            self.mean.copy_(points.median(0).values)
            self.spread[:3] = _radius(points[:, :3])
            if len(self.spread) > 3:
                self.spread[3:] = max(points[:, 3:].std(correction=0), 0.1 * points[:, 3:].abs().max()) or 1

    def forward(self, seen: Tensors, *, demonstrated: bool = False) -> Tensor:
        cloud, hand = seen[self.name][:, -1], self.config.hand
        if self.training:
            cloud = _subsampled(cloud)
        padding, positions, colours = (cloud[..., :3] == 0).all(-1, keepdim=True), cloud[..., :3], cloud[..., 3:]
        centre = self.mean[:3]
        if hand is not None and hand >= 0:
            centre = torch.cat([seen[name][:, -1] for name in self.vectors], -1)[:, None, hand : hand + 3]
        positions = ((positions - centre) / self.spread[:3]).clamp(-10, 10)
        if self.training:
            positions = positions + SHIFT_RADII * normal(len(positions), 1, 3, like=positions)
            positions = positions + NOISE_RADII * normal(*positions.shape[1:], like=positions)
            colours = colours * (1 + self.config.colour_jitter * (2 * uniform(len(cloud), 1, 1, like=cloud) - 1))
        inputs = torch.cat(
            [positions, (CLOSE_GAIN * positions).tanh(), (colours - self.mean[3:]) / self.spread[3:]], -1
        )
        heat = LOGIT_GAIN * self.heat(self.body(self.first(inputs))).transpose(1, 2)
        with full_precision(heat):
            keypoints = ((heat.float() - 1e4 * padding.transpose(1, 2)).softmax(-1) @ positions).flatten(1)
        return torch.cat([keypoints, (CLOSE_GAIN * keypoints).tanh()], -1)

    def outer_layers(self) -> list[nn.Module]:
        return [self.first, self.heat]


def _subsampled(clouds: Tensor) -> Tensor:
    """`TRAINING_POINTS` consecutive points of each cloud from a random start, without the padding at its end."""
    if clouds.shape[1] <= TRAINING_POINTS:
        return clouds
    counts = clouds[..., :3].any(-1).sum(1, keepdim=True).clamp(min=1)
    starts = (counts * uniform(len(clouds), 1, like=clouds)).long()
    rows = (starts + torch.arange(TRAINING_POINTS, device=clouds.device)) % counts
    return clouds.take_along_dim(rows[..., None], 1)
