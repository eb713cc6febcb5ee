"""Training a policy on windows from practice, beside its demonstrations, with the training step of `train`."""

import copy
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.datasets.profile.fit import with_bounds
from diffusion_policy.datasets.profile.responses import Steps
from diffusion_policy.encoders.base import Demonstrations
from diffusion_policy.encoders.hand.camera import HandCamera
from diffusion_policy.models.augmentation import ACTIONS, Batch
from diffusion_policy.models.layers import Tensors
from diffusion_policy.models.network import PolicyNetwork
from diffusion_policy.models.torch_policy import TorchPolicy
from diffusion_policy.replay import UniformBuffer
from diffusion_policy.rl.experience import Columns, Experience, Weights, arrays_of
from diffusion_policy.rl.imitation_data import TrainingDemonstrations
from diffusion_policy.rl.settings import PracticeSettings
from diffusion_policy.runtime.alarm.statistics import TrainingStatistics, thumbnails
from diffusion_policy.spec import Spec
from diffusion_policy.training.alarm import usual_plans, with_practised
from diffusion_policy.training.metrics import quick_to_sample
from diffusion_policy.training.optimizers import ema_rate
from diffusion_policy.training.parallel import ProcessGroup, sharing_cores
from diffusion_policy.training.recipes.geometry import in_any_world
from diffusion_policy.training.recipes.settings import Settings
from diffusion_policy.training.step import (
    BLOCK_ROWS,
    TrainingStep,
    add_drawn,
    frozen_outputs,
    noise_scales,
    reads_sensors,
)

# MERGED Fitting the alarm and the guards again, to the demonstrations and to the latest successes of practice.


MOST_EPISODES = 100


class Practised:
    """Keeps the latest step of each window of some episodes: the vectors, the action, and thumbnails of the frames."""

    def __init__(self, taught: TrainingDemonstrations | None) -> None:
        self._taught = taught
        self._episodes: dict[bool, deque[Columns]] = {kind: deque(maxlen=MOST_EPISODES) for kind in (True, False)}
        """By whether they are demonstrations."""
        self._first_spec: Spec | None = None

    def add(self, spec: Spec, windows: Tensors, spans: np.ndarray, *, demonstrated: bool) -> None:
        for start, stop in spans.tolist():
            steps = {name: windows[name][start:stop, -1].numpy().copy() for name in spec.vectors}
            steps |= {name: thumbnails(windows[name][start:stop, -1].numpy()) for name in spec.images}
            steps[ACTIONS] = windows[ACTIONS][start:stop, spec.executed.start].numpy().copy()
            self._episodes[demonstrated].append(steps)

    def refit(self, network: PolicyNetwork) -> None:
        """Widen the ranges and the alarm to take in what was practised.

        The largest step stays as demonstrated. Exploration reaches that guard, so each fit would double it.
        """
        if not self._episodes[False]:
            return
        config, episodes = network.config, [*self._episodes[True], *self._episodes[False]]
        self._first_spec = spec = self._first_spec or config.spec
        steps = {name: np.concatenate([each[name] for each in episodes]) for name in episodes[0]}
        lengths, vectors = [len(each[ACTIONS]) for each in episodes], {name: steps[name] for name in spec.vectors}
        if spec.action.low:
            wider = with_bounds(spec, Steps(steps[ACTIONS], vectors, episode_spans(np.cumsum(lengths))), spec)
            spec = replace(wider, action=replace(wider.action, change=spec.action.change))
            network.config = config = replace(config, spec=in_any_world(spec, config.codecs))
            network.take_ranges()
        if config.usual:
            numbers = np.repeat(np.arange(len(episodes)), lengths)
            usual = with_practised(TrainingStatistics.from_plain(config.usual), steps, [*vectors.values()], numbers)
            if self._taught:
                usual = replace(usual, plans=usual_plans(quick_to_sample(TorchPolicy(network)), self._taught.data))
            network.config = replace(config, usual=usual.to_plain())


REUSE_WITH_FRAMES, REUSE_WITHOUT = 24.0, 192.0
"""How often a window is trained on, on average. Training then takes a little longer than playing."""
FEWEST_EPISODES = 8
DEMONSTRATED_SHARE = 0.2
"""The least share of a batch. While the episodes from practice are few, each counts as one demonstration."""
WARMUP_STEPS, DECAY_SHARE = 50, 0.5
REPLAY_BYTES = 10**9


class Displacing(Protocol):
    def columns(self, vectors: Tensors, stretches: np.ndarray) -> Tensors: ...

    def __call__(self, batch: Batch) -> None: ...


class WindowLearner:
    hoards = True

    def __init__(
        self,
        network: PolicyNetwork,
        settings: PracticeSettings,
        recipe: Settings,
        taught: TrainingDemonstrations | None,
        displacement: Displacing | None,
        *,
        stored: bool,
    ) -> None:
        """`recipe` is how the policy was trained. With `stored`, the encoders of its sensors stay as they are."""
        self.settings, self._device, self._stored = settings, next(network.parameters()).device, stored
        frames = bool(reads_sensors(network.config)) and not stored
        recipe = replace(recipe, seed=settings.seed, batch_size=settings.batch_size, prioritized=False)
        recipe = replace(recipe, noise_draws=recipe.noise_draws if frames else 1)
        self._step = TrainingStep(_trainable(network), recipe, ProcessGroup(self._device))
        if stored:
            self._step.freeze_sensors()
        self._start = copy.deepcopy(network).cpu()
        """What is worked out once for each window needs only the parts that never learn."""
        self._rooms, self._displacement = taught.rooms if taught else [], None if frames else displacement
        self._reuse = settings.reuse or (REUSE_WITH_FRAMES if frames else REUSE_WITHOUT)
        self._replays: dict[bool, UniformBuffer] = {}
        self._episodes = {True: 0, False: 0}
        """Like the replays, these are by whether the episodes are demonstrations."""
        self._noise_scales, self._updates, self._credit = Tensors(), 0, 0.0
        """The credit is the rows that new windows have earned, and that no update has used yet."""
        self._waits_for = min(FEWEST_EPISODES, settings.round_episodes)
        self.practised = Practised(taught)
        for columns, lengths in taught.windows() if taught else ():
            self._store(columns, lengths, np.ones(len(lengths), bool), demonstrated=True)

    def begin_with(self, columns: Columns, lengths: np.ndarray, updates: int) -> None:
        """Take these windows for the demonstrations, and make at least so many `updates` on them before any others."""
        self._store(columns, lengths, np.ones(len(lengths), bool), demonstrated=True)
        self._credit, self._waits_for = max(updates * self.settings.batch_size, self._reuse * lengths.sum()), 0

    @property
    def averaged(self) -> PolicyNetwork:
        return self._step.ema.network

    def weights(self, version: int, progress: float) -> Weights:
        return Weights(arrays_of(self.averaged), version, progress)

    def trained(self, network: PolicyNetwork) -> PolicyNetwork:
        network.load_state_dict(self.averaged.state_dict())
        return network

    def refit(self, network: PolicyNetwork) -> None:
        self.practised.refit(network)

    def facts(self) -> dict[str, Any]:
        return {}

    @property
    def hungry(self) -> bool:
        return self._episodes[False] < self._waits_for or self._credit <= 0

    def absorb(self, experience: Experience, progress: float) -> None:
        """Its `terminated` marks the episodes whose windows hold the actions of a success."""
        if (kept := experience.lengths > 0).any():
            self._store(experience.columns, experience.lengths[kept], experience.terminated[kept], demonstrated=False)
            self._credit += self._reuse * experience.decisions

    @torch.no_grad()
    def _store(self, columns: Columns, lengths: np.ndarray, successes: np.ndarray, *, demonstrated: bool) -> None:
        spec, spans = self._start.config.spec, episode_spans(lengths.cumsum())
        windows = {name: torch.from_numpy(values) for name, values in columns.items()}
        for camera in (each for each in self._start.encoders if isinstance(each, HandCamera)):
            episodes = ({name: values[start:stop] for name, values in windows.items()} for start, stop in spans)
            windows[camera.name] = torch.cat([camera.in_demonstrated_view(each) for each in episodes])
        self.practised.add(spec, windows, spans[successes], demonstrated=demonstrated)
        latest = {name: windows[name][:, -1] for name in spec.observations}
        rows = Demonstrations(latest, windows, windows[ACTIONS], spans, lambda name, at: latest[name][at])
        windows |= {name: values for each in self._start.encoders for name, values in each.columns(rows).items()}
        if self._displacement:
            windows |= self._displacement.columns(latest, spans)
        if self._stored:
            outputs = frozen_outputs(self._step, lambda features: self._blocks(windows, features), self._rooms)
            self._noise_scales = self._noise_scales or noise_scales(outputs, self._step.settings.feature_noise)
            windows = {name: values for name, values in windows.items() if name not in spec.sensors} | outputs
        arrays = {name: values.cpu().numpy() for name, values in windows.items()}
        if demonstrated not in self._replays:
            fitting = REPLAY_BYTES // sum(values[0].nbytes for values in arrays.values())
            capacity = max(fitting if demonstrated else min(self.settings.capacity, fitting), 1)
            self._replays[demonstrated] = UniformBuffer(capacity, seed=self.settings.seed)
        self._replays[demonstrated].add(arrays)
        self._episodes[demonstrated] += len(lengths)

    def _blocks(self, windows: Tensors, features: Sequence[str]) -> Iterator[Batch]:
        for rows in torch.arange(len(windows[ACTIONS])).split(BLOCK_ROWS):
            yield self._batch({name: windows[name][rows] for name in (*features, ACTIONS)})

    def _batch(self, windows: Tensors) -> Batch:
        history = {name: values.to(self._device) for name, values in windows.items()}
        actions = history.pop(ACTIONS)
        return Batch(history, actions, torch.arange(len(actions))[:, None], slice(0, len(actions)))

    def update(self, progress: float) -> dict[str, Tensor]:
        size, step, (shown, own) = self.settings.batch_size, self._step, self._episodes.values()
        demonstrated = int(size * max(DEMONSTRATED_SHARE, shown / (shown + own))) if shown else 0
        counts = {True: demonstrated, False: size - demonstrated}
        parts = [self._replays[kind].sample(count).items for kind, count in counts.items() if count]
        batch = self._batch(
            {name: torch.from_numpy(np.concatenate([each[name] for each in parts])) for name in parts[0]}
        )
        step.seed(self._updates)
        add_drawn(batch, dict(batch.history), torch.arange(size), self._noise_scales)
        for change_rooms in self._rooms:
            change_rooms(batch)
        if self._displacement:
            self._displacement(batch)
        with sharing_cores(step.cores):
            loss = step(batch, self._updates, self.learning_rate(progress))
            step.ema.update(max(ema_rate(self._updates, 10**9, None), self.settings.average_rate))
        self._updates, self._credit = self._updates + 1, self._credit - size
        return {"loss": loss}

    def learning_rate(self, progress: float) -> float:
        return self.settings.learning_rate * min(1, (self._updates + 1) / WARMUP_STEPS, (1 - progress) / DECAY_SHARE)

    def state(self) -> Tensors:
        return self._step.state()

    def restore(self, tensors: Tensors, source: Path) -> None:
        if any(name.startswith("optimizer") for name in tensors):  # Until a teacher is ready, the policy has no update.
            self._step.restore(tensors, source)


def _trainable(network: PolicyNetwork) -> PolicyNetwork:
    """A copy in which the weights learn that do in a new network."""
    with torch.random.fork_rng(devices=[]):
        copied = PolicyNetwork(network.config)
    copied.load_state_dict(network.state_dict())
    return copied.to(next(network.parameters()).device)
