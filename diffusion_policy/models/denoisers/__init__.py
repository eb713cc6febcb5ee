"""The base of the denoisers' configs, and the embedding of the diffusion time that they share."""

from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor, nn

from diffusion_policy.configs import PartConfig
from diffusion_policy.errors import SettingsError

LevelWidth = Annotated[int, Meta(ge=8, le=4096, multiple_of=8)]
Widths = Annotated[tuple[LevelWidth, ...], Meta(min_length=1, max_length=6)]
KernelSize = Annotated[int, Meta(ge=1, le=15)]
TimeSize = Annotated[int, Meta(ge=4, le=1024, multiple_of=2)]


class DenoiserConfig(PartConfig):
    table = "denoisers"

    def build(self, sample_size: int, horizon: int, condition_size: int, condition_steps: int) -> nn.Module:
        """Build a `Denoiser`. `condition_steps` is the number of timesteps that the condition splits into, or else 1.

        The network may define `outer_layers()`, its input and output layers, which are trained by AdamW and not Muon.
        """
        raise NotImplementedError

    def learnt_steps(self, horizon: int) -> list[int]:
        """The indices of the chunk's steps that the denoiser predicts. Its input may hold just these steps, or all."""
        return list(range(horizon))


def require_kernel(kernel_size: int, horizon: int, steps_per_token: int) -> None:
    if kernel_size % 2 == 0 or (kernel_size == 1 and horizon > steps_per_token):
        raise SettingsError(
            f"With a kernel size of {kernel_size} this denoiser cannot relate all {horizon} predicted steps. "
            "Use an odd one from 3."
        )


class SinusoidalEmbedding(nn.Module):
    """Embeds times (batch,) as (batch, size): sines and then cosines, at rates from 1 down to 1 / `longest_period`."""

    rates: Tensor

    def __init__(self, size: int, longest_period: float = 10_000.0) -> None:
        super().__init__()
        self.register_buffer("rates", longest_period ** -torch.linspace(0, 1, size // 2), persistent=False)

    def forward(self, time: Tensor) -> Tensor:
        phase = time[:, None] * self.rates
        return torch.cat([phase.sin(), phase.cos()], -1)
