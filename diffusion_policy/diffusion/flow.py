"""Flow matching: straight paths from noise at t = 0 to actions at t = 1."""

from dataclasses import dataclass

import torch
from torch import Tensor

from diffusion_policy.configs import SamplerName
from diffusion_policy.diffusion.base import Denoiser, Objective, Sampler, SamplingSteps

TIME_SCALE = 100.0
"""Denoisers embed times in the range of DDPM's steps."""


@dataclass(frozen=True, kw_only=True)
class Flow(Objective):
    samplers = ("euler",)
    kind: str = "flow"
    sampler: SamplerName | None = None
    sampling_steps: SamplingSteps | None = None

    def corrupt(self, clean: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return torch.lerp(noise, clean, level[:, None, None]), level * TIME_SCALE, clean - noise

    def shares(self, time: Tensor) -> tuple[Tensor, Tensor]:
        return torch.ones_like(time), 1 - time / TIME_SCALE

    def default_steps(self, sampler: SamplerName) -> int:
        return 4

    def make_sampler(self) -> Sampler:
        return EulerSampler(self.sampling_steps or 1)


class EulerSampler:
    draws = 1

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def __call__(self, denoiser: Denoiser, condition: Tensor, noise: Tensor) -> Tensor:
        x = noise[:, 0]
        for step in range(self.steps):
            time = x.new_full((1,), TIME_SCALE * step / self.steps)
            x = x.add(denoiser(x, time, condition), alpha=1 / self.steps)
        return x
