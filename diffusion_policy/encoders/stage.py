"""The robot's state for a policy with few demonstrations, which would otherwise replay them by heart from it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from diffusion_policy.encoders.base import Demonstrations, Encoder, EncoderConfig
from diffusion_policy.layers import Tensors
from diffusion_policy.layers.precision import full_precision
from diffusion_policy.layers.randomness import normal
from diffusion_policy.layers.scaling import balanced_spread
from diffusion_policy.spec import Spec
from diffusion_policy.transforms.base import ACTIONS, Transform
from diffusion_policy.transforms.other_episodes import EpisodeBlur, blur_of

WHITENING_FLOOR = 0.1
"""A direction that varies less than this share of the widest is not magnified further."""
NOISE = 0.1


@dataclass(frozen=True, kw_only=True)
class StageConfig(EncoderConfig):
    traces = True
    kind: str = "stage"
    features: tuple[str, ...]

    def build(self, spec: Spec) -> Encoder:
        return Stage(self.features, spec)


class Stage(Encoder):
    """The latest vectors, whitened. In training they are blurred until they tell little but the stage of the task."""

    mean: Tensor
    whitening: Tensor

    def __init__(self, names: tuple[str, ...], spec: Spec) -> None:
        super().__init__()
        self.names, self.now = names, spec.obs_horizon - 1
        self.size = sum(spec.observations[name].shape[0] for name in names)
        self.register_buffer("mean", torch.zeros(self.size))
        self.register_buffer("whitening", torch.eye(self.size))

    def fit(self, data: Demonstrations) -> None:
        states = torch.cat([data.rows[name] for name in self.names], -1).double()
        spread = balanced_spread(states)
        scaled = (states - states.mean(0)) / spread
        variances, directions = torch.linalg.eigh(scaled.T @ scaled / len(scaled))
        gains = variances.clamp(min=WHITENING_FLOOR**2 * max(float(variances[-1]), 1)).rsqrt()
        self.mean.copy_(states.mean(0))
        self.whitening.copy_((directions * gains) @ directions.T / spread[:, None])

    def forward(self, seen: Tensors) -> Tensor:
        states = torch.cat([seen[name][:, -1] + seen.get(blur_of(name), 0) for name in self.names], -1)
        with full_precision(states):
            whitened = (states - self.mean) @ self.whitening
        return whitened + NOISE * normal(*whitened.shape, like=whitened) if self.training else whitened

    def transforms(self, data: Demonstrations, settings: Mapping[str, Any]) -> list[Transform]:
        columns = data.joined(self.names), data.joined([ACTIONS])
        steps = torch.cat([each / balanced_spread(each[data.training_rows]) for each in columns], -1)
        return [EpisodeBlur.aligned(self.names, steps.numpy(), data.stretches_by_task(), self.now)]
