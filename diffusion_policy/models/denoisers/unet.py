"""Two UNets along time: the one of Chi et al. (2023), with the tutorial's checkpoint keys, and a compact one."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional

from diffusion_policy.configs import Count
from diffusion_policy.errors import SettingsError
from diffusion_policy.models.denoisers import (
    DenoiserConfig,
    KernelSize,
    SinusoidalEmbedding,
    TimeSize,
    Widths,
    require_kernel,
)


@dataclass(frozen=True, kw_only=True)
class UnetConfig(DenoiserConfig):
    kind: str = "unet"
    widths: Widths = (64, 128)
    kernel_size: KernelSize = 3
    time_size: TimeSize = 32
    groups: Count = 8
    """The number of groups in each residual block's GroupNorm. The final block always has 8, as in LeRobot."""

    def build(self, sample_size: int, horizon: int, condition_size: int, condition_steps: int) -> nn.Module:
        require_kernel(self.kernel_size, horizon, 1)
        return ConditionalUnet1D(
            sample_size, condition_size, self.time_size, self.widths, self.kernel_size, self.groups, final_groups=8
        )


class _ConvBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel_size: int, groups: int) -> None:
        super().__init__()
        convolution = nn.Conv1d(inputs, outputs, kernel_size, padding=kernel_size // 2)
        self.block = nn.Sequential(convolution, nn.GroupNorm(groups, outputs), nn.Mish())

    def forward(self, x: Tensor) -> Tensor:
        return self.block(x)


class _ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, condition_size: int, kernel_size: int, groups: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_ConvBlock(width, outputs, kernel_size, groups) for width in (inputs, outputs))
        # Every block applies Mish to the same condition, so the UNet does it once; the slot keeps the key's index.
        self.cond_encoder = nn.Sequential(nn.Identity(), nn.Linear(condition_size, 2 * outputs))
        self.residual_conv = nn.Identity() if inputs == outputs else nn.Conv1d(inputs, outputs, 1)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        scale, bias = self.cond_encoder(condition)[..., None].chunk(2, 1)
        return self.blocks[1](torch.addcmul(bias, scale, self.blocks[0](x))) + self.residual_conv(x)


class _Level(nn.ModuleList):
    """Two residual blocks and, except in the middle of the UNet, a layer that downsamples or upsamples in time."""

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
        final = _ConvBlock(top, top, kernel_size, final_groups or n_groups)
        self.final_conv = nn.Sequential(final, nn.Conv1d(top, input_dim, 1))

    def forward(self, sample: Tensor, timestep: Tensor | float, global_cond: Tensor | None = None) -> Tensor:
        """`sample` (batch, time, input_dim) of any length, `timestep` () or (batch,), `global_cond` (batch, size)."""
        batch, length, _ = sample.shape
        condition = self.diffusion_step_encoder(torch.as_tensor(timestep, device=sample.device).expand(batch))
        if global_cond is not None:
            condition = torch.cat([condition, global_cond], -1)
        condition = functional.mish(condition)

        # Each level halves the length, and GroupNorm needs at least two values at the bottom. This also keeps the
        # strided convolutions off sequences of one step, where torch's gradient is wrong (see `Convolution`).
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


@dataclass(frozen=True, kw_only=True)
class CompactUnetConfig(DenoiserConfig):
    traces = True
    kind: str = "compact"
    widths: Widths = (64, 128)
    kernel_size: KernelSize = 3
    time_size: TimeSize = 32
    token_steps: Annotated[int, Meta(ge=1, le=64)] = 2
    """How many steps of the chunk are folded into one token."""

    def deepest_token_steps(self) -> int:
        return self.token_steps * 2 ** (len(self.widths) - 1)

    def build(self, sample_size: int, horizon: int, condition_size: int, condition_steps: int) -> nn.Module:
        require_kernel(self.kernel_size, horizon, self.deepest_token_steps())
        return CompactUnet(self, sample_size, condition_size)


class _CompactBlock(nn.Module):
    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.first = nn.Linear(kernel_size * width, width)
        self.second = nn.Linear(kernel_size * width, width)

    def _neighbours(self, x: Tensor) -> Tensor:
        """Join each token of `x` (batch, tokens, width) with its `kernel_size` neighbourhood, zero past the ends."""
        if self.kernel_size == 1:
            return x
        radius, tokens = self.kernel_size // 2, x.shape[1]
        padded = functional.pad(x, (0, 0, radius, radius))
        return torch.cat([padded[:, start : start + tokens] for start in range(self.kernel_size)], -1)

    def forward(self, x: Tensor, film: Tensor) -> Tensor:
        scale, shift = film.chunk(2, -1)
        hidden = self.first(self._neighbours(functional.layer_norm(x, x.shape[-1:])))
        return x + self.second(self._neighbours(functional.silu(torch.addcmul(shift, hidden, 1 + scale))))


class CompactUnet(nn.Module):
    """A conditional UNet shaped for a CPU: few tokens, channels last, and every convolution one matrix product.

    Each level has one residual FiLM block on the way down and one on the way up, and the skips are added.
    """

    def __init__(self, config: CompactUnetConfig, action_size: int, condition_size: int) -> None:
        super().__init__()
        widths, time_size, token_steps = config.widths, config.time_size, config.token_steps
        self.token_steps = token_steps
        self.time = nn.Sequential(SinusoidalEmbedding(time_size, 100.0), nn.Linear(time_size, condition_size))
        self.input = nn.Linear(token_steps * action_size, widths[0])
        block_widths = [*widths, *widths[::-1]]
        self.film_sizes = [2 * width for width in block_widths]
        self.film = nn.Linear(condition_size, sum(self.film_sizes))
        self.blocks = nn.ModuleList(_CompactBlock(width, config.kernel_size) for width in block_widths)
        self.down = nn.ModuleList(nn.Linear(2 * upper, lower) for upper, lower in pairwise(widths))
        self.up = nn.ModuleList(nn.Linear(lower, 2 * upper) for lower, upper in pairwise(widths[::-1]))
        self.output = nn.Linear(widths[0], token_steps * action_size)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(self, sample: Tensor, time: Tensor, condition: Tensor, repeats: int = 1) -> Tensor:
        """`sample` (batch, steps, action size) of any length, `time` (batch,) or (1,), `condition` (batch, size).

        Each row of `condition` may serve `repeats` consecutive samples. Its FiLM parameters are then computed once.
        """
        batch, steps, action_size = sample.shape
        film = self.film(functional.silu(condition + self.time(time)))[:, None]
        if repeats > 1:
            film = film.expand(-1, repeats, -1).reshape(batch, 1, -1)
        stages = zip(self.blocks, film.split(self.film_sizes, -1), strict=True)

        def block(x: Tensor) -> Tensor:
            module, film = next(stages)
            return module(x, film)

        if padding := -steps % (self.token_steps * 2 ** len(self.down)):
            sample = functional.pad(sample, (0, 0, 0, padding))
        x = block(self.input(sample.reshape(batch, -1, self.token_steps * action_size)))
        skips = []
        for down in self.down:
            skips.append(x)
            x = block(down(x.reshape(batch, -1, 2 * x.shape[-1])))
        x = block(x)
        for up in self.up:
            x = block(up(x).reshape(skips[-1].shape) + skips.pop())
        return self.output(x).reshape(batch, -1, action_size)[:, :steps]

    def outer_layers(self) -> list[nn.Module]:
        return [self.time, self.input, self.output]
