"""How checkpoints of format 2 measure a small bump to the camera. Nothing new is fitted with this.

They hold grey levels at single points, from which the edges that `following.py` needs cannot be worked out. A few
Gauss-Newton steps find the affine map and the gain that bring those levels back. `train --init` replaces them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

BLURS = (0.03, 0.01)
"""Of each stage, as shares of the frame's longer side. The first sets the largest bump, the last the precision."""
STEPS = 5
LEAST_FIT = 0.6
"""With a smaller share of the landmarks back in place, it is another scene, and nothing is corrected."""
MARGIN = 0.03
"""By this share a bump must explain the frame better than no bump does."""
FIRST_REACH, NARROWING = 1.5, 0.75
"""Whatever covers a landmark pulls less once it differs by this many tolerances, and by fewer with each step."""


@dataclass(frozen=True)
class Bump:
    maps: Tensor
    """(batch, 2, 3): from a pixel's (x, y, 1) in the demonstrations to its place in this frame."""
    gain: Tensor
    """(batch,): how much brighter this frame is."""


class Landmarks(nn.Module):
    def __init__(self, size: Sequence[int], count: int) -> None:
        super().__init__()
        self.coarse, self.fine = (_Stage(size, blur * max(size), count) for blur in BLURS)

    def forward(self, frames: Tensor) -> Bump:
        grey = frames.float() @ frames.new_full((3,), 1 / 3, dtype=torch.float32)
        same = torch.eye(2, 3, device=grey.device).expand(grey.shape[0], 1, 2, 3)
        # The fine stage also starts afresh, in case an arm misled the coarse one.
        maps, gains, fits, unmoved = self.fine(grey, torch.cat([same, self.coarse(grey, same)[0]], 1))
        to_beat = (unmoved[:, :1] + MARGIN).clamp(min=LEAST_FIT)
        best = functional.one_hot(torch.cat([to_beat, fits], 1).argmax(1), 3).float()
        gains = torch.cat([torch.where(fits[:, :1] > LEAST_FIT, gains[:, :1], 1.0), gains], 1)
        return Bump((best[..., None, None] * torch.cat([same, maps], 1)).sum(1), (best * gains).sum(1))


class _Stage(nn.Module):
    rows: Tensor
    columns: Tensor
    to_grid: Tensor
    places: Tensor
    """(count, 3): each landmark's x, y and 1."""
    levels: Tensor
    tolerances: Tensor
    """How much each one's grey changes over one blur."""
    solver: Tensor
    """(count, 7): from errors in those tolerances to changes of the map and of the gain."""

    def __init__(self, size: Sequence[int], blur_px: float, count: int) -> None:
        super().__init__()
        self.size = tuple(size)
        self.register_buffer("rows", _shrinking(size[0], blur_px), persistent=False)
        self.register_buffer("columns", _shrinking(size[1], blur_px).T.contiguous(), persistent=False)
        self.register_buffer("to_grid", 2 / (torch.tensor(self.size[::-1]) - 1), persistent=False)
        shapes = {"places": (count, 3), "levels": (count,), "tolerances": (count,), "solver": (count, 7)}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.ones(shape))

    def forward(self, grey: Tensor, maps: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """From guesses (batch, guesses, 2, 3): better maps, their gains, their fits up to 1, and the guesses' fits."""
        blurred, fits = self.rows @ grey @ self.columns, []
        for step in range(STEPS):
            levels = self._at(blurred, self.places @ maps.transpose(2, 3))
            if step == 0:
                gain = (levels.mean(2) / self.levels.mean()).clamp(min=0.1)
            errors = (levels / gain[..., None] - self.levels) / self.tolerances
            weights = _nearness(errors / (FIRST_REACH * NARROWING**step))
            if step in (0, STEPS - 1):
                fits.append(_nearness(errors / (FIRST_REACH * NARROWING ** (STEPS - 1))).mean(2))
            change = (errors * weights) @ self.solver / weights.mean(2, keepdim=True).clamp(min=0.5)
            maps, gain = maps - change[..., :6].unflatten(2, (2, 3)), gain * (1 + change[..., 6])
        return maps, gain, fits[1], fits[0]

    def _at(self, blurred: Tensor, pixels: Tensor) -> Tensor:
        grid = (pixels * self.to_grid - 1).clamp(-1, 1)  # This is border padding, which MPS lacks in torch 2.6.
        return functional.grid_sample(blurred[:, None], grid, align_corners=True)[:, 0]


def _nearness(errors: Tensor) -> Tensor:
    return 1 / (1 + errors.square())


def _shrinking(side: int, blur_px: float) -> Tensor:
    """(fewer, side): Gaussian means about points a blur apart, from the first pixel to the last."""
    centres = torch.linspace(0, side - 1, max(2, min(side, round(side / blur_px))))
    return (-0.5 * ((centres[:, None] - torch.arange(side)) / blur_px).square()).clamp(min=-40).softmax(1)
