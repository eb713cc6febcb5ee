"""The interface of a training objective and its sampler, and the two flow-matching objectives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Protocol, Self

import torch
from msgspec import Meta
from torch import Tensor

from diffusion_policy.configs import Fraction, PartConfig, SamplerName, with_changes
from diffusion_policy.errors import SettingsError

Denoiser = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Maps (sample (batch, steps, size), time (batch,) or (1,), condition (batch, ...)) to the sample's shape."""
SamplingSteps = Annotated[int, Meta(ge=1, le=1000)]
TIME_SCALE = 100.0
"""A flow's time, from 0 to 1, is multiplied by this, because denoisers embed times in the range of DDPM's levels."""
PURE_NOISE_FRACTION = 0.25
"""The fraction of the coarse flow's training examples that have t = 0."""


class Sampler(Protocol):
    draws: int
    """The number of noise arrays that sampling one chunk uses."""

    def __call__(self, denoiser: Denoiser, condition: Tensor, noise: Tensor) -> Tensor:
        """Turn `noise` (batch, draws, steps, size) into a sample (batch, steps, size)."""
        ...


class Objective(PartConfig):
    """A training objective and its samplers. It has no weights, so this config also implements it."""

    table = "objectives"
    samplers: ClassVar[tuple[SamplerName, ...]]
    """The samplers that suit the objective. The first is the default."""
    predicts_actions: ClassVar[bool] = False
    """Whether the denoiser's output is the clean actions, with no noise in it."""
    sampler: Any
    sampling_steps: Any

    def corrupt(self, clean: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The noisy sample, its time and the denoiser's target, for `clean` and `noise` (batch, steps, size).

        `level` (batch,) is uniform in [0, 1), and chooses each row's time.
        """
        raise NotImplementedError

    def shares(self, time: Tensor) -> tuple[Tensor, Tensor]:
        """The coefficients a and b, each shaped like `time`, in: clean actions = a * sample + b * denoiser output."""
        raise NotImplementedError

    def errors(self, output: Tensor, target: Tensor) -> Tensor:
        """The error of each element. The loss is their mean."""
        return (output - target).square()

    def default_steps(self, sampler: SamplerName) -> int:
        raise NotImplementedError

    def make_sampler(self) -> Sampler:
        raise NotImplementedError

    def sampled(self, sampler: SamplerName | None = None, steps: int | None = None) -> Self:
        """A copy with `sampler` and `sampling_steps` set: as given, or else as they were, or else to the defaults."""
        own = self.sampler or self.samplers[0]
        if (sampler := sampler or own) not in self.samplers:
            raise SettingsError(
                f"The {sampler} sampler does not suit the {self.kind} objective. Use {' or '.join(self.samplers)}."
            )
        if steps is None:
            steps = (sampler == own and self.sampling_steps) or self.default_steps(sampler)
        return with_changes(self, {"sampler": sampler, "sampling_steps": steps})


class RecordingSampler:
    """Wraps a sampler, and returns its sample at every step, (steps + 1, batch, pred_horizon, size)."""

    def __init__(self, sampler: Sampler) -> None:
        self.sampler, self.draws = sampler, sampler.draws

    def __call__(self, denoiser: Denoiser, condition: Tensor, noise: Tensor) -> Tensor:
        stages = []

        def recording(sample: Tensor, time: Tensor, condition: Tensor) -> Tensor:
            stages.append(sample)
            return denoiser(sample, time, condition)

        final = self.sampler(recording, condition, noise)
        return torch.stack([*stages, final])


@dataclass(frozen=True, kw_only=True)
class Flow(Objective):
    """Flow matching (Lipman et al., 2023): straight paths from noise x_0 at t = 0 to actions x_1 at t = 1.

    x_t = (1 - t) x_0 + t x_1,    t ~ U(0, 1)       all (batch, steps, size), with x_0 standard normal
    loss = (v(x_t, t) - (x_1 - x_0))^2              where v is the denoiser
    """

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
    """Integrates a flow from t = 0 to 1 in N = `steps` steps of x <- x + v(x, t) / N."""

    draws = 1

    def __init__(self, steps: int) -> None:
        self.steps = steps

    def __call__(self, denoiser: Denoiser, condition: Tensor, noise: Tensor) -> Tensor:
        x = noise[:, 0]
        for step in range(self.steps):
            time = x.new_full((1,), TIME_SCALE * step / self.steps)
            x = x.add(denoiser(x, time, condition), alpha=1 / self.steps)
        return x


@dataclass(frozen=True, kw_only=True)
class CoarseFlow(Objective):
    """Flow matching that predicts the clean actions x_1, and only ever from a very noisy sample.

    The noisy half of a flow decides which of several valid chunks comes out. In the other half a network can read the
    answer from its sample, which teaches the encoders nothing, and it learns to reproduce the demonstrator's tremor.

        x_t = (1 - t) x_0 + t x_1,    t ~ U(0, last_time) or 0       all (batch, steps, size), with normal x_0
        loss = |f(t x_t, t) - x_1|                                   where f is the denoiser

    The sample is multiplied by t, so at t = 0, where it is pure noise, the denoiser's input is zero.
    """

    samplers = ("euler",)
    predicts_actions = True
    kind: str = "coarse"
    sampler: SamplerName | None = None
    sampling_steps: SamplingSteps | None = None
    last_time: Annotated[float, Meta(gt=0, le=1)] = 0.6
    """The least noisy time of training and sampling. Noise is at 0, and the actions are at 1."""
    settling: Fraction = 0.0
    """The fraction of the sampling steps that run last, at `last_time` and without noise. See `CoarseSampler`."""

    def corrupt(self, clean: Tensor, noise: Tensor, level: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        time = (level - PURE_NOISE_FRACTION).clamp(min=0) * (self.last_time / (1 - PURE_NOISE_FRACTION))
        t = time[:, None, None]
        return t * torch.lerp(noise, clean, t), time * TIME_SCALE, clean

    def shares(self, time: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(time), torch.ones_like(time)

    def errors(self, output: Tensor, target: Tensor) -> Tensor:
        """The absolute error, so that a gripper which is mostly closed comes out closed, and not half open."""
        return (output - target).abs()

    def default_steps(self, sampler: SamplerName) -> int:
        return 6

    def make_sampler(self) -> Sampler:
        steps = self.sampling_steps or 1
        settling = min(round(self.settling * steps), steps - 1)
        return CoarseSampler(steps - settling, settling, self.last_time)


class CoarseSampler:
    """Samples a `CoarseFlow`. Starting from x = 0, with one noise x_0 throughout, it repeats

        x <- f(t (1 - t) x_0 + t^2 x, t)        while t rises from 0 to `last_time`

    The settling steps then repeat that with x_0 = 0, which keeps the chosen mode and moves the chunk to its middle. An
    Euler step would carry on from a mixture of all predictions so far, which lingers between two valid chunks.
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
