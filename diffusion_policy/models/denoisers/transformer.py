"""The time-series diffusion transformer of Chi et al. (2023): a causal decoder that attends to the condition."""

from dataclasses import dataclass
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor, nn

from diffusion_policy.models.denoisers import DenoiserConfig, LevelWidth, SinusoidalEmbedding

HEADS = 4
INITIAL_STD = 0.02


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(DenoiserConfig):
    kind: str = "transformer"
    width: LevelWidth = 256
    layers: Annotated[int, Meta(ge=1, le=64)] = 8
    dropout: Annotated[float, Meta(ge=0, le=0.9)] = 0.1

    def build(self, sample_size: int, horizon: int, condition_size: int, condition_steps: int) -> nn.Module:
        return DiffusionTransformer(self, sample_size, horizon, condition_size, condition_steps)


class DiffusionTransformer(nn.Module):
    """A decoder that attends to one token for the diffusion time, and `tokens` condition tokens, one per timestep."""

    future: Tensor
    unseen: Tensor

    def __init__(
        self, config: TransformerConfig, action_size: int, horizon: int, condition_size: int, tokens: int
    ) -> None:
        super().__init__()
        self.tokens, width, dropout = tokens, config.width, config.dropout
        self.time = SinusoidalEmbedding(width)
        self.input, self.observed = nn.Linear(action_size, width), nn.Linear(condition_size // tokens, width)
        self.places, self.memory_places = nn.Embedding(horizon, width), nn.Embedding(1 + tokens, width)
        self.encoder = nn.Sequential(nn.Linear(width, 4 * width), nn.Mish(), nn.Linear(4 * width, width))
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(width, HEADS, 4 * width, dropout, "gelu", batch_first=True, norm_first=True)
            for _ in range(config.layers)
        )
        self.output = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, action_size))
        for weights in self.parameters():
            if weights.ndim > 1:
                nn.init.normal_(weights, std=INITIAL_STD)
        # An action sees neither later actions nor later observations.
        steps = torch.arange(horizon)[:, None]
        self.register_buffer("future", torch.arange(horizon) > steps, persistent=False)
        self.register_buffer("unseen", torch.arange(-1, tokens) > steps, persistent=False)

    def forward(self, sample: Tensor, time: Tensor, condition: Tensor) -> Tensor:
        """`sample` (batch, horizon, action size), `time` (batch,) or (1,), `condition` (batch, size)."""
        time_token = self.time(time).expand(sample.shape[0], -1)[:, None]
        observed = self.observed(condition.unflatten(1, (self.tokens, -1)))
        memory = self.encoder(torch.cat([time_token, observed], 1) + self.memory_places.weight)
        x = self.input(sample) + self.places.weight
        for layer in self.layers:
            x = layer(x, memory, tgt_mask=self.future, memory_mask=self.unseen)
        return self.output(x)

    def outer_layers(self) -> list[nn.Module]:
        return [self.input, self.observed, self.places, self.memory_places, self.output]
