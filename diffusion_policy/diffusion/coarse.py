"""Flow matching that predicts the clean actions, and only ever from a very noisy sample.

The noisy half of a flow decides which of several valid chunks comes out. In the other half a network can read the
answer from its sample, which teaches the encoders nothing, and it learns to reproduce the demonstrator's tremor.

With clean actions x, noise e and a time t up to `last_time`, the denoiser f sees t ((1 - t) e + t x), and is trained on
|f - x|. Sampling starts from x = 0, and repeats x <- f(t (1 - t) e + t^2 x) with one e while t rises. The settling
steps then repeat it with e = 0, which keeps the chosen way and moves the chunk to the middle of it.
"""

from dataclasses import dataclass
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor

from diffusion_policy.configs import SamplerName, Share
from diffusion_policy.diffusion.base import Denoiser, Objective, Sampler, SamplingSteps
from diffusion_policy.diffusion.flow import TIME_SCALE

PURE_NOISE_SHARE = 0.25


@dataclass(frozen=True, kw_only=True)
class CoarseFlow(Objective):
    """The denoiser sees the sample times its time, so that pure noise is no input at all."""

    samplers = ("euler",)
    predicts_actions = True
    kind: str = "coarse"
    sampler: SamplerName | None = None
    sampling_steps: SamplingSteps | None = None
    last_time: Annotated[float, Meta(gt=0, le=1)] = 0.6
    """The least noisy time of training and sampling. Noise is at 0, and the actions are at 1."""
    settling: Share = 0.0
    """This share of the sampling steps comes last, and mixes in no noise."""

    def corrupt(self, clean: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        time = (level - PURE_NOISE_SHARE).clamp(min=0) * (self.last_time / (1 - PURE_NOISE_SHARE))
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
        steps = self.sampling_steps or 1
        settling = min(round(self.settling * steps), steps - 1)
        return CoarseSampler(steps - settling, settling, self.last_time)


class CoarseSampler:
    """Each step mixes the same noise with the latest prediction, and the last prediction is the sample.

    An Euler step would carry on from a mixture of all predictions so far, which lingers between two valid chunks.
    """

    draws = 1

    def __init__(self, steps: int, settling_steps: int, last_time: float) -> None:
        times = [last_time * step / max(steps - 1, 1) for step in range(steps)]
        self.schedule = [(time, time * (1 - time)) for time in times] + [(last_time, 0.0)] * settling_steps
        """Each step's time, and the weight of the noise in it."""

    def __call__(self, denoiser: Denoiser, condition: Tensor, noise: Tensor) -> Tensor:
        noise = noise[:, 0]
        clean = torch.zeros_like(noise)
        for time, weight in self.schedule:
            mixture = noise * weight + clean * time**2
            clean = denoiser(mixture, noise.new_full((1,), TIME_SCALE * time), condition)
        return clean
