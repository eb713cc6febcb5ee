"""Where a layer's random numbers come from in training. Threads that shared torch's would draw them in any order."""

from contextvars import ContextVar

import torch
from torch import Tensor

generator: ContextVar[torch.Generator | None] = ContextVar("generator", default=None)
"""This thread's. None is torch's own."""


def uniform(*shape: int, like: Tensor) -> Tensor:
    """From 0 to 1, on the device of `like`."""
    return torch.rand(shape, generator=generator.get(), device=like.device)


def dropout(values: Tensor, share: float) -> Tensor:
    """Set a random `share` of `values` to zero, and scale the rest so that the mean stays."""
    return values * ((uniform(*values.shape, like=values) >= share).to(values.dtype) / (1 - share)) if share else values


def normal(*shape: int, like: Tensor) -> Tensor:
    return torch.randn(shape, generator=generator.get(), device=like.device)
