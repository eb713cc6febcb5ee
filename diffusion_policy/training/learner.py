"""Imitation of a dataset: which windows each update trains on, end to end at first and then on stored features."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from diffusion_policy.encoders.base import Auxiliary
from diffusion_policy.errors import CheckpointError, SettingsError
from diffusion_policy.models.augmentation import Transform
from diffusion_policy.models.augmentation.backgrounds import ChangeRooms
from diffusion_policy.models.augmentation.state import StateNoise
from diffusion_policy.models.devices import move
from diffusion_policy.models.layers import Tensors
from diffusion_policy.models.layers.images import SharedBatchNorm
from diffusion_policy.models.network import PolicyNetwork
from diffusion_policy.runtime.balancing import rank_in_group
from diffusion_policy.training.data import TrainingData
from diffusion_policy.training.optimizers import ema_rate
from diffusion_policy.training.parallel import ProcessGroup, on_threads, sharing_cores
from diffusion_policy.training.recipes.settings import Settings
from diffusion_policy.training.split import BatchOrder
from diffusion_policy.training.step import StoredFeatures, TrainingStep, can_store, part_of, reads_sensors

log = logging.getLogger(__name__)
STORED_FRACTION = 0.09
"""The second training stage, with frozen encoders, stores features for at most this fraction of the windows that the
whole budget could train on end to end."""
FEWEST_DECODED_BATCHES = 10
"""While videos decode, sampling is restricted to decoded windows only if they fill at least this many batches."""
FROZEN_AT = "frozen_at"


class PrioritizedOrder:
    """Draws batches that favour the windows whose latest denoising loss was high.

    A batch is drawn one update before it is used, so that frames on disk can be read ahead.
    """

    def __init__(self, count: int, batch_size: int, seed: int, device: torch.device) -> None:
        from diffusion_policy.replay import ProportionalBuffer  # It imports numba, which other runs do without.

        self.batch_size, self.seed, self.device = batch_size, seed, device
        self.buffer = ProportionalBuffer(count, seed=seed)
        self.buffer.add({"window": np.arange(count, dtype=np.int32)})  # A window's id is its number.
        self._current = self._upcoming = self._draw(0, 0.0)

    def advance(self, step: int, progress: float) -> tuple[Tensor, Tensor]:
        """Return the window indices (batch,) for update `step`, and those for the next update, to prefetch."""
        self._current, self._upcoming = self._upcoming, self._draw(step + 1, progress)
        return move(self._current[0], self.device), move(self._upcoming[0], self.device)

    def weigh(self, losses: Tensor) -> Tensor:
        """Store the batch's `losses` (draws * batch,) as priorities, and return their importance-weighted mean."""
        numbers, weights = self._current
        losses = losses.view(-1, self.batch_size).mean(0)
        errors = losses.detach().cpu().numpy()
        if np.isfinite(errors).all():  # Otherwise the loop ends the run, with a message that fits training.
            self.buffer.update(numbers.numpy(), errors)
        # Normalise the weights, so that gradient clipping and the logged loss keep the scale of uniform sampling.
        return (losses * move(weights / weights.sum(), losses.device)).sum()

    def _draw(self, step: int, progress: float) -> tuple[Tensor, Tensor]:
        _, numbers, weights = self.buffer.sample(self.batch_size, progress)
        # Shuffle, since samples come sorted by window and the mirror augmentation always flips a batch's first half.
        order = np.random.default_rng([self.seed, step]).permutation(self.batch_size)
        return torch.from_numpy(numbers[order]), torch.from_numpy(weights[order])

    def state(self) -> dict[str, Tensor]:
        tensors = {name: torch.from_numpy(array) for name, array in self.buffer.state().items()}
        return tensors | {"upcoming": self._upcoming[0], "upcoming_weights": self._upcoming[1]}

    def restore(self, tensors: Mapping[str, Tensor], source: Path) -> None:
        from diffusion_policy.replay.buffer import PRIORITIES

        if len(tensors.get(PRIORITIES, ())) not in (0, self.buffer.capacity):
            log.warning("Training now takes other steps of this data than the run did, so its priorities start afresh.")
            return
        try:
            self.buffer.restore({name: tensor.numpy() for name, tensor in tensors.items()})
            self._upcoming = tensors["upcoming"], tensors["upcoming_weights"]
        except (CheckpointError, KeyError) as error:
            raise CheckpointError(
                f"{source} lacks the priorities of these windows, so it cannot resume with --prioritized. "
                "Start a new run."
            ) from error


class Learner:
    """Draws each update's batch, and trains the network and its auxiliary networks on it."""

    def __init__(
        self,
        network: PolicyNetwork,
        data: TrainingData,
        settings: Settings,
        transforms: Sequence[Transform],
        group: ProcessGroup,
        displacement: Transform | None = None,
    ) -> None:
        """`transforms` augment every batch. `displacement` perturbs the robot's state in batches without frames."""
        self.network, self.data, self.settings = network, data, settings
        self.transforms, self.group, self._features = transforms, group, network.config.training_features
        self.pictures: list[np.ndarray] = []
        """Pictures of what the encoders found in the data."""
        if settings.prioritized and group.size > 1:
            raise SettingsError(
                f"--prioritized keeps its priorities in one process, and {group.size} were launched. "
                "Train in one process, or leave it out."
            )
        self._my_windows = group.shard(settings.batch_size, "--batch-size")
        for module in network.modules():
            if isinstance(module, SharedBatchNorm):
                module.shared = group.size > 1
        self.step = TrainingStep(network, settings, group)
        self.ema, self.auxiliaries = self.step.ema, self.step.auxiliaries
        self._my_rows = group.shard(settings.auxiliary_batch_size * bool(self.auxiliaries), "--auxiliary-batch-size")
        order = (len(data.training), settings.batch_size, settings.seed, data.home)
        self._windows = BatchOrder(*order, *data.groups_of(data.training))
        self.priorities = PrioritizedOrder(*order) if settings.prioritized else None
        self._rows = BatchOrder(len(data.training_rows), settings.auxiliary_batch_size, settings.seed, data.home)
        self._timed = not (settings.steps or settings.epochs)
        """Whether the budget is in minutes alone. Otherwise no batch may depend on how fast the videos decode."""
        self._pool, self._displacement = data.training, displacement
        self._stored: StoredFeatures | None = None
        self._frozen_at: int | None = None
        """The update from which the sensors' encoders no longer learn."""
        self._can_store = can_store(network.config) and not self.priorities
        if self._can_store and settings.stored_share:
            group.shard(settings.stored_batch_size, "--stored-batch-size")  # Refuse now, and not halfway through.
        if displacement and not reads_sensors(network.config):
            self.transforms = [*transforms, displacement]

    def _begin_second_stage(self, step: int) -> None:
        """Freeze the sensors' encoders, and from now on train on their stored outputs."""
        settings, data = self.settings, self.data
        self._frozen_at = step
        self.step.freeze_sensors()
        self.step.optimise[self.network].scale_weight_decay(settings.stored_decay)
        # Storing a window costs most of what training on it does, so a short run on much data stores only some.
        affordable = step * settings.batch_size / max(1 - settings.stored_share, 1e-9)
        count = max(settings.stored_batch_size, round(STORED_FRACTION * affordable))
        chosen = np.random.default_rng(settings.seed).permutation(len(data.training))
        groups, fractions = data.groups_of(data.training)
        if groups is not None and fractions is not None:  # A small dataset with a large weight is stored whole.
            chosen = chosen[np.argsort(rank_in_group(groups[chosen]) / fractions[groups[chosen]], kind="stable")]
        chosen = np.sort(chosen[:count])
        self._pool = data.training[torch.from_numpy(chosen).to(data.home)]
        self.step.seed(step, 0)
        rooms = [each for each in self.transforms if isinstance(each, ChangeRooms)]
        self._stored = StoredFeatures(self.step, data, self._pool, rooms)
        self._features = [name for name in self._features if name not in data.spec.sensors]
        self._my_windows = self.group.shard(settings.stored_batch_size, "--stored-batch-size")
        self._windows = BatchOrder(
            len(self._pool), settings.stored_batch_size, settings.seed, data.home, *data.groups_of(self._pool)
        )
        kept = [each for each in self.transforms if not isinstance(each, StateNoise)]
        noises = [each for each in self.transforms if isinstance(each, StateNoise) and settings.stored_blur]
        faded = [each.faded(settings.stored_blur) for each in noises]
        self.transforms = [*kept, *faded, *filter(None, [self._displacement])]
        self.step.resize(settings.stored_batch_size, noise_draws=1)

    def update(self, step: int, rate: float, progress: float = 0.0) -> Tensors:
        """Make update `step`, with the fraction `progress` of the budget spent. Returns the losses, on the device."""
        if self._can_store and not self._stored and step and progress >= 1 - self.settings.stored_share:
            self._begin_second_stage(step)
        self.step.seed(step)
        jobs = {"loss": partial(self._update_denoiser, step, rate, progress)}
        jobs |= {f"{each.name}_loss": partial(self._update_auxiliary, each, step, rate) for each in self.auxiliaries}
        # Only the first job draws random numbers.
        together = self.step.own_cores and 1 < len(jobs) <= torch.get_num_threads()
        with sharing_cores(len(jobs) if together else self.step.cores):
            losses = on_threads(list(jobs.values())) if together else [job() for job in jobs.values()]
            self.ema.update(ema_rate(step, self.settings.ema_steps, self.settings.ema_power))
        return dict(zip(jobs, losses, strict=True))

    def _update_denoiser(self, step: int, rate: float, progress: float) -> Tensor:
        data, mine = self.data, self._my_windows
        numbers, upcoming = self.priorities.advance(step, progress) if self.priorities else (self._windows(step), None)
        if data.decoding and self._timed and not (self.priorities or self._stored):
            numbers = self._among_decoded(numbers, step)
        batch = data.batch(self._pool[numbers], self._features, mine)
        data.complete(batch)
        if self._stored:
            self._stored.add_to(batch, numbers)
        elif data.streams:
            data.prefetch(
                data.training[(self._windows(step + 1) if upcoming is None else upcoming)[mine]], self._features
            )
        for transform in self.transforms:
            transform(batch)
        return self.step(batch, step, rate, self.priorities.weigh if self.priorities else torch.mean)

    def _among_decoded(self, numbers: Tensor, step: int) -> Tensor:
        """Replace the windows whose frames are not decoded yet by decoded ones, unless those are too few."""
        if (decoded := self.data.decoded_windows()).sum() < FEWEST_DECODED_BATCHES * len(numbers):
            return numbers
        others = np.random.default_rng([self.settings.seed, step]).choice(np.flatnonzero(decoded), len(numbers))
        return torch.from_numpy(np.where(decoded[numbers.numpy()], numbers.numpy(), others))

    def _update_auxiliary(self, auxiliary: Auxiliary, step: int, rate: float) -> Tensor:
        data, mine = self.data, self._my_rows
        batch = data.batch(data.training_rows[self._rows(step), None], auxiliary.features, mine)
        if data.streams:
            data.prefetch(data.training_rows[self._rows(step + 1)[mine], None], auxiliary.features)
        for transform in self.transforms:
            if not transform.random:
                transform(batch)
        with self.step.autocast():
            loss = auxiliary.loss(batch.history)
        return self.step.optimise[auxiliary](loss, auxiliary.rate_gain * rate)

    def state(self) -> Tensors:
        tensors = self.step.state()
        if self._frozen_at is not None:
            tensors[FROZEN_AT] = torch.tensor(self._frozen_at)
        if self.priorities:
            tensors |= {f"priorities/{key}": value for key, value in self.priorities.state().items()}
        return tensors

    def restore(self, tensors: Tensors, source: Path) -> None:
        self.step.restore(tensors, source)
        if FROZEN_AT in tensors:
            self._begin_second_stage(int(tensors[FROZEN_AT]))
        if self.priorities:
            self.priorities.restore(part_of(tensors, "priorities"), source)
