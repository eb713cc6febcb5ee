"""Noise prediction and v-prediction on diffusers' DDPM schedule, sampled with DDPM or DDIM."""

from dataclasses import dataclass
from functools import cache
from math import sqrt
from typing import Annotated, ClassVar, Literal

import torch
from diffusers import DDPMScheduler
from msgspec import Meta
from torch import Tensor

from diffusion_policy.configs import SamplerName
from diffusion_policy.errors import require_range
from diffusion_policy.models.objectives import Denoiser, Objective, Sampler, SamplingSteps

COSINE = "squaredcos_cap_v2"


@cache
def schedule(levels: int, curve: str = COSINE, first_beta: float = 1e-4, last_beta: float = 0.02) -> DDPMScheduler:
    with torch.device("cpu"):  # It is shared, whatever the first caller's default device.
        return DDPMScheduler(levels, first_beta, last_beta, curve)


@dataclass(frozen=True, kw_only=True)
class NoisePrediction(Objective):
    samplers: ClassVar[tuple[SamplerName, ...]] = ("ddpm", "ddim")
    predicts_noise: ClassVar[bool] = True
    kind: str = "noise"
    noise_levels: Annotated[int, Meta(ge=2, le=1000)] = 100
    clip: bool = True
    """Keep each estimate of the clean sample in [-1, 1], which suits actions that are scaled by their range."""
    sampler: SamplerName | None = None
    sampling_steps: SamplingSteps | None = None

    def __post_init__(self) -> None:
        require_range("sampling_steps", self.sampling_steps or 1, 1, self.noise_levels)

    def corrupt(self, clean: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        time, scheduler = (level * self.noise_levels).long().clamp(max=self.noise_levels - 1), self.scheduler()
        target = noise if self.predicts_noise else scheduler.get_velocity(clean, noise, time)
        return scheduler.add_noise(clean, noise, time), time, target

    def shares(self, time: Tensor) -> tuple[Tensor, Tensor]:
        level = self.scheduler().alphas_cumprod.to(time.device)[time.long()]
        signal, spread = level.sqrt(), (1 - level).sqrt()
        return (1 / signal, -spread / signal) if self.predicts_noise else (signal, -spread)

    def scheduler(self) -> DDPMScheduler:
        return schedule(self.noise_levels)

    def times(self, steps: int) -> list[int]:
        """The levels that a sampler visits, noisiest first."""
        count = self.noise_levels
        spaced = [index * count // steps for index in range(steps)]
        # At the last training step a noise prediction says next to nothing about the sample, so a short run starts
        # below it (diffusers' "leading" spacing). A velocity is at its most useful there ("trailing").
        return spaced[::-1] if self.predicts_noise else [count - 1 - time for time in spaced]

    def estimates(self, x: Tensor, output: Tensor, signal: float, spread: float) -> tuple[Tensor, Tensor]:
        """The clean sample and the noise, by the denoiser's `output` for `x = signal * clean + spread * noise`."""
        if self.predicts_noise:
            return (x - spread * output) / signal, output
        return signal * x - spread * output, spread * x + signal * output

    def default_steps(self, sampler: SamplerName) -> int:
        return self.noise_levels if sampler == "ddpm" else min(10, self.noise_levels)

    def make_sampler(self) -> Sampler:
        return GaussianSampler(self, self.sampling_steps or 1, stochastic=self.sampler == "ddpm")


@dataclass(frozen=True, kw_only=True)
class VelocityPrediction(NoisePrediction):
    samplers = ("ddim", "ddpm")
    predicts_noise = False
    kind: str = "velocity"


class GaussianSampler:
    """DDPM if `stochastic`, else DDIM.

    The updates equal those of diffusers' schedulers. They are spelt out because `DDPMScheduler.step` draws its own
    noise from torch, and ours has to come from the caller for a row to be independent of its batch and its device.
    """

    def __init__(self, diffusion: NoisePrediction, steps: int, *, stochastic: bool) -> None:
        self.diffusion, self.stochastic = diffusion, stochastic
        self.draws = steps if stochastic else 1
        self.times = diffusion.times(steps)
        self.levels = [*diffusion.scheduler().alphas_cumprod[self.times].tolist(), 1.0]

    def __call__(self, denoiser: Denoiser, condition: Tensor, noise: Tensor) -> Tensor:
        x = noise[:, 0]
        for index, time in enumerate(self.times):
            now, after = self.levels[index : index + 2]
            signal, spread = sqrt(now), sqrt(1 - now)
            output = denoiser(x, x.new_full((1,), time), condition)
            clean, epsilon = self.diffusion.estimates(x, output, signal, spread)
            if self.diffusion.clip:
                clean = clean.clamp(-1, 1)
            if self.stochastic and after < 1:
                variance = (1 - after) / (1 - now) * (1 - now / after)
                kept = sqrt(max(1 - after - variance, 0)) * (x - signal * clean) / spread
                x = sqrt(after) * clean + kept + sqrt(variance) * noise[:, index + 1]
            else:
                x = sqrt(after) * clean + sqrt(1 - after) * epsilon
        return x


# MERGED Diffusion with the options and the spacing of diffusers' schedulers, as LeRobot's policies were trained.


Beta = Annotated[float, Meta(gt=0, lt=1)]


@dataclass(frozen=True, kw_only=True)
class DiffusersPrediction(NoisePrediction):
    kind: str = "diffusers"
    prediction_type: Literal["epsilon", "sample"] = "epsilon"
    beta_schedule: Literal["squaredcos_cap_v2", "linear", "scaled_linear", "sigmoid"] = "squaredcos_cap_v2"
    beta_start: Beta = 1e-4
    beta_end: Beta = 0.02

    def corrupt(self, clean: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        sample, time, target = super().corrupt(clean, noise, level)
        return sample, time, clean if self.prediction_type == "sample" else target

    def shares(self, time: Tensor) -> tuple[Tensor, Tensor]:
        if self.prediction_type == "sample":
            return torch.zeros_like(time, dtype=torch.float32), torch.ones_like(time, dtype=torch.float32)
        return super().shares(time)

    def scheduler(self) -> DDPMScheduler:
        return schedule(self.noise_levels, self.beta_schedule, self.beta_start, self.beta_end)

    def times(self, steps: int) -> list[int]:
        """The stride is rounded down, so 16 steps of 100 start at level 90."""
        return [index * (self.noise_levels // steps) for index in reversed(range(steps))]

    def estimates(self, x: Tensor, output: Tensor, signal: float, spread: float) -> tuple[Tensor, Tensor]:
        if self.prediction_type == "sample":
            return output, (x - signal * output) / spread
        return super().estimates(x, output, signal, spread)
