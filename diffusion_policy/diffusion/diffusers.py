"""Diffusion with the options and the spacing of diffusers' schedulers, as LeRobot's policies were trained."""

from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from diffusers import DDPMScheduler
from msgspec import Meta
from torch import Tensor

from diffusion_policy.diffusion.gaussian import NoisePrediction, schedule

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
