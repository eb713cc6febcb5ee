"""The contents of a checkpoint's `config.json`: the configs of the policy's parts, and how it was trained."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from diffusion_policy.actions.base import CodecConfig
from diffusion_policy.configs import Count, Fraction, Width
from diffusion_policy.encoders.base import Detailed, EncoderConfig, Frames, Reporting
from diffusion_policy.errors import SettingsError, require_range
from diffusion_policy.models.chooser import DescriberConfig
from diffusion_policy.models.continuation import ContinuationConfig
from diffusion_policy.models.denoisers import DenoiserConfig
from diffusion_policy.models.objectives import Objective
from diffusion_policy.spec import Feature, Spec


@dataclass(frozen=True, kw_only=True)
class ConditionConfig:
    """The MLP between the encoders and the denoiser."""

    width: Width = 256
    layers: Annotated[int, Meta(ge=0, le=32)] = 4
    """The number of linear layers. With 0, the encoders' outputs go straight to the denoiser."""
    by_step: bool = False
    """Concatenate per-timestep encoder outputs by timestep rather than by encoder, as Chi et al. (2023) do."""


@dataclass(frozen=True, kw_only=True)
class Teamwork:
    """The extra settings of a chooser (see `Choosing`) that several cooperating agents share."""

    agents: tuple[str, ...]
    extras: dict[str, Count]
    """The vectors that the chooser observes and the policy does not, with their sizes."""
    encoders: tuple[EncoderConfig, ...] = ()
    """The encoders of the vectors in `extras`."""
    hold: bool = False
    """Whether the chooser may also hold still, as one more candidate after the sampled chunks."""
    memory: Annotated[int, Meta(ge=0, le=4096)] = 0
    """The width of the chooser's GRU, or 0 if it is not recurrent."""


@dataclass(frozen=True, kw_only=True)
class Choosing:
    """The settings of a policy after practice (RL): it samples `proposals` chunks, and a chooser network picks one."""

    proposals: Annotated[int, Meta(ge=1, le=64)] = 8
    jitter: Fraction = 0.05
    """The standard deviation of each proposal's random shift, in normalised action units."""
    width: Width = 128
    layers: Annotated[int, Meta(ge=1, le=16)] = 3
    offset: Annotated[float, Meta(ge=0, le=2)] = 0.0
    """The largest learnt residual that may be added to a proposal, in normalised action units. 0 turns it off."""
    encoders: tuple[EncoderConfig, ...] = ()
    """The chooser's own encoders, which run after the policy's."""
    describer: DescriberConfig | None = None
    team: Teamwork | None = None


@dataclass(frozen=True)
class Environment:
    """The environment that a policy was trained for, and the arguments to make it with."""

    id: str
    kwargs: dict[str, Any] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)
    """Maps each feature's name to the selection of the environment's observation that supplies it."""


@dataclass(frozen=True, kw_only=True)
class PolicyConfig:
    spec: Spec
    encoders: tuple[EncoderConfig, ...]
    condition: ConditionConfig
    denoiser: DenoiserConfig
    objective: Objective
    codecs: tuple[CodecConfig, ...]
    """The action codecs, in the order in which they encode."""
    continuation: ContinuationConfig | None = None
    chooser: Choosing | None = None
    environment: Environment | None = None
    columns: dict[str, str] = field(default_factory=dict)
    """Maps each feature's name to the selection of the training dataset's columns that it was read from."""
    action_columns: str | None = None
    layout_task: str | None = None
    """A task whose `layout` locates the features in any dataset, in place of `columns` and `action_columns`."""
    task_texts: dict[str, str] = field(default_factory=dict)
    """The text of each task index in the training data, if the policy observes a task index."""
    recipe: dict[str, Any] = field(default_factory=dict)
    """The preset, and the settings that chose the parts. Fine-tuning starts from them."""
    training: dict[str, Any] = field(default_factory=dict)
    """How and on what the policy was trained. For people to read: loading does not depend on it."""
    trained_on: dict[str, int] = field(default_factory=dict)
    """Maps each training episode's hash to the number of its leading steps that were trained on."""
    held_out: tuple[str, ...] | None = None
    """The hashes of the whole episodes that were held out, which fine-tuning holds out too. None if not recorded."""
    usual: dict[str, Any] | None = field(default=None, repr=False)
    """The training statistics of the out-of-distribution alarm, as plain values."""

    def __post_init__(self) -> None:
        if unknown := {name for each in self.encoders for name in each.features} - self.spec.observations.keys():
            raise SettingsError(f"An encoder reads {min(unknown)!r}, which is not observed. Check the spec.")
        if len(self.learnt_steps) < self.spec.pred_horizon and not self.objective.predicts_actions:
            raise SettingsError("Noise cannot be interpolated between steps. Use --objective coarse, or a stride of 1.")
        if self.continuation:
            require_range("continuation.steps", self.continuation.steps, 1, self.spec.full_horizon)

    @property
    def sample_size(self) -> int:
        """The dimension of an action after all codecs have encoded it, which is the denoiser's input dimension."""
        return self.spec.action_size + sum(codec.added_size(self.spec) for codec in self.codecs)

    @property
    def learnt_steps(self) -> list[int]:
        """The steps of a chunk that the denoiser is trained on. It interpolates between them."""
        return self.denoiser.learnt_steps(self.spec.pred_horizon)

    @property
    def traces(self) -> bool:
        """Whether all of the policy's networks are small enough to gain from tracing."""
        return all(part.traces for part in (*self.encoders, self.denoiser))

    @property
    def frames(self) -> dict[str, Frames]:
        """The largest number and size of frames that any encoder reads, for each camera or point cloud."""
        needs = [each.frames(self.spec) for each in self.encoders]
        return {
            name: Frames(*map(max, zip(*(need[name] for need in needs if name in need), strict=True)))
            for name in self.spec.sensors
        }

    @property
    def training_features(self) -> list[str]:
        return list({name: None for each in self.encoders for name in each.training_features()})

    @property
    def encoder_facts(self) -> dict[str, Any]:
        return {
            name: fact for each in self.encoders if isinstance(each, Reporting) for name, fact in each.facts().items()
        }

    @property
    def detail_encoders(self) -> tuple[EncoderConfig, ...]:
        """The encoders that a chooser gets beside the policy's own."""
        return tuple(detail for each in self.encoders if isinstance(each, Detailed) for detail in each.details())

    @property
    def outer_spec(self) -> Spec:
        """The spec for callers: `spec` plus committed steps, a residual's range, and a team's inputs and memory."""
        spec, team = self.spec, self.chooser.team if self.chooser else None
        if self.continuation:
            spec = replace(spec, prefix_steps=self.continuation.steps)
        if self.chooser and self.chooser.offset and (action := spec.action).low:
            # Practice may move an action beyond the demonstrations, by this fraction of half their range.
            ends = np.array([action.low, action.high])
            room = self.chooser.offset * (ends[1] - ends[0]) / 2
            low, high = map(tuple, (ends + np.array([-room, room])).tolist())
            change = action.change and tuple((action.change + room).tolist())
            spec = replace(spec, action=replace(action, low=low, high=high, change=change))
        if team is None:
            return spec
        observations = spec.observations | {name: Feature("vector", (size,)) for name, size in team.extras.items()}
        memory_size = team.memory and team.memory + spec.action_horizon * self.sample_size
        return replace(spec, observations=observations, agents=team.agents, memory_size=memory_size)
