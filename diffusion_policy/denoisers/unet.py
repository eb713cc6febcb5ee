"""The denoiser of Chi et al. (2023). Attribute names follow the keys of the tutorial's checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from diffusion_policy.configs import Count
from diffusion_policy.denoisers.base import DenoiserConfig, KernelSize, TimeSize, Widths, require_kernel
from diffusion_policy.denoisers.time_embedding import SinusoidalEmbedding
from diffusion_policy.errors import SettingsError


@dataclass(frozen=True, kw_only=True)
class UnetConfig(DenoiserConfig):
    kind: str = "unet"
    widths: Widths = (64, 128)
    kernel_size: KernelSize = 3
    time_size: TimeSize = 32
    groups: Count = 8
    """Of each GroupNorm in the residual blocks. The last stage always has 8, as in LeRobot."""

    def build(self, sample_size: int, horizon: int, condition_size: int, condition_steps: int) -> nn.Module:
        require_kernel(self.kernel_size, horizon, 1)
        return ConditionalUnet1D(
            sample_size, condition_size, self.time_size, self.widths, self.kernel_size, self.groups, final_groups=8
        )


class _Stage(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel_size: int, groups: int) -> None:
        super().__init__()
        convolution = nn.Conv1d(inputs, outputs, kernel_size, padding=kernel_size // 2)
        self.block = nn.Sequential(convolution, nn.GroupNorm(groups, outputs), nn.Mish())

    def forward(self, x: Tensor) -> Tensor:
        return self.block(x)


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, condition_size: int, kernel_size: int, groups: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_Stage(width, outputs, kernel_size, groups) for width in (inputs, outputs))
        # Every block applies Mish to the same condition, so the UNet does it once; the slot keeps the key's index.
        self.cond_encoder = nn.Sequential(nn.Identity(), nn.Linear(condition_size, 2 * outputs))
        self.residual_conv = nn.Identity() if inputs == outputs else nn.Conv1d(inputs, outputs, 1)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        scale, bias = self.cond_encoder(condition)[..., None].chunk(2, 1)
        return self.blocks[1](torch.addcmul(bias, scale, self.blocks[0](x))) + self.residual_conv(x)


class _Level(nn.ModuleList):
    """Two residual blocks and, except in the middle, a change of length."""

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return self[1](self[0](x, condition), condition)


class ConditionalUnet1D(nn.Module):
    """A UNet along time, conditioned through FiLM on the diffusion step and on observation features."""

    def __init__(
        self,
        input_dim: int,
        global_cond_dim: int,
        diffusion_step_embed_dim: int = 256,
        down_dims: Sequence[int] = (256, 512, 1024),
        kernel_size: int = 5,
        n_groups: int = 8,
        *,
        final_groups: int | None = None,
    ) -> None:
        super().__init__()
        if kernel_size % 2 == 0 or not down_dims or any(width % n_groups for width in down_dims):
            raise SettingsError(
                f"Cannot build a UNet with kernel size {kernel_size} and widths {tuple(down_dims)}. "
                f"Use an odd kernel size, and widths that are multiples of {n_groups}."
            )
        embed = diffusion_step_embed_dim
        self.diffusion_step_encoder = nn.Sequential(
            SinusoidalEmbedding(embed), nn.Linear(embed, 4 * embed), nn.Mish(), nn.Linear(4 * embed, embed)
        )

        def level(inputs: int, outputs: int, *resample: nn.Module) -> _Level:
            sizes = (outputs, embed + global_cond_dim, kernel_size, n_groups)
            return _Level([_ResidualBlock(inputs, *sizes), _ResidualBlock(outputs, *sizes), *resample])

        top, bottom = down_dims[0], down_dims[-1]
        self.down_modules = nn.ModuleList(
            level(inputs, outputs, _resampler(nn.Conv1d(outputs, outputs, 3, 2, 1)))
            for inputs, outputs in pairwise([input_dim, *down_dims[:-1]])
        )
        self.down_modules.append(level([input_dim, *down_dims][-2], bottom, nn.Identity()))
        self.mid_modules = level(bottom, bottom)
        self.up_modules = nn.ModuleList(
            level(2 * inputs, outputs, _resampler(nn.ConvTranspose1d(outputs, outputs, 4, 2, 1)))
            for inputs, outputs in pairwise(down_dims[::-1])
        )
        final = _Stage(top, top, kernel_size, final_groups or n_groups)
        self.final_conv = nn.Sequential(final, nn.Conv1d(top, input_dim, 1))

    def forward(self, sample: Tensor, timestep: Tensor | float, global_cond: Tensor | None = None) -> Tensor:
        """`sample` (batch, time, input_dim) of any length, `timestep` () or (batch,), `global_cond` (batch, size)."""
        batch, length, _ = sample.shape
        condition = self.diffusion_step_encoder(torch.as_tensor(timestep, device=sample.device).expand(batch))
        if global_cond is not None:
            condition = torch.cat([condition, global_cond], -1)
        condition = functional.mish(condition)

        # Each level halves the length, and GroupNorm needs at least two values at the bottom. This also keeps the
        # strided convolutions off sequences of one step, where torch's gradient is wrong (see `layers.convolution`).
        stride = 2 ** len(self.up_modules)
        x = functional.pad(sample.transpose(1, 2), (0, max(-length % stride, 2 * stride - length)))
        skips = []
        for down in self.down_modules:
            skips.append(down(x, condition))
            x = down[2](skips[-1])  # type: ignore[index]
        x = self.mid_modules(x, condition)
        # There is one level fewer on the way up, so the top skip stays unused, as in the published network.
        for up in self.up_modules:
            x = up[2](up(torch.cat([x, skips.pop()], 1), condition))  # type: ignore[index]
        return self.final_conv(x)[..., :length].transpose(1, 2)

    def outer_layers(self) -> list[nn.Module]:
        entry = self.get_submodule("down_modules.0.0")
        first = [entry.get_submodule("blocks.0"), entry.get_submodule("residual_conv")]
        return [self.diffusion_step_encoder, *first, self.final_conv[1]]


def _resampler(convolution: nn.Module) -> nn.Module:
    holder = nn.Sequential()
    holder.add_module("conv", convolution)
    return holder
