"""The base classes of an action codec and its config."""

from typing import Self

from torch import Tensor, nn

from diffusion_policy.configs import PartConfig
from diffusion_policy.models.layers import Tensors
from diffusion_policy.spec import Spec


class Codec(nn.Module):
    """Converts recorded actions (batch, steps, size) to the form that the denoiser learns, and back.

    `seen` maps names to the observation histories, and to any named outputs that the encoders have added.
    """

    def fit(self, actions: Tensor) -> None:
        """Fit any scaling to the training `actions` (windows, steps, size), already encoded by the earlier codecs."""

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
        """Name the observed vectors that training must supply for every step of a chunk, under `path_key(name)`."""
        return ()

    def facts(self) -> dict[str, object]:
        """Return the entries that the codec adds to the policy's `about`, for the controller that executes chunks."""
        return {}
