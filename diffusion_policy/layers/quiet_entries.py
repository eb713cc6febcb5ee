"""Keeping an observed entry that hardly moved in the demonstrations from upsetting the encoders.

Units are unknown, so each entry is scaled by how much it varied. A joint that only trembled, and is parked elsewhere on
another day, would then be hundreds of standard deviations off, and the plans would be arbitrary.
"""

import numpy as np
import torch
from torch import nn

from diffusion_policy.layers import Tensors
from diffusion_policy.runtime.limits import RANGE_MARGIN
from diffusion_policy.spec import Spec

QUIET_FRACTION = 0.01
"""An entry is quiet if its recorded range is under this fraction of a lively entry's."""


class QuietEntries(nn.Module):
    """Clamps each quiet entry to its recorded range and a margin. Rotations have two forms, so they are left alone."""

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        features = {name: spec.observations[name] for name in spec.vectors if spec.observations[name].low}
        ranges = {name: np.array([feature.low, feature.high]) for name, feature in features.items()}
        widths = np.concatenate([[], *(high - low for low, high in ranges.values())])
        varying = widths[widths > 0] if widths.any() else np.ones(1)
        lively = min(varying.max(), 4 * np.quantile(varying, 0.75, method="lower"))
        self.names: list[str] = []
        for name, (low, high) in ranges.items():
            plain = np.array([not features[name].rotation_at(index) for index in range(len(low))])
            if (quiet := plain & (high - low < QUIET_FRACTION * lively)).any():
                margin = np.where(quiet, RANGE_MARGIN * (high - low), np.inf)
                bounds = torch.tensor(np.array([low - margin, high + margin]), dtype=torch.float32)
                self.register_buffer(f"bounds_{len(self.names)}", bounds, persistent=False)
                self.names.append(name)

    def forward(self, history: Tensors) -> Tensors:
        """The vectors of `history` that have quiet entries, clamped."""
        bounded = zip(self.names, self.buffers(), strict=True)
        return {name: history[name].clamp(bounds[0], bounds[1]) for name, bounds in bounded if name in history}
