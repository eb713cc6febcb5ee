"""Where a layer's random numbers come from in training. Threads that shared torch's would draw them in any order."""

from contextvars import ContextVar

import torch
from torch import Tensor

generator: ContextVar[torch.Generator | None] = ContextVar("generator", default=None)
"""This thread's. None is torch's own."""


def uniform(*shape: int, like: Tensor) -> Tensor:
    """From 0 to 1, on the device of `like`."""
    return torch.rand(shape, generator=generator.get(), device=like.device)


def normal(*shape: int, like: Tensor) -> Tensor:
    return torch.randn(shape, generator=generator.get(), device=like.device)
