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
"""Episode index -> the homography (3, 3) from a pixel in the camera's usual view to the same point in that episode."""


@dataclass(frozen=True)
class Demonstrations:
    """The training data that encoders and codecs are fitted to, unnormalised and on the CPU.

    A row is one timestep of the dataset, and a segment is a run of consecutive training rows within one episode.
    """

    rows: Tensors
    """Each observed vector at the training rows, (rows, size)."""
    history: Tensors
    """Each observed vector, (windows, obs_horizon, size), in windows that together cover the training rows."""
    actions: Tensor
    """The actions of the windows in `history`, (windows, pred_horizon, size)."""
    segments: np.ndarray
    """(segments, 2): the first row of each training segment in the dataset, and the row after its last."""
    take: Callable[[str, Tensor], Tensor]
    """`take(name, rows)` reads a feature at the given row indices. Frames are already resized for the encoders."""
    tasks: np.ndarray | None = None
    """(segments,): the index of each segment's instruction in `embeddings`. None without language instructions."""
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
    """For each camera, the homographies by which `take` corrects episodes recorded from another camera position."""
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

        All instructions that occur in only one episode are treated as different wordings of a single task.
        """
        tasks = np.zeros(len(self.segments), np.int64) if self.tasks is None else self.tasks
        tasks = np.where(np.bincount(tasks)[tasks] > 1, tasks, -1)
        partial = np.zeros(len(tasks), bool) if self.corrections is None else self.corrections
        groups = (tasks == task for task in np.unique(tasks))
        return [(self.segments[own & ~partial], self.segments[own & partial]) for own in groups]

    def spread_rows(self) -> Tensor:
        """The indices of up to `SPREAD_ROWS` random training rows, which are the same on every call."""
        rows = self.training_rows
        return rows[np.random.default_rng(0).permutation(len(rows))[:SPREAD_ROWS]]

    def joined(self, vectors: Iterable[str]) -> Tensor:
        """The named vectors concatenated, (rows, size), for all rows of the dataset up to the last training row."""
        return torch.cat([self.take(name, torch.arange(int(self.segments.max()))) for name in vectors], -1)

    def motion(self, vectors: Iterable[str]) -> np.ndarray:
        """Each row's `vectors` and action, concatenated and scaled to comparable units, to align episodes in time."""
        columns = self.joined(vectors), self.joined([ACTIONS])
        return torch.cat([each / balanced_spread(each[self.training_rows]) for each in columns], -1).numpy()


class Frames(NamedTuple):
    """The frames that an encoder needs of a sensor, so that no more are decoded or copied."""

    latest: int
    """The number of most recent frames that the encoder reads."""
    size: tuple[int, int]
    """The frames' height and width in pixels, or the shape of a point cloud."""


class Encoder(nn.Module):
    """A network that turns the histories of some features into a vector."""

    size: int
    """The length of the output."""

    def fit(self, data: Demonstrations) -> None:
        """Fit any normalisation statistics to the demonstrations, and store them in the module's buffers."""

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
        """Return one tuple of features for each encoder that `--encoder KIND` makes. Other vectors are only scaled."""
        return [(name,) for name in spec.images]

    def frames(self, spec: Spec) -> dict[str, Frames]:
        """Return the frames needed from each camera or point cloud. The default is all observed frames at full size."""
        shapes = {name: spec.observations[name].shape for name in spec.sensors if name in self.features}
        return {name: Frames(spec.obs_horizon, (shape[0], shape[1])) for name, shape in shapes.items()}

    def training_features(self) -> tuple[str, ...]:
        """The features that the encoder reads in training, which may include training-only labels (`Layout.extras`)."""
        return self.features


class Auxiliary(nn.Module):
    """A network inside an encoder that learns from a loss of its own, on batches of single steps."""

    name: str
    """The prefix of the network's logged metrics, NAME_loss and NAME_error."""
    features: tuple[str, ...]
    rate_gain = 1.0
    """The network's learning rate, as a multiple of the run's."""

    def loss(self, history: Tensors) -> Tensor:
        raise NotImplementedError

    def error(self, history: Tensors) -> float:
        raise NotImplementedError


@dataclass(frozen=True)
class Survey:
    """The result of `SurveyedConfig.survey`, which analyses the demonstrations before the encoder is built."""

    config: EncoderConfig
    """The config with the findings filled in, such as the number of hands. Its `frames` must not change."""
    weights: Tensors = field(default_factory=dict)
    """The entries of the encoder's state dict that the survey has already fitted."""


class SurveyedConfig(EncoderConfig):
    """The config of an encoder whose architecture depends on the data, such as on the number of hands in view.

    The first of `features` is a camera or a point cloud. The rest are state vectors, which this encoder uses only to
    locate the hands, so they also get a separate encoder.
    """

    storable: ClassVar[bool] = False
    """Whether training may freeze the encoder and cache its output. If so, `forward` must accept `demonstrated`."""

    def survey(self, data: Demonstrations, earlier: Sequence[Survey]) -> Survey | None:
        """Analyse the demonstrations, given the earlier encoders' results. Return None to leave this encoder out."""
        raise NotImplementedError


@runtime_checkable
class Augmented(Protocol):
    def transforms(self, data: Demonstrations) -> list[Transform]:
        """The transforms that this encoder needs applied to each training batch."""


@runtime_checkable
class Precomputing(Protocol):
    def precompute(self, data: Demonstrations) -> Tensors:
        """Compute columns (rows, ...) before training, with keys from `precomputed`.

        A training batch then holds each column's value at the latest observed step of each window.
        """


@runtime_checkable
class Illustrated(Protocol):
    def picture(self, data: Demonstrations) -> np.ndarray | None:
        """An RGB picture of what this encoder found in the demonstrations, for the run folder."""


@runtime_checkable
class Reporting(Protocol):
    def facts(self) -> dict[str, Any]:
        """Return the entries that this config's encoder adds to the policy's `about`, for reports and controllers."""


@runtime_checkable
class Detailed(Protocol):
    def details(self) -> tuple[EncoderConfig, ...]:
        """Return extra encoders for the chooser, which ranks sampled chunks and may need a more detailed input."""


def precomputed(name: str) -> str:
    """The key under which a training batch holds a value that was computed from the recorded frames beforehand."""
    return f"precomputed/{name}"


def is_precomputed(key: str) -> bool:
    return key.startswith(precomputed(""))
