"""Everything about a policy but its weights. Free of torch, because the command line is built from it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from diffusion_policy.errors import SettingsError
from diffusion_policy.features.scene import PlanarScene
from diffusion_policy.spec import Spec

SamplerName = Literal["euler", "ddpm", "ddim"]
MAX_WIDTH = 4096
MAX_SAMPLING_STEPS = 1000


def require_range(name: str, value: float, low: float, high: float = float("inf")) -> None:
    if not low <= value <= high or value == float("inf"):
        allowed = f"at least {low:g}" if high == float("inf") else f"{low:g} to {high:g}"
        raise SettingsError(f"{name} is {value}. Use {allowed}.")


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The networks, and how they are sampled."""

    encoder: Literal["compact", "resnet18", "none"] = "compact"
    """The image encoder. With none, the policy observes vectors only."""
    keypoints: int = 16
    """Spatial-softmax keypoints an image. With 0, the ResNet averages its last map instead."""
    latest_frame_only: bool = True
    """Encode only the newest frame of the history."""
    crop_ratio: float = 1.0
    """The share of each image side to keep: a random crop in training, the centre afterwards."""
    signed_images: bool = False
    """Scale images to [-1, 1] rather than [0, 1]."""
    body_frame: bool = False
    """Where the task declares a body and the data holds its pose, plan in the body's frame. With a camera, a locator
    learns that pose from the frames, in place of the encoder."""
    locator_width: int = 32
    """Channels of the locator."""
    relative_points: bool = True
    """Where the task declares an effector, also describe the scene as seen from it."""
    relative_actions: bool = True
    """Where the task declares an effector, predict offsets from it rather than min-max scaled actions."""
    condition_width: int = 256
    """Width of the MLP between the observation features and the denoiser."""
    condition_layers: int = 4
    """Its depth. With 0, the features go straight to the denoiser."""
    denoiser: Literal["compact", "unet"] = "compact"
    """The compact UNet, or the paper's ConditionalUnet1D."""
    widths: tuple[int, ...] = (64, 128)
    """The denoiser's width at each level."""
    kernel_size: int = 3
    """The denoiser's kernel along time."""
    token_steps: int = 2
    """Time steps that the compact UNet folds into one token."""
    time_size: int = 32
    """Size of the diffusion time's embedding."""
    objective: Literal["flow", "noise", "velocity"] = "flow"
    """Flow matching, noise prediction or v-prediction."""
    diffusion_steps: int = 100
    """Noise levels of the noise and velocity objectives."""
    sampler: SamplerName | None = None
    """By default euler for flow, ddpm for noise and ddim for velocity."""
    sampling_steps: int | None = None
    """By default 4 for euler, 10 for ddim, and every noise level for ddpm."""

    def __post_init__(self) -> None:
        require_range("keypoints", self.keypoints, int(self.encoder == "compact"), 512)
        require_range("crop_ratio", self.crop_ratio, 0.1, 1)
        require_range("locator_width", self.locator_width, 2, MAX_WIDTH)
        require_range("condition_width", self.condition_width, 1, MAX_WIDTH)
        require_range("condition_layers", self.condition_layers, 0, 32)
        require_range("The number of widths", len(self.widths), 1, 6)
        for width in self.widths:
            require_range("A width", width, 8, MAX_WIDTH)
            if width % 8:
                raise SettingsError(f"A width is {width}. Use multiples of 8.")
        if self.kernel_size not in range(1, 16, 2):
            raise SettingsError(f"kernel_size is {self.kernel_size}. Use an odd number from 1 to 15.")
        if self.time_size not in range(4, 1025, 2):
            raise SettingsError(f"time_size is {self.time_size}. Use an even number from 4 to 1024.")
        require_range("token_steps", self.token_steps, 1, 64)
        require_range("diffusion_steps", self.diffusion_steps, 2, MAX_SAMPLING_STEPS)
        self.sampling()

    def sampling(self, sampler: SamplerName | None = None, steps: int | None = None) -> tuple[SamplerName, int]:
        """The sampler and step count in force: the arguments, or else this architecture's."""
        suitable: dict[str, list[SamplerName]] = {
            "flow": ["euler"],
            "noise": ["ddpm", "ddim"],
            "velocity": ["ddim", "ddpm"],
        }
        choices = suitable[self.objective]
        own = self.sampler or choices[0]
        sampler = sampler or own
        if sampler not in choices:
            raise SettingsError(
                f"The {sampler} sampler does not suit the {self.objective} objective. Use {' or '.join(choices)}."
            )
        if steps is None and sampler == own:
            steps = self.sampling_steps
        if steps is None:
            steps = {"euler": 4, "ddim": min(10, self.diffusion_steps), "ddpm": self.diffusion_steps}[sampler]
        require_range("sampling_steps", steps, 1, MAX_SAMPLING_STEPS if sampler == "euler" else self.diffusion_steps)
        return sampler, steps


@dataclass(frozen=True)
class Environment:
    """The environment that a policy was trained for, and the arguments to make it with."""

    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class PolicyConfig:
    spec: Spec
    model: Architecture
    scene: PlanarScene | None = None
    environment: Environment | None = None
    training: dict[str, Any] = field(default_factory=dict)
    """How and on what the policy was trained. For people to read: loading does not depend on it."""
