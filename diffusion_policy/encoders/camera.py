"""The encoder that passes one camera's frames through any image backbone."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta
from torch import Tensor, nn

from diffusion_policy.configs import Fraction
from diffusion_policy.encoders.base import Encoder, EncoderConfig, Frames
from diffusion_policy.errors import SettingsError
from diffusion_policy.models.layers import Tensors
from diffusion_policy.models.layers.images import ImageInput, Levels
from diffusion_policy.runtime.frame_sizes import shrunk_size
from diffusion_policy.spec import Spec

MIN_SIDE_PX = 4


def encoding_key(camera: str) -> str:
    """The key under which a camera's encoder adds its output to the observation dict, for later encoders."""
    return f"encoding/{camera}"


@dataclass(frozen=True, kw_only=True)
class CameraConfig(EncoderConfig):
    """The base config of an image encoder. A subclass gives a `kind`, any fields of its own, and `backbone`."""

    features: tuple[str, ...]
    image_size: Annotated[int, Meta(ge=8, le=4096)] | None = None
    crop_ratio: Annotated[float, Meta(ge=0.1, le=1)] = 1.0
    colour_jitter: Fraction = 0.0
    levels: Levels = "unit"
    latest_frame_only: bool = True

    def backbone(self) -> tuple[nn.Module, int]:
        """Return a network from float images (batch, 3, height, width) to (batch, size), and that size."""
        raise NotImplementedError

    def frames(self, spec: Spec) -> dict[str, Frames]:
        name = self.features[0]
        height, width = size = shrunk_size(spec.observations[name].shape, self.image_size)
        if round(min(size) * self.crop_ratio) < MIN_SIDE_PX:
            raise SettingsError(
                f"{name!r} is read at {width} x {height} pixels, which at a crop ratio of {self.crop_ratio:g} leaves "
                f"a side under {MIN_SIDE_PX}. Use larger frames, or raise --crop-ratio or --image-size."
            )
        return {name: Frames(1 if self.latest_frame_only else spec.obs_horizon, size)}

    def build(self, spec: Spec) -> Encoder:
        return CameraEncoder(self, spec)


class CameraEncoder(Encoder):
    def __init__(self, config: CameraConfig, spec: Spec) -> None:
        super().__init__()
        [(self.name, (self.latest, frame_size))] = config.frames(spec).items()
        self.input = ImageInput(config.crop_ratio, config.levels, frame_size, config.colour_jitter)
        self.backbone, size = config.backbone()
        self.size, self.stepwise = self.latest * size, self.latest == spec.obs_horizon

    def forward(self, seen: Tensors) -> Tensor:
        images = self.input(seen[self.name][:, -self.latest :].flatten(0, 1))
        output = seen[encoding_key(self.name)] = self.backbone(images).float().reshape(-1, self.size)
        return output
