"""Flow matching that predicts the clean actions, and only ever from a very noisy sample.

The noisy half of a flow decides which of several valid chunks comes out. In the other half a network can read the
answer from its sample, which teaches the encoders nothing, and it learns to reproduce the demonstrator's tremor.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from diffusion_policy.configs import SamplerName
from diffusion_policy.diffusion.base import Denoiser, Objective, Sampler, SamplingSteps
from diffusion_policy.diffusion.flow import TIME_SCALE

LAST_TIME = 0.6
"""Noise is at 0, and the actions are at 1."""
PURE_NOISE_SHARE = 0.25


@dataclass(frozen=True, kw_only=True)
class CoarseFlow(Objective):
    """The denoiser sees the sample times its time, so that pure noise is no input at all."""

    samplers = ("euler",)
    predicts_actions = True
    kind: str = "coarse"
    sampler: SamplerName | None = None
    sampling_steps: SamplingSteps | None = None

    def corrupt(self, clean: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        time = (level - PURE_NOISE_SHARE).clamp(min=0) * (LAST_TIME / (1 - PURE_NOISE_SHARE))
        share = time[:, None, None]
        return share * torch.lerp(noise, clean, share), time * TIME_SCALE, clean

    def shares(self, time: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(time), torch.ones_like(time)

    def errors(self, output: Tensor, target: Tensor) -> Tensor:
        """Absolute, so that a grip which is mostly closed comes out closed, not ajar."""
        return (output - target).abs()

    def default_steps(self, sampler: SamplerName) -> int:
        return 6

    def make_sampler(self) -> Sampler:
        return CoarseSampler(self.sampling_steps or 1)


class CoarseSampler:
    """Each step mixes the same noise with the latest prediction, and the last prediction is the sample.

    An Euler step would carry on from a mixture of all predictions so far, which lingers between two valid chunks.
    """

    draws = 1

    def __init__(self, steps: int) -> None:
        self.times = [LAST_TIME * step / max(steps - 1, 1) for step in range(steps)]

    def __call__(self, denoiser: Denoiser, condition: Tensor, noise: Tensor) -> Tensor:
        noise = noise[:, 0]
        clean = torch.zeros_like(noise)
        for time in self.times:
            mixture = noise * (time * (1 - time)) + clean * time**2
            clean = denoiser(mixture, noise.new_full((1,), TIME_SCALE * time), condition)
        return clean
