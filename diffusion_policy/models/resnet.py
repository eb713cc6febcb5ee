"""ResNet-18 (He et al., 2016) with GroupNorm, under torchvision's keys."""

from torch import Tensor, nn

from diffusion_policy.models.keypoints import SpatialSoftmax

CHANNELS_PER_GROUP = 16


def _norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(channels // CHANNELS_PER_GROUP, channels)


def _convolution(inputs: int, outputs: int, kernel_size: int, stride: int) -> nn.Conv2d:
    convolution = nn.Conv2d(inputs, outputs, kernel_size, stride, padding=kernel_size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return convolution


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.conv1, self.bn1 = _convolution(inputs, outputs, 3, stride), _norm(outputs)
        self.conv2, self.bn2 = _convolution(outputs, outputs, 3, 1), _norm(outputs)
        self.downsample = (
            nn.Identity() if stride == 1 else nn.Sequential(_convolution(inputs, outputs, 1, 2), _norm(outputs))
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """(batch, 3, height, width) to (batch, 512) by averaging or, given `keypoints`, to (batch, 2 * keypoints)."""

    def __init__(self, keypoints: int = 0) -> None:
        super().__init__()
        self.conv1, self.bn1 = _convolution(3, 64, 7, 2), _norm(64)
        self.maxpool = nn.MaxPool2d(3, 2, padding=1)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(_Block(inputs, outputs), _Block(outputs, outputs))
            for inputs, outputs in [(64, 64), (64, 128), (128, 256), (256, 512)]
        )
        self.size = 2 * keypoints or 512
        self.head = (
            nn.Sequential(SpatialSoftmax(512, keypoints), nn.Linear(self.size, self.size), nn.ReLU())
            if keypoints
            else nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        )

    def forward(self, images: Tensor) -> Tensor:
        maps = self.maxpool(self.bn1(self.conv1(images)).relu())
        return self.head(self.layer4(self.layer3(self.layer2(self.layer1(maps)))))

    def outer_layers(self) -> list[nn.Module]:
        """The layers that read raw input or write the output, which Muon leaves to AdamW."""
        return [self.conv1, self.head]
