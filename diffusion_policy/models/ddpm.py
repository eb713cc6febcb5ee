"""Denoising diffusion (Ho et al., 2020) on diffusers' noise schedules, sampled with DDPM or DDIM.

With clean actions x_0 and standard normal eps, both (batch, steps, size), and abar_t = prod_{s <= t} (1 - beta_s):

    x_t = signal x_0 + sigma eps,    signal = sqrt(abar_t),  sigma = sqrt(1 - abar_t)

The denoiser sees x_t and the level t. Its error is squared, against eps, x_0 or v = signal eps - sigma x_0.
"""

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
Beta = Annotated[float, Meta(gt=0, lt=1)]


@cache
def schedule(levels: int, curve: str = COSINE, first_beta: float = 1e-4, last_beta: float = 0.02) -> DDPMScheduler:
    with torch.device("cpu"):  # Every caller shares the scheduler, whatever the first one's default device.
        return DDPMScheduler(levels, first_beta, last_beta, curve)


@dataclass(frozen=True, kw_only=True)
class NoisePrediction(Objective):
    """The denoiser predicts the noise eps, as in Chi et al. (2023)."""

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
        abar = self.scheduler().alphas_cumprod.to(time.device)[time.long()]
        signal, sigma = abar.sqrt(), (1 - abar).sqrt()
        return (1 / signal, -sigma / signal) if self.predicts_noise else (signal, -sigma)

    def scheduler(self) -> DDPMScheduler:
        return schedule(self.noise_levels)

    def times(self, steps: int) -> list[int]:
        """The noise levels t that a sampler of `steps` steps visits, noisiest first."""
        count = self.noise_levels
        spaced = [index * count // steps for index in range(steps)]
        # At the last training step a noise prediction says next to nothing about the sample, so a short run starts
        # below it (diffusers' "leading" spacing). A velocity is at its most useful there ("trailing").
        return spaced[::-1] if self.predicts_noise else [count - 1 - time for time in spaced]

    def estimates(self, x: Tensor, output: Tensor, signal: float, sigma: float) -> tuple[Tensor, Tensor]:
        """The estimates of x_0 and of eps that the denoiser's `output` implies for the sample `x`."""
        if self.predicts_noise:
            return (x - sigma * output) / signal, output
        return signal * x - sigma * output, sigma * x + signal * output

    def default_steps(self, sampler: SamplerName) -> int:
        return self.noise_levels if sampler == "ddpm" else min(10, self.noise_levels)

    def make_sampler(self) -> Sampler:
        return GaussianSampler(self, self.sampling_steps or 1, stochastic=self.sampler == "ddpm")


@dataclass(frozen=True, kw_only=True)
class VelocityPrediction(NoisePrediction):
    """The denoiser predicts the velocity v (Salimans and Ho, 2022)."""

    samplers = ("ddim", "ddpm")
    predicts_noise = False
    kind: str = "velocity"


@dataclass(frozen=True, kw_only=True)
class DiffusersPrediction(NoisePrediction):
    """Diffusion with the options and the step spacing of diffusers' schedulers, as LeRobot trains its policies."""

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
        """The noise levels t, noisiest first. The stride is rounded down, so 16 steps of 100 start at level 90."""
        return [index * (self.noise_levels // steps) for index in reversed(range(steps))]

    def estimates(self, x: Tensor, output: Tensor, signal: float, sigma: float) -> tuple[Tensor, Tensor]:
        if self.prediction_type == "sample":
            return output, (x - signal * output) / sigma
        return super().estimates(x, output, signal, sigma)


class GaussianSampler:
    """DDPM if `stochastic`, else DDIM (Song et al., 2021). A step from the level t to a less noisy s is

        x_s = sqrt(abar_s) x_0 + sqrt(1 - abar_s - var) eps + sqrt(var) z

    with the denoiser's estimates x_0 and eps. DDIM has var = 0. DDPM takes eps from the clipped x_0, a fresh normal z,
    and var = (1 - abar_s) / (1 - abar_t) (1 - abar_t / abar_s). These equal diffusers' updates, but
    `DDPMScheduler.step` draws z from torch. Ours comes from the caller, so a row is independent of its batch and its
    device.
    """

    def __init__(self, diffusion: NoisePrediction, steps: int, *, stochastic: bool) -> None:
        self.diffusion, self.stochastic = diffusion, stochastic
        self.draws = steps if stochastic else 1
        self.times = diffusion.times(steps)
        self.abars = [*diffusion.scheduler().alphas_cumprod[self.times].tolist(), 1.0]

    def __call__(self, denoiser: Denoiser, condition: Tensor, noise: Tensor) -> Tensor:
        x = noise[:, 0]
        for index, time in enumerate(self.times):
            abar, abar_next = self.abars[index : index + 2]
            signal, sigma = sqrt(abar), sqrt(1 - abar)
            output = denoiser(x, x.new_full((1,), time), condition)
            clean, epsilon = self.diffusion.estimates(x, output, signal, sigma)
            if self.diffusion.clip:
                clean = clean.clamp(-1, 1)
            if self.stochastic and abar_next < 1:
                variance = (1 - abar_next) / (1 - abar) * (1 - abar / abar_next)
                direction = sqrt(max(1 - abar_next - variance, 0)) * (x - signal * clean) / sigma
                x = sqrt(abar_next) * clean + direction + sqrt(variance) * noise[:, index + 1]
            else:
                x = sqrt(abar_next) * clean + sqrt(1 - abar_next) * epsilon
        return x
