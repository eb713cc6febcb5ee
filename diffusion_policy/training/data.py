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
from diffusion_policy.policy.body import GOAL, POSE
from diffusion_policy.policy.devices import move
from diffusion_policy.policy.observers import Tensors
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.task import Layout, View
from diffusion_policy.training.settings import Settings

log = logging.getLogger(__name__)

FEW_EPISODES = 10
HELD_OUT_TAIL = 0.1
"""With few episodes, at least this share of each one's end is held out."""
DEVICE_SHARE = 0.5
"""Data is held on a GPU if it takes less than this share of the free memory."""
NEAR_GOAL_SHARE = 0.3
NEAR_GOAL_STEPS = (4, 64)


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
            return torch.from_numpy(view.read(source))

        # Vectors first: they are quick to read, and most of what can be wrong shows in them.
        self.actions = read(layout.action)
        self.columns = {name: read(layout.observations[name]) for name in spec.vectors + spec.images}
        self.poses = read(layout.body_pose) if settings.body_frame and layout.body_pose else None
        self.fingerprint = self._fingerprint(source.episode_ends)
        self.training_rows = torch.from_numpy(_rows(self.split.training))
        self._last_rows = torch.zeros(self.steps, dtype=torch.int64)
        for start, stop in self.split.training:
            self._last_rows[start:stop] = stop - 1
        self.home = torch.device("cpu")

    def hold_on_device(self) -> None:
        """Move the data to a CUDA device, if that leaves it room to train. Otherwise each batch is copied there."""
        size = sum(column.nbytes for column in self.columns.values())
        fits = self.device.type != "cuda" or size < DEVICE_SHARE * torch.cuda.mem_get_info(self.device)[0]
        if not fits or self.device.type == "mps":
            return
        self.home = self.device
        self.columns = {name: column.to(self.home) for name, column in self.columns.items()}
        self.poses = None if self.poses is None else self.poses.to(self.home)
        for name in ("actions", "training", "held_out", "training_rows", "_last_rows"):
            setattr(self, name, getattr(self, name).to(self.home))

    def _fingerprint(self, episode_ends: np.ndarray) -> str:
        """Tells a resumed run whether its data has changed. Of the images, it covers a few hundred frames."""
        digest = hashlib.sha256(episode_ends.tobytes())
        for column in [self.actions, *self.columns.values(), *([] if self.poses is None else [self.poses])]:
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

    def take(self, column: Tensor, rows: Tensor) -> Tensor:
        return move(column.index_select(0, rows.flatten()).unflatten(0, rows.shape), self.device)

    def gather(self, windows: Tensor, *, images: bool = True) -> tuple[Tensors, Tensor]:
        """The history and the actions (batch, pred_horizon, size) of `windows` (batch, pred_horizon), on the device."""
        observed = windows[:, : self.spec.obs_horizon]
        history = {
            name: self.take(column, observed[:, -self.frames :] if column.ndim > 2 else observed)
            for name, column in self.columns.items()
            if images or column.ndim == 2
        }
        return history, self.take(self.actions, windows)

    def gather_with_poses(self, windows: Tensor, *, hindsight: bool) -> tuple[Tensors, Tensor]:
        """As `gather`, with the body's recorded pose in place of any image.

        With `hindsight` the goal is where the body went: at the episode's end or, sometimes, a little later than now.
        Demonstrators stop short of the true goal, but they reach these goals exactly.
        """
        assert self.poses is not None
        now = windows[:, self.spec.obs_horizon - 1]
        poses = {POSE: self.take(self.poses, now)}
        if hindsight:
            last = self._last_rows[now]
            soon = now + torch.randint_like(now, *NEAR_GOAL_STEPS)
            goal = torch.where(torch.rand(len(now), device=self.home) < NEAR_GOAL_SHARE, soon.minimum(last), last)
            windows = windows.minimum(goal[:, None])  # Having arrived, stay.
            poses[GOAL] = self.take(self.poses, goal)
        history, actions = self.gather(windows, images=False)
        return history | poses, actions


class BatchOrder:
    """Shuffled passes over `count` windows. A batch depends only on the seed and the step, so it needs no saving."""

    def __init__(self, count: int, batch_size: int, seed: int, device: torch.device | str = "cpu") -> None:
        self.count, self.batch_size, self.seed, self.device = count, batch_size, seed, torch.device(device)
        self._epoch, self._order = -1, torch.empty(0)

    def __call__(self, step: int) -> Tensor:
        start, stop, parts = step * self.batch_size, (step + 1) * self.batch_size, []
        for epoch in range(start // self.count, (stop - 1) // self.count + 1):
            if epoch != self._epoch:
                order = np.random.default_rng([self.seed, epoch]).permutation(self.count)
                self._epoch, self._order = epoch, move(torch.from_numpy(order), self.device)
            parts.append(self._order[max(start - epoch * self.count, 0) : stop - epoch * self.count])
        return torch.cat(parts)
