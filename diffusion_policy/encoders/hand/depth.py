"""The encoder that crops a depth camera's frames around each hand, as `camera.py` does for colour.

The network reads depth as floats. Only the corner tracker gets uint8 pictures.
"""

from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from diffusion_policy.encoders.base import Demonstrations, Encoder
from diffusion_policy.encoders.hand.camera import HandCamera, HandConfig
from diffusion_policy.encoders.hand.following import Bump
from diffusion_policy.encoders.hand.views import CropEncoder, Jitter, sample_crops
from diffusion_policy.models.layers import normal, uniform
from diffusion_policy.models.layers.images import resize_depth
from diffusion_policy.spec import Spec

RELIEF_GAIN = 40.0
"""The factor on relief (a pixel's depth minus the local mean), which is tiny compared with an object's distance."""
SHIFT, NOISE = 0.01, 0.002
"""The standard deviations of a frame's offset and a pixel's noise in training, as fractions of the typical depth."""
MAX_HOLE_FRACTION = 0.03
TRACKING_GAIN = 30.0
"""The factor on the local mean of log depth minus a pixel's log depth, in the corner tracker's uint8 pictures."""
MAX_DEPTH_RATIO = 4
"""Depths over this multiple of the near depth (the 1st percentile) count as background."""


def _relief_pictures(data: Demonstrations, camera: str, rows: Tensor) -> Tensor:
    """Render depth as uint8 grey pictures, bright where a surface is nearer than its surroundings.

    The log scale makes fingers over a table stand out as much as an arm in front of a wall.
    """
    depth, (_, far) = data.take(camera, rows), data.cached(_range, camera)
    filled = depth.where(depth > 0, far).clamp(max=far).log().flatten(0, -3).numpy()
    smooth = np.stack([cv2.medianBlur(each, 3) for each in filled])  # Small holes would look like corners.
    around = np.stack([cv2.GaussianBlur(each, (0, 0), max(each.shape) / 40) for each in smooth])
    grey = torch.from_numpy(128 + 127 * np.tanh(TRACKING_GAIN * (around - smooth))).byte().view(depth.shape)
    return grey[..., None].expand(*depth.shape, 3).contiguous()


@dataclass(frozen=True, kw_only=True)
class DepthConfig(HandConfig):
    selectable, as_pictures = False, staticmethod(_relief_pictures)
    kind: str = "depth"
    landmarks: Literal[0] = 0
    bump_landmarks: Literal[0] = 0

    def build(self, spec: Spec) -> Encoder:
        return DepthCamera(self, spec)


def _range(data: Demonstrations, name: str) -> tuple[float, float]:
    """Return the near and far depth: the 1st and 80th percentiles, with far at most `MAX_DEPTH_RATIO` times near."""
    depth = data.take(name, data.spread_rows())[:, ::2, ::2]
    near, far = depth[depth > 0].quantile(torch.tensor([0.01, 0.8])).tolist() if depth.any() else (0, 1)
    return near, min(max(far, 1.001 * near), MAX_DEPTH_RATIO * near) or 1


class DepthView(CropEncoder):
    def crop(self, frames: Tensor, centres: Tensor, change: Jitter | Bump | None) -> Tensor:
        """Crop `frames` (batch, height, width, 2) of depth and validity to three channels: depth, relief, validity."""
        views = sample_crops(frames, self.maps(centres, change), self.pixels, self.pool)
        sums, seen = views[..., :1], views[..., 1:]
        depth = sums / seen.clamp(min=1e-3)  # A hole does not pull its neighbours towards zero.
        around = functional.avg_pool2d(views.permute(0, 3, 1, 2), 5, 1, 2).permute(0, 2, 3, 1)
        mean = around[..., :1] / around[..., 1:].clamp(min=1e-3)
        return torch.cat([seen * (depth - 1), seen * (RELIEF_GAIN * (depth - mean)).tanh(), seen], -1) / 2 + 0.5


class DepthCamera(HandCamera):
    view = DepthView
    usual: Tensor

    def __init__(self, config: DepthConfig, spec: Spec) -> None:
        super().__init__(config, spec)
        self.register_buffer("usual", torch.ones(()))

    def fit(self, data: Demonstrations) -> None:
        self.usual.fill_(sum(data.cached(_range, self.name)) / 2)

    def frames(self, raw: Tensor) -> Tensor:
        depth = (resize_depth(raw, self.frame_size) / self.usual).clamp(max=3)
        seen = depth > 0
        if self.training:
            depth = depth + SHIFT * normal(len(depth), 1, 1, like=depth) + NOISE * normal(*depth.shape[1:], like=depth)
            seen = seen & (
                uniform(*depth.shape[1:], like=depth) > MAX_HOLE_FRACTION * uniform(len(depth), 1, 1, like=depth)
            )
        return torch.stack([depth * seen, seen.float()], 1).permute(0, 2, 3, 1)
