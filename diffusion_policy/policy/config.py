"""Everything about a policy but its weights. Free of torch, because the command line is built from it."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from diffusion_policy.errors import SettingsError
from diffusion_policy.features.scene import ROTATION_SIZES, Anchor, Contacts, PlanarScene, Rotation
from diffusion_policy.spec import Feature, Spec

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

    encoder: Literal["compact", "resnet18", "pretrained", "none"] = "compact"
    """The image encoder: resnet18 starts from scratch, pretrained from ImageNet. With none, vectors only."""
    encoder_width: int = 64
    """Channels of the compact encoder."""
    image_size: int | None = None
    """Shrink frames until no side is longer than this, before any crop."""
    colour_jitter: float = 0.0
    """In training, change brightness, contrast and saturation by up to this share."""
    motion: bool = False
    """Also give the network each vector's change from step to step, scaled by itself."""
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
    """Where actions are offsets from an effector, also describe the keypoints as seen from it."""
    relative_actions: bool = True
    """Predict offsets from the task's effector, or from an observation that the actions track."""
    condition_width: int = 256
    """Width of the MLP between the observation features and the denoiser."""
    condition_layers: int = 4
    """Its depth. With 0, the features go straight to the denoiser."""
    denoiser: Literal["compact", "unet", "transformer"] = "compact"
    """The compact UNet, or the paper's ConditionalUnet1D or transformer."""
    transformer_width: int = 256
    """The transformer's width."""
    transformer_layers: int = 8
    """Its depth."""
    transformer_dropout: float = 0.1
    """Its dropout."""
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
        require_range("encoder_width", self.encoder_width, 2, MAX_WIDTH)
        if self.image_size is not None:
            require_range("image_size", self.image_size, 8, MAX_WIDTH)
        require_range("colour_jitter", self.colour_jitter, 0, 1)
        require_range("transformer_layers", self.transformer_layers, 1, 64)
        require_range("transformer_dropout", self.transformer_dropout, 0, 0.9)
        require_range("crop_ratio", self.crop_ratio, 0.1, 1)
        require_range("locator_width", self.locator_width, 2, MAX_WIDTH)
        require_range("condition_width", self.condition_width, 1, MAX_WIDTH)
        require_range("condition_layers", self.condition_layers, 0, 32)
        require_range("The number of widths", len(self.widths), 1, 6)
        for width in (*self.widths, self.transformer_width):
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


@dataclass(frozen=True, kw_only=True)
class Teamwork:
    """What a chooser has when it is shared by the agents of a team."""

    agents: tuple[str, ...]
    extras: dict[str, int]
    """Vectors that it observes and the policy does not, with their sizes."""
    places: tuple[str, ...] = ()
    """Those of them that are points of the planar scene."""
    hold: bool = False
    """Whether holding still is a last choice, after the proposals."""
    memory: int = 0
    """The width of its GRU, if it is recurrent."""

    def __post_init__(self) -> None:
        require_range("memory", self.memory, 0, MAX_WIDTH)
        for name, size in self.extras.items():
            require_range(f"The size of {name}", size, 1, 16 * MAX_WIDTH)
        if any(self.extras.get(name) != 2 for name in self.places):
            raise SettingsError("Each of a team's places must be one of its extras, of size 2. Check the config.")


@dataclass(frozen=True, kw_only=True)
class Choosing:
    """How a policy that has practised proposes chunks, and the network that picks one."""

    proposals: int = 8
    jitter: float = 0.05
    """The spread of each proposal's random shift, in the denoiser's units."""
    width: int = 128
    layers: int = 3
    offset: float = 0.0
    """How far a learned offset may move a proposal, in the same units."""
    contacts: Contacts | None = None
    team: Teamwork | None = None

    def __post_init__(self) -> None:
        require_range("proposals", self.proposals, 1, 64)
        require_range("jitter", self.jitter, 0, 1)
        require_range("width", self.width, 2, MAX_WIDTH)
        require_range("layers", self.layers, 1, 16)
        require_range("offset", self.offset, 0, 2)


@dataclass(frozen=True)
class Environment:
    """The environment that a policy was trained for, and the arguments to make it with."""

    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)
    """The policy's feature -> a selection from the environment's observation."""


@dataclass(frozen=True, kw_only=True)
class PolicyConfig:
    spec: Spec
    model: Architecture
    scene: PlanarScene | None = None
    anchor: Anchor | None = None
    rotations: tuple[Rotation, ...] = ()
    chooser: Choosing | None = None
    environment: Environment | None = None
    columns: dict[str, str] = field(default_factory=dict)
    """Each feature -> its selection from the training data."""
    action_columns: str | None = None
    training: dict[str, Any] = field(default_factory=dict)
    """How and on what the policy was trained. For people to read: loading does not depend on it."""
    trained_on: dict[str, int] = field(default_factory=dict)
    """An episode's mark -> how many of its first steps training saw."""

    def __post_init__(self) -> None:
        sizes = {name: self.spec.observations[name].shape[0] for name in self.spec.vectors}
        spans = [(each.feature, each.start, each.start + ROTATION_SIZES[each.kind]) for each in self.rotations]
        spans += [(self.anchor.feature, self.anchor.start, self.anchor.stop)] if self.anchor else []
        for name, start, stop in spans:
            if not 0 <= start < stop <= (self.spec.action_size if name is None else sizes.get(name, 0)):
                raise SettingsError(f"{name or 'The action'} has no entries {start} to {stop}. Check the spec.")

    @property
    def outer_spec(self) -> Spec:
        """What callers see. `spec` is the single agent's, which proposes; a team's chooser may need more."""
        spec, team = self.spec, self.chooser.team if self.chooser else None
        if team is None:
            return spec
        observations = spec.observations | {name: Feature("vector", (size,)) for name, size in team.extras.items()}
        turns = [each.kind for each in self.rotations if each.feature is None]
        chunk_size = spec.action_horizon * (spec.action_size + sum(6 - ROTATION_SIZES[kind] for kind in turns))
        memory_size = team.memory and team.memory + chunk_size
        return replace(spec, observations=observations, agents=team.agents, memory_size=memory_size)
