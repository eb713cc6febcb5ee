"""The base classes of an action codec and its config."""

from typing import Self

from torch import Tensor, nn

from diffusion_policy.configs import PartConfig
from diffusion_policy.models.layers import Tensors
from diffusion_policy.spec import Spec


class Codec(nn.Module):
    """Converts actions (batch, steps, size). `seen` holds the observations and the encoders' named outputs."""

    def fit(self, actions: Tensor) -> None:
        """Fit any scaling to the actions of the training windows, as the earlier codecs encode them."""

    def encode(self, actions: Tensor, seen: Tensors) -> Tensor:
        raise NotImplementedError

    def decode(self, actions: Tensor, seen: Tensors) -> Tensor:
        raise NotImplementedError


class CodecConfig(PartConfig):
    table = "codecs"
    traces = True

    def build(self, spec: Spec, size: int) -> Codec:
        """Make the codec for actions that have `size` entries once the earlier codecs have encoded them."""
        raise NotImplementedError

    def added_size(self, spec: Spec) -> int:
        """The number of entries that encoding adds to an action."""
        return 0

    def fine_tuned(self, spec: Spec) -> Self:
        """The config to use for fine-tuning on data whose robot profile is in `spec`."""
        return self

    def paths(self) -> tuple[str, ...]:
        """The vectors whose recorded values the codec reads at every step of a training window, under `path_of`."""
        return ()

    def facts(self) -> dict[str, object]:
        """What a controller has to know about this codec."""
        return {}
