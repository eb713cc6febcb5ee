"""The robot's own state. With few demonstrations it is blurred in training, or the policy would replay them from it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

import torch
from msgspec import Meta
from torch import Tensor

from diffusion_policy.configs import Count
from diffusion_policy.encoders.base import Demonstrations, Encoder, EncoderConfig
from diffusion_policy.layers import Tensors
from diffusion_policy.layers.poses import joined_feature
from diffusion_policy.layers.precision import full_precision
from diffusion_policy.layers.randomness import normal
from diffusion_policy.layers.rotations import SixD
from diffusion_policy.layers.scaling import balanced_spread
from diffusion_policy.spec import Spec
from diffusion_policy.transforms.base import Transform
from diffusion_policy.transforms.other_episodes import BLUR, BLUR_SHARE, EpisodeBlur

WHITENING_FLOOR = 0.1
"""A direction that varies less than this share of the widest is not magnified further."""
NOISE = 0.1
"""At a blur of 1, the standard deviation of the noise on each whitened number."""


@dataclass(frozen=True, kw_only=True)
class StageConfig(EncoderConfig):
    traces = True
    kind: str = "stage"
    features: tuple[str, ...]
    blur: Annotated[float, Meta(ge=0, le=10)] = 1.0
    """In training, add about this multiple of how two episodes differ at the same stage of the task."""
    steps: Count = 1
    """How many of the latest states it reads."""
    reads_rotations: bool = False
    """Read each rotation as six numbers and each angle as two, and not as it was recorded."""
    skipped: tuple[int, ...] = ()
    """Entries of the joined vectors that it does not read."""

    def build(self, spec: Spec) -> Encoder:
        return Stage(self, spec)


class Stage(Encoder):
    """The latest vectors, whitened. A full blur leaves them little to tell but the stage of the task."""

    mean: Tensor
    whitening: Tensor

    def __init__(self, config: StageConfig, spec: Spec) -> None:
        super().__init__()
        self.config, self.now, state = config, spec.obs_horizon - 1, joined_feature(spec, config.features)
        self.kept = kept = [index for index in range(state.shape[0]) if index not in config.skipped]
        rotations = (each for each in state.rotations if config.reads_rotations and each.start in kept)
        renumbered = tuple(replace(each, start=kept.index(each.start)) for each in rotations)
        self.six_d = SixD(replace(state, shape=(len(kept),), rotations=renumbered))
        self.register_buffer("mean", torch.zeros(self.six_d.size))
        self.register_buffer("whitening", torch.eye(self.six_d.size))
        self.size = config.steps * self.six_d.size

    def _read(self, states: Tensor) -> Tensor:
        return self.six_d.expand(states[..., self.kept] if self.config.skipped else states)

    def _whitened(self, states: Tensor) -> Tensor:
        with full_precision(states):
            return (self._read(states) - self.mean) @ self.whitening

    def fit(self, data: Demonstrations) -> None:
        states = self._read(torch.cat([data.rows[name] for name in self.config.features], -1)).double()
        spread = balanced_spread(states)
        scaled = (states - states.mean(0)) / spread
        variances, directions = torch.linalg.eigh(scaled.T @ scaled / len(scaled))
        gains = variances.clamp(min=WHITENING_FLOOR**2 * max(float(variances[-1]), 1)).rsqrt()
        self.mean.copy_(states.mean(0))
        self.whitening.copy_((directions * gains) @ directions.T / spread[:, None])

    def forward(self, seen: Tensors) -> Tensor:
        states = self._whitened(torch.cat([seen[name][:, -self.config.steps :] for name in self.config.features], -1))
        if BLUR in seen:
            noise = NOISE * self.config.blur * seen[BLUR_SHARE][:, None] * normal(*states.shape, like=states)
            states = states + seen[BLUR][:, None] + noise
        return states.flatten(1)

    def transforms(self, data: Demonstrations, settings: Mapping[str, Any]) -> list[Transform]:
        if not self.config.blur:
            return []
        states = self.config.blur * self._whitened(data.joined(self.config.features).to(self.mean.device))
        return [EpisodeBlur.aligned(states, data.motion(self.config.features), data.stretches_by_task(), self.now)]
