"""All the cameras of a policy that LeRobot trained, resized, cropped and scaled as they were there."""

from dataclasses import dataclass
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional

from diffusion_policy.encoders.base import Encoder, EncoderConfig, Frames
from diffusion_policy.encoders.resnet import ResNet18
from diffusion_policy.errors import SettingsError
from diffusion_policy.layers import Tensors
from diffusion_policy.layers.images import random_crops
from diffusion_policy.layers.scaling import MinMax
from diffusion_policy.spec import Spec

Side = Annotated[int, Meta(ge=1, le=8192)]


@dataclass(frozen=True, kw_only=True)
class LeRobotConfig(EncoderConfig):
    kind: str = "lerobot"
    features: tuple[str, ...]
    size: tuple[Side, Side]
    """The height and width that frames are stretched to."""
    crop: tuple[Side, Side]
    random_crop: bool
    keypoints: Annotated[int, Meta(ge=1, le=512)]
    batch_norm: bool
    """With frozen statistics, in place of GroupNorm."""
    shared: bool
    """One ResNet serves every camera."""

    def __post_init__(self) -> None:
        if self.crop[0] > self.size[0] or self.crop[1] > self.size[1]:
            raise SettingsError(f"A crop of {self.crop} does not fit into frames of {self.size}. Check the config.")

    def frames(self, spec: Spec) -> dict[str, Frames]:
        return {name: Frames(spec.obs_horizon, self.size) for name in self.features}

    def build(self, spec: Spec) -> Encoder:
        return LeRobotCameras(self, spec)


class LeRobotCameras(Encoder):
    stepwise = True

    def __init__(self, config: LeRobotConfig, spec: Spec) -> None:
        super().__init__()
        self.config, count = config, len(config.features)
        self.levels = nn.ModuleList(MinMax(3) for _ in range(count))
        """Of each camera's colours, from [0, 1]."""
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
        """(batch, height, width, 3), with values from 0 to 255."""
        size, (height, width) = self.config.size, self.config.crop
        if frames.shape[1:3] != size:  # In floats, because rounding to bytes would show in the actions.
            planes = functional.interpolate(frames.permute(0, 3, 1, 2).float(), size, mode="bilinear", antialias=True)
            frames = planes.permute(0, 2, 3, 1)
        if self.training and self.config.random_crop:
            return random_crops(frames, height, width)
        top, left = round((size[0] - height) / 2), round((size[1] - width) / 2)
        return frames[:, top : top + height, left : left + width]
