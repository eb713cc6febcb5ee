"""Encoders that reduce an image to a few points."""

import torch
from torch import Tensor, nn


class SpatialSoftmax(nn.Module):
    """Feature maps (batch, channels, height, width) to (batch, 2 * keypoints): pairs of x and y in [-1, 1]."""

    def __init__(self, channels: int, keypoints: int) -> None:
        super().__init__()
        self.heat = nn.Conv2d(channels, keypoints, 1)

    def forward(self, maps: Tensor) -> Tensor:
        heat = self.heat(maps)
        rows, columns = (torch.linspace(-1, 1, side, device=maps.device) for side in heat.shape[2:])
        grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).flatten(0, 1)
        # bfloat16 would round a position to about half a pixel of the image.
        with torch.autocast(maps.device.type, enabled=False):
            return (heat.flatten(2).float().softmax(-1) @ grid).flatten(1)


class CompactEncoder(nn.Module):
    """Four convolutions and a spatial softmax: (batch, 3, height, width) to (batch, 2 * keypoints)."""

    def __init__(self, keypoints: int, width: int = 64) -> None:
        super().__init__()
        self.size = 2 * keypoints
        self.stem = _stage(3, width // 2, kernel_size=4, stride=4)
        self.body = nn.Sequential(_stage(width // 2, width, 3, 2), _stage(width, width, 3), _stage(width, width, 3))
        self.head = SpatialSoftmax(width, keypoints)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(self.stem(images)))

    def outer_layers(self) -> list[nn.Module]:
        """The layers that read raw input or write the output, which Muon leaves to AdamW."""
        return [self.stem, self.head]


def _stage(inputs: int, outputs: int, kernel_size: int, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, kernel_size, stride, padding=kernel_size % 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))
