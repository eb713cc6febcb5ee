"""Encoders and a codec that express observations and actions in the coordinate frame of the pushed body (the T).

A push has the same effect anywhere in the workspace, so in that frame one demonstration applies to every position.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import torch
from msgspec import Meta
from torch import Tensor, nn

from diffusion_policy.actions.base import Codec, CodecConfig
from diffusion_policy.configs import Width
from diffusion_policy.encoders.base import Auxiliary, Demonstrations, Encoder, EncoderConfig, Frames
from diffusion_policy.encoders.keypoints import grid, trunk
from diffusion_policy.models.augmentation import Transform
from diffusion_policy.models.chooser import DescriberConfig
from diffusion_policy.models.layers import Tensors, full_precision
from diffusion_policy.models.layers.images import ImageInput, shrunk_size
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.pusht.scene import (
    FRAME,
    GOAL,
    POSE,
    FrameFit,
    Hindsight,
    PoseJitter,
    Scene,
    frame_of,
    homogeneous,
)

VOTE_SCALE = 0.05


class LandmarkEncoder(nn.Module):
    """Maps images (batch, 3, height, width) to an object's landmark positions, (batch, landmarks, 2) in [-1, 1].

    Each cell of the last feature map predicts a weight and an offset to each landmark, which gives sub-cell precision.
    """

    def __init__(self, landmarks: int, width: int) -> None:
        super().__init__()
        self.stem, self.body = trunk(width)
        self.head = nn.Conv2d(width, 3 * landmarks, 1)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.head(self.body(self.stem(images)))
        votes = maps.flatten(2).float().unflatten(1, (-1, 3))  # (batch, landmarks, weight and x and y, cells)
        places = torch.add(grid(maps).T, votes[:, :, 1:], alpha=VOTE_SCALE)
        return (votes[:, :, :1].softmax(-1) * places).sum(-1)

    def outer_layers(self) -> list[nn.Module]:
        return [self.stem, self.head]


class Locator(Auxiliary):
    """Estimates the body's coordinate frame, (batch, 3, 2), from the latest image. Recorded poses supervise it."""

    name, rate_gain = "locator", 1.7
    points: Tensor

    def __init__(self, camera: str, scene: Scene, width: int, size: tuple[int, int]) -> None:
        super().__init__()
        self.camera, self.features, self.half_size = camera, (camera, POSE), scene.size / 2
        self.register_buffer("points", homogeneous(scene.body_points), persistent=False)
        self.input = ImageInput(1.0, "inverted", size)
        self.encoder = LandmarkEncoder(len(scene.body_points), width)
        self.fit = FrameFit(scene.body_points)

    def _landmarks(self, frames: Tensor) -> Tensor:
        return (self.encoder(self.input(frames[:, -1])) + 1) * self.half_size

    def forward(self, frames: Tensor) -> Tensor:
        return self.fit(self._landmarks(frames))

    @torch.no_grad()
    def error(self, history: Tensors) -> float:
        """Return the mean distance between the body's outline points under the estimated and the recorded pose."""
        frames = torch.cat([self(block) for block in history[self.camera].split(128)])
        return (self.points @ (frames - frame_of(history[POSE][:, -1]))).norm(dim=-1).mean().item()

    def loss(self, history: Tensors) -> Tensor:
        """Return the mean landmark error in workspace units, as a pseudo-Huber loss that is smooth below about 1."""
        landmarks = self._landmarks(history[self.camera])
        with full_precision(landmarks):
            misses = landmarks - self.points @ frame_of(history[POSE][:, -1])
            return (misses.square().sum(-1) + 0.25).sqrt().mean() - 0.5


# Lengths as multiples of the scene's reach. Each offset enters twice: linearly, and magnified but saturating, because
# the last pixels before a contact or the goal matter far more than the first hundred.
EFFECTOR_SCALES = (1.4, 0.5)
GOAL_SCALES = (2.1, 0.2)


@dataclass(frozen=True, kw_only=True)
class BodyConfig(EncoderConfig):
    traces, selectable = True, False
    kind: str = "body"
    features: tuple[str, ...]
    """The observations' names: the effector's (x, y) and a camera, or one vector of (x, y) and the body's pose."""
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
    """Encodes the effector's position and motion, the goal and the workspace's centre in the body's frame."""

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

    def transforms(self, data: Demonstrations) -> list[Transform]:
        return [Hindsight(self._now), PoseJitter(self._reach)] if self.locator else [Hindsight(self._now)]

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


FINEST_GOAL_SCALE = 0.05
"""The scale of the goal error in `Details`, as a fraction of `Scene.reach`. It is small so that the chooser, which
ranks sampled chunks, can tell a body that is almost at the goal from one that is there."""


@dataclass(frozen=True, kw_only=True)
class DetailsConfig(EncoderConfig):
    selectable = False
    kind: str = "body-details"
    features: tuple[str, ...]
    """The name of the observation that starts with the effector's (x, y)."""
    scene: Scene

    def build(self, spec: Spec) -> Encoder:
        return Details(self)


class Details(Encoder):
    """Encodes extra inputs for the chooser, which ranks sampled chunks, in the body's coordinate frame.

    The output is the magnified offset of each body point from its goal, followed by the effector's (x, y).
    """

    points: Tensor
    goal_points: Tensor

    def __init__(self, config: DetailsConfig) -> None:
        super().__init__()
        self.name, self.reach, self.size = config.features[0], config.scene.reach, 2 * len(config.scene.body_points) + 2
        self.register_buffer("points", homogeneous(config.scene.body_points), persistent=False)
        self.register_buffer("goal_points", self.points @ frame_of(torch.tensor(config.scene.goal)), persistent=False)

    def forward(self, seen: Tensors) -> Tensor:
        effector, frame = seen[self.name][:, -1:, :2], seen[FRAME]
        error = (self.goal_points - self.points @ frame) / FINEST_GOAL_SCALE
        own = torch.cat([error, effector - frame[:, 2:]], 1) @ frame[:, :2].mT / self.reach
        return torch.cat([own[:, :-1].tanh(), own[:, -1:]], 1).flatten(1)


@dataclass(frozen=True, kw_only=True)
class PartnersConfig(DetailsConfig):
    """The config of the encoder that tells one pusher of a team where the others are.

    `features` names the observation that begins with this pusher's (x, y), and then each other pusher's (x, y).
    """

    kind: str = "body-partners"

    def build(self, spec: Spec) -> Encoder:
        return Partners(self)


class Partners(Encoder):
    """Encodes each other agent's offsets from the body and from the effector, and its motion, along the body's axes."""

    def __init__(self, config: PartnersConfig) -> None:
        super().__init__()
        (self.name, *self.places), self.reach = config.features, config.scene.reach
        self.size = 6 * len(self.places)

    def forward(self, seen: Tensors) -> Tensor:
        effector, frame, offsets = seen[self.name][:, -1:, :2], seen[FRAME], []
        for name in self.places:
            now = seen[name][:, -1:]
            offsets += [now - frame[:, 2:], now - effector, 4 * (now - seen[name][:, :1])]
        return 2 * (torch.cat(offsets, 1) / self.reach @ frame[:, :2].mT / 2).tanh().flatten(1)


SOFTNESS, ARM_UNIT = 2 / 3, 3.0
"""The distance over which the contact feature fades, and the unit of the torque arm, both in effector radii."""


@dataclass(frozen=True, kw_only=True)
class ContactsConfig(DescriberConfig):
    """The geometry for `ContactFeatures`: a round effector, and the body as boxes in its frame, in workspace units."""

    kind: str = "contacts"
    boxes: tuple[tuple[float, float, float, float], ...]
    """Each box's left, top, right and bottom."""
    centre_of_gravity: tuple[float, float]
    effector_radius: float
    reach: float

    def build(self) -> tuple[nn.Module, int]:
        return ContactFeatures(self), 4


class ContactFeatures(nn.Module):
    """Computes four features of the contact between a round effector and the body, for each waypoint of a chunk.

    They are the penetration depth, squashed to [-1, 1], and its positive part times the push direction's x, its y and
    the torque arm. `chunks` are offsets from the effector along the body's axes, and the last two entries of `features`
    are the effector's position, all in units of `reach`.
    """

    def __init__(self, contacts: ContactsConfig) -> None:
        super().__init__()
        self.contacts = contacts

    def forward(self, features: Tensor, chunks: Tensor) -> Tensor:
        waypoints = (chunks + features[..., None, None, -2:]) * self.contacts.reach
        x, y = (part.contiguous() for part in waypoints.unbind(-1))
        distance, push_x, push_y = _to_box(x, y, self.contacts.boxes[0])
        for box in self.contacts.boxes[1:]:
            other, other_x, other_y = _to_box(x, y, box)
            nearer = (other < distance).float()
            distance = torch.minimum(other, distance)
            push_x, push_y = push_x + nearer * (other_x - push_x), push_y + nearer * (other_y - push_y)
        radius, (centre_x, centre_y) = self.contacts.effector_radius, self.contacts.centre_of_gravity
        touch = ((radius - distance) / (SOFTNESS * radius)).tanh()
        arm = ((x - centre_x) * push_y - (y - centre_y) * push_x) / (ARM_UNIT * radius)
        force = touch.relu()
        return torch.cat([touch, force * push_x, force * push_y, force * arm], -1)


def _to_box(x: Tensor, y: Tensor, box: tuple[float, float, float, float]) -> tuple[Tensor, Tensor, Tensor]:
    """The signed distance to a box, and the unit vector that leads into it through its nearest side or corner."""
    left, top, right, bottom = box
    x, y = x - (left + right) / 2, y - (top + bottom) / 2
    past_x, past_y = x.abs() - (right - left) / 2, y.abs() - (bottom - top) / 2
    depth = torch.maximum(past_x, past_y).clamp(max=0)
    # Inside, the box is shrunk until the point lies just outside it, so that one formula serves both cases.
    out_x, out_y = (past_x - depth + 1e-3).relu(), (past_y - depth + 1e-3).relu()
    outside = (out_x * out_x + out_y * out_y).sqrt()
    return outside + depth, -x.sign() * out_x / outside, -y.sign() * out_y / outside
