"""A residual MLP over the whole chunk: the cheapest denoiser, which leaves the training time to the encoders."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor, nn
from torch.nn import functional

from diffusion_policy.configs import Count, Width
from diffusion_policy.models.denoisers import DenoiserConfig
from diffusion_policy.models.layers import dropout
from diffusion_policy.models.objectives import TIME_SCALE

GAIN_RANGE = 2.0


@dataclass(frozen=True, kw_only=True)
class MlpConfig(DenoiserConfig):
    traces = True
    kind: str = "mlp"
    width: Width = 192
    blocks: Annotated[int, Meta(ge=1, le=32)] = 1
    muon: bool = False
    """Train the blocks with Muon, not AdamW. With small batches, its orthogonalisation costs more than the gradient."""
    stride: Count = 1
    """Predict every `stride`-th step, and interpolate between them. At a high control rate the others add nothing."""
    dropout: Annotated[float, Meta(ge=0, le=0.9)] = 0.0
    passes_noise: bool = False
    """Add a learnt multiple of the noisy input to the output. Objectives whose target contains the noise need this skip
    connection, because the hidden layers are too narrow to carry the noise of a whole chunk."""

    def build(self, sample_size: int, horizon: int, condition_size: int, condition_steps: int) -> nn.Module:
        return Mlp(self, horizon, sample_size, condition_size)

    def learnt_steps(self, horizon: int) -> list[int]:
        return np.linspace(0, horizon - 1, math.ceil((horizon - 1) / self.stride) + 1).round().astype(int).tolist()


class Mlp(nn.Module):
    steps: Tensor
    interpolation: Tensor
    """(horizon, learnt steps): the weights that interpolate a whole chunk from its predicted steps."""

    def __init__(self, config: MlpConfig, horizon: int, sample_size: int, condition_size: int) -> None:
        super().__init__()
        self.muon, self.dropout, width, steps = config.muon, config.dropout, config.width, config.learnt_steps(horizon)
        self.first = nn.Linear(len(steps) * sample_size + 1 + condition_size, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width))
            for _ in range(config.blocks)
        )
        self.last = nn.Linear(width, len(steps) * sample_size)
        self.gains = nn.Sequential(nn.Linear(1, 32), nn.SiLU(), nn.Linear(32, 2)) if config.passes_noise else None
        weights = np.stack([np.interp(np.arange(horizon), steps, each) for each in np.eye(len(steps))], 1)
        self.register_buffer("interpolation", torch.from_numpy(weights).float(), persistent=False)
        self.register_buffer("steps", torch.tensor(steps), persistent=False)

    def forward(self, sample: Tensor, time: Tensor, condition: Tensor) -> Tensor:
        if int(sample.shape[1]) > self.steps.shape[0]:
            return self.interpolation @ self.forward(sample.index_select(1, self.steps), time, condition)
        time = (time[:, None] / TIME_SCALE).expand(sample.shape[0], 1)
        drop_rate = self.dropout * self.training
        hidden = self.first(torch.cat([sample.flatten(1), time, dropout(functional.silu(condition), drop_rate)], -1))
        for block in self.blocks:
            norm, first, activation, second = block.children()
            hidden = hidden + second(dropout(activation(first(norm(hidden))), drop_rate))
        output = self.last(functional.silu(hidden)).reshape(sample.shape)
        if self.gains is None:
            return output
        output_gain, sample_gain = GAIN_RANGE * self.gains(6 * time - 3).T[..., None, None]
        return (1 + output_gain) * output + sample_gain * sample

    def outer_layers(self) -> list[nn.Module]:
        return [self.first, self.last, *filter(None, [self.gains])] if self.muon else [self]
