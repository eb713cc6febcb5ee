"""What training and inference ask of an objective."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

Denoiser = Callable[[Tensor, Tensor, Tensor], Tensor]
"""A network (sample (batch, steps, size), time (batch,) or (1,), condition (batch, ...)) -> like the sample."""


class Objective(Protocol):
    def corrupt(self, clean: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A training example (sample, time, target) for each row. `level` (batch,) is uniform in [0, 1)."""
        ...


class Sampler(Protocol):
    draws: int
    """How many arrays of noise one sample takes."""

    def __call__(self, denoiser: Denoiser, condition: Tensor, noise: Tensor) -> Tensor:
        """Turn `noise` (batch, draws, steps, size) into a sample (batch, steps, size)."""
        ...


class Recording:
    """A sampler that returns every stage of another's sample, (stages, batch, steps, size)."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self.draws = sampler, sampler.draws

    def __call__(self, denoiser: Denoiser, condition: Tensor, noise: Tensor) -> Tensor:
        stages = []

        def watched(sample: Tensor, time: Tensor, condition: Tensor) -> Tensor:
            stages.append(sample)
            return denoiser(sample, time, condition)

        final = self.sampler(watched, condition, noise)
        return torch.stack([*stages, final])
