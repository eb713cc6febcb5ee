"""Layers for images: preprocessing for training and inference alike, and variants of Conv2d and BatchNorm."""

from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from diffusion_policy.models.layers import generator, uniform
from diffusion_policy.runtime.frame_sizes import shrunk_size as shrunk_size

Levels = Literal["unit", "signed", "inverted", "imagenet"]
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def resize(frames: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize uint8 frames (batch, height, width, 3) to `size`, without aliasing.

    Resizing always runs on the CPU, so a policy sees the same pixels on every device. Training resizes its frames once
    beforehand, so no update waits for the copy.
    """
    if frames.shape[1:3] == size:
        return frames
    planes = functional.interpolate(frames.cpu().permute(0, 3, 1, 2), size, mode="bilinear", antialias=True)
    return planes.permute(0, 2, 3, 1).to(frames.device)


def resize_array(frames: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return resize(torch.from_numpy(np.require(frames, requirements="W")), size).numpy()


def resize_depth(frames: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize depth (batch, height, width) by the nearest pixel. A mean would invent surfaces beside edges and holes."""
    for axis, side in enumerate(size, 1):
        if (before := int(frames.shape[axis])) != side:
            nearest = (2 * torch.arange(side, device=frames.device) + 1) * before // (2 * side)
            frames = frames.index_select(axis, nearest)
    return frames


def random_crops(frames: Tensor, height: int, width: int) -> Tensor:
    """Cut one random crop of `height` by `width` from each of `frames` (batch, full height, full width, 3)."""
    crops = frames.unfold(1, height, 1).unfold(2, width, 1)  # (batch, tops, lefts, 3, height, width), a view
    draw = partial(torch.randint, size=(len(frames),), generator=generator.get(), device=frames.device)
    tops, lefts = draw(crops.shape[1]), draw(crops.shape[2])
    return crops.permute(0, 1, 2, 4, 5, 3)[torch.arange(len(frames), device=frames.device), tops, lefts]


class ImageInput(nn.Module):
    """Resizes to `size`, crops by `crop_ratio` (at random in training, centrally otherwise), and scales.

    `levels` says where black and white go: "unit" is 0 and 1, "signed" is -1 and 1, "inverted" is 1 and 0. In training,
    brightness, contrast and saturation each change by up to the fraction `jitter`.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, crop_ratio: float, levels: Levels, size: tuple[int, int] | None = None, jitter: float = 0.0
    ) -> None:
        super().__init__()
        self.crop_ratio, self.size, self.jitter, self.standardises = crop_ratio, size, jitter, levels == "imagenet"
        self.black, self.white = {"signed": (-1, 1), "inverted": (1, 0)}.get(levels, (0, 1))
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN)[:, None, None], persistent=False)
        self.register_buffer("std", torch.tensor(IMAGENET_STD)[:, None, None], persistent=False)

    def forward(self, frames: Tensor) -> Tensor:
        """Convert uint8 (batch, height, width, 3) to float (batch, 3, height, width), channels-last in memory."""
        if self.size:
            frames = resize(frames, self.size)
        if self.crop_ratio < 1:
            frames = self._crop(frames)
        images = frames.permute(0, 3, 1, 2).float()
        if self.jitter and self.training:
            images = self._recolour(images)
        images = images.mul_((self.white - self.black) / 255).add_(self.black)
        return (images - self.mean) / self.std if self.standardises else images

    def _recolour(self, images: Tensor) -> Tensor:
        draws = uniform(3, len(images), 1, 1, 1, like=images)
        brightness, contrast, saturation = 1 + self.jitter * (2 * draws - 1)
        grey = images.mean(1, keepdim=True)
        images = torch.lerp(grey.mean((2, 3), keepdim=True), torch.lerp(grey, images, saturation), contrast)
        return (images * brightness).clamp_(0, 255)

    def _crop(self, frames: Tensor) -> Tensor:
        _, full_height, full_width, _ = frames.shape
        height, width = (max(1, round(side * self.crop_ratio)) for side in (int(full_height), int(full_width)))
        if not self.training:
            top, left = (full_height - height) // 2, (full_width - width) // 2
            return frames[:, top : top + height, left : left + width]
        return random_crops(frames, height, width)


class Convolution(nn.Conv2d):
    """`nn.Conv2d` with the same keys and outputs, which never strides over a map that is one pixel wide.

    On such a map, torch 2.13 gives wrong weight gradients in bfloat16 on a CPU, and often NaN. One more column of zeros
    avoids that. It takes the place of padding, and the stride steps over it, so the output keeps its single column.
    """

    def forward(self, maps: Tensor) -> Tensor:
        if self.stride[1] > 1 and int(maps.shape[3]) == 1:
            maps = functional.pad(maps, (0, 1))
        return super().forward(maps)


def _safe_layout(x: Tensor) -> Tensor:
    """On MPS, torch 2.13's BatchNorm has wrong gradients for channels-last input (pytorch/pytorch#175189)."""
    return x.contiguous() if x.is_mps else x


class FrozenBatchNorm(nn.BatchNorm2d):
    """BatchNorm that keeps its pretrained statistics, which a robot's small and similar batches would spoil."""

    def forward(self, x: Tensor) -> Tensor:
        x = _safe_layout(x)
        return functional.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)


class _ProcessMean(torch.autograd.Function):
    """The mean over all training processes. Every loss depends on every input, so gradients are averaged too."""

    @staticmethod
    def forward(_context: object, values: Tensor) -> Tensor:
        total = values.clone()
        distributed.all_reduce(total)
        return total / distributed.get_world_size()

    @staticmethod
    def backward(_context: object, *gradients: Tensor) -> Tensor:
        return _ProcessMean.forward(None, gradients[0].contiguous())


class SharedBatchNorm(nn.BatchNorm2d):
    """BatchNorm synchronised over processes with equal batch sizes, if `shared`. torch's SyncBatchNorm needs GPUs."""

    shared = False

    def forward(self, x: Tensor) -> Tensor:
        if not (self.shared and self.training):
            return super().forward(_safe_layout(x))
        assert self.running_mean is not None and self.running_var is not None and self.momentum is not None
        values = x.float()
        mean = _ProcessMean.apply(values.mean((0, 2, 3)))
        centred = values - mean[:, None, None]
        variance = _ProcessMean.apply(centred.square().mean((0, 2, 3)))
        count = x[:, 0].numel() * distributed.get_world_size()
        self.running_mean.lerp_(mean.detach(), self.momentum)
        self.running_var.lerp_(variance.detach() * count / (count - 1), self.momentum)
        scale = self.weight * (variance + self.eps).rsqrt()
        return torch.addcmul(self.bias[:, None, None], centred, scale[:, None, None]).to(x.dtype)
