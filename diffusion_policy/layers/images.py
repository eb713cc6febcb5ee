"""From frames as bytes to an encoder's input. Training and inference both come through here."""

from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from diffusion_policy.layers.randomness import generator, uniform
from diffusion_policy.runtime.frame_sizes import shrunk_size as shrunk_size

Levels = Literal["unit", "signed", "inverted", "imagenet"]
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def resize(frames: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize uint8 frames (batch, height, width, 3) to `size`, without aliasing.

    The CPU does it for every device, so a policy sees the same bytes wherever it runs. Training resizes its frames once
    beforehand, so no update waits for the copy.
    """
    if frames.shape[1:3] == size:
        return frames
    planes = functional.interpolate(frames.cpu().permute(0, 3, 1, 2), size, mode="bilinear", antialias=True)
    return planes.permute(0, 2, 3, 1).to(frames.device)


def resize_array(frames: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return resize(torch.from_numpy(np.require(frames, requirements="W")), size).numpy()


def resize_depth(frames: Tensor, size: tuple[int, int]) -> Tensor:
    """(batch, height, width), by the nearest pixel: a mean would put surfaces in the air beside edges and holes."""
    for axis, side in enumerate(size, 1):
        if (before := int(frames.shape[axis])) != side:
            frames = frames.index_select(
                axis, (2 * torch.arange(side, device=frames.device) + 1) * before // (2 * side)
            )
    return frames


def random_crops(frames: Tensor, height: int, width: int) -> Tensor:
    """One from each of (batch, height, width, 3)."""
    crops = frames.unfold(1, height, 1).unfold(2, width, 1)  # (batch, tops, lefts, 3, height, width), a view
    draw = partial(torch.randint, size=(len(frames),), generator=generator.get(), device=frames.device)
    tops, lefts = draw(crops.shape[1]), draw(crops.shape[2])
    return crops.permute(0, 1, 2, 4, 5, 3)[torch.arange(len(frames), device=frames.device), tops, lefts]


class ImageInput(nn.Module):
    """Resizes to `size`, crops by `crop_ratio` (at random in training, centrally otherwise), and scales.

    `levels` says where black and white go: "unit" is 0 and 1, "signed" is -1 and 1, "inverted" is 1 and 0. In training,
    brightness, contrast and saturation each change by up to the share `jitter`.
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
        """uint8 (batch, height, width, 3) to float (batch, 3, height, width), still channels-last in memory."""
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
