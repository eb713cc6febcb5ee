"""The poses of objects that the state reports, as each hand sees them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from diffusion_policy.encoders.base import Demonstrations, Encoder, EncoderConfig
from diffusion_policy.encoders.vector import MOTION_SPREAD
from diffusion_policy.models.layers import MinMax, Tensors, full_precision
from diffusion_policy.models.layers.poses import (
    POSE_SIZE,
    Pose,
    into_frame,
    joined_feature,
    observed_poses,
    read_rotation,
    require_poses,
    starts_in_state,
)
from diffusion_policy.spec import Spec

CLOSE_GAIN = 6.0
"""Each position is also given magnified by this and squashed, so that the last centimetres are seen finely."""
REPEAT_TOLERANCE = 0.1
"""A position repeats another if they differ by less than this fraction of its spread."""


@dataclass(frozen=True, kw_only=True)
class ObjectPosesConfig(EncoderConfig):
    traces, selectable = True, False
    kind: str = "object-poses"
    features: tuple[str, ...]
    """The vectors that, joined, are the state."""
    hands: tuple[Pose, ...]
    objects: tuple[Pose, ...]
    repeats: tuple[Pose, ...] = ()
    """Poses that only restate an object's in a hand's frame. This encoder works those out, so nothing reads them."""

    def build(self, spec: Spec) -> Encoder:
        return ObjectPoses(self)


def find_poses(spec: Spec, vectors: Mapping[str, np.ndarray]) -> ObjectPosesConfig | None:
    """A pose is an orientation and the three entries before it. A hand's is one that answers the action."""
    starts, state = starts_in_state(spec, spec.vectors), joined_feature(spec, spec.vectors)
    responses = [each for each in spec.action.responses or () if each and each.index is not None]
    answers = {starts[each.feature] + (each.index or 0) for each in responses}
    poses = [
        Pose(each.start - 3, each)
        for each in state.rotations
        if each.kind != "angle"
        and each.start >= 3
        and not any(map(state.rotation_at, range(each.start - 3, each.start)))
    ]
    hands = [each for each in poses if answers >= {*each.entries[:4]}]
    others = [each for each in poses if not answers & {*each.entries}]
    if not (hands and others):
        return None
    states = torch.from_numpy(np.hstack([vectors[name] for name in spec.vectors]))

    def restates(pose: Pose, hand: Pose, other: Pose) -> bool:
        gaps = (states[:, pose.positions] - relative_pose(states, hand, other)[0]).norm(dim=1)
        return bool(gaps.median() < REPEAT_TOLERANCE * states[:, pose.positions].std(0).norm())

    repeats = [
        each
        for each in others
        if any(restates(each, hand, other) for hand in hands for other in others if other != each)
    ]
    objects = tuple(each for each in others if each not in repeats)
    features = tuple(spec.vectors)
    return (
        ObjectPosesConfig(features=features, hands=tuple(hands), objects=objects, repeats=tuple(repeats))
        if objects
        else None
    )


def relative_pose(states: Tensor, hand: Pose, other: Pose) -> tuple[Tensor, Tensor]:
    """The position (batch, 3) and the rotation matrix (batch, 3, 3) of `other` in the frame of `hand`."""
    back = read_rotation(states, hand.rotation).mT
    gap = states[:, other.positions] - states[:, hand.positions]
    return (back * gap[:, None]).sum(-1), back @ read_rotation(states, other.rotation)


class ObjectPoses(Encoder):
    """For each hand and object: the object's position along the hand's axes, coarsely and finely, and its rotation."""

    usual: Tensor
    """(pairs, 3): the median position, which is where an object lies while it is held."""
    spread: Tensor

    def __init__(self, config: ObjectPosesConfig) -> None:
        super().__init__()
        self.names, self.pairs = config.features, [(hand, each) for hand in config.hands for each in config.objects]
        self.register_buffer("usual", torch.zeros(len(self.pairs), 3))
        self.register_buffer("spread", torch.ones(len(self.pairs), 1))
        self.size = 15 * len(self.pairs)

    def fit(self, data: Demonstrations) -> None:
        positions, _ = self._relative(torch.cat([data.rows[name] for name in self.names], -1))
        self.usual.copy_(positions.median(0).values)
        self.spread.copy_(positions.var(0).mean(-1, keepdim=True).sqrt().clamp(min=1e-9))

    def forward(self, seen: Tensors) -> Tensor:
        positions, rotations = self._relative(torch.cat([seen[name][:, -1] for name in self.names], -1))
        scaled = (positions - self.usual) / self.spread
        return torch.cat([scaled, (CLOSE_GAIN * scaled).tanh(), rotations.flatten(2)], -1).flatten(1)

    def _relative(self, states: Tensor) -> tuple[Tensor, Tensor]:
        with full_precision(states):
            positions, rotations = zip(*(relative_pose(states, *pair) for pair in self.pairs), strict=True)
        return torch.stack(positions, 1), torch.stack(rotations, 1)


# MERGED The grippers' recent poses as each one sees them now, so that nothing depends on where the world's origin is.


FINEST_SCALE = 1e-3
"""A millimetre or a milliradian. A gripper's own latest pose differs from the identity by rounding alone."""


@dataclass(frozen=True, kw_only=True)
class RelativePosesConfig(EncoderConfig):
    traces, selectable = True, False
    kind: str = "relative-poses"
    features: tuple[str, ...]
    """Each gripper's position, and then its axis-angle rotation."""

    def build(self, spec: Spec) -> Encoder:
        require_poses(self.features, spec)
        return RelativePoses(self.features, spec.obs_horizon)


class RelativePoses(Encoder):
    def __init__(self, features: tuple[str, ...], steps: int) -> None:
        super().__init__()
        self.features, self.size = features, (len(features) // 2) ** 2 * steps * POSE_SIZE
        self.scaling = MinMax(self.size)

    def fit(self, data: Demonstrations) -> None:
        self.scaling.fit_spread(self._relative(data.history).numpy())
        self.scaling.half_range.mul_(MOTION_SPREAD).clamp_(min=FINEST_SCALE)

    def forward(self, seen: Tensors) -> Tensor:
        return self.scaling(self._relative(seen))

    def _relative(self, seen: Tensors) -> Tensor:
        poses = observed_poses(seen, self.features)
        return torch.cat([into_frame(other, own[:, -1:]).flatten(1) for own in poses for other in poses], 1)
