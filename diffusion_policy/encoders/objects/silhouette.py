"""The object that a hand goes to grasp, as a wrist camera sees it: its place, its size and its angle.

A small network marks the object's pixels, and the policy gets the moments of that silhouette.
"""

import logging
from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor
from torch.nn import functional

from diffusion_policy.configs import Count
from diffusion_policy.encoders.base import Demonstrations, Encoder
from diffusion_policy.encoders.hand.camera import HandConfig
from diffusion_policy.encoders.hand.picture import draw_silhouettes, pictured_rows
from diffusion_policy.encoders.objects.detector import BATCH_SIZE, STRIDE, HeatMaps, minimise
from diffusion_policy.encoders.objects.encoder import DetectionConfig, detected_rows, main_task_episodes
from diffusion_policy.encoders.objects.grasped import APPROACH_FRAMES, Masks, find_grasped
from diffusion_policy.encoders.objects.learning import CHECKED_EVERY, FEWEST_EPISODES
from diffusion_policy.layers import Tensors
from diffusion_policy.layers.images import resize
from diffusion_policy.layers.precision import full_precision
from diffusion_policy.layers.randomness import normal
from diffusion_policy.spec import Spec
from diffusion_policy.transforms.base import ACTIONS
from diffusion_policy.transforms.other_rooms import RoomChanges

log = logging.getLogger(__name__)

SIDE = 80
"""Frames are thinned to a longer side of about this."""
MOST_EPISODES = 40
LEAST_OVERLAP = 0.5
"""The segmenter holds if, in approaches that it was not shown, its silhouettes share this much with the labels."""
MOMENTS, LEAST_SPREAD, CLOSE_GAIN = 10, 0.05, 3.0
NOISE = 0.05
"""In training, each moment gets this fraction of its spread as noise."""


def silhouette_of(camera: str) -> str:
    """The name under which a training batch holds the moments that were worked out beforehand."""
    return f"the silhouette in {camera}"


@dataclass(frozen=True, kw_only=True)
class SilhouetteConfig(DetectionConfig):
    kind: str = "silhouette"
    count: Annotated[int, Meta(ge=0, le=1)] = 1
    """With 0, no object is looked for."""
    updates: Count = 300
    """How long the segmenter is trained."""

    def surveyed(self, data: Demonstrations) -> Self | None:
        assert data.spec is not None
        camera, episodes = self.features[0], main_task_episodes(data)
        grippers = [index for index, role in enumerate(data.spec.action.roles or ()) if role == "gripper"]
        if not (self.count and grippers and len(episodes)) or HandConfig(features=self.features).is_fixed(data):
            return None
        labels = find_grasped(
            lambda rows: thinned(data.take(camera, torch.from_numpy(rows))).numpy(),
            data.joined([ACTIONS])[:, grippers].numpy(),
            episodes[:MOST_EPISODES],
            FEWEST_EPISODES,
        )
        if not (labels and (segmenter := learn_segmenter(labels, self.updates, mixed=data.mixed))):
            log.info("No object in %s grows before the grasp and can be recognised in other episodes.", camera)
            return None
        log.info("Found the object that is grasped in %s.", camera)
        data.findings[silhouette_of(camera)] = segmenter, labels.frames[:, APPROACH_FRAMES - 1]
        return self

    def build(self, spec: Spec) -> Encoder:
        return Silhouette(self, spec)


def thinned(frames: Tensor) -> Tensor:
    """Every so many pixels of (batch, height, width, 3), each way."""
    step = max(1, round(max(int(side) for side in frames.shape[1:3]) / SIDE))
    return frames[:, ::step, ::step]


class Segmenter(HeatMaps):
    """Frames (batch, height, width, 3) to logits (batch, height / 2, width / 2)."""

    def __init__(self) -> None:
        super().__init__(1)

    def forward(self, frames: Tensor) -> Tensor:
        return self.heat(frames)[:, 0] - 4  # Most pixels are not the object, so that needs no learning.


def learn_segmenter(labels: Masks, updates: int, *, mixed: bool) -> Segmenter | None:
    """Return None if it does not hold on the episodes that are kept from it at first."""
    frames, masks = torch.from_numpy(labels.frames), torch.from_numpy(labels.masks).float()
    checked = torch.arange(len(frames)) % CHECKED_EVERY == CHECKED_EVERY - 1

    def train(episodes: Tensor, updates: int, rate: float) -> None:
        own_frames, own_masks = frames[episodes].flatten(0, 1), masks[episodes].flatten(0, 1)

        def loss(_: int) -> Tensor:
            rows = torch.randint(len(own_frames), (BATCH_SIZE,))
            with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
                heat = segmenter(_recoloured(own_frames[rows], own_masks[rows]))
            return functional.binary_cross_entropy_with_logits(heat, functional.avg_pool2d(own_masks[rows], STRIDE))

        minimise(segmenter, loss, max(1, updates), rate)

    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(0)
        segmenter = Segmenter()
        train(~checked, 2 * updates // 3, 1)
        with torch.no_grad():
            found = segmenter(frames[checked, :APPROACH_FRAMES].flatten(0, 1)).sigmoid()
        wanted = functional.avg_pool2d(masks[checked, :APPROACH_FRAMES].flatten(0, 1), STRIDE)
        if found.minimum(wanted).sum() < LEAST_OVERLAP * found.maximum(wanted).sum():
            return None
        train(torch.ones_like(checked), updates // 3, 0.5)
    return segmenter


def _recoloured(frames: Tensor, masks: Tensor) -> Tensor:
    """`frames` (batch, height, width, 3) in other light. In some, what lies apart from `masks` takes another colour."""
    count, (dimmest, brightest) = len(frames), np.log(RoomChanges.brightness)
    apart = (functional.max_pool2d(masks, 3, 1, 1) == 0)[..., None] & (torch.rand(count, 1, 1, 1) < 0.25)
    frames = torch.where(apart, frames * (0.4 + 1.2 * torch.rand(count, 1, 1, 3)), frames)
    brightness = torch.empty(count, 1, 1, 1).uniform_(dimmest, brightest).exp()
    warmth = RoomChanges.warmth * (2 * torch.rand(count, 1, 1, 1) - 1) * torch.tensor([1, 0, -1])
    return (frames * brightness * (1 + warmth)).clamp(max=255)


def moments(silhouettes: Tensor) -> Tensor:
    """(batch, height, width), from 0 to 1, to (batch, MOMENTS). The frame reaches from -1 to 1 each way.

    With z = x + iy counted from the centroid, and r^2 the mean of |z|^2, they are: whether anything is seen, the square
    root of the area, r, the centroid, the mean of z^2 / r^2, which gives the long axis, and that of z |z|^2 / r^3,
    which tells its two ends apart. The last is the area over r^2, which falls when something else is marked too.
    """
    y, x = (torch.linspace(-1, 1, int(side), device=silhouettes.device) for side in silhouettes.shape[1:])
    total = silhouettes.sum((1, 2))
    weights = silhouettes / (total[:, None, None] + 1)

    def mean(values: Tensor) -> Tensor:
        return (weights * values).sum((1, 2))

    centre_x, centre_y, area = mean(x), mean(y[:, None]), total / (len(x) * len(y))
    x, y = x - centre_x[:, None, None], y[:, None] - centre_y[:, None, None]
    squares = x * x + y * y
    r_squared = mean(squares) + 1e-3
    axis = [mean(x * x - y * y) / r_squared, mean(2 * x * y) / r_squared]
    ends = [(3 * mean(each * squares) / r_squared**1.5).tanh() for each in (x, y)]
    sizes = [(total / 2).tanh(), area.sqrt(), r_squared.sqrt()]
    return torch.stack([*sizes, centre_x, centre_y, *axis, *ends, area / r_squared], 1)


class Silhouette(Encoder):
    """Gives how each moment differs from its usual value at the grasp: coarsely, and magnified and squashed."""

    at_grasp: Tensor
    spread: Tensor

    def __init__(self, config: SilhouetteConfig, spec: Spec) -> None:
        super().__init__()
        self.name, self.size = config.features[0], 2 * MOMENTS
        self.frame_size = config.frames(spec)[self.name].size
        self.segmenter = Segmenter().requires_grad_(False)
        self.register_buffer("at_grasp", torch.zeros(MOMENTS))
        self.register_buffer("spread", torch.ones(MOMENTS))

    def fit(self, data: Demonstrations) -> None:
        segmenter, grasps = data.findings[silhouette_of(self.name)]
        self.segmenter.load_state_dict(segmenter.state_dict())
        self.at_grasp.copy_(self._measure(torch.from_numpy(grasps)).median(0).values)
        self.spread.copy_(self._measure(data.take(self.name, data.spread_rows())).std(0).clamp(min=LEAST_SPREAD))

    def columns(self, data: Demonstrations) -> Tensors:
        return {silhouette_of(self.name): detected_rows(data, self.name, self._measure)}

    def forward(self, seen: Tensors) -> Tensor:
        with full_precision(self.spread):
            if (found := seen.get(silhouette_of(self.name))) is None:
                found = self._measure(resize(seen[self.name][:, -1], self.frame_size))
            scaled = (found - self.at_grasp) / self.spread
            if self.training:
                scaled = scaled + NOISE * normal(*scaled.shape, like=scaled)
            return torch.cat([scaled, (CLOSE_GAIN * scaled).tanh()], -1)

    def _segment(self, frames: Tensor) -> Tensor:
        """(batch, height, width) at the segmenter's resolution. Faint marks are cut, since they would add up."""
        with torch.no_grad():
            return (2 * self.segmenter(thinned(frames)).sigmoid() - 0.5).clamp(0, 1)

    def _measure(self, frames: Tensor) -> Tensor:
        silhouettes = self._segment(frames)
        with full_precision(silhouettes):
            return moments(silhouettes)

    def picture(self, data: Demonstrations) -> np.ndarray:
        frames = data.take(self.name, pictured_rows(data.stretches))
        found = self._segment(frames.flatten(0, 1)).unflatten(0, frames.shape[:2])
        return draw_silhouettes(frames.numpy(), found.numpy())
