"""Small square views of a frame, each centred on a point, and the keypoints in them."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from diffusion_policy.encoders.hand.landmarks import Bump
from diffusion_policy.encoders.keypoints import SpatialSoftmax, stage
from diffusion_policy.layers.randomness import uniform

SHIFT = 0.012
"""In training a view's centre moves by up to this share of the frame, as it would if the camera were nudged."""
TWIST = 0.03
"""It also turns by up to this many radians, and zooms by this share."""
NOISE = 0.035
"""The most noise that is added to a level, of 1."""
KEYPOINT_GAIN = 2.0


@dataclass(frozen=True)
class Jitter:
    """One draw for each row of a batch. All views of a camera share it."""

    shift: Tensor
    """(batch, 2), as a share of the frame's longer side."""
    twist: Tensor
    """(batch, 2, 2)."""
    gain: Tensor
    """(batch, 1, 1, 3)."""
    offset: Tensor
    """(batch, 1, 1, 1)."""

    @classmethod
    def draw(cls, frames: Tensor, colour: float) -> Self:
        draws = 2 * uniform(len(frames), 9, like=frames) - 1
        shift, turn, zoom, light, tint, offset = draws.split([2, 1, 1, 1, 3, 1], 1)
        twist = torch.cat([1 + TWIST * zoom, TWIST * turn, -TWIST * turn, 1 + TWIST * zoom], 1).view(-1, 2, 2)
        gain = (1 + colour * light) * (1 + colour / 5 * tint)
        return cls(SHIFT * shift, twist, gain[:, None, None], colour / 8 * offset[:, None, None])

    def lit(self, views: Tensor) -> Tensor:
        """Scale float views (batch, height, width, 3) from 0 to 255 to about 0 to 1, under this draw's light."""
        # Broadcasting over a last axis of three is several times slower than over whole rows.
        gains = (self.gain / 255).expand(-1, -1, views.shape[2], -1).flatten(2)
        views = (views.flatten(2) * gains).clamp_(max=1).view(views.shape).add_(self.offset - NOISE)
        return views.add_(uniform(*views.shape[1:], like=views), alpha=2 * NOISE)


def sample(frames: Tensor, maps: Tensor, pixels: int, pool: int) -> Tensor:
    """Float views (batch, pixels, pixels, 3) of uint8 `frames` (batch, height, width, 3). Beyond a frame is black.

    A view is the mean over blocks of `pool` in a finer one, whose (x, y, 1) `maps` (batch, 2, 3) take to the frame's.
    """
    line = torch.arange(pixels * pool, device=maps.device, dtype=maps.dtype)
    places = maps[:, None, None, :, 0] * line[:, None] + maps[:, None, None, :, 1] * line[:, None, None]
    x, y = (places + maps[:, None, None, :, 2]).unbind(-1)
    grid = torch.stack([(2 * x + 1) / frames.shape[2] - 1, (2 * y + 1) / frames.shape[1] - 1], -1)
    fine = functional.grid_sample(frames.permute(0, 3, 1, 2).float(), grid, align_corners=False)
    return functional.avg_pool2d(fine, pool).permute(0, 2, 3, 1)


def sample_bytes(frames: Tensor, maps: Tensor, pixels: int, pool: int) -> Tensor:
    """The same to within rounding, for a training batch on a CPU. It never turns whole frames into floats."""
    views = np.empty((len(frames), pixels * pool, pixels * pool, 3), np.uint8)
    for frame, affine, view in zip(frames.numpy(), maps.numpy(), views, strict=True):
        cv2.warpAffine(frame, affine, view.shape[:2], view, cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)
    column = cv2.resize(
        views.reshape(-1, pixels * pool, 3), (pixels, len(frames) * pixels), interpolation=cv2.INTER_AREA
    )
    return torch.from_numpy(column.astype(np.float32)).unflatten(0, (-1, pixels))


class View(nn.Module):
    """`pixels` across, it spans the share `span` of the frame's longer `side`."""

    axes: Tensor

    def __init__(self, side: int, span: float, pixels: int, channels: int, keypoints: int) -> None:
        super().__init__()
        # Bilinear sampling reads two pixels each way, so a coarser view would miss small things between its samples.
        self.side, self.pixels, self.pool = side, pixels, max(1, round(span * side / pixels / 2))
        self.register_buffer("axes", torch.eye(2) * span * side / (pixels * self.pool), persistent=False)
        self.body = nn.Sequential(
            stage(3, channels // 2, 4, 2, padding=1),
            stage(channels // 2, channels, 3, 2),
            stage(channels, channels, 3),
            stage(channels, channels, 3),
        )
        self.head = SpatialSoftmax(channels, keypoints)

    def maps(self, centres: Tensor, change: Jitter | Bump | None) -> Tensor:
        """For `sample`, around `centres` (batch, 2), in the frames' pixels. A jitter is applied, and a bump undone."""
        axes = self.axes.expand(centres.shape[0], 2, 2)
        if isinstance(change, Jitter):
            axes, centres = self.axes[0, 0] * change.twist, centres + self.side * change.shift
        corners = centres - axes.sum(-1) * ((self.pixels * self.pool - 1) / 2)
        maps = torch.cat([axes, corners[..., None]], -1)
        if isinstance(change, Bump):
            return change.maps[..., :2] @ maps + functional.pad(change.maps[..., 2:], (2, 0))
        return maps

    def crop(self, frames: Tensor, centres: Tensor, change: Jitter | Bump | None) -> Tensor:
        """(batch, pixels, pixels, 3) of about 0 to 1."""
        sampler = sample_bytes if isinstance(change, Jitter) and frames.is_cpu else sample
        views = sampler(frames, self.maps(centres, change), self.pixels, self.pool)
        if isinstance(change, Jitter):
            return change.lit(views)
        return views / (255 * change.gain[:, None, None, None] if change else 255)

    def forward(self, frames: Tensor, centres: Tensor, change: Jitter | Bump | None) -> Tensor:
        views = self.crop(frames, centres, change).permute(0, 3, 1, 2) - 0.5
        return KEYPOINT_GAIN * self.head(self.body(views))

    def outer_layers(self) -> list[nn.Module]:
        return [self.head]
