"""Noise prediction and v-prediction on diffusers' DDPM schedule, sampled with DDPM or DDIM."""

from math import sqrt

from diffusers import DDPMScheduler
from torch import Tensor

from diffusion_policy.diffusion.interface import Denoiser


class GaussianDiffusion:
    """`clip` keeps each estimate of the clean sample in [-1, 1], which suits min-max scaled actions only."""

    def __init__(self, steps: int, *, predicts_noise: bool, clip: bool) -> None:
        self.steps, self.predicts_noise, self.clip = steps, predicts_noise, clip
        self.scheduler = DDPMScheduler(num_train_timesteps=steps, beta_schedule="squaredcos_cap_v2")
        self.alpha_bar: list[float] = self.scheduler.alphas_cumprod.tolist()

    def corrupt(self, clean: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        time = (level * self.steps).long().clamp(max=self.steps - 1)
        target = noise if self.predicts_noise else self.scheduler.get_velocity(clean, noise, time)
        return self.scheduler.add_noise(clean, noise, time), time, target


class GaussianSampler:
    """DDPM if `stochastic`, else DDIM.

    The updates equal those of diffusers' schedulers. They are spelt out because `DDPMScheduler.step` draws its own
    noise from torch, and ours has to come from the caller for a row to be independent of its batch and its device.
    """

    def __init__(self, diffusion: GaussianDiffusion, steps: int, *, stochastic: bool) -> None:
        self.diffusion, self.stochastic = diffusion, stochastic
        self.draws = steps if stochastic else 1
        spaced = [index * diffusion.steps // steps for index in range(steps)]
        # At the last training step a noise prediction says next to nothing about the sample, so a short run starts
        # below it (diffusers' "leading" spacing). A velocity is at its most useful there ("trailing").
        self.times = spaced[::-1] if diffusion.predicts_noise else [diffusion.steps - 1 - time for time in spaced]

    def __call__(self, denoiser: Denoiser, condition: Tensor, noise: Tensor) -> Tensor:
        x = noise[:, 0]
        levels = [self.diffusion.alpha_bar[time] for time in self.times] + [1.0]
        for index, time in enumerate(self.times):
            now, after = levels[index], levels[index + 1]
            signal, spread = sqrt(now), sqrt(1 - now)
            output = denoiser(x, x.new_full((1,), time), condition)
            if self.diffusion.predicts_noise:
                clean, epsilon = (x - spread * output) / signal, output
            else:
                clean, epsilon = signal * x - spread * output, spread * x + signal * output
            if self.diffusion.clip:
                clean = clean.clamp(-1, 1)
            if self.stochastic and after < 1:
                variance = (1 - after) / (1 - now) * (1 - now / after)
                kept = sqrt(max(1 - after - variance, 0)) * (x - signal * clean) / spread
                x = sqrt(after) * clean + kept + sqrt(variance) * noise[:, index + 1]
            else:
                x = sqrt(after) * clean + sqrt(1 - after) * epsilon
        return x
