"""A dataset, split into training and held-out windows, from which whole batches are gathered."""

import hashlib
import logging
import math
import time
from collections.abc import Container

import numpy as np
import torch
from torch import Tensor

from diffusion_policy.datasets.identity import episode_mark, episode_spans
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.statistics import constant_dimensions, get_data_stats
from diffusion_policy.errors import DataError
from diffusion_policy.features.images import shrunk_size
from diffusion_policy.policy.body import GOAL, POSE
from diffusion_policy.policy.devices import move
from diffusion_policy.policy.observers import Tensors
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.task import Layout, View
from diffusion_policy.training.frames import FrameFile, load_frames
from diffusion_policy.training.settings import Settings
from diffusion_policy.training.split import rows_of, shortest_stretch, split_episodes, windows_of

log = logging.getLogger(__name__)

DEVICE_SHARE = 0.5
"""Data is held on a GPU if it takes less than this share of the free memory."""
NEAR_GOAL_SHARE = 0.3
NEAR_GOAL_STEPS = (4, 64)


def _take(column: Tensor | FrameFile, rows: Tensor) -> Tensor:
    return column.index_select(0, rows.flatten()).unflatten(0, rows.shape)


class TrainingData:
    """Columns as (steps, ...) tensors, images as bytes. A window is a row of indices into them."""

    def __init__(
        self,
        source: EpisodeSource,
        layout: Layout,
        spec: Spec,
        settings: Settings,
        device: torch.device,
        seen: Container[str],
    ) -> None:
        """`seen` has the marks of the episodes that a policy being fine-tuned was trained on."""
        self.spec, self.device = spec, device
        self.episodes, self.steps = len(source.episode_ends), source.steps
        self.frames = 1 if settings.latest_frame_only else spec.obs_horizon
        self.actions = torch.from_numpy(layout.action.read(source))
        marks = {
            start: episode_mark(self.actions[start:stop].numpy())
            for start, stop in episode_spans(source.episode_ends).tolist()
        }
        known = [number for number, mark in enumerate(marks.values()) if mark in seen]
        self.split = split_episodes(source.episode_ends, settings, source.validation_episodes, known)
        self.training = torch.from_numpy(windows_of(self.split.training, spec))
        self.held_out = torch.from_numpy(windows_of(self.split.held_out, spec))
        if not len(self.training):
            shortest = shortest_stretch(settings)
            raise DataError(
                f"No training episode of {source.path} has the {shortest} steps that one window needs. "
                "Record longer episodes, or lower --pred-horizon."
            )
        if settings.holdout and not len(self.held_out):
            log.warning("The episodes are too short to hold any window out, so there is no held-out action error.")

        def read(view: View) -> Tensor:
            return torch.from_numpy(view.read(source))

        # Vectors first: they are quick to read, and most of what can be wrong shows in them.
        self.columns: dict[str, Tensor | FrameFile] = {name: read(layout.observations[name]) for name in spec.vectors}
        sizes = {name: shrunk_size(spec.observations[name].shape, settings.image_size) for name in spec.images}
        self.streams = 3 * self.steps * sum(map(math.prod, sizes.values())) > 1e9 * settings.frames_in_memory_gb
        for name, size in sizes.items():
            key = layout.observations[name].selection.parts[0].key
            self.columns[name] = load_frames(source, key, size, in_memory=not self.streams)
        # Decoders and resizing may round differently on another machine.
        self._exact = [
            name
            for name in self.columns
            if name not in sizes or (source.quick_to_read and sizes[name] == spec.observations[name].shape[:2])
        ]
        if self.streams:
            log.info("The frames take over %g GB, so they stream from disk.", settings.frames_in_memory_gb)
        self.waited_s = 0.0
        """The time spent gathering batches."""
        self.trained_on = {marks[start]: stop - start for start, stop in self.split.training.tolist()}
        self.poses = read(layout.body_pose) if settings.body_frame and layout.body_pose else None
        self.fingerprint = self._fingerprint(source.episode_ends)
        self.training_rows = torch.from_numpy(rows_of(self.split.training))
        self._last_rows = torch.zeros(self.steps, dtype=torch.int64)
        for start, stop in self.split.training:
            self._last_rows[start:stop] = stop - 1
        self.home = torch.device("cpu")

    def hold_on_device(self) -> None:
        """Move the data to a CUDA device, if that leaves it room to train. Otherwise each batch is copied there."""
        size = sum(math.prod(column.shape) * (1 if column.ndim > 2 else 4) for column in self.columns.values())
        fits = self.device.type != "cuda" or size < DEVICE_SHARE * torch.cuda.mem_get_info(self.device)[0]
        if not fits or self.device.type in ("cpu", "mps"):
            return
        self.home, self.streams = self.device, False
        self.columns = {name: column.to(self.home) for name, column in self.columns.items()}
        self.poses = None if self.poses is None else self.poses.to(self.home)
        for name in ("actions", "training", "held_out", "training_rows", "_last_rows"):
            setattr(self, name, getattr(self, name).to(self.home))

    def _fingerprint(self, episode_ends: np.ndarray) -> str:
        """Tells a resumed run whether its data has changed. Of the images, it covers a few hundred at most."""
        digest = hashlib.sha256(episode_ends.tobytes())
        for column in [
            self.actions,
            *map(self.columns.__getitem__, self._exact),
            *([] if self.poses is None else [self.poses]),
        ]:
            rows = torch.arange(0, len(column), math.ceil(len(column) / 256) if column.ndim > 2 else 1)
            digest.update(column.index_select(0, rows).numpy().tobytes())
        return digest.hexdigest()

    def training_vectors(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """The observation vectors and the actions of the training rows, with a warning for any constant dimension."""
        vectors = {name: self.columns[name].index_select(0, self.training_rows).numpy() for name in self.spec.vectors}
        actions = self.actions[self.training_rows].numpy()
        for name, values in [*vectors.items(), ("action", actions)]:
            if constant := constant_dimensions(get_data_stats(values)):
                log.warning("%s is constant in dimensions %s, so these are scaled to 0.", name, constant)
        return vectors, actions

    def sample_windows(self) -> tuple[Tensors, Tensor]:
        """The vectors and the actions, on the CPU, of windows that together cover every training window's rows."""
        firsts, stride = self.training[:, self.spec.obs_horizon - 1], self.spec.action_horizon
        breaks = torch.cat([firsts.diff() != 1, torch.tensor([True])])  # The last window of each stretch.
        windows = self.training[breaks | breaks.roll(1) | (firsts % stride == 0)]
        observed = windows[:, : self.spec.obs_horizon]
        return {name: _take(self.columns[name], observed) for name in self.spec.vectors}, self.actions[windows]

    def take(self, column: Tensor | FrameFile, rows: Tensor) -> Tensor:
        began = time.perf_counter()
        taken = move(_take(column, rows), self.device)
        self.waited_s += time.perf_counter() - began
        return taken

    def prefetch(self, rows: Tensor) -> None:
        """Start reading the frames of a later batch."""
        began = time.perf_counter()
        for column in self.columns.values():
            if isinstance(column, FrameFile):
                column.prefetch(rows.flatten())
        self.waited_s += time.perf_counter() - began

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
