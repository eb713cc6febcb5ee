"""A dataset in memory, split into training and held-out windows, from which whole batches are gathered."""

import hashlib
import logging
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.statistics import constant_dimensions, get_data_stats
from diffusion_policy.datasets.windows import window_rows
from diffusion_policy.errors import DataError
from diffusion_policy.policy.devices import move
from diffusion_policy.policy.observers import Tensors
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.task import Layout, View
from diffusion_policy.training.settings import Settings

log = logging.getLogger(__name__)

FEW_EPISODES = 10
HELD_OUT_TAIL = 0.1
"""With few episodes, at least this share of each one's end is held out."""


@dataclass(frozen=True)
class Split:
    """Stretches of consecutive rows, (count, 2) of start and stop. No window crosses from one to another."""

    training: np.ndarray
    held_out: np.ndarray


def _shortest_stretch(settings: Settings) -> int:
    """The fewest steps that give a window, once they are padded."""
    return max(1, settings.pred_horizon - settings.obs_horizon - settings.action_horizon + 2)


def split_episodes(episode_ends: np.ndarray, settings: Settings) -> Split:
    """The same for every training seed, so that held-out errors compare across runs."""
    episodes = np.stack([np.concatenate([[0], episode_ends[:-1]]), episode_ends], axis=1)
    episodes = episodes[np.random.default_rng(0).permutation(len(episodes))]
    if settings.holdout and len(episodes) < FEW_EPISODES:
        starts, stops = episodes.T
        tails = np.floor((stops - starts) * max(settings.holdout, HELD_OUT_TAIL)).astype(np.int64)
        cuts = stops - np.maximum(tails, _shortest_stretch(settings))
        # An episode too short to spare a window is trained on whole.
        cuts = np.where(cuts - starts >= settings.pred_horizon, cuts, stops)
        training, held_out = np.stack([starts, cuts], 1), np.stack([cuts, stops], 1)[cuts < stops]
    else:
        count = max(1, round(settings.holdout * len(episodes))) if settings.holdout else 0
        held_out, training = episodes[:count], episodes[count:]
    return Split(training[: settings.max_episodes], held_out)


def _rows(stretches: np.ndarray) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *(np.arange(start, stop) for start, stop in stretches)])


def _windows(stretches: np.ndarray, spec: Spec) -> np.ndarray:
    if not len(stretches):
        return np.empty((0, spec.pred_horizon), np.int64)
    ends = np.cumsum(stretches[:, 1] - stretches[:, 0])
    return _rows(stretches)[window_rows(ends, spec.pred_horizon, spec.obs_horizon - 1, spec.action_horizon - 1)]


class TrainingData:
    """Columns as (steps, ...) tensors, images as bytes. A window is a row of indices into them."""

    def __init__(
        self, source: EpisodeSource, layout: Layout, spec: Spec, settings: Settings, device: torch.device
    ) -> None:
        self.spec, self.device = spec, device
        self.episodes, self.steps = len(source.episode_ends), source.steps
        self.frames = 1 if settings.latest_frame_only else spec.obs_horizon
        self.split = split_episodes(source.episode_ends, settings)
        self.training = torch.from_numpy(_windows(self.split.training, spec))
        self.held_out = torch.from_numpy(_windows(self.split.held_out, spec))
        if not len(self.training):
            shortest = _shortest_stretch(settings)
            raise DataError(
                f"No training episode of {source.path} has the {shortest} steps that one window needs. "
                "Record longer episodes, or lower --pred-horizon."
            )
        if settings.holdout and not len(self.held_out):
            log.warning("The episodes are too short to hold any window out, so there is no held-out action error.")

        def read(view: View) -> Tensor:
            array = source.read_all(view.column)
            return torch.from_numpy(np.ascontiguousarray(array[:, : view.feature.shape[0]]))

        # Vectors first: they are quick to read, and most of what can be wrong shows in them.
        self.actions = read(layout.action)
        self.columns = {name: read(layout.observations[name]) for name in spec.vectors + spec.images}
        self.fingerprint = self._fingerprint(source.episode_ends)

    def _fingerprint(self, episode_ends: np.ndarray) -> str:
        """Tells a resumed run whether its data has changed. Of the images, it covers a few hundred frames."""
        digest = hashlib.sha256(episode_ends.tobytes())
        for column in [self.actions, *self.columns.values()]:
            digest.update(column[:: math.ceil(len(column) / 256) if column.ndim > 2 else 1].numpy().tobytes())
        return digest.hexdigest()

    def training_vectors(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The observation vectors and the actions of the training rows, with a warning for any constant dimension."""
        rows = _rows(self.split.training)
        vectors = {name: self.columns[name].numpy()[rows] for name in self.spec.vectors}
        actions = self.actions.numpy()[rows]
        for name, values in [*vectors.items(), ("action", actions)]:
            if constant := constant_dimensions(get_data_stats(values)):
                log.warning("%s is constant in dimensions %s, so these are scaled to 0.", name, constant)
        return vectors, actions

    def gather(self, windows: Tensor) -> tuple[Tensors, Tensor]:
        """The history and the actions (batch, pred_horizon, size) of `windows` (batch, pred_horizon), on the device."""

        def take(column: Tensor, rows: Tensor) -> Tensor:
            return move(column.index_select(0, rows.flatten()).unflatten(0, rows.shape), self.device)

        observed = windows[:, : self.spec.obs_horizon]
        history = {
            name: take(column, observed[:, -self.frames :] if column.ndim > 2 else observed)
            for name, column in self.columns.items()
        }
        return history, take(self.actions, windows)


class BatchOrder:
    """Shuffled passes over `count` windows. A batch depends only on the seed and the step, so it needs no saving."""

    def __init__(self, count: int, batch_size: int, seed: int) -> None:
        self.count, self.batch_size, self.seed = count, batch_size, seed
        self._epoch, self._order = -1, np.empty(0, np.int64)

    def __call__(self, step: int) -> Tensor:
        epochs, places = np.divmod(np.arange(step * self.batch_size, (step + 1) * self.batch_size), self.count)
        batch = np.empty(self.batch_size, np.int64)
        for epoch in range(epochs[0], epochs[-1] + 1):
            if epoch != self._epoch:
                self._epoch, self._order = epoch, np.random.default_rng([self.seed, epoch]).permutation(self.count)
            batch[epochs == epoch] = self._order[places[epochs == epoch]]
        return torch.from_numpy(batch)
