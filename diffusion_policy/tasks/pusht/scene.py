"""Push-T's planar geometry, an encoder of the scene relative to the effector, and data augmentations.

A pose is (..., 3) of x, y and angle. A frame is a pose as a matrix (..., 3, 2), whose rows are the body's x axis, its y
axis and its origin. Transforming a point is then one matrix product, and no angle has to be recovered.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from diffusion_policy.encoders.base import Encoder, EncoderConfig, is_precomputed
from diffusion_policy.encoders.camera import encoding_key
from diffusion_policy.encoders.keypoints import RELATIVE_GAIN
from diffusion_policy.models.augmentation import ACTIONS, Batch, path_key
from diffusion_policy.models.layers import Tensors, full_precision
from diffusion_policy.spec import Spec
from pusht_sim.geometry import WORLD_SIZE

POSE, GOAL = "body_pose", "goal_pose"
"""The keys of poses (batch, steps, 3) that training adds to the observations. `POSE` is the body's recorded pose, used
in place of the estimate from the image, and `GOAL` is a hindsight goal, used in place of `Scene.goal`."""
FRAME = "body_frame"
"""The key under which the `Body` encoder stores the body's coordinate frame, (batch, 3, 2), for later parts to read."""
NEAR_GOAL_CHANCE = 0.3
NEAR_GOAL_STEPS = (4, 64)
POSE_JITTER = 0.5
REFLECTED = {"image", "state", "agent_pos", POSE, GOAL}


@dataclass(frozen=True, kw_only=True)
class Scene:
    """An effector and one rigid body in a square workspace, seen from above. Lengths are in the workspace's units."""

    size: float
    """The workspace runs from 0 to this on both axes, and fills the camera's frame."""
    reach: float
    """How far a chunk's targets typically lie from the effector."""
    stride: float
    """How far the effector typically moves in one step."""
    body_points: tuple[tuple[float, float], ...]
    """Points that outline the body, in its own frame."""
    goal: tuple[float, float, float]
    """The pose that the body should end in."""


def frame_of(pose: Tensor) -> Tensor:
    x, y, angle = pose.unbind(-1)
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([cos, sin, -sin, cos, x, y], -1).unflatten(-1, (3, 2))


def homogeneous(points: Sequence[tuple[float, float]]) -> Tensor:
    """Rows (x, y, 1), so that `homogeneous(points) @ frame` is where the body's points lie, (..., count, 2)."""
    return torch.tensor([(x, y, 1.0) for x, y in points])


class FrameFit(torch.nn.Module):
    """Fits by least squares the frame (batch, 3, 2) that maps a body's `points` onto detections (batch, count, 2)."""

    moments: Tensor
    placement: Tensor

    def __init__(self, points: Sequence[tuple[float, float]]) -> None:
        super().__init__()
        own = homogeneous(points)[:, :2]
        x, y = (own - own.mean(0)).unbind(-1)
        a, b = own.mean(0).tolist()
        # The seen points' mean, and the cosine and sine up to a common factor, are all linear in the seen points.
        mean = torch.eye(2).repeat(len(own), 1) / len(own)
        turn = torch.stack([x, -y, y, x], -1).reshape(-1, 2)
        self.register_buffer("moments", torch.cat([turn, mean], -1), persistent=False)
        # And the frame is linear in (cosine, sine, mean x, mean y).
        rows = [[1, 0, 0, 1, -a, -b], [0, 1, -1, 0, b, -a], [0, 0, 0, 0, 1, 0], [0, 0, 0, 0, 0, 1]]
        self.register_buffer("placement", torch.tensor(rows, dtype=torch.float32), persistent=False)

    def forward(self, seen: Tensor) -> Tensor:
        turn, mean = (seen.flatten(1) @ self.moments).chunk(2, -1)
        unit = turn * (turn.square().sum(-1, keepdim=True) + 1e-12).rsqrt()
        return (torch.cat([unit, mean], -1) @ self.placement).unflatten(-1, (3, 2))


@dataclass(frozen=True, kw_only=True)
class PlanarConfig(EncoderConfig):
    traces, selectable = True, False
    kind: str = "planar"
    features: tuple[str, ...]
    scene: Scene
    cameras: dict[str, int]
    """The number of keypoints that the camera's encoder outputs, by camera name. It is empty without a camera."""

    def build(self, spec: Spec) -> Encoder:
        return Planar(self, spec)

    def facts(self) -> dict[str, Any]:
        return {"goal": list(self.scene.goal)}


class Planar(Encoder):
    """Encodes the scene relative to the effector, for a policy that does not predict actions in the body's frame.

    The output has the camera's keypoints relative to the effector or, without a camera, the body's points in both world
    and effector-relative coordinates. The effector's position and motion follow.
    """

    body_points: Tensor

    def __init__(self, config: PlanarConfig, spec: Spec) -> None:
        super().__init__()
        self.name, self.camera, self.scene = config.features[0], next(iter(config.cameras), None), config.scene
        self.register_buffer("body_points", homogeneous(self.scene.body_points), persistent=False)
        self.size = 2 * (sum(config.cameras.values()) or 2 * len(self.body_points)) + 2 * spec.obs_horizon

    def forward(self, seen: Tensors) -> Tensor:
        vector, half, own = seen[self.name], self.scene.size / 2, []
        if self.camera:
            points = seen[encoding_key(self.camera)].unflatten(1, (-1, 2))
        else:
            with full_precision(vector):
                own = [points := self.body_points @ frame_of(vector[:, -1, 2:]) / half - 1]
        effector = vector[:, -1:, :2] / half - 1
        motion = (vector[:, 1:, :2] - vector[:, :-1, :2]) / self.scene.stride
        return torch.cat([*own, RELATIVE_GAIN * (points - effector), effector, motion], 1).flatten(1)


@dataclass(frozen=True)
class Hindsight:
    """Relabels each window's goal as the body's pose at the episode's end or, sometimes, a few timesteps ahead.

    Demonstrators stop short of the true goal, but they reach these hindsight goals exactly.
    """

    random: ClassVar[bool] = True
    enabled_by: ClassVar[str] = "hindsight"
    latest: int
    """The index of the latest observation in a window."""

    def __call__(self, batch: Batch) -> None:
        now = batch.windows[:, self.latest]
        assert batch.last_rows is not None and batch.take is not None
        last, soon = batch.last_rows[now], now + torch.randint_like(now, *NEAR_GOAL_STEPS)
        near = torch.rand(len(now), device=now.device) < NEAR_GOAL_CHANCE
        goal = torch.where(near, soon.minimum(last), last)[batch.mine, None]
        batch.history[GOAL] = batch.take(POSE, goal)
        batch.actions = batch.take(ACTIONS, batch.windows[batch.mine].minimum(goal))  # Hold still at the goal.


@dataclass(frozen=True)
class PoseJitter:
    """Adds noise to the recorded body poses, about as large as the error of poses estimated from images."""

    random: ClassVar[bool] = True
    reach: float

    def __call__(self, batch: Batch) -> None:
        jitter = POSE_JITTER * torch.randn((len(batch.windows), 1, 3), device=batch.actions.device)[batch.mine]
        jitter[..., 2] /= self.reach
        batch.history[POSE] += jitter


class Mirror:
    """Augments a batch by mirroring its first half about the workspace diagonal on which the goal lies.

    A batch is left unchanged if it holds precomputed image features or recorded state paths, which are not mirrored.
    """

    random: ClassVar[bool] = False
    enabled_by: ClassVar[str] = "symmetry"

    def __call__(self, batch: Batch) -> None:
        if any(is_precomputed(name) or path_key(name) in batch.history for name in batch.history):
            return
        if (half := len(batch.windows) // 2 - batch.mine.start) > 0:
            recorded = {name: values for name, values in batch.history.items() if name in REFLECTED}
            for name, values in (recorded | {ACTIONS: batch.actions}).items():
                values[:half] = reflected(name, values[:half])


def reflected(name: str, values: Tensor) -> Tensor:
    """Reflect the values of the feature `name`, so that (x, y) becomes (512 - y, 512 - x)."""
    if name == "image":
        return values.flip(-3, -2).transpose(-3, -2)
    point = WORLD_SIZE - values[..., :2].flip(-1)
    if name == "state":
        return torch.cat([point, reflected(POSE, values[..., 2:])], -1)
    return torch.cat([point, (math.pi / 2 - values[..., 2:]) % math.tau], -1) if name in (POSE, GOAL) else point
