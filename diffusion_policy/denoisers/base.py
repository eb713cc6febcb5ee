"""What a policy asks of a denoiser."""

from typing import Annotated

from msgspec import Meta
from torch import nn

from diffusion_policy.configs import Part
from diffusion_policy.errors import SettingsError

LevelWidth = Annotated[int, Meta(ge=8, le=4096, multiple_of=8)]
Widths = Annotated[tuple[LevelWidth, ...], Meta(min_length=1, max_length=6)]
KernelSize = Annotated[int, Meta(ge=1, le=15)]
TimeSize = Annotated[int, Meta(ge=4, le=1024, multiple_of=2)]


class DenoiserConfig(Part):
    table = "denoisers"

    def build(self, sample_size: int, horizon: int, condition_size: int, condition_steps: int) -> nn.Module:
        """The condition consists of `condition_steps` equal parts, which is 1 once the observed steps are mixed.

        The network's `outer_layers()`, if it has them, read raw input or write the output. Muon leaves them to AdamW.
        """
        raise NotImplementedError

    def learnt_steps(self, horizon: int) -> list[int]:
        """The steps of a chunk that it predicts. If they are not all, it takes a sample of either these or all."""
        return list(range(horizon))


def require_kernel(kernel_size: int, horizon: int, steps_a_token: int) -> None:
    if kernel_size % 2 == 0 or (kernel_size == 1 and horizon > steps_a_token):
        raise SettingsError(
            f"With a kernel size of {kernel_size} this denoiser cannot relate all {horizon} predicted steps. "
            "Use an odd one from 3."
        )
