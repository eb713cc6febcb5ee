"""Between raw actions and what a denoiser works on: offsets from an observation, 6-D rotations and scaling."""

import numpy as np
import torch
from torch import Tensor

from diffusion_policy.features.rotations import SixD, nearest_form
from diffusion_policy.features.scaling import MinMax
from diffusion_policy.features.scene import ROTATION_SIZES
from diffusion_policy.policy.config import PolicyConfig
from diffusion_policy.policy.observers import Tensors


class ActionScaler(MinMax):
    """Actions are (..., batch, steps, size), and histories name -> (batch, obs_horizon, size)."""

    offset_mask: Tensor

    def __init__(self, config: PolicyConfig) -> None:
        size, rotations = config.spec.action_size, [each for each in config.rotations if each.feature is None]
        six_d = SixD(size, rotations)
        super().__init__(six_d.size)
        self.six_d, self.anchor, self.rotations = six_d, config.anchor, rotations
        mask = torch.ones(size)
        for rotation in rotations:  # The difference of two rotations' numbers is no rotation.
            mask[rotation.start : rotation.start + ROTATION_SIZES[rotation.kind]] = 0
        self.register_buffer("offset_mask", mask, persistent=False)

    def _origin(self, history: Tensors) -> Tensor | float:
        if self.anchor is None:
            return 0.0
        origin = history[self.anchor.feature][:, -1:, self.anchor.start : self.anchor.stop]
        return torch.nn.functional.pad(origin, (0, len(self.offset_mask) - origin.shape[-1])) * self.offset_mask

    def fit_windows(self, history: Tensors, actions: Tensor) -> None:
        """Offsets have long tails, so they are scaled by their spread. Absolute actions keep to [-1, 1]."""
        values = self.six_d.expand(actions - self._origin(history)).flatten(0, 1)
        self.fit_spread(values.numpy()) if self.anchor else self.fit(values.numpy())

    def encode(self, history: Tensors, actions: Tensor) -> Tensor:
        return self(self.six_d.expand(actions - self._origin(history)))

    def decode(self, history: Tensors, sample: Tensor) -> Tensor:
        return self.six_d.shrink(self.inverse(sample)) + self._origin(history)

    def aligned(self, actions: np.ndarray, recorded: np.ndarray) -> np.ndarray:
        """`actions` with each rotation in the form nearest to the recorded one, so that the two can be subtracted."""
        values, others = torch.tensor(np.broadcast_to(actions, recorded.shape)), torch.tensor(recorded)
        for rotation in self.rotations:
            entries = (..., slice(rotation.start, rotation.start + ROTATION_SIZES[rotation.kind]))
            values[entries] = nearest_form(values[entries], others[entries], rotation.kind)
        return values.numpy()
