"""Vectors, scaled: as they are, or as their change from step to step. Rotations are read in a form that never jumps."""

from dataclasses import dataclass

import torch
from torch import Tensor

from diffusion_policy.encoders.base import Demonstrations, Encoder, EncoderConfig
from diffusion_policy.layers import Tensors
from diffusion_policy.layers.rotations import SixD
from diffusion_policy.layers.scaling import MinMax
from diffusion_policy.spec import Spec

MOTION_SPREAD = 2.0
"""Motion is given in units of this many standard deviations."""


@dataclass(frozen=True, kw_only=True)
class VectorConfig(EncoderConfig):
    traces = True
    kind: str = "vector"
    features: tuple[str, ...]
    squashed: bool = False
    """Grow only logarithmically beyond the fitted range."""

    def build(self, spec: Spec) -> Encoder:
        return Vector(self.features, spec, self.squashed)


@dataclass(frozen=True, kw_only=True)
class MotionConfig(EncoderConfig):
    traces = True
    kind: str = "motion"
    features: tuple[str, ...]

    def build(self, spec: Spec) -> Encoder:
        return Motion(self.features, spec, spec.obs_horizon - 1)


class _Scaled(Encoder):
    def __init__(self, names: tuple[str, ...], spec: Spec, steps: int) -> None:
        super().__init__()
        self.six_d = {name: SixD(spec.observations[name]) for name in names}
        self.scaling = MinMax(size := sum(each.size for each in self.six_d.values()))
        self.size = steps * size

    def joined(self, values: Tensors) -> Tensor:
        return torch.cat([six_d.expand(values[name]) for name, six_d in self.six_d.items()], -1)


class Vector(_Scaled):
    stepwise = True

    def __init__(self, names: tuple[str, ...], spec: Spec, squashed: bool) -> None:
        super().__init__(names, spec, spec.obs_horizon)
        self.squashed = squashed

    def fit(self, data: Demonstrations) -> None:
        self.scaling.fit(self.joined(data.rows).numpy())

    def forward(self, seen: Tensors) -> Tensor:
        scaled = self.scaling(self.joined(seen)).flatten(1)
        return scaled.asinh() if self.squashed else scaled


class Motion(_Scaled):
    def fit(self, data: Demonstrations) -> None:
        self.scaling.fit_spread(MOTION_SPREAD * self.joined(data.history).diff(dim=1).flatten(0, 1).numpy())

    def forward(self, seen: Tensors) -> Tensor:
        return self.scaling(self.joined(seen).diff(dim=1)).flatten(1)
