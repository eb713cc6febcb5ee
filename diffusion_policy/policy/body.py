"""Planning in the frame of the pushed body: finding the body in an image, and describing the scene from it.

A push does the same to the body wherever the two lie, so in that frame every demonstration teaches about every place.
"""

import torch
from torch import Tensor, nn

from diffusion_policy.features.images import ImageInput
from diffusion_policy.features.planar import FrameFit, frame_of, homogeneous
from diffusion_policy.features.precision import full_precision
from diffusion_policy.features.scene import PlanarScene
from diffusion_policy.models.keypoints import LandmarkEncoder

POSE, GOAL = "body_pose", "goal_pose"
"""Poses (batch, 3) that training adds to a history, in place of the located body and of the scene's goal."""

# Lengths as multiples of the scene's reach. Each offset enters twice: linearly, and magnified but saturating, because
# the last pixels before a contact or the goal matter far more than the first hundred.
EFFECTOR_SCALES = (1.4, 0.5)
GOAL_SCALES = (2.1, 0.2)
FINEST_GOAL_SCALE = 0.05
"""A chooser also has to tell nearly there from there."""


class Locator(nn.Module):
    """The body's frame (batch, 3, 2) from uint8 images (batch, height, width, 3). It learns from recorded poses."""

    points: Tensor

    def __init__(self, scene: PlanarScene, width: int, size: tuple[int, int]) -> None:
        super().__init__()
        self.half_size = scene.size / 2
        self.register_buffer("points", homogeneous(scene.body_points), persistent=False)
        self.input = ImageInput(1.0, "inverted" if scene.white_background else "unit", size)
        self.encoder = LandmarkEncoder(len(scene.body_points), width)
        self.fit = FrameFit(scene.body_points)

    def _landmarks(self, images: Tensor) -> Tensor:
        return (self.encoder(self.input(images)) + 1) * self.half_size

    def forward(self, images: Tensor) -> Tensor:
        return self.fit(self._landmarks(images))

    @torch.no_grad()
    def error(self, images: Tensor, poses: Tensor) -> float:
        """The mean distance of the located body's points from where `poses` puts them."""
        frames = torch.cat([self(block) for block in images.split(128)])
        return (self.points @ (frames - frame_of(poses))).norm(dim=-1).mean().item()

    def loss(self, images: Tensor, poses: Tensor) -> Tensor:
        """About the mean distance of a landmark from its place, in the workspace's units. It is smooth below 1."""
        landmarks = self._landmarks(images)
        with full_precision(images):
            return ((landmarks - self.points @ frame_of(poses)).square().sum(-1) + 0.25).sqrt().mean() - 0.5


class BodyObserver(nn.Module):
    """The effector, its motion, the goal and the workspace, each as the body sees them."""

    points: Tensor
    goal_points: Tensor
    scales: Tensor

    def __init__(self, scene: PlanarScene, obs_horizon: int) -> None:
        super().__init__()
        self.centre, self.reach, count = scene.size / 2, scene.reach, len(scene.body_points)
        self.register_buffer("points", homogeneous(scene.body_points), persistent=False)
        self.register_buffer("goal_points", self.points @ frame_of(torch.tensor(scene.goal)), persistent=False)
        lengths = [scene.reach * scales[form] for form in (1, 0) for scales in (EFFECTOR_SCALES, GOAL_SCALES)]
        lengths = [length for length in lengths for _ in range(count)]
        lengths += [self.centre] + [scene.stride] * (obs_horizon - 1)
        self.register_buffer("scales", 1 / torch.tensor(lengths)[:, None], persistent=False)
        self.saturated, self.size = 2 * count, 2 * len(lengths) + 4
        self.detail_size = 2 * count + 2

    def forward(self, effector: Tensor, frame: Tensor, goal: Tensor | None = None) -> Tensor:
        """`effector` is (batch, obs_horizon, 2), `frame` (batch, 3, 2), and `goal` poses in place of the scene's."""
        axes, points = frame[:, :2], self.points @ frame
        targets = self.goal_points if goal is None else self.points @ frame_of(goal)
        offsets = [points - effector[:, -1:], targets - points]
        world = torch.cat([*offsets, *offsets, self.centre - frame[:, 2:], effector.diff(dim=1)], 1)
        seen, near = world @ axes.mT * self.scales, self.saturated
        return torch.cat([seen[:, :near].tanh(), seen[:, near:], axes], 1).flatten(1)

    def details(self, effector: Tensor, frame: Tensor) -> Tensor:
        """For a chooser: the error from the goal, magnified, and last the effector's place in the body's frame."""
        error = (self.goal_points - self.points @ frame) / FINEST_GOAL_SCALE
        seen = torch.cat([error, effector - frame[:, 2:]], 1) @ frame[:, :2].mT / self.reach
        return torch.cat([seen[:, :-1].tanh(), seen[:, -1:]], 1).flatten(1)
