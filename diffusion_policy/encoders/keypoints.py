"""A small CNN that reduces an image to keypoints, and an encoder of those keypoints relative to the effector."""

from dataclasses import dataclass
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor, nn

from diffusion_policy.configs import Width
from diffusion_policy.encoders.base import Demonstrations, Encoder, EncoderConfig
from diffusion_policy.encoders.camera import CameraConfig, encoding_key
from diffusion_policy.models.layers import MinMax, Tensors, full_precision
from diffusion_policy.models.layers.images import Convolution, SharedBatchNorm
from diffusion_policy.spec import Spec

RELATIVE_GAIN = 3.0
"""The factor on keypoints' offsets from the effector. The keypoints that matter lie near it, so these are small."""


@dataclass(frozen=True, kw_only=True)
class KeypointsConfig(CameraConfig):
    traces = True
    kind: str = "compact"
    keypoints: Annotated[int, Meta(ge=1, le=512)] = 16
    channels: Width = 64

    def backbone(self) -> tuple[nn.Module, int]:
        return CompactEncoder(self.keypoints, self.channels), 2 * self.keypoints

    def points(self, spec: Spec) -> int:
        return self.keypoints * self.frames(spec)[self.features[0]].latest


class SpatialSoftmax(nn.Module):
    """Turns feature maps (batch, channels, height, width) into (batch, 2 * keypoints): pairs of x and y in [-1, 1]."""

    def __init__(self, channels: int, keypoints: int) -> None:
        super().__init__()
        self.heat = nn.Conv2d(channels, keypoints, 1)

    def forward(self, maps: Tensor) -> Tensor:
        heat = self.heat(maps)
        with full_precision(maps):
            return (heat.flatten(2).float().softmax(-1) @ grid(heat)).flatten(1)


class CompactEncoder(nn.Module):
    """Four convolutions and a spatial softmax: (batch, 3, height, width) to (batch, 2 * keypoints)."""

    def __init__(self, keypoints: int, width: int = 64) -> None:
        super().__init__()
        self.stem, self.body = trunk(width)
        self.head = SpatialSoftmax(width, keypoints)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(self.stem(images)))

    def outer_layers(self) -> list[nn.Module]:
        return [self.stem, self.head]


def grid(maps: Tensor) -> Tensor:
    """The x and y, from -1 to 1, of each cell of `maps` (batch, channels, height, width), as (height * width, 2)."""
    rows, columns = (torch.linspace(-1, 1, side, device=maps.device) for side in maps.shape[2:])
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).flatten(0, 1)


def trunk(width: int) -> tuple[nn.Module, nn.Module]:
    body = nn.Sequential(conv_block(width // 2, width, 3, 2), conv_block(width, width, 3), conv_block(width, width, 3))
    return conv_block(3, width // 2, kernel_size=4, stride=4), body


def conv_block(inputs: int, outputs: int, kernel_size: int, stride: int = 1, padding: int = 0) -> nn.Sequential:
    convolution = Convolution(inputs, outputs, kernel_size, stride, padding=padding or kernel_size % 2, bias=False)
    return nn.Sequential(convolution, SharedBatchNorm(outputs), nn.ReLU(inplace=True))


@dataclass(frozen=True, kw_only=True)
class RelativePointsConfig(EncoderConfig):
    traces, selectable = True, False
    kind: str = "relative-points"
    features: tuple[str, ...]
    """The vector whose entries from `start` to `stop` are the effector's position."""
    start: int
    stop: int
    cameras: dict[str, int]
    """The number of keypoints that each camera's encoder gives."""

    def build(self, spec: Spec) -> Encoder:
        return RelativePoints(self)


class RelativePoints(Encoder):
    """Gives each camera's keypoints as offsets from where the effector appears in that camera."""

    def __init__(self, config: RelativePointsConfig) -> None:
        super().__init__()
        self.name, self.entries = config.features[0], slice(config.start, config.stop)
        self.cameras, self.size = list(config.cameras), 2 * sum(config.cameras.values())
        self.scaling = MinMax(size := config.stop - config.start)
        # The projection starts as a view from above, and learns each camera's own view.
        self.projection = nn.Linear(size, 2 * len(self.cameras))
        self.projection.weight.data.copy_(torch.eye(2, size).repeat(len(self.cameras), 1))
        nn.init.zeros_(self.projection.bias)

    def fit(self, data: Demonstrations) -> None:
        self.scaling.fit(data.rows[self.name][:, self.entries].numpy())

    def forward(self, seen: Tensors) -> Tensor:
        effector = self.scaling(seen[self.name][:, -1:, self.entries])
        with full_precision(effector):
            positions = zip(self.cameras, self.projection(effector).split(2, -1), strict=True)
        offsets = [seen[encoding_key(name)].unflatten(1, (-1, 2)) - position for name, position in positions]
        return RELATIVE_GAIN * torch.cat(offsets, 1).flatten(1)

    def outer_layers(self) -> list[nn.Module]:
        return [self.projection]
