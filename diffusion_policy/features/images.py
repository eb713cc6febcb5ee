"""From frames as bytes to an encoder's input. Training and inference both come through here."""

from typing import Literal

import torch
from torch import Tensor, nn


class ImageInput(nn.Module):
    """Crops by `crop_ratio`, at random in training and centrally otherwise, then scales.

    `levels` says where black and white go: "unit" is 0 and 1, "signed" is -1 and 1, "inverted" is 1 and 0.
    """

    def __init__(self, crop_ratio: float, levels: Literal["unit", "signed", "inverted"]) -> None:
        super().__init__()
        self.crop_ratio = crop_ratio
        self.black, self.white = {"unit": (0, 1), "signed": (-1, 1), "inverted": (1, 0)}[levels]

    def forward(self, frames: Tensor) -> Tensor:
        """uint8 (batch, height, width, 3) to float (batch, 3, height, width), still channels-last in memory."""
        if self.crop_ratio < 1:
            frames = self._crop(frames)
        return frames.permute(0, 3, 1, 2).float().mul_((self.white - self.black) / 255).add_(self.black)

    def _crop(self, frames: Tensor) -> Tensor:
        batch, full_height, full_width, _ = frames.shape
        height, width = (max(1, round(side * self.crop_ratio)) for side in (full_height, full_width))
        if not self.training:
            top, left = (full_height - height) // 2, (full_width - width) // 2
            return frames[:, top : top + height, left : left + width]
        crops = frames.unfold(1, height, 1).unfold(2, width, 1)  # (batch, tops, lefts, 3, height, width), a view
        tops, lefts = (torch.randint(crops.shape[axis], (batch,), device=frames.device) for axis in (1, 2))
        return crops.permute(0, 1, 2, 4, 5, 3)[torch.arange(batch, device=frames.device), tops, lefts]
