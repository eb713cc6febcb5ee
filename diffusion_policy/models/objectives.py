"""What training and inference ask of an objective."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Protocol, Self

import torch
from msgspec import Meta
from torch import Tensor

from diffusion_policy.configs import PartConfig, SamplerName, Share, with_changes
from diffusion_policy.errors import SettingsError

Denoiser = Callable[[Tensor, Tensor, Tensor], Tensor]
"""A network (sample (batch, steps, size), time (batch,) or (1,), condition (batch, ...)) -> like the sample."""
SamplingSteps = Annotated[int, Meta(ge=1, le=1000)]


class Sampler(Protocol):
    draws: int
    """How many arrays of noise one sample takes."""

    def __call__(self, denoiser: Denoiser, condition: Tensor, noise: Tensor) -> Tensor:
        """Turn `noise` (batch, draws, steps, size) into a sample (batch, steps, size)."""
        ...


class Objective(PartConfig):
    """It has no weights, so the config is the part. Its `sampler` and `sampling_steps` are None until `sampled`."""

    table = "objectives"
    samplers: ClassVar[tuple[SamplerName, ...]]
    """The first is the default."""
    predicts_actions: ClassVar[bool] = False
    """Whether the denoiser's output is the clean actions, with no noise in it."""
    sampler: Any
    sampling_steps: Any

    def corrupt(self, clean: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """A training example (sample, time, target) for each row. `level` (batch,) is uniform in [0, 1)."""
        raise NotImplementedError

    def shares(self, time: Tensor) -> tuple[Tensor, Tensor]:
        """The clean actions are the first times the sample, plus the second times the denoiser's output."""
        raise NotImplementedError

    def errors(self, output: Tensor, target: Tensor) -> Tensor:
        """The loss is the mean of these."""
        return (output - target).square()

    def default_steps(self, sampler: SamplerName) -> int:
        raise NotImplementedError

    def make_sampler(self) -> Sampler:
        raise NotImplementedError

    def sampled(self, sampler: SamplerName | None = None, steps: int | None = None) -> Self:
        """With this sampler and step count, or else its own, or else the defaults."""
        own = self.sampler or self.samplers[0]
        if (sampler := sampler or own) not in self.samplers:
            raise SettingsError(
                f"The {sampler} sampler does not suit the {self.kind} objective. Use {' or '.join(self.samplers)}."
            )
        if steps is None:
            steps = (sampler == own and self.sampling_steps) or self.default_steps(sampler)
        return with_changes(self, {"sampler": sampler, "sampling_steps": steps})


class RecordingDenoiser:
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


# MERGED Flow matching: straight paths from noise at t = 0 to actions at t = 1.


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


# MERGED Flow matching that predicts the clean actions, and only ever from a very noisy sample.
# MERGED The noisy half of a flow decides which of several valid chunks comes out. In the other half a network can read the
# MERGED answer from its sample, which teaches the encoders nothing, and it learns to reproduce the demonstrator's tremor.
# MERGED With clean actions x, noise e and a time t up to `last_time`, the denoiser f sees t ((1 - t) e + t x), and is trained on
# MERGED |f - x|. Sampling starts from x = 0, and repeats x <- f(t (1 - t) e + t^2 x) with one e while t rises. The settling
# MERGED steps then repeat it with e = 0, which keeps the chosen way and moves the chunk to the middle of it.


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
