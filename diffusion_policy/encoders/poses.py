"""Encoders of poses relative to the robot's hands, so that nothing depends on where the world's origin is."""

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
"""Each scaled position x is also given as tanh(CLOSE_GAIN x), which resolves the last centimetres finely."""
REPEAT_TOLERANCE = 0.1
"""Two positions are duplicates if their median distance is under this fraction of the position's standard deviation."""


MIN_SCALE = 1e-3
"""The least scale of a relative pose, 1 mm or 1 mrad. A gripper's own latest pose varies by rounding error alone."""


@dataclass(frozen=True, kw_only=True)
class ObjectPosesConfig(EncoderConfig):
    traces, selectable = True, False
    kind: str = "object-poses"
    features: tuple[str, ...]
    """The vectors whose concatenation is the state."""
    hands: tuple[Pose, ...]
    objects: tuple[Pose, ...]
    repeats: tuple[Pose, ...] = ()
    """Unused observed poses that duplicate an object's pose in a hand's frame, which this encoder computes itself."""

    def build(self, spec: Spec) -> Encoder:
        return ObjectPoses(self)


def find_poses(spec: Spec, vectors: Mapping[str, np.ndarray]) -> ObjectPosesConfig | None:
    """Find the poses of the hands and the objects in `vectors`, name -> (rows, size). None unless there are both.

    A pose is a 3-D rotation and the three position entries before it. Poses that respond to the action are hands.
    """
    starts, state = starts_in_state(spec, spec.vectors), joined_feature(spec, spec.vectors)
    responses = [each for each in spec.action.responses or () if each and each.index is not None]
    responding = {starts[each.feature] + (each.index or 0) for each in responses}
    candidates = [Pose(each.start - 3, each) for each in state.rotations if each.kind != "angle" and each.start >= 3]
    poses = [each for each in candidates if not any(map(state.rotation_at, each.entries[:3]))]
    hands = tuple(each for each in poses if responding >= {*each.entries[:4]})
    others = [each for each in poses if not responding & {*each.entries}]
    if not (hands and others):
        return None
    states = torch.from_numpy(np.hstack([vectors[name] for name in spec.vectors]))

    def is_repeat(pose: Pose) -> bool:
        positions = states[:, pose.positions]
        relative = (relative_pose(states, hand, other)[0] for hand in hands for other in others if other != pose)
        tolerance = REPEAT_TOLERANCE * positions.std(0).norm()
        return any((positions - each).norm(dim=1).median() < tolerance for each in relative)

    repeats = tuple(filter(is_repeat, others))
    if not (objects := tuple(each for each in others if each not in repeats)):
        return None
    return ObjectPosesConfig(features=tuple(spec.vectors), hands=hands, objects=objects, repeats=repeats)


def relative_pose(states: Tensor, hand: Pose, other: Pose) -> tuple[Tensor, Tensor]:
    """The position (batch, 3) and the rotation matrix (batch, 3, 3) of `other` in the frame of `hand`."""
    back = read_rotation(states, hand.rotation).mT
    gap = states[:, other.positions] - states[:, hand.positions]
    return (back * gap[:, None]).sum(-1), back @ read_rotation(states, other.rotation)


class ObjectPoses(Encoder):
    """Gives each object's pose in each hand's frame: its scaled position x, tanh(CLOSE_GAIN x), and its rotation."""

    usual: Tensor
    """(hand-object pairs, 3): the object's median position in the hand's frame, which is where it lies while held."""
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


@dataclass(frozen=True, kw_only=True)
class RelativePosesConfig(EncoderConfig):
    traces, selectable = True, False
    kind: str = "relative-poses"
    features: tuple[str, ...]
    """The names of each gripper's position and then its axis-angle rotation."""

    def build(self, spec: Spec) -> Encoder:
        require_poses(self.features, spec)
        return RelativePoses(self.features, spec.obs_horizon)


class RelativePoses(Encoder):
    """Gives every gripper's recent poses in the frame of each gripper's latest pose."""

    def __init__(self, features: tuple[str, ...], steps: int) -> None:
        super().__init__()
        self.features, self.size = features, (len(features) // 2) ** 2 * steps * POSE_SIZE
        self.scaling = MinMax(self.size)

    def fit(self, data: Demonstrations) -> None:
        self.scaling.fit_spread(self._relative(data.history).numpy())
        self.scaling.half_range.mul_(MOTION_SPREAD).clamp_(min=MIN_SCALE)

    def forward(self, seen: Tensors) -> Tensor:
        return self.scaling(self._relative(seen))

    def _relative(self, seen: Tensors) -> Tensor:
        poses = observed_poses(seen, self.features)
        return torch.cat([into_frame(other, own[:, -1:]).flatten(1) for own in poses for other in poses], 1)
