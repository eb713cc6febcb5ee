"""A small encoder that reduces an image to a few points."""

from dataclasses import dataclass
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor, nn

from diffusion_policy.configs import Width
from diffusion_policy.encoders.camera import CameraConfig
from diffusion_policy.layers.convolution import Convolution
from diffusion_policy.layers.norms import SharedBatchNorm
from diffusion_policy.layers.precision import full_precision
from diffusion_policy.spec import Spec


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
    """Feature maps (batch, channels, height, width) to (batch, 2 * keypoints): pairs of x and y in [-1, 1]."""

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
    """The x and y of each cell of (batch, channels, height, width): (height * width, 2)."""
    rows, columns = (torch.linspace(-1, 1, side, device=maps.device) for side in maps.shape[2:])
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).flatten(0, 1)


def trunk(width: int) -> tuple[nn.Module, nn.Module]:
    body = nn.Sequential(stage(width // 2, width, 3, 2), stage(width, width, 3), stage(width, width, 3))
    return stage(3, width // 2, kernel_size=4, stride=4), body


def stage(inputs: int, outputs: int, kernel_size: int, stride: int = 1, padding: int = 0) -> nn.Sequential:
    convolution = Convolution(inputs, outputs, kernel_size, stride, padding=padding or kernel_size % 2, bias=False)
    return nn.Sequential(convolution, SharedBatchNorm(outputs), nn.ReLU(inplace=True))
