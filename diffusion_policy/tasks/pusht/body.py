"""Planning in the frame of the pushed body: the scene as the body sees it, and actions along its axes.

A push does the same to the body wherever the two lie, so in that frame every demonstration teaches about every place.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from msgspec import Meta
from torch import Tensor

from diffusion_policy.actions.base import Codec, CodecConfig
from diffusion_policy.configs import Width
from diffusion_policy.encoders.base import Demonstrations, Encoder, EncoderConfig, Frames
from diffusion_policy.layers import Tensors
from diffusion_policy.layers.images import shrunk_size
from diffusion_policy.layers.precision import full_precision
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.pusht.details import DetailsConfig
from diffusion_policy.tasks.pusht.locator import Locator
from diffusion_policy.tasks.pusht.scene import FRAME, GOAL, POSE, Scene, frame_of, homogeneous
from diffusion_policy.tasks.pusht.transforms import Hindsight, PoseJitter
from diffusion_policy.transforms.base import Transform

# Lengths as multiples of the scene's reach. Each offset enters twice: linearly, and magnified but saturating, because
# the last pixels before a contact or the goal matter far more than the first hundred.
EFFECTOR_SCALES = (1.4, 0.5)
GOAL_SCALES = (2.1, 0.2)


@dataclass(frozen=True, kw_only=True)
class BodyConfig(EncoderConfig):
    traces = True
    kind: str = "body"
    features: tuple[str, ...]
    """The effector's (x, y) and a camera, or one vector of that and the body's pose."""
    scene: Scene
    locator_width: Width = 32
    image_size: Annotated[int, Meta(ge=8, le=4096)] | None = None

    def build(self, spec: Spec) -> Encoder:
        return Body(self, spec)

    def frames(self, spec: Spec) -> dict[str, Frames]:
        return {name: Frames(1, shrunk_size(spec.observations[name].shape, self.image_size)) for name in spec.images}

    def training_features(self) -> tuple[str, ...]:
        return self.features[0], POSE

    def details(self) -> tuple[EncoderConfig, ...]:
        return (DetailsConfig(features=self.features[:1], scene=self.scene),)

    def facts(self) -> dict[str, Any]:
        return {"goal": list(self.scene.goal), "learned_poses": len(self.features) > 1}


class Body(Encoder):
    """The effector, its motion, the goal and the workspace, each as the body sees them."""

    points: Tensor
    goal_points: Tensor
    scales: Tensor

    def __init__(self, config: BodyConfig, spec: Spec) -> None:
        super().__init__()
        scene, count = config.scene, len(config.scene.body_points)
        self.name, self.centre, self.locator = config.features[0], scene.size / 2, None
        for camera, (_, size) in config.frames(spec).items():
            self.locator = Locator(camera, scene, config.locator_width, size)
        self.register_buffer("points", homogeneous(scene.body_points), persistent=False)
        self.register_buffer("goal_points", self.points @ frame_of(torch.tensor(scene.goal)), persistent=False)
        lengths = [scene.reach * scales[form] for form in (1, 0) for scales in (EFFECTOR_SCALES, GOAL_SCALES)]
        lengths = [length for length in lengths for _ in range(count)]
        lengths += [self.centre] + [scene.stride] * (spec.obs_horizon - 1)
        self.register_buffer("scales", 1 / torch.tensor(lengths)[:, None], persistent=False)
        self.saturated, self.size = 2 * count, 2 * len(lengths) + 4
        self._now, self._reach = spec.obs_horizon - 1, scene.reach

    def transforms(self, data: Demonstrations, settings: Mapping[str, Any]) -> list[Transform]:
        goals: list[Transform] = [Hindsight(self._now)] if settings["hindsight"] else []
        return [*goals, PoseJitter(self._reach)] if self.locator else goals

    def forward(self, seen: Tensors) -> Tensor:
        vector = seen[self.name]
        with full_precision(vector):
            if self.locator and POSE not in seen:
                frame = seen[FRAME] = self.locator(seen[self.locator.camera])
            else:
                frame = seen[FRAME] = frame_of(seen.get(POSE, vector)[:, -1, -3:])
            effector, axes, points = vector[..., :2], frame[:, :2], self.points @ frame
            targets = self.points @ frame_of(seen[GOAL][:, -1]) if GOAL in seen else self.goal_points
            offsets = [points - effector[:, -1:], targets - points]
            world = torch.cat([*offsets, *offsets, self.centre - frame[:, 2:], effector.diff(dim=1)], 1)
            own, near = world @ axes.mT * self.scales, self.saturated
            return torch.cat([own[:, :near].tanh(), own[:, near:], axes], 1).flatten(1)


@dataclass(frozen=True, kw_only=True)
class BodyFrameConfig(CodecConfig):
    kind: str = "body-frame"

    def build(self, spec: Spec, size: int) -> Codec:
        return BodyFrame()


class BodyFrame(Codec):
    def encode(self, actions: Tensor, seen: Tensors) -> Tensor:
        return (actions[:, :, None] * seen[FRAME][:, None, :2]).sum(-1)  # Autocast would round a matrix product.

    def decode(self, actions: Tensor, seen: Tensors) -> Tensor:
        return actions @ seen[FRAME][:, :2]
