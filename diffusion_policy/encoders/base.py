"""The base classes of an encoder and its config, and the data that an encoder is fitted to.

A new encoder needs only `EncoderConfig` and `Encoder`. The classes after those are optional.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn

from diffusion_policy.configs import PartConfig
from diffusion_policy.models.augmentation import ACTIONS, Transform
from diffusion_policy.models.layers import Tensors, balanced_spread
from diffusion_policy.spec import Spec

T = TypeVar("T")
SPREAD_ROWS = 48
Warps = dict[int, np.ndarray]
"""For each episode, the homography (3, 3) from a pixel of the common view to a pixel of the episode's own frames."""


@dataclass(frozen=True)
class Demonstrations:
    """The training rows of a dataset, unscaled and on the CPU. Encoders and codecs are fitted to them."""

    rows: Tensors
    """Each observed vector at the training rows, (rows, size)."""
    history: Tensors
    """Each observed vector, (windows, obs_horizon, size), in windows that together cover the training rows."""
    actions: Tensor
    """The actions of those windows, (windows, pred_horizon, size)."""
    segments: np.ndarray
    """(segments, 2): the first row of each training segment in the dataset, and the row after its last."""
    take: Callable[[str, Tensor], Tensor]
    """Reads a feature at any rows of the dataset. Frames have the size that the encoders ask for."""
    tasks: np.ndarray | None = None
    """(segments,): the number of each segment's instruction, if the policy observes instructions."""
    embeddings: Tensor | None = None
    """The instructions' embeddings, (instructions, size)."""
    corrections: np.ndarray | None = None
    """bool (segments,): the segments that are only a part of an episode, such as a human's correction."""
    mixed: bool = False
    """Whether work on the CPU may use bfloat16."""
    episodes: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))
    """(episodes, 2): the first row of every episode of the dataset, and the row after its last."""
    spec: Spec | None = None
    warps: dict[str, Warps] = field(default_factory=dict)
    """For each camera, the warps that `take` applies to episodes that were recorded from another place."""
    _cache: dict[Hashable, Any] = field(default_factory=dict, repr=False)

    def cached(self, function: Callable[..., T], *arguments: Hashable) -> T:
        """Return `function(self, *arguments)`, computed only once. Copies made by `replace` reuse the result."""
        if (key := (function, *arguments)) not in self._cache:
            self._cache[key] = function(self, *arguments)
        return self._cache[key]

    @property
    def training_rows(self) -> Tensor:
        return torch.cat([torch.arange(start, stop) for start, stop in self.segments.tolist()])

    def segments_by_task(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each task, its segments that cover a whole episode, and its corrections. Both are (segments, 2).

        Instructions that were each given in only one episode are taken for wordings of one task.
        """
        tasks = np.zeros(len(self.segments), np.int64) if self.tasks is None else self.tasks
        tasks = np.where(np.bincount(tasks)[tasks] > 1, tasks, -1)
        partial = np.zeros(len(tasks), bool) if self.corrections is None else self.corrections
        groups = (tasks == task for task in np.unique(tasks))
        return [(self.segments[own & ~partial], self.segments[own & partial]) for own in groups]

    def spread_rows(self) -> Tensor:
        """A few dozen random training rows, which are the same on every call."""
        rows = self.training_rows
        return rows[np.random.default_rng(0).permutation(len(rows))[:SPREAD_ROWS]]

    def joined(self, vectors: Iterable[str]) -> Tensor:
        """The named vectors side by side, (rows, size), for all rows of the dataset up to the last training row."""
        return torch.cat([self.take(name, torch.arange(int(self.segments.max()))) for name in vectors], -1)

    def motion(self, vectors: Iterable[str]) -> np.ndarray:
        """The joined state and action of each row, scaled to comparable units, for aligning episodes in time."""
        columns = self.joined(vectors), self.joined([ACTIONS])
        return torch.cat([each / balanced_spread(each[self.training_rows]) for each in columns], -1).numpy()


class Frames(NamedTuple):
    """The frames that an encoder needs of a sensor, so that no more are decoded or copied."""

    latest: int
    """How many of the latest frames it reads."""
    size: tuple[int, int]
    """Their height and width, or the shape of a point cloud."""


class Encoder(nn.Module):
    """A network that turns the histories of some features into a vector."""

    size: int
    """The length of the output."""

    def fit(self, data: Demonstrations) -> None:
        """Fit any scaling to the demonstrations, and keep it in buffers."""

    def forward(self, seen: Tensors) -> Tensor:
        """Return (batch, size) from unscaled histories, name -> (batch, steps, ...), with the oldest step first.

        An encoder may add named outputs to `seen`, for later encoders and for the codecs.
        """
        raise NotImplementedError


class EncoderConfig(PartConfig):
    """The stored settings of an encoder. A subclass is a frozen dataclass with a `kind` and `features`."""

    table = "encoders"
    selectable: ClassVar[bool] = True
    """Whether `--encoder` offers this kind. Otherwise a recipe or an importer adds it, and fills in its fields."""
    features: tuple[str, ...]
    """The names of the observations that the encoder reads."""

    def build(self, spec: Spec) -> Encoder:
        raise NotImplementedError

    @classmethod
    def groups(cls, spec: Spec) -> list[tuple[str, ...]]:
        """The features of each encoder that `--encoder KIND` makes. Vectors that are in no group are just scaled."""
        return [(name,) for name in spec.images]

    def frames(self, spec: Spec) -> dict[str, Frames]:
        """What the encoder reads of each sensor. By default, every observed frame at its full size."""
        shapes = {name: spec.observations[name].shape for name in spec.sensors if name in self.features}
        return {name: Frames(spec.obs_horizon, (shape[0], shape[1])) for name, shape in shapes.items()}

    def training_features(self) -> tuple[str, ...]:
        """The features that the encoder reads in training. They may include a layout's extras."""
        return self.features


class Auxiliary(nn.Module):
    """A network inside an encoder that learns from a loss of its own, on batches of single steps."""

    name: str
    """Its metrics are NAME_loss and NAME_error."""
    features: tuple[str, ...]
    rate_gain = 1.0
    """The multiple of the run's learning rate at which it learns."""

    def loss(self, history: Tensors) -> Tensor:
        raise NotImplementedError

    def error(self, history: Tensors) -> float:
        raise NotImplementedError


@dataclass(frozen=True)
class Survey:
    """What a `SurveyedConfig` found in the demonstrations."""

    config: EncoderConfig
    """The config with the findings filled in, such as the number of hands. It must need the same frames."""
    weights: Tensors = field(default_factory=dict)
    """The entries of the encoder's state dict that the survey has already fitted."""


class SurveyedConfig(EncoderConfig):
    """The config of an encoder whose shape depends on what the demonstrations show.

    Its first feature is a sensor. The others are vectors that only say where the hands are, so they also get an encoder
    of their own.
    """

    storable: ClassVar[bool] = False
    """Whether the encoder can be frozen and its output stored. Its `forward` then takes the keyword `demonstrated`."""

    def survey(self, data: Demonstrations, earlier: Sequence[Survey]) -> Survey | None:
        """Search the demonstrations, given the surveys of earlier encoders. None leaves this encoder out."""
        raise NotImplementedError


@runtime_checkable
class Augmented(Protocol):
    def transforms(self, data: Demonstrations) -> list[Transform]:
        """The transforms that this encoder needs applied to each training batch."""


@runtime_checkable
class Precomputing(Protocol):
    def precompute(self, data: Demonstrations) -> Tensors:
        """Columns (rows, ...) under `precomputed` names. A training batch holds their values at its latest step."""


@runtime_checkable
class Illustrated(Protocol):
    def picture(self, data: Demonstrations) -> np.ndarray | None:
        """An RGB picture of what this encoder found in the demonstrations, for the run folder."""


@runtime_checkable
class Reporting(Protocol):
    def facts(self) -> dict[str, Any]:
        """What reports and controllers should know about the encoder of this config."""


@runtime_checkable
class Detailed(Protocol):
    def details(self) -> tuple[EncoderConfig, ...]:
        """The encoders that this config adds to a chooser, which may need a finer view than the denoiser does."""


def precomputed(name: str) -> str:
    """The key under which a training batch holds a value that was computed from the recorded frames beforehand."""
    return f"precomputed/{name}"


def is_precomputed(key: str) -> bool:
    return key.startswith(precomputed(""))
