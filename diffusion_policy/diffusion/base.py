"""What training and inference ask of an objective."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Protocol, Self

import torch
from msgspec import Meta
from torch import Tensor

from diffusion_policy.configs import Part, SamplerName, with_changes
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


class Objective(Part):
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
