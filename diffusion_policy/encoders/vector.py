"""Encoders of observed vectors: their values, their changes between steps, and the robot's whitened, noised state."""

from dataclasses import dataclass, replace
from typing import Annotated

import torch
from msgspec import Meta
from torch import Tensor

from diffusion_policy.configs import Count
from diffusion_policy.encoders.base import Demonstrations, Encoder, EncoderConfig
from diffusion_policy.models.augmentation import Transform
from diffusion_policy.models.augmentation.state import STATE_NOISE, STATE_NOISE_SCALE, StateNoise
from diffusion_policy.models.layers import MinMax, Tensors, balanced_spread, full_precision, normal
from diffusion_policy.models.layers.poses import SixD, joined_feature
from diffusion_policy.spec import Spec

MOTION_SPREAD = 2.0
"""Changes between steps are given in units of this many standard deviations."""


WHITENING_FLOOR = 0.1
"""Whitening treats each direction as having at least this fraction of the largest standard deviation."""
INDEPENDENT_NOISE = 0.1
"""The standard deviation of the Gaussian noise on each whitened entry, when `blur` is 1."""


@dataclass(frozen=True, kw_only=True)
class VectorConfig(EncoderConfig):
    traces, selectable = True, False
    kind: str = "vector"
    features: tuple[str, ...]
    squashed: bool = False
    """Apply asinh to the scaled values, so that they grow only logarithmically beyond the fitted range."""

    def build(self, spec: Spec) -> Encoder:
        return Vector(self.features, spec, self.squashed)


@dataclass(frozen=True, kw_only=True)
class MotionConfig(EncoderConfig):
    traces, selectable = True, False
    kind: str = "motion"
    features: tuple[str, ...]

    def build(self, spec: Spec) -> Encoder:
        return Motion(self.features, spec, spec.obs_horizon - 1)


class _Scaled(Encoder):
    """Concatenates and scales vectors. Rotations become 6D, and angles a cosine and sine, so that none jumps."""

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
    """Gives the change of the vectors between consecutive observed steps."""

    def fit(self, data: Demonstrations) -> None:
        self.scaling.fit_spread(MOTION_SPREAD * self.joined(data.history).diff(dim=1).flatten(0, 1).numpy())

    def forward(self, seen: Tensors) -> Tensor:
        return self.scaling(self.joined(seen).diff(dim=1)).flatten(1)


@dataclass(frozen=True, kw_only=True)
class ProprioceptionConfig(EncoderConfig):
    traces, selectable = True, False
    kind: str = "stage"
    features: tuple[str, ...]
    blur: Annotated[float, Meta(ge=0, le=10)] = 1.0
    """The state noise in training, as a multiple of how much two episodes differ at the same stage of the task."""
    steps: Count = 1
    """How many of the latest states the encoder reads."""
    reads_rotations: bool = False
    """Convert each rotation to the 6D representation, and each angle to its cosine and sine."""
    skipped: tuple[int, ...] = ()
    """The entries of the joined vectors that the encoder does not read."""

    def build(self, spec: Spec) -> Encoder:
        return Proprioception(self, spec)


class Proprioception(Encoder):
    """Gives the robot's latest states, whitened.

    With few demonstrations, a policy would memorise them from the state and ignore its cameras. `StateNoise` in
    training prevents that: at full strength, the noisy state shows little more than the stage of the task.
    """

    mean: Tensor
    whitening: Tensor

    def __init__(self, config: ProprioceptionConfig, spec: Spec) -> None:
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
        if STATE_NOISE in seen:
            noise = (
                INDEPENDENT_NOISE
                * self.config.blur
                * seen[STATE_NOISE_SCALE][:, None]
                * normal(*states.shape, like=states)
            )
            states = states + seen[STATE_NOISE][:, None] + noise
        return states.flatten(1)

    def transforms(self, data: Demonstrations) -> list[Transform]:
        if not self.config.blur:
            return []
        states = self.config.blur * self._whitened(data.joined(self.config.features).to(self.mean.device))
        return [StateNoise.aligned(states, data.motion(self.config.features), data.segments_by_task(), self.now)]
