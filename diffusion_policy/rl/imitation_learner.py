"""The learner of self-imitation and distillation: it runs `train`'s step on practice windows and demonstrations."""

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
from diffusion_policy.rl.imitation_data import TrainingDemonstrations, joined
from diffusion_policy.rl.settings import PracticeSettings
from diffusion_policy.runtime.alarm.statistics import TrainingStatistics, thumbnails
from diffusion_policy.spec import Spec
from diffusion_policy.training.alarm import plan_statistics, with_practised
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

REUSE_WITH_FRAMES, REUSE_WITHOUT = 24.0, 192.0
"""The mean number of times a window is trained on, chosen so that training takes a little longer than playing."""
MIN_EPISODES = 8
MIN_DEMO_FRACTION = 0.2
"""The minimum fraction of a batch drawn from demonstrations. Otherwise it is their share of all stored episodes."""
WARMUP_STEPS, DECAY_FRACTION = 50, 0.5
REPLAY_BYTES = 10**9
RECENT_EPISODES = 100


class Displacing(Protocol):
    """A batch augmentation that displaces the robot. `columns` computes what it needs to store with each window."""

    def columns(self, vectors: Tensors, segments: np.ndarray) -> Tensors: ...

    def __call__(self, batch: Batch) -> None: ...


class ImitationLearner:
    """Trains a copy of the policy from two replays, one of demonstrations and one of practice."""

    has_replay = True

    def __init__(
        self,
        network: PolicyNetwork,
        settings: PracticeSettings,
        recipe: Settings,
        demos: TrainingDemonstrations | None,
        displacement: Displacing | None,
        *,
        frozen_sensors: bool,
    ) -> None:
        """`recipe` is the policy's training settings. With `frozen_sensors`, replays hold features, not frames."""
        self.settings, self._device, self._frozen_sensors = settings, next(network.parameters()).device, frozen_sensors
        frames = bool(reads_sensors(network.config)) and not frozen_sensors
        recipe = replace(recipe, seed=settings.seed, batch_size=settings.batch_size, prioritized=False)
        recipe = replace(recipe, noise_draws=recipe.noise_draws if frames else 1)
        self._step = TrainingStep(_trainable(network), recipe, ProcessGroup(self._device))
        if frozen_sensors:
            self._step.freeze_sensors()
        self._start = copy.deepcopy(network).cpu()
        """A CPU copy of the starting network, whose non-learning parts preprocess windows for the replays."""
        self._transforms = demos.transforms if demos else []
        self._displacement = None if frames else displacement
        self._reuse = settings.reuse or (REUSE_WITH_FRAMES if frames else REUSE_WITHOUT)
        self._replays: dict[bool, UniformBuffer] = {}
        self._episodes = {True: 0, False: 0}
        """The number of episodes stored. Here and in `_replays`, the key is True for demonstrations."""
        self._noise_scales, self._updates, self._credit = Tensors(), 0, 0.0
        """The credit is the number of rows that updates may still sample before the learner waits for new windows."""
        self._waits_for = min(MIN_EPISODES, settings.round_episodes)
        self._successes = _RecentSuccesses(demos)
        for columns, lengths in demos.windows() if demos else ():
            self._store(columns, lengths, np.ones(len(lengths), bool), demonstrated=True)

    def begin_with(self, columns: Columns, lengths: np.ndarray, updates: int) -> None:
        """Store the windows `columns`, `lengths` per episode, as demonstrations. This does not train.

        At least `updates` updates can then be made before the learner needs any practice episodes.
        """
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
        self._successes.refit(network)

    def provenance(self) -> dict[str, Any]:
        return {}

    @property
    def needs_experience(self) -> bool:
        return self._episodes[False] < self._waits_for or self._credit <= 0

    def absorb(self, experience: Experience, progress: float) -> None:
        """Store a round's windows. `experience.terminated` marks the episodes whose windows are of a success."""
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
        self._successes.add(spec, windows, spans[successes], demonstrated=demonstrated)
        latest = {name: windows[name][:, -1] for name in spec.observations}
        rows = Demonstrations(latest, windows, windows[ACTIONS], spans, lambda name, at: latest[name][at])
        windows |= self._start.precompute(rows)
        if self._displacement:
            windows |= self._displacement.columns(latest, spans)
        if self._frozen_sensors:
            outputs = frozen_outputs(self._step, lambda features: self._blocks(windows, features), self._transforms)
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
        size, step, (demo_count, own_count) = self.settings.batch_size, self._step, self._episodes.values()
        demonstrated = int(size * max(MIN_DEMO_FRACTION, demo_count / (demo_count + own_count))) if demo_count else 0
        counts = {True: demonstrated, False: size - demonstrated}
        parts = [self._replays[kind].sample(count).items for kind, count in counts.items() if count]
        batch = self._batch({name: torch.from_numpy(values) for name, values in joined(parts)[0].items()})
        step.seed(self._updates)
        add_drawn(batch, dict(batch.history), torch.arange(size), self._noise_scales)
        for transform in self._transforms:
            transform(batch)
        if self._displacement:
            self._displacement(batch)
        with sharing_cores(step.cores):
            loss = step(batch, self._updates, self.learning_rate(progress))
            step.ema.update(max(ema_rate(self._updates, 10**9, None), self.settings.average_rate))
        self._updates, self._credit = self._updates + 1, self._credit - size
        return {"loss": loss}

    def learning_rate(self, progress: float) -> float:
        return self.settings.learning_rate * min(1, (self._updates + 1) / WARMUP_STEPS, (1 - progress) / DECAY_FRACTION)

    def state(self) -> Tensors:
        return self._step.state()

    def restore(self, tensors: Tensors, source: Path) -> None:
        if any(name.startswith("optimizer") for name in tensors):  # Absent if saved before the policy's first update.
            self._step.restore(tensors, source)


def _trainable(network: PolicyNetwork) -> PolicyNetwork:
    """A copy of `network` in which `requires_grad` is set as in a new network."""
    with torch.random.fork_rng(devices=[]):
        copied = PolicyNetwork(network.config)
    copied.load_state_dict(network.state_dict())
    return copied.to(next(network.parameters()).device)


class _RecentSuccesses:
    """Recent successes and demonstrations, for refitting the alarm and the guards.

    It keeps the latest step of each window: the vectors, the action, and thumbnails of the frames.
    """

    def __init__(self, demos: TrainingDemonstrations | None) -> None:
        self._demos = demos
        self._episodes: dict[bool, deque[Columns]] = {kind: deque(maxlen=RECENT_EPISODES) for kind in (True, False)}
        """The episodes, keyed by whether they are demonstrations."""
        self._first_spec: Spec | None = None

    def add(self, spec: Spec, windows: Tensors, spans: np.ndarray, *, demonstrated: bool) -> None:
        for start, stop in spans.tolist():
            steps = {name: windows[name][start:stop, -1].numpy().copy() for name in spec.vectors}
            steps |= {name: thumbnails(windows[name][start:stop, -1].numpy()) for name in spec.images}
            steps[ACTIONS] = windows[ACTIONS][start:stop, spec.executed.start].numpy().copy()
            self._episodes[demonstrated].append(steps)

    def refit(self, network: PolicyNetwork) -> None:
        """Widen the guards' ranges and the alarm's training statistics to include what was practised.

        The limit on the action's change per step is kept: exploration reaches it, so each refit would double it.
        """
        if not self._episodes[False]:
            return
        config, episodes = network.config, [*self._episodes[True], *self._episodes[False]]
        self._first_spec = spec = self._first_spec or config.spec
        steps, lengths = joined(episodes)
        vectors = {name: steps[name] for name in spec.vectors}
        if spec.action.low:
            wider = with_bounds(spec, Steps(steps[ACTIONS], vectors, episode_spans(np.cumsum(lengths))), spec)
            spec = replace(wider, action=replace(wider.action, change=spec.action.change))
            network.config = config = replace(config, spec=in_any_world(spec, config.codecs))
            network.take_ranges()
        if config.usual:
            numbers = np.repeat(np.arange(len(episodes)), lengths)
            usual = with_practised(TrainingStatistics.from_plain(config.usual), steps, [*vectors.values()], numbers)
            if self._demos:
                usual = replace(usual, plans=plan_statistics(quick_to_sample(TorchPolicy(network)), self._demos.data))
            network.config = replace(config, usual=usual.to_plain())
