"""Points and frames in the plane."""

import torch
from torch import Tensor


def place_points(points: Tensor, pose: Tensor) -> Tensor:
    """Where a body's `points` (count, 2) lie when it is at `pose` (batch, 3) of x, y, angle: (batch, count, 2)."""
    cos, sin = pose[:, 2:].cos(), pose[:, 2:].sin()
    x, y = points.unbind(-1)
    return torch.stack([cos * x - sin * y, sin * x + cos * y], -1) + pose[:, None, :2]
