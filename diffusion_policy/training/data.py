"""A dataset, split into training and held-out windows, from which whole batches are gathered."""

import hashlib
import logging
import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from diffusion_policy.datasets.checks.findings import check_layout, may_be_frozen
from diffusion_policy.datasets.decoding import Decoder
from diffusion_policy.datasets.identity import episode_hash, episode_spans, segments_within
from diffusion_policy.datasets.layout import Layout, interventions, read_instructions, trial_steps
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.encoders.base import Demonstrations, Warps
from diffusion_policy.encoders.hand.recordings import warp_frames
from diffusion_policy.errors import DataError
from diffusion_policy.models.augmentation import ACTIONS, Batch, path_key
from diffusion_policy.models.config import PolicyConfig
from diffusion_policy.models.devices import move
from diffusion_policy.models.layers import Tensors
from diffusion_policy.runtime.instructions import plain
from diffusion_policy.spec import FRAMES, Spec
from diffusion_policy.training.frames import BLOCK_ROWS, FrameFile, load_frames
from diffusion_policy.training.recipes.settings import Settings
from diffusion_policy.training.split import Split, holdout_of, rows_of, shortest_segment, split_episodes, windows_of
from diffusion_policy.training.step_filter import (
    active_steps,
    dead_camera_episodes,
    demonstrated_steps,
    policy_episodes,
)

log = logging.getLogger(__name__)

DEVICE_FRACTION = 0.5
"""Data is held on a GPU if it takes less than this fraction of the free memory."""
FEWEST_FRAMES_IN_BACKGROUND = 2000
"""Fewer frames than this are decoded in about a second, so training waits for them."""
WHOLE = slice(0, None)


class TrainingData:
    """A dataset's columns as (steps, ...) tensors, with uint8 images. A window is a sequence of row indices."""

    columns: dict[str, Tensor | FrameFile]
    streams: bool
    """Whether the frames are read from disk for each batch."""
    decoding: dict[str, tuple[str, FrameFile]]
    """The column name and the frames of each camera that is still being decoded."""
    repeated_rows: dict[str, list[int]]
    """For each sensor, the rows whose frame equals the one before. It is complete only after `finish_decoding`."""
    warps: dict[str, Warps]
    """For each camera, the warps that `read` applies to episodes that were recorded from another camera pose."""
    tasks: np.ndarray | None
    """(steps,): the index of each row's instruction in the spec, if it has any."""
    demonstrated: np.ndarray
    """bool (steps,): the steps in which a demonstrator moved the robot or idled, and its cameras worked."""
    in_trials: np.ndarray
    """bool (steps,): the steps of a policy's recorded trials. They may be imitated, but set no guard's bounds."""
    hashes: dict[int, str]
    """Each episode's hash, by its number."""
    held_out_hashes: list[str]
    """The hashes of the episodes that are held out whole."""
    fingerprint: str
    """A hash that tells a resumed run whether its data has changed. Any cameras add a second part, after a hyphen."""
    waited_s = 0.0
    """The time spent gathering batches."""

    def __init__(
        self,
        source: EpisodeSource,
        layout: Layout,
        config: PolicyConfig,
        settings: Settings,
        device: torch.device,
        embeddings: np.ndarray | None = None,
        *,
        again: bool = False,
        decoder: Decoder | None = None,
    ) -> None:
        """Read and check the data, split it, and cut it into windows. `embeddings` has a row per instruction.

        With `again`, the policy of `config` was trained on this data with these settings, and its split is repeated.
        With a `decoder`, videos may go on being decoded until `finish_decoding`.
        """
        self.spec = spec = config.spec
        self.device, self.home, self.frames, self.decoder = device, torch.device("cpu"), config.frames, decoder
        self.episode_ends, self.episodes, self.steps = source.episode_ends, len(source.episode_ends), source.steps
        self.earlier_statistics, self.warps, self._derived = config.usual, {}, Tensors()
        self._paths = [name for codec in config.codecs for name in codec.paths()]
        self._dataset_ends, self._weights = np.cumsum([part.steps for part in source.parts]), settings.data_weights
        self._embeddings = None if embeddings is None else torch.from_numpy(embeddings).to(device)
        extras = [name for name in config.training_features if name not in spec.observations]
        if lacking := [name for name in extras if name not in layout.extras]:
            raise DataError(f"The policy learns from {lacking[0]}, which {source.path} lacks. Train without --init.")

        # Read the vectors first: they load quickly, and reveal most problems with a dataset.
        self._findings = findings = check_layout(source, layout)
        views = {ACTIONS: layout.action} | {name: layout.observations[name] for name in spec.vectors}
        vectors = {name: view.selection.take(source.read_all) for name, view in views.items()}
        spans = episode_spans(self.episode_ends).tolist()
        hash_at = {start: episode_hash(vectors[ACTIONS][start:stop]) for start, stop in spans}
        self.hashes = dict(zip(source.episode_numbers.tolist(), hash_at.values(), strict=True))
        holdout = holdout_of(source, list(hash_at.values()), config, settings, again=again)
        copies = findings.check_copies(list(vectors.values()))
        findings.check_lengths(spec.pred_horizon, shortest := shortest_segment(settings))
        findings.log()
        self.tasks = _task_numbers(source, layout, spec)
        self.columns = {name: torch.from_numpy(rows) for name, rows in vectors.items()}
        camera_hashes = self._load_sensors(source, layout, settings.frames_in_memory_gb)

        active, never_held_out = self._select_steps(source, vectors, shortest, trim_idle=settings.trim_idle)
        whole = split_episodes(self.episode_ends, settings, holdout, copies, self.tasks, never_held_out, active)
        self.held_out_hashes = [hash_at[start] for start in whole.held_out[:, 0].tolist() if start in hash_at]
        self.trained_on = {hash_at[start]: stop - start for start, stop in whole.training.tolist()}
        self._cut_windows(whole, active & self.demonstrated)
        if not len(self.training):
            raise DataError(
                f"No training episode of {source.path} has the {shortest} steps that one window needs. "
                "Record longer episodes, or lower --pred-horizon."
            )
        if settings.holdout and not len(self.held_out):
            cause = "too short" if self.tasks is None else "too short, or too few of each task,"
            log.warning("The episodes are %s to hold any window out, so there is no held-out action error.", cause)

        vectors |= {name: layout.extras[name].read(source) for name in extras}
        self.columns |= {name: torch.from_numpy(vectors[name]) for name in extras}
        if self.streams:
            log.info("The frames take over %g GB, so they stream from disk.", settings.frames_in_memory_gb)
        self.fingerprint = self._fingerprint(source, layout, camera_hashes)
        for name, values in vectors.items():  # Only now, since the hashes are of the data as it is stored.
            findings.hold_over_outliers((views | layout.extras)[name].wrap(values), rows_of(self.split.training))

    def _load_sensors(self, source: EpisodeSource, layout: Layout, memory_gb: float) -> list[str]:
        """Add a column for each sensor and for any instruction, and check the frames. Returns each sensor's hash."""
        sizes, findings, hashes = {name: each.size for name, each in self.frames.items()}, self._findings, []
        row_bytes = sum(math.prod(size) * (3 if name in self.spec.images else 4) for name, size in sizes.items())
        self.streams, self.repeated_rows, self.decoding = self.steps * row_bytes > 1e9 * memory_gb, {}, {}
        for name, size in sizes.items():
            key = layout.observations[name].selection.parts[0].key
            loaded = load_frames(source, key, size, in_memory=not self.streams, decoder=self.decoder)
            if len(loaded.empty) == self.steps:
                raise DataError(
                    f"{key!r} of {source.path} is empty in every step: all is zero or NaN. Record it again, or list "
                    "the other columns with --observe."
                )
            self.columns[name], self.repeated_rows[name] = loaded.frames, loaded.repeats or []
            hashes.append(loaded.hash)
            findings.check_empty(key, loaded.empty)
            if loaded.repeats is not None:
                findings.check_camera(key, loaded.repeats)
            elif isinstance(loaded.frames, FrameFile):
                self.decoding[name] = key, loaded.frames
        if self.decoder and not self._can_begin_early(self.decoder, episode_spans(self.episode_ends)):
            self.finish_decoding()
        if self.tasks is not None:
            self.columns |= dict.fromkeys(self.spec.of_kind("text"), torch.from_numpy(self.tasks))
        findings.log()
        return hashes

    def _select_steps(
        self, source: EpisodeSource, vectors: Mapping[str, np.ndarray], shortest: int, *, trim_idle: bool
    ) -> tuple[np.ndarray, list[int]]:
        """Find the `demonstrated` steps. Returns the steps that are not idle, and the episodes never to hold out."""
        spec, ends, actions = self.spec, self.episode_ends, vectors[ACTIONS]
        observed = {name: vectors[name] for name in spec.vectors}
        sensors = {name: (spec.observations[name].kind, partial(self.read_array, name)) for name in self.frames}
        taken_over, self.in_trials = interventions(source), trial_steps(source)
        played = policy_episodes(source, actions, taken_over)
        dead = dead_camera_episodes(source, observed, sensors, self.repeated_rows)
        active, waiting = np.ones(self.steps, bool), np.zeros(self.steps, bool)
        if trim_idle:
            active, waiting = active_steps(actions, observed, sensors, self.tasks, ends, spec)
        alive = np.repeat(~dead, np.diff(ends, prepend=0))
        self.demonstrated = demonstrated_steps(played, taken_over, ends, shortest) & alive
        moving = segments_within(episode_spans(ends), active & ~waiting)
        self._partial, self._finishing = taken_over | waiting, np.isin(np.arange(self.steps), moving[:, 1] - 1)
        return active, np.flatnonzero(played | dead).tolist()

    def _cut_windows(self, whole: Split, usable: np.ndarray) -> None:
        """Cut the `usable` steps, bool (steps,), of the split into windows, and leave out those with an outlier."""
        self.split = Split(segments_within(whole.training, usable), segments_within(whole.held_out, usable))
        self.training = torch.from_numpy(self._findings.inlier_windows(windows_of(self.split.training, self.spec)))
        self.inliers, held_out = ~self._findings.outlier_rows, windows_of(self.split.held_out, self.spec)
        clean = held_out[self.inliers[held_out].all(axis=1)]
        self.held_out = torch.from_numpy(clean if len(clean) else held_out)
        rows = rows_of(self.split.training)
        self.training_rows = torch.from_numpy(rows[self.inliers[rows]])
        self._last_rows = torch.zeros(self.steps, dtype=torch.int64)
        for start, stop in self.split.training:
            self._last_rows[start:stop] = stop - 1

    def _can_begin_early(self, decoder: Decoder, spans: np.ndarray) -> bool:
        """Whether to train while videos decode: many frames are left, on a CPU or MPS, and no camera looks frozen."""
        if decoder.rows_left < FEWEST_FRAMES_IN_BACKGROUND or self.device.type not in ("cpu", "mps"):
            return False
        return not any(may_be_frozen(partial(self.read_array, name), spans) for name in self.decoding)

    def finish_decoding(self) -> None:
        """Wait for the rest of the videos, and then make the checks that need every frame."""
        if self.decoder:
            self.decoder.finish()
        for name, (key, frames) in self.decoding.items():
            self.repeated_rows[name] = frames.repeats()
            self._findings.check_camera(key, self.repeated_rows[name])
            if not self.streams:
                self.columns[name] = frames.to(torch.device("cpu"))
        self.decoding = {}
        self._findings.log()

    def decoded_windows(self) -> np.ndarray:
        """bool (training windows,): the windows whose frames can be read without waiting."""
        rows = ((frames, self._observed(name, self.training).numpy()) for name, (_, frames) in self.decoding.items())
        return np.all([frames.ready()[each].all(1) for frames, each in rows], axis=0)

    def add_derived(self, columns: Tensors) -> None:
        """Keep columns (rows, ...) that were computed before training, so that `complete` can add them to batches."""
        self._derived |= {name: column.to(self.device) for name, column in columns.items()}

    def complete(self, batch: Batch) -> None:
        """Add the training-only inputs: derived columns at the latest observed step, and vectors' future values."""
        windows = batch.windows[batch.mine]
        latest = windows[:, self.spec.obs_horizon - 1].to(self.device)
        batch.history |= {name: column[latest] for name, column in self._derived.items()}
        batch.history |= {path_key(name): self.take(name, windows) for name in self._paths}

    def hold_on_device(self) -> None:
        """Move the data to a CUDA device, if that leaves it room to train. Otherwise each batch is copied there."""
        size = sum(math.prod(column.shape) * (1 if column.ndim == 4 else 4) for column in self.columns.values())
        fits = self.device.type != "cuda" or size < DEVICE_FRACTION * torch.cuda.mem_get_info(self.device)[0]
        if not fits or self.device.type in ("cpu", "mps"):
            return
        self.home, self.streams = self.device, False
        for name in [name for name, warps in self.warps.items() if warps]:
            frames = torch.empty(self.columns[name].shape, dtype=torch.uint8, device=self.home)
            for rows in torch.arange(self.steps).split(BLOCK_ROWS):
                frames[rows] = self.read(name, rows).to(self.home)
            self.columns[name], self.warps[name] = frames, {}
        self.columns = {name: column.to(self.home) for name, column in self.columns.items()}
        for name in ("training", "held_out", "training_rows", "_last_rows"):
            setattr(self, name, getattr(self, name).to(self.home))

    def _fingerprint(self, source: EpisodeSource, layout: Layout, camera_hashes: list[str]) -> str:
        """Hash the data as "DATA-CAMERAS". Format 1 stored only DATA, which covers at most 256 frames of a camera."""

        def is_exact(name: str) -> bool:  # Decoders and resizing may round differently on another machine.
            key, feature = layout.observations[name].selection.parts[0].key, self.spec.observations[name]
            shapes = [part.columns[key].shape for part in source.parts] if feature.kind in FRAMES else [feature.shape]
            return source.quick_to_read and {shape[:2] for shape in shapes} == {self.frames[name].size}

        digest = hashlib.sha256(self.episode_ends.tobytes())
        for name, column in self.columns.items():
            if name not in self.frames or is_exact(name):
                rows = torch.arange(0, len(column), math.ceil(len(column) / 256) if column.ndim > 2 else 1)
                digest.update(column.index_select(0, rows).numpy().tobytes())
        cameras = hashlib.sha256(" ".join(camera_hashes).encode()).hexdigest()[:32]
        return f"{digest.hexdigest()}-{cameras}" if camera_hashes else digest.hexdigest()

    def demonstrations(self) -> Demonstrations:
        """The training rows, for fitting encoders and codecs. Call it before `hold_on_device`."""
        rows = {name: self.read(name, self.training_rows) for name in self.spec.vectors}
        firsts, stride = self.training[:, self.spec.obs_horizon - 1], self.spec.action_horizon
        breaks = torch.cat([firsts.diff() != 1, torch.tensor([True])])  # The last window of each segment.
        windows = self.training[breaks | breaks.roll(1) | (firsts % stride == 0)]
        history = {name: self.read(name, self._observed(name, windows)) for name in rows}
        segments = self.split.training
        tasks = None if self.tasks is None else self.tasks[segments[:, 0]]
        embeddings = None if self._embeddings is None else self._embeddings.cpu()
        actions, parts = self.read(ACTIONS, windows), self._partial[segments[:, 0]]
        whole = Demonstrations(rows, history, actions, segments, self.read, tasks, embeddings, corrections=parts)
        return replace(whole, episodes=episode_spans(self.episode_ends), spec=self.spec, warps=self.warps)

    def read(self, name: str, rows: Tensor) -> Tensor:
        values = self.columns[name].index_select(0, rows.flatten())
        if warps := self.warps.get(name):
            warp_frames(values.numpy(), np.searchsorted(self.episode_ends, rows.flatten().numpy(), side="right"), warps)
        return values.unflatten(0, rows.shape)

    def read_array(self, name: str, rows: np.ndarray) -> np.ndarray:
        """As `read`, with NumPy arrays. Call it before `hold_on_device`."""
        return self.read(name, torch.from_numpy(rows)).numpy()

    def _observed(self, name: str, windows: Tensor) -> Tensor:
        rows = windows[:, : self.spec.obs_horizon]
        return rows[:, -self.frames[name].latest :] if name in self.frames else rows

    def take(self, name: str, rows: Tensor) -> Tensor:
        """As `read`, but on the device, and with each instruction's number replaced by its embedding."""
        began = time.perf_counter()
        taken = move(self.read(name, rows), self.device)
        self.waited_s += time.perf_counter() - began
        return self._embeddings[taken] if self._embeddings is not None and taken.dtype == torch.int64 else taken

    def reaches_the_end(self) -> np.ndarray:
        """bool (segments,): the training segments that reach the end of their episode, ignoring final idle steps."""
        return self._finishing[self.split.training[:, 1] - 1]

    def tasks_of(self, windows: Tensor) -> np.ndarray | None:
        """The number of each window's instruction."""
        return None if self.tasks is None else self.tasks[windows[:, self.spec.obs_horizon - 1].cpu().numpy()]

    def groups_of(self, windows: Tensor) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The group of each window, (windows,), and each group's fraction of a batch, (groups,), for `BatchOrder`.

        A group is an instruction or, if the datasets have weights, one dataset's windows of an instruction.
        """
        tasks = self.tasks_of(windows)
        if not self._weights:
            return tasks, None
        datasets = np.searchsorted(self._dataset_ends, windows[:, 0].cpu().numpy(), side="right")
        pairs = np.column_stack([datasets, datasets if tasks is None else tasks])
        distinct, groups = np.unique(pairs, axis=0, return_inverse=True)
        fractions = np.array(self._weights)[distinct[:, 0]] / np.bincount(distinct[:, 0])[distinct[:, 0]]
        return groups.ravel(), fractions / fractions.sum()

    def prefetch(self, windows: Tensor, features: Iterable[str]) -> None:
        """Start reading the frames of a later batch."""
        began = time.perf_counter()
        for name in features:
            if isinstance(column := self.columns[name], FrameFile):
                column.prefetch(self._observed(name, windows).flatten())
        self.waited_s += time.perf_counter() - began

    def batch(self, windows: Tensor, features: Iterable[str], mine: slice = WHOLE) -> Batch:
        """Gather this process's rows, `mine`, of `windows` (batch, pred_horizon), on the device."""
        history = {name: self.take(name, self._observed(name, windows[mine])) for name in features}
        return Batch(history, self.take(ACTIONS, windows[mine]), windows, mine, self._last_rows, self.take)


def _task_numbers(source: EpisodeSource, layout: Layout, spec: Spec) -> np.ndarray | None:
    if not spec.instructions:
        return None
    texts = read_instructions(source, str(layout.observations[spec.of_kind("text")[0]].selection))
    numbers = {plain(text): number for number, text in enumerate(spec.instructions)}
    return np.array([numbers[plain(text)] for text in texts.distinct], np.int64)[texts.numbers]
