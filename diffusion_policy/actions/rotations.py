"""The action's rotations as six numbers each, and its angles as a cosine and a sine."""

from dataclasses import dataclass

from torch import Tensor

from diffusion_policy.actions.base import Codec, CodecConfig
from diffusion_policy.layers import Tensors
from diffusion_policy.layers.rotations import SixD
from diffusion_policy.spec import Spec


@dataclass(frozen=True, kw_only=True)
class RotationsConfig(CodecConfig):
    kind: str = "rotations"

    def build(self, spec: Spec, size: int) -> Codec:
        return Rotations(spec)

    def added_size(self, spec: Spec) -> int:
        return SixD(spec.action).size - spec.action_size


class Rotations(Codec):
    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.six_d = SixD(spec.action)

    def encode(self, actions: Tensor, seen: Tensors) -> Tensor:
        return self.six_d.expand(actions)

    def decode(self, actions: Tensor, seen: Tensors) -> Tensor:
        return self.six_d.shrink(actions)
