"""Image encoders built on ResNet-18 (He et al., 2016), whose weights have torchvision's keys."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional

from diffusion_policy.encoders.base import Encoder, EncoderConfig, Frames
from diffusion_policy.encoders.camera import CameraConfig
from diffusion_policy.encoders.keypoints import SpatialSoftmax
from diffusion_policy.errors import SettingsError
from diffusion_policy.models.layers import MinMax, Tensors
from diffusion_policy.models.layers.images import Convolution, FrozenBatchNorm, Levels, random_crops
from diffusion_policy.spec import Spec

CHANNELS_PER_GROUP = 16
STRIDE = 32


Side = Annotated[int, Meta(ge=1, le=8192)]


@dataclass(frozen=True, kw_only=True)
class ResNetConfig(CameraConfig):
    kind: str = "resnet18"
    keypoints: Annotated[int, Meta(ge=0, le=512)] = 16
    """The number of spatial-softmax keypoints. With 0, the last feature map is averaged instead."""

    def backbone(self) -> tuple[nn.Module, int]:
        network = ResNet18(self.keypoints, pretrained=isinstance(self, PretrainedConfig))
        return network, network.size


@dataclass(frozen=True, kw_only=True)
class PretrainedConfig(ResNetConfig):
    kind: str = "pretrained"
    levels: Levels = "imagenet"


def _group_norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(channels // CHANNELS_PER_GROUP, channels)


def _convolution(inputs: int, outputs: int, kernel_size: int, stride: int) -> nn.Conv2d:
    convolution = Convolution(inputs, outputs, kernel_size, stride, padding=kernel_size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return convolution


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.conv1, self.bn1 = _convolution(inputs, outputs, 3, stride), norm(outputs)
        self.conv2, self.bn2 = _convolution(outputs, outputs, 3, 1), norm(outputs)
        self.downsample = (
            nn.Identity() if stride == 1 else nn.Sequential(_convolution(inputs, outputs, 1, 2), norm(outputs))
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """Turns (batch, 3, height, width) into (batch, 512) by averaging or, given `keypoints`, (batch, 2 * keypoints).

    It uses GroupNorm, or frozen BatchNorm if it is to hold `pretrained` weights.
    """

    def __init__(self, keypoints: int = 0, *, pretrained: bool = False) -> None:
        super().__init__()
        norm = FrozenBatchNorm if pretrained else _group_norm
        self.keypoints, self.pretrained = keypoints, pretrained
        self.conv1, self.bn1 = _convolution(3, 64, 7, 2), norm(64)
        self.maxpool = nn.MaxPool2d(3, 2, padding=1)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(_Block(inputs, outputs, norm), _Block(outputs, outputs, norm))
            for inputs, outputs in [(64, 64), (64, 128), (128, 256), (256, 512)]
        )
        self.size = 2 * keypoints or 512
        self.head = (
            nn.Sequential(SpatialSoftmax(512, keypoints), nn.Linear(self.size, self.size), nn.ReLU())
            if keypoints
            else nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        )

    def forward(self, images: Tensor) -> Tensor:
        if self.keypoints and (side := int(min(images.shape[2:]))) <= STRIDE:
            # The last map would have a single row or column, where a keypoint has nowhere to move.
            images = functional.interpolate(images, scale_factor=-(-2 * STRIDE // side), mode="bilinear")
        return self.encode(images)

    def encode(self, images: Tensor) -> Tensor:
        """Like `forward`, but without enlarging small images."""
        maps = self.maxpool(self.bn1(self.conv1(images)).relu())
        return self.head(self.layer4(self.layer3(self.layer2(self.layer1(maps)))))

    def outer_layers(self) -> list[nn.Module]:
        return [self.conv1, self.head]

    def pretrained_layers(self) -> list[nn.Module]:
        """The layers with pretrained weights, which get a lower learning rate."""
        return [layer for layer in self.children() if layer is not self.head] if self.pretrained else []


@dataclass(frozen=True, kw_only=True)
class LeRobotConfig(EncoderConfig):
    selectable = False
    kind: str = "lerobot"
    features: tuple[str, ...]
    size: tuple[Side, Side]
    """The height and width that frames are stretched to."""
    crop: tuple[Side, Side]
    random_crop: bool
    keypoints: Annotated[int, Meta(ge=1, le=512)]
    batch_norm: bool
    """Whether the ResNets use BatchNorm with frozen statistics in place of GroupNorm."""
    shared: bool
    """Whether one ResNet serves every camera."""

    def __post_init__(self) -> None:
        if self.crop[0] > self.size[0] or self.crop[1] > self.size[1]:
            raise SettingsError(f"A crop of {self.crop} does not fit into frames of {self.size}. Check the config.")

    def frames(self, spec: Spec) -> dict[str, Frames]:
        return {name: Frames(spec.obs_horizon, self.size) for name in self.features}

    def build(self, spec: Spec) -> Encoder:
        return LeRobotCameras(self, spec)


class LeRobotCameras(Encoder):
    """Encodes all cameras of a policy imported from LeRobot, resized, cropped and normalised as they were there."""

    stepwise = True

    def __init__(self, config: LeRobotConfig, spec: Spec) -> None:
        super().__init__()
        self.config, count = config, len(config.features)
        self.levels = nn.ModuleList(MinMax(3) for _ in range(count))
        """The normalisation of each camera's colours, which reach it in [0, 1]."""
        self.backbones = nn.ModuleList(
            ResNet18(config.keypoints, pretrained=config.batch_norm) for _ in range(1 if config.shared else count)
        )
        self.size = spec.obs_horizon * count * 2 * config.keypoints

    def forward(self, seen: Tensors) -> Tensor:
        outputs = []
        for index, name in enumerate(self.config.features):
            images = self.levels[index](self._cropped(seen[name].flatten(0, 1)) / 255).permute(0, 3, 1, 2)
            outputs.append(self.backbones[index % len(self.backbones)].encode(images).float())  # type: ignore[operator]
        return torch.cat(outputs, -1).reshape(-1, self.size)

    def _cropped(self, frames: Tensor) -> Tensor:
        """Resize and crop `frames` (batch, height, width, 3). Values stay between 0 and 255."""
        size, (height, width) = self.config.size, self.config.crop
        if frames.shape[1:3] != size:  # In floats, because rounding to uint8 would show in the actions.
            planes = functional.interpolate(frames.permute(0, 3, 1, 2).float(), size, mode="bilinear", antialias=True)
            frames = planes.permute(0, 2, 3, 1)
        if self.training and self.config.random_crop:
            return random_crops(frames, height, width)
        top, left = round((size[0] - height) / 2), round((size[1] - width) / 2)
        return frames[:, top : top + height, left : left + width]
