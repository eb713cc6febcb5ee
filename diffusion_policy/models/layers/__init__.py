"""Normalisation, random numbers and precision control for a policy's parts, in operations that export to ONNX."""

from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor, nn

from diffusion_policy.datasets.statistics import centre_and_scale, get_data_stats
from diffusion_policy.runtime.balancing import typical_spread
from diffusion_policy.runtime.guards import RANGE_MARGIN
from diffusion_policy.spec import Spec

Tensors = dict[str, Tensor]
QUIET_FRACTION = 0.01
"""An observed entry is quiet (nearly constant) if its range is under this fraction of a typical moving entry's."""
generator: ContextVar[torch.Generator | None] = ContextVar("generator", default=None)
"""This thread's random generator, or None for torch's global one, which several threads would use in no fixed order."""


def full_precision(beside: Tensor) -> AbstractContextManager:
    """Suspend autocast on the device of `beside`: bfloat16 would round a position in 512 pixels to 2 pixels."""
    kind = beside.device.type
    mixed = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.autocast(kind, enabled=False) if mixed else nullcontext()


def uniform(*shape: int, like: Tensor) -> Tensor:
    """Random numbers from 0 to 1, from this thread's generator and on the device of `like`."""
    return torch.rand(shape, generator=generator.get(), device=like.device)


def normal(*shape: int, like: Tensor) -> Tensor:
    return torch.randn(shape, generator=generator.get(), device=like.device)


def dropout(values: Tensor, rate: float) -> Tensor:
    """Set a random fraction `rate` of `values` to zero, and scale the rest so that the mean stays."""
    return values * ((uniform(*values.shape, like=values) >= rate).to(values.dtype) / (1 - rate)) if rate else values


def balanced_spread(values: Tensor) -> Tensor:
    """The scale (size,) to divide each column of `values` (rows, size) by, when their units are unknown.

    A column that varies little gets the geometric mean of its standard deviation and a typical moving column's, so an
    idle joint's noise is not amplified. A column that varies more than is typical gets its own standard deviation, so a
    gripper recorded in thousandths does not dominate the joints.
    """
    spread = values.std(0, correction=0)
    typical = typical_spread(np.array(spread.tolist()))
    return (spread.clamp(min=1e-4 * typical) * typical).sqrt().maximum(spread)


class MinMax(nn.Module):
    """Maps each of `size` dimensions from its training range to [-1, 1]. The range is saved with the weights."""

    centre: Tensor
    half_range: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(size))
        self.register_buffer("half_range", torch.ones(size))

    def fit(self, values: np.ndarray) -> None:
        centre, half_range = centre_and_scale(get_data_stats(values))
        self.centre.copy_(torch.from_numpy(centre))
        self.half_range.copy_(torch.from_numpy(half_range))

    def fit_spread(self, values: np.ndarray) -> None:
        """Fit the scaling to map the mean +- one standard deviation to [-1, 1]: standardisation, with no floor."""
        mean, spread = values.mean(0, dtype=np.float64), values.std(0, dtype=np.float64)
        self.fit(np.stack([mean - spread, mean + spread]))

    def forward(self, raw: Tensor) -> Tensor:
        return (raw - self.centre) / self.half_range

    def inverse(self, scaled: Tensor) -> Tensor:
        return torch.addcmul(self.centre, scaled, self.half_range)


class QuietEntries(nn.Module):
    """Clamps each observed entry that hardly moved in the demonstrations to its recorded range and a margin.

    Units are unknown, so each entry is scaled by how much it varied. A joint that only trembled, and is parked
    elsewhere on another day, would then be hundreds of standard deviations off, and the plans would be arbitrary.
    Rotations can be written in two ways, so they are left alone.
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        features = {name: spec.observations[name] for name in spec.vectors if spec.observations[name].low}
        ranges = {name: np.array([feature.low, feature.high]) for name, feature in features.items()}
        typical = typical_spread(np.concatenate([[], *(high - low for low, high in ranges.values())]))
        self.names: list[str] = []
        for name, (low, high) in ranges.items():
            not_rotation = np.array([not features[name].rotation_at(index) for index in range(len(low))])
            if (quiet := not_rotation & (high - low < QUIET_FRACTION * typical)).any():
                margin = np.where(quiet, RANGE_MARGIN * (high - low), np.inf)
                bounds = torch.tensor(np.array([low - margin, high + margin]), dtype=torch.float32)
                self.register_buffer(f"bounds_{len(self.names)}", bounds, persistent=False)
                self.names.append(name)

    def forward(self, history: Tensors) -> Tensors:
        """The vectors of `history` that have quiet entries, clamped."""
        bounded = zip(self.names, self.buffers(), strict=True)
        return {name: history[name].clamp(bounds[0], bounds[1]) for name, bounds in bounded if name in history}
