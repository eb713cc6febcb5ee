"""What a policy asks of an encoder."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from diffusion_policy.configs import PartConfig
from diffusion_policy.models.augmentation import ACTIONS, Transform
from diffusion_policy.models.layers import Tensors, balanced_spread
from diffusion_policy.spec import Spec

SPREAD_ROWS = 48
DEMONSTRATED = "the frames are from the demonstrations"
"""If `seen` has this key, no camera has been moved."""
Warps = dict[int, np.ndarray]
"""By episode, the homography (3, 3) from a pixel of the common view to that of the episode's own frames."""


@dataclass(frozen=True)
class Demonstrations:
    """What a part may fit itself to before training: the training rows alone, raw and on the CPU."""

    rows: Tensors
    """Each vector, (rows, size)."""
    history: Tensors
    """Each vector, (windows, obs_horizon, size), in windows that together cover those rows."""
    actions: Tensor
    """(windows, pred_horizon, size)."""
    stretches: np.ndarray
    """(episodes, 2): the first row of each training episode in the dataset, and the one after its last."""
    take: Callable[[str, Tensor], Tensor]
    """A feature's values at any rows of the dataset. Frames have the size that the encoders ask for."""
    tasks: np.ndarray | None = None
    """(episodes,): the number of each one's instruction, if the policy observes one."""
    embeddings: Tensor | None = None
    """(instructions, size)."""
    findings: dict[str, Any] = field(default_factory=dict)
    """By feature, what a config's survey leaves for its encoder's `fit`."""
    corrections: np.ndarray | None = None
    """bool (episodes,): which stretches are only the corrected part of one."""
    mixed: bool = False
    """Whether work on the CPU may use bfloat16."""
    episodes: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))
    """(episodes, 2): as `stretches`, for every whole episode of the dataset."""
    spec: Spec | None = None
    warps: dict[str, Warps] = field(default_factory=dict)
    """By camera, what `take` does to the episodes that were recorded from another place."""

    @property
    def training_rows(self) -> Tensor:
        return torch.cat([torch.arange(start, stop) for start, stop in self.stretches.tolist()])

    def stretches_by_task(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Of each task: those that go from its start to its end, and the corrections.

        Instructions that were each given in only one episode are taken for wordings of one task.
        """
        tasks = np.zeros(len(self.stretches), np.int64) if self.tasks is None else self.tasks
        tasks = np.where(np.bincount(tasks)[tasks] > 1, tasks, -1)
        partial = np.zeros(len(tasks), bool) if self.corrections is None else self.corrections
        groups = (tasks == task for task in np.unique(tasks))
        return [(self.stretches[own & ~partial], self.stretches[own & partial]) for own in groups]

    def spread_rows(self) -> Tensor:
        """A few dozen training rows, the same each time."""
        rows = self.training_rows
        return rows[np.random.default_rng(0).permutation(len(rows))[:SPREAD_ROWS]]

    def joined(self, vectors: Iterable[str]) -> Tensor:
        """Side by side, (rows, size), for all rows of the dataset up to the last training row."""
        return torch.cat([self.take(name, torch.arange(int(self.stretches.max()))) for name in vectors], -1)

    def motion(self, vectors: Iterable[str]) -> np.ndarray:
        """The state and the action of those rows, in units that may be compared, for aligning episodes in time."""
        columns = self.joined(vectors), self.joined([ACTIONS])
        return torch.cat([each / balanced_spread(each[self.training_rows]) for each in columns], -1).numpy()


class Frames(NamedTuple):
    """What an encoder needs of a camera, so that no more is decoded or copied. A cloud's size is its shape."""

    latest: int
    size: tuple[int, int]


class Auxiliary(nn.Module):
    """A network inside an encoder that learns from a loss of its own, on batches of single steps."""

    name: str
    """Its metrics are NAME_loss and NAME_error."""
    features: tuple[str, ...]
    rate_gain = 1.0

    def loss(self, history: Tensors) -> Tensor:
        raise NotImplementedError

    def error(self, history: Tensors) -> float:
        raise NotImplementedError


class Encoder(nn.Module):
    """`forward(seen)` gives (batch, size) from raw histories, name -> (batch, steps, ...), oldest step first.

    It may add named outputs to `seen`, for later encoders and for the codecs.
    """

    size: int
    stepwise = False
    """Whether the output is one equal part for each observed step."""

    def fit(self, data: Demonstrations) -> None:
        """Set any scaling, in buffers."""

    def transforms(self, data: Demonstrations, settings: Mapping[str, Any]) -> list[Transform]:
        """What it needs done to a training batch. `settings` are those of `train`."""
        return []

    def columns(self, data: Demonstrations) -> Tensors:
        """What it works out once for each row of the dataset. A training batch then holds that of its latest step."""
        return {}

    def picture(self, data: Demonstrations) -> np.ndarray | None:
        """What `fit` found, in RGB, for the run folder."""
        return None


class EncoderConfig(PartConfig):
    table = "encoders"
    storable: ClassVar[bool] = False
    """Whether it can be frozen and its output stored, because it reads a sensor and no other part reads from it."""
    features: tuple[str, ...]
    """The observations that it reads."""

    def build(self, spec: Spec) -> Encoder:
        raise NotImplementedError

    @classmethod
    def groups(cls, spec: Spec) -> list[tuple[str, ...]]:
        """Under `--encoder KIND`, the features of each encoder to make. Other vectors are just scaled."""
        return [(name,) for name in spec.images]

    def encoded_features(self) -> tuple[str, ...]:
        """Those of its features that need no other encoder."""
        return self.features

    def surveyed(self, data: Demonstrations) -> Self | None:
        """With any field that only the frames can decide, or None if it is of no use. It must need the same frames."""
        return self

    def frames(self, spec: Spec) -> dict[str, Frames]:
        shapes = {name: spec.observations[name].shape for name in spec.sensors if name in self.features}
        return {name: Frames(spec.obs_horizon, (shape[0], shape[1])) for name, shape in shapes.items()}

    def points(self, spec: Spec) -> int:
        """If its output is places in an image, pairs of x and y, how many."""
        return 0

    def training_features(self) -> tuple[str, ...]:
        """What it reads in training, which may include a layout's extras."""
        return self.features

    def details(self) -> tuple["EncoderConfig", ...]:
        """Further encoders for a chooser, which may need a finer view than the denoiser."""
        return ()

    def facts(self) -> dict[str, Any]:
        """What a report should know."""
        return {}
