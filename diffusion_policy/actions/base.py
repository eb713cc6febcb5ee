"""What a policy asks of an action codec. Actions are (batch, steps, size); `seen` is as the encoders left it."""

from typing import Self

from torch import Tensor, nn

from diffusion_policy.configs import PartConfig
from diffusion_policy.models.layers import Tensors
from diffusion_policy.spec import Spec


class Codec(nn.Module):
    def fit(self, actions: Tensor) -> None:
        """From the training windows, as the earlier codecs encode them."""

    def encode(self, actions: Tensor, seen: Tensors) -> Tensor:
        raise NotImplementedError

    def decode(self, actions: Tensor, seen: Tensors) -> Tensor:
        raise NotImplementedError


class CodecConfig(PartConfig):
    table = "codecs"
    traces = True

    def build(self, spec: Spec, size: int) -> Codec:
        """`size` is that of the actions that reach it."""
        raise NotImplementedError

    def added_size(self, spec: Spec) -> int:
        return 0

    def fine_tuned(self, spec: Spec) -> Self:
        """For further training on data whose profile is in `spec`."""
        return self

    def paths(self) -> tuple[str, ...]:
        """The vectors whose recorded values it reads at every step of a training window, under `path_of`."""
        return ()

    def facts(self) -> dict[str, object]:
        """What a controller should know."""
        return {}
