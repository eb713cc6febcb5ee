"""One update of imitation learning, and the state that it carries from one to the next."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from diffusion_policy.encoders.base import Auxiliary
from diffusion_policy.errors import SettingsError
from diffusion_policy.layers import Tensors
from diffusion_policy.layers.norms import SharedBatchNorm
from diffusion_policy.policy.devices import has_bfloat16
from diffusion_policy.policy.migration import current_weights
from diffusion_policy.policy.network import Denoised, PolicyNetwork
from diffusion_policy.runtime.senses.groups import turns
from diffusion_policy.training.batches.data import WHOLE, TrainingData
from diffusion_policy.training.batches.priorities import PrioritizedOrder
from diffusion_policy.training.batches.split import BatchOrder
from diffusion_policy.training.optim.distributed import ProcessGroup
from diffusion_policy.training.optim.ema import Ema, ema_rate
from diffusion_policy.training.optim.optimisation import OptimizerStep
from diffusion_policy.training.optim.parallel import on_threads, sharing_cores
from diffusion_policy.training.optim.shards import Shards, shard_count
from diffusion_policy.training.recipes.settings import Settings
from diffusion_policy.training.state import gather_state, part_of, restore_state
from diffusion_policy.training.stored_features import StoredFeatures
from diffusion_policy.transforms.base import Transform
from diffusion_policy.transforms.other_episodes import EpisodeBlur
from diffusion_policy.transforms.other_rooms import ChangeRooms

CONTINUATION_ROWS, CONTINUATION_RATE, CONTINUATION_EVERY = 128, 3e-3, 4
"""It has little to learn, so it takes part in only one update of a few."""
STORED_SHARE_OF_BUDGET = 0.09
"""The second stage stores at most this share of the windows that the whole budget could train on end to end."""
FEWEST_DECODED_BATCHES = 10
"""Training keeps to the windows that have been decoded only once they fill so many batches."""
FROZEN_AT = "frozen_at"


def in_bfloat16(settings: Settings, device: torch.device) -> bool:
    return has_bfloat16(device) if settings.precision == "auto" else settings.precision == "bfloat16"


class Learner:
    def __init__(
        self,
        network: PolicyNetwork,
        data: TrainingData,
        settings: Settings,
        transforms: Sequence[Transform],
        group: ProcessGroup,
        displacement: Transform | None = None,
    ) -> None:
        """The `displacement` changes only the batches that hold no frames."""
        self.network, self.data, self.settings = network.train(), data, settings
        self.transforms, self.group, self._features = transforms, group, network.config.training_features
        self.pictures: list[np.ndarray] = []
        """Of what the encoders found in the data."""
        if settings.prioritized and group.size > 1:
            raise SettingsError(
                f"--prioritized keeps its priorities in one process, and {group.size} were launched. "
                "Train in one process, or leave it out."
            )
        self.auxiliaries = [module for module in network.modules() if isinstance(module, Auxiliary)]
        self._my_windows = group.share(settings.batch_size, "--batch-size")
        self._my_rows = group.share(settings.auxiliary_batch_size * bool(self.auxiliaries), "--auxiliary-batch-size")
        for module in network.modules():
            if isinstance(module, SharedBatchNorm):
                module.shared = group.size > 1
        self.mixed = in_bfloat16(settings, data.device)
        self.ema = Ema(network)
        step = partial(
            OptimizerStep, settings=settings, dtype=torch.bfloat16 if self.mixed else torch.float32, group=group
        )
        apart: list[torch.nn.Module] = [*self.auxiliaries, *filter(None, [network.continuation])]
        self._steps = {network: step(network, apart=apart)} | {each: step(each) for each in apart}
        self.optimizers = [optimizer for each in self._steps.values() for optimizer in each.optimizers]
        order = (len(data.training), settings.batch_size, settings.seed, data.home)
        self._windows = BatchOrder(*order, *data.groups_of(data.training))
        self.priorities = PrioritizedOrder(*order) if settings.prioritized else None
        self._rows = BatchOrder(len(data.training_rows), settings.auxiliary_batch_size, settings.seed, data.home)
        self._timed = not (settings.steps or settings.epochs)
        """Whether the budget is in minutes alone. Otherwise no batch may depend on how fast the videos decode."""
        self._own_cores = data.device.type == "cpu" and group.size == 1
        self._batch_size, self._noise_draws, self._pool = settings.batch_size, settings.noise_draws, data.training
        self._shards = self._make_shards()
        self._displacement, self._stored = displacement, cast(StoredFeatures | None, None)
        self._frozen_at: int | None = None
        """The update from which the sensors' encoders no longer learn."""
        sensing = [each for each in network.config.encoders if set(each.training_features()) & {*data.spec.sensors}]
        self._can_store = bool(sensing) and all(each.storable for each in sensing) and not self.priorities
        if self._can_store and settings.stored_share:
            group.share(settings.stored_batch_size, "--stored-batch-size")  # Refuse now, and not halfway through.
        if not sensing and displacement:
            self.transforms = [*transforms, displacement]

    def _make_shards(self) -> Shards | None:
        network = self.network
        small = self.settings.preset == "arm" and network.config.traces and not (self.auxiliaries or self.priorities)
        count = shard_count(self._batch_size, torch.get_num_threads()) if small and self._own_cores else 1
        return Shards(network, self._batch_size, count) if count > 1 else None

    def _begin_second_stage(self, step: int) -> None:
        """Freeze the sensors' encoders at their averaged weights, and from now on train on their stored outputs."""
        settings, data, network = self.settings, self.data, self.network
        self._frozen_at = step
        for part, live, averaged in zip(
            network.config.encoders, network.encoders, self.ema.network.encoders, strict=True
        ):
            if part.storable:
                live.load_state_dict(averaged.state_dict())
                self._steps[network].freeze(live)
        # Storing a window costs most of what training on it does, so a short run on much data stores only some.
        affordable = step * settings.batch_size / max(1 - settings.stored_share, 1e-9)
        count = max(settings.stored_batch_size, round(STORED_SHARE_OF_BUDGET * affordable))
        chosen = np.random.default_rng(settings.seed).permutation(len(data.training))
        groups, shares = data.groups_of(data.training)
        if groups is not None and shares is not None:  # A small dataset with a large weight is stored whole.
            chosen = chosen[np.argsort(turns(groups[chosen]) / shares[groups[chosen]], kind="stable")]
        chosen = np.sort(chosen[:count])
        self._pool = data.training[torch.from_numpy(chosen).to(data.home)]
        self._seed(step, 0)
        rooms = [each for each in self.transforms if isinstance(each, ChangeRooms)]
        self._stored = StoredFeatures(network, data, self._pool, settings.feature_noise, rooms, self._autocast)
        self._features = [name for name in self._features if name not in data.spec.sensors]
        self._batch_size, self._noise_draws = settings.stored_batch_size, 1
        self._my_windows = self.group.share(self._batch_size, "--stored-batch-size")
        self._windows = BatchOrder(
            len(self._pool), self._batch_size, settings.seed, data.home, *data.groups_of(self._pool)
        )
        faded = (
            each.faded(settings.stored_blur) if isinstance(each, EpisodeBlur) else each for each in self.transforms
        )
        self.transforms = [*faded, *filter(None, [self._displacement])]
        self._shards = self._make_shards()

    def update(self, step: int, rate: float, progress: float = 0.0) -> Tensors:
        """Update number `step`, with the share `progress` of the budget gone. Its losses stay on the device."""
        if self._can_store and not self._stored and step and progress >= 1 - self.settings.stored_share:
            self._begin_second_stage(step)
        self._seed(step)
        jobs = {"loss": partial(self._update_denoiser, step, rate, progress)}
        jobs |= {f"{each.name}_loss": partial(self._update_auxiliary, each, step, rate) for each in self.auxiliaries}
        # Only the first job draws random numbers.
        together = self._own_cores and 1 < len(jobs) <= torch.get_num_threads()
        with sharing_cores(len(jobs) if together else self._shards.count if self._shards else 1):
            losses = on_threads(list(jobs.values())) if together else [job() for job in jobs.values()]
            self.ema.update(ema_rate(step, self.settings.ema_steps, self.settings.ema_power))
        return dict(zip(jobs, losses, strict=True))

    def _update_denoiser(self, step: int, rate: float, progress: float) -> Tensor:
        """Every process draws the whole batch's random numbers, and keeps those of its own rows."""
        data, mine, config = self.data, self._my_windows, self.network.config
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
        shape = (self._noise_draws, self._batch_size, len(config.learnt_steps), config.sample_size)
        noise = torch.randn(shape, device=data.device)[:, mine]
        level = torch.rand(shape[:2], device=data.device)[:, mine]
        if self.group.size > 1:
            self._seed(step, 2 + self.group.rank)  # For crops and dropout.
        denoised: dict[int, Denoised] = {}

        def loss_of(network: PolicyNetwork, rows: slice) -> Tensor:
            history = {name: values[rows] for name, values in batch.history.items()}
            with self._autocast():
                losses, *_ = denoised[rows.start] = network.denoise(
                    history, batch.actions[rows], noise[:, rows].flatten(0, 1), level[:, rows].flatten()
                )
            return self.priorities.weigh(losses) if self.priorities else losses.mean()

        optimise = self._steps[self.network]
        if self._shards:
            loss = self._shards.backward(loss_of, optimise.parameters)
            optimise.descend(rate, self._shards.count)
        else:
            loss = optimise(loss_of(self.network, WHOLE), rate)
        self._update_continuation([denoised[start] for start in sorted(denoised)], step, rate)
        return loss

    def _among_decoded(self, numbers: Tensor, step: int) -> Tensor:
        """Windows whose frames are still to be decoded give way to others, unless those are too few."""
        if (decoded := self.data.decoded_windows()).sum() < FEWEST_DECODED_BATCHES * len(numbers):
            return numbers
        others = np.random.default_rng([self.settings.seed, step]).choice(np.flatnonzero(decoded), len(numbers))
        return torch.from_numpy(np.where(decoded[numbers.numpy()], numbers.numpy(), others))

    def _update_continuation(self, shares: list[Denoised], step: int, rate: float) -> None:
        """On what the encoders made of the same batch, so it costs them nothing and cannot change them."""
        network, batch_size = self.network, self._batch_size
        if network.continuation is None or step % CONTINUATION_EVERY:
            return
        condition, clean = torch.cat([each.condition for each in shares]), torch.cat([each.clean for each in shares])
        # Window after window, small batches serve several times and large ones in part.
        start = self._my_windows.start
        mine = slice(*(math.ceil(row * CONTINUATION_ROWS / batch_size) for row in (start, start + len(clean))))
        places = torch.arange(mine.start, mine.stop, device=clean.device) * batch_size // CONTINUATION_ROWS - start
        self._seed(step, 0)
        noise = torch.randn(CONTINUATION_ROWS, clean.shape[1] + 2, clean.shape[2], device=clean.device)
        chances = torch.rand(CONTINUATION_ROWS, 3, device=clean.device)
        with self._autocast():
            rows = (condition[places].float(), clean[places], noise[mine], chances[mine])
            loss = network.continuation.loss(network.denoiser, *rows)
        self._steps[network.continuation](loss, rate * min(CONTINUATION_RATE / self.settings.learning_rate, 1))

    def _update_auxiliary(self, auxiliary: Auxiliary, step: int, rate: float) -> Tensor:
        data, mine = self.data, self._my_rows
        batch = data.batch(data.training_rows[self._rows(step), None], auxiliary.features, mine)
        if data.streams:
            data.prefetch(data.training_rows[self._rows(step + 1)[mine], None], auxiliary.features)
        for transform in self.transforms:
            if not transform.random:
                transform(batch)
        with self._autocast():
            loss = auxiliary.loss(batch.history)
        return self._steps[auxiliary](loss, auxiliary.rate_gain * rate)

    def _autocast(self) -> AbstractContextManager:
        return torch.autocast(self.data.device.type, torch.bfloat16) if self.mixed else nullcontext()

    def _seed(self, step: int, stream: int = 1) -> None:
        """An update's random numbers depend only on the seed and the step, so resuming needs no generator state."""
        seed = int(np.random.SeedSequence([self.settings.seed, step, stream]).generate_state(1)[0])
        if self.data.device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def state(self) -> Tensors:
        tensors = gather_state(self.network, self.ema.network, self.optimizers)
        if self._frozen_at is not None:
            tensors[FROZEN_AT] = torch.tensor(self._frozen_at)
        if self.priorities:
            tensors |= {f"priorities/{key}": value for key, value in self.priorities.state().items()}
        return tensors

    def restore(self, tensors: Tensors, source: Path) -> None:
        migrate = partial(current_weights, config=self.network.config)
        restore_state(self.network, self.ema.network, self.optimizers, tensors, source, migrate)
        if FROZEN_AT in tensors:
            self._begin_second_stage(int(tensors[FROZEN_AT]))
        if self.priorities:
            self.priorities.restore(part_of(tensors, "priorities"), source)
