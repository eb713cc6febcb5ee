"""Actions as offsets from an observation."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from diffusion_policy.actions.base import Codec, CodecConfig
from diffusion_policy.errors import SettingsError
from diffusion_policy.layers import Tensors
from diffusion_policy.layers.rotations import wrapped
from diffusion_policy.spec import Spec


@dataclass(frozen=True, kw_only=True)
class OffsetsConfig(CodecConfig):
    """The action's leading entries, less the latest values of `feature` from `start` to `stop`."""

    kind: str = "offsets"
    feature: str
    start: int
    stop: int
    skipped: tuple[int, ...] = ()
    """Entries of the action that stay as they are, such as a gripper between two arms."""

    def build(self, spec: Spec, size: int) -> Codec:
        known = spec.observations[self.feature].shape[0] if self.feature in spec.vectors else 0
        if not 0 <= self.start < self.stop <= min(known, self.start + size) or set(self.skipped) - set(range(size)):
            raise SettingsError(f"{self.feature} has no entries {self.start} to {self.stop} to offset. Check the spec.")
        return Offsets(self, spec)

    def covers(self, spec: Spec) -> bool:
        """Whether an offset of zero means holding still."""
        return self.stop - self.start == spec.action_size and not (spec.action.rotations or self.skipped)


class Offsets(Codec):
    mask: Tensor

    def __init__(self, config: OffsetsConfig, spec: Spec) -> None:
        super().__init__()
        self.name, self.entries, self.whole = config.feature, slice(config.start, config.stop), config.covers(spec)
        mask = torch.ones(spec.action_size)
        mask[list(config.skipped)] = 0
        # The difference of two 3-D rotations' numbers is no rotation. That of two angles is an angle.
        for rotation in spec.action.rotations:
            if rotation.learnt and rotation.kind != "angle":
                mask[rotation.entries] = 0
        self.angles = [each for each in spec.action.rotations if each.learnt and each.kind == "angle"]
        self.register_buffer("mask", mask, persistent=False)

    def _origin(self, seen: Tensors) -> Tensor:
        origin = seen[self.name][:, -1:, self.entries]
        return origin if self.whole else functional.pad(origin, (0, len(self.mask) - origin.shape[-1])) * self.mask

    def encode(self, actions: Tensor, seen: Tensors) -> Tensor:
        return actions - self._origin(seen)

    def decode(self, actions: Tensor, seen: Tensors) -> Tensor:
        actions = actions + self._origin(seen)
        for each in self.angles:
            before, angle, after = (
                actions[..., : each.start],
                actions[..., each.entries],
                actions[..., each.start + 1 :],
            )
            actions = torch.cat([before, wrapped(angle, each), after], -1)
        return actions
