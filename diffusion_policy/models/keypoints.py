"""Encoders that reduce an image to a few points."""

import torch
from torch import Tensor, nn

from diffusion_policy.features.precision import full_precision
from diffusion_policy.models.norms import SharedBatchNorm

VOTE_SCALE = 0.05


class SpatialSoftmax(nn.Module):
    """Feature maps (batch, channels, height, width) to (batch, 2 * keypoints): pairs of x and y in [-1, 1]."""

    def __init__(self, channels: int, keypoints: int) -> None:
        super().__init__()
        self.heat = nn.Conv2d(channels, keypoints, 1)

    def forward(self, maps: Tensor) -> Tensor:
        heat = self.heat(maps)
        with full_precision(maps):
            return (heat.flatten(2).float().softmax(-1) @ _grid(heat)).flatten(1)


class CompactEncoder(nn.Module):
    """Four convolutions and a spatial softmax: (batch, 3, height, width) to (batch, 2 * keypoints)."""

    def __init__(self, keypoints: int, width: int = 64) -> None:
        super().__init__()
        self.size = 2 * keypoints
        self.stem, self.body = _trunk(width)
        self.head = SpatialSoftmax(width, keypoints)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(self.stem(images)))

    def outer_layers(self) -> list[nn.Module]:
        """The layers that read raw input or write the output, which Muon leaves to AdamW."""
        return [self.stem, self.head]


class LandmarkEncoder(nn.Module):
    """(batch, 3, height, width) to known points of an object, (batch, landmarks, 2) in [-1, 1].

    Each cell of the last map votes for where a landmark lies relative to it, which is far finer than the cells are.
    """

    def __init__(self, landmarks: int, width: int) -> None:
        super().__init__()
        self.stem, self.body = _trunk(width)
        self.head = nn.Conv2d(width, 3 * landmarks, 1)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.head(self.body(self.stem(images)))
        votes = maps.flatten(2).float().unflatten(1, (-1, 3))  # (batch, landmarks, weight and x and y, cells)
        places = torch.add(_grid(maps).T, votes[:, :, 1:], alpha=VOTE_SCALE)
        return (votes[:, :, :1].softmax(-1) * places).sum(-1)

    def outer_layers(self) -> list[nn.Module]:
        return [self.stem, self.head]


def _grid(maps: Tensor) -> Tensor:
    """The x and y of each cell of (batch, channels, height, width): (height * width, 2)."""
    rows, columns = (torch.linspace(-1, 1, side, device=maps.device) for side in maps.shape[2:])
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).flatten(0, 1)


def _trunk(width: int) -> tuple[nn.Module, nn.Module]:
    body = nn.Sequential(_stage(width // 2, width, 3, 2), _stage(width, width, 3), _stage(width, width, 3))
    return _stage(3, width // 2, kernel_size=4, stride=4), body


def _stage(inputs: int, outputs: int, kernel_size: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel_size, stride, padding=kernel_size % 2, bias=False)
    return nn.Sequential(convolution, SharedBatchNorm(outputs), nn.ReLU(inplace=True))
