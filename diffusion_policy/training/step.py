"""One gradient step of a policy on a batch of windows. Imitation and practice share it.

A step can also train on stored features: the sensors' encoders are frozen, and their outputs are computed once. An
update then costs a small fraction of one that reads frames, and the robot can be displaced in it.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from diffusion_policy.encoders.base import Auxiliary, EncoderConfig, SurveyedConfig
from diffusion_policy.errors import CheckpointError
from diffusion_policy.models.augmentation import Batch, Transform
from diffusion_policy.models.checkpoint import load_weights
from diffusion_policy.models.config import PolicyConfig
from diffusion_policy.models.devices import has_bfloat16
from diffusion_policy.models.layers import Tensors
from diffusion_policy.models.migration import current_weights
from diffusion_policy.models.network import Denoised, PolicyNetwork, output_of
from diffusion_policy.training.data import TrainingData
from diffusion_policy.training.optimizers import Ema, OptimizerStep
from diffusion_policy.training.parallel import ProcessGroup, Shards, shard_count
from diffusion_policy.training.recipes.presets import PRESETS
from diffusion_policy.training.recipes.settings import Settings

CONTINUATION_ROWS, CONTINUATION_RATE, CONTINUATION_EVERY = 128, 3e-3, 4
"""The batch size, peak learning rate and update interval of the continuation network, which has little to learn."""
BLOCK_ROWS = 64


class Resumable(Protocol):
    def state(self) -> Tensors: ...

    def restore(self, tensors: Tensors, source: Path) -> None: ...


def gather_state(live: nn.Module, ema: nn.Module, optimizers: Sequence[Optimizer]) -> Tensors:
    """The networks and the optimisers as one flat table of named tensors, from which a run resumes."""
    tensors = live.state_dict(prefix="live/") | ema.state_dict(prefix="average/")
    for name, parameter in live.named_parameters():
        for optimizer in optimizers:
            tensors |= {f"optimizer/{name}/{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
    return tensors


def part_of(tensors: Mapping[str, Tensor], name: str) -> Tensors:
    return {key.removeprefix(f"{name}/"): value for key, value in tensors.items() if key.startswith(f"{name}/")}


def restore_state(
    live: nn.Module,
    ema: nn.Module,
    optimizers: Sequence[Optimizer],
    tensors: Tensors,
    source: Path,
    migrate: Callable[[Tensors], Tensors] = dict,
) -> None:
    for name, network in [("live", live), ("average", ema)]:
        load_weights(network, migrate(part_of(tensors, name)), source)
    names = {parameter: name for name, parameter in live.named_parameters()}
    for number, optimizer in enumerate(optimizers):
        state = {}
        for index, parameter in enumerate(each for group in optimizer.param_groups for each in group["params"]):
            # Format 1 keyed the state by parameter index. The parts that existed then still have that order.
            own = part_of(tensors, f"optimizer/{names[parameter]}") or part_of(tensors, f"optimizer{number}/{index}")
            if own and all(value.shape in ((), parameter.shape) for value in own.values()):
                state[index] = own
        if not state:
            raise CheckpointError(f"{source} lacks the optimiser's state, so it cannot resume. Start a new run.")
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})


def in_bfloat16(settings: Settings, device: torch.device) -> bool:
    return has_bfloat16(device) if settings.precision == "auto" else settings.precision == "bfloat16"


class TrainingStep:
    """Holds the network that learns, its moving average and its optimisers."""

    def __init__(self, network: PolicyNetwork, settings: Settings, group: ProcessGroup) -> None:
        self.network, self.settings, self.group, self.device = network.train(), settings, group, group.device
        self.mixed = in_bfloat16(settings, self.device)
        self.ema = Ema(network)
        self.auxiliaries = [module for module in network.modules() if isinstance(module, Auxiliary)]
        apart: list[nn.Module] = [*self.auxiliaries, *filter(None, [network.continuation])]
        step = partial(
            OptimizerStep, settings=settings, dtype=torch.bfloat16 if self.mixed else torch.float32, group=group
        )
        self.optimise = {network: step(network, apart=apart)} | {each: step(each) for each in apart}
        """An optimiser step for the network, and one for each part of it that has a loss of its own."""
        self.optimizers = [optimizer for each in self.optimise.values() for optimizer in each.optimizers]
        self.own_cores = self.device.type == "cpu" and group.size == 1
        self.resize(settings.batch_size, settings.noise_draws)

    def resize(self, batch_size: int, noise_draws: int) -> None:
        """Expect batches of this many windows from now on, counted over all processes."""
        self.batch_size, self._noise_draws, settings = batch_size, noise_draws, self.settings
        preset = PRESETS.get(settings.preset)  # Practice takes the name from a checkpoint, which may have any.
        small = preset and preset.shards_batches and self.network.config.traces
        sharded = small and self.own_cores and not (self.auxiliaries or settings.prioritized)
        self.cores = shard_count(batch_size, torch.get_num_threads()) if sharded else 1
        """The number of cores among which each batch is split."""
        self._shards = Shards(self.network, batch_size, self.cores) if self.cores > 1 else None

    def freeze_sensors(self) -> None:
        """Freeze each encoder whose output can be stored, at its averaged weights."""
        network = self.network
        for part, live, averaged in zip(
            network.config.encoders, network.encoders, self.ema.network.encoders, strict=True
        ):
            if _is_storable(part):
                live.load_state_dict(averaged.state_dict())
                self.optimise[network].freeze(live)

    def __call__(self, batch: Batch, step: int, rate: float, reduce: Callable[[Tensor], Tensor] = torch.mean) -> Tensor:
        """Make update number `step`, and return its loss. `reduce` turns the windows' losses into that loss.

        Every process draws the whole batch's random numbers, and keeps those of its own rows.
        """
        config = self.network.config
        shape = (self._noise_draws, self.batch_size, len(config.learnt_steps), config.sample_size)
        noise = torch.randn(shape, device=self.device)[:, batch.mine]
        level = torch.rand(shape[:2], device=self.device)[:, batch.mine]
        if self.group.size > 1:
            self.seed(step, 2 + self.group.rank)  # For crops and dropout.
        denoised: dict[int, Denoised] = {}

        def loss_of(network: PolicyNetwork, rows: slice) -> Tensor:
            history = {name: values[rows] for name, values in batch.history.items()}
            with self.autocast():
                losses, *_ = denoised[rows.start] = network.denoise(
                    history, batch.actions[rows], noise[:, rows].flatten(0, 1), level[:, rows].flatten()
                )
            return reduce(losses)

        optimise = self.optimise[self.network]
        if self._shards:
            loss = self._shards.backward(loss_of, optimise.parameters)
            optimise.descend(rate, self.cores)
        else:
            loss = optimise(loss_of(self.network, slice(0, None)), rate)
        self._update_continuation([denoised[start] for start in sorted(denoised)], batch.mine.start, step, rate)
        return loss

    def _update_continuation(self, shards: list[Denoised], start: int, step: int, rate: float) -> None:
        """Train the continuation network on the batch's conditioning vectors. The encoders are not run or changed."""
        network, batch_size = self.network, self.batch_size
        if network.continuation is None or step % CONTINUATION_EVERY:
            return
        condition, clean = torch.cat([each.condition for each in shards]), torch.cat([each.clean for each in shards])
        # Take `CONTINUATION_ROWS` evenly spaced rows, which repeats a small batch and subsamples a large one.
        mine = slice(*(math.ceil(row * CONTINUATION_ROWS / batch_size) for row in (start, start + len(clean))))
        places = torch.arange(mine.start, mine.stop, device=clean.device) * batch_size // CONTINUATION_ROWS - start
        self.seed(step, 0)
        noise = torch.randn(CONTINUATION_ROWS, clean.shape[1] + 2, clean.shape[2], device=clean.device)
        chances = torch.rand(CONTINUATION_ROWS, 3, device=clean.device)
        with self.autocast():
            rows = (condition[places].float(), clean[places], noise[mine], chances[mine])
            loss = network.continuation.loss(network.denoiser, *rows)
        self.optimise[network.continuation](loss, rate * min(CONTINUATION_RATE / self.settings.learning_rate, 1))

    def autocast(self) -> AbstractContextManager:
        return torch.autocast(self.device.type, torch.bfloat16) if self.mixed else nullcontext()

    def seed(self, step: int, stream: int = 1) -> None:
        """Seed torch from the run's seed and the step alone, so that resuming needs no generator state."""
        seed = int(np.random.SeedSequence([self.settings.seed, step, stream]).generate_state(1)[0])
        if self.device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def state(self) -> Tensors:
        return gather_state(self.network, self.ema.network, self.optimizers)

    def restore(self, tensors: Tensors, source: Path) -> None:
        migrate = partial(current_weights, config=self.network.config)
        restore_state(self.network, self.ema.network, self.optimizers, tensors, source, migrate)


def reads_sensors(config: PolicyConfig) -> list[EncoderConfig]:
    """The encoders that read a sensor in training."""
    return [each for each in config.encoders if set(each.training_features()) & {*config.spec.sensors}]


def _is_storable(encoder: EncoderConfig) -> bool:
    return isinstance(encoder, SurveyedConfig) and encoder.storable


def can_store(config: PolicyConfig) -> bool:
    """Whether the policy reads sensors in training, and only with encoders whose outputs can be stored."""
    return bool(sensing := reads_sensors(config)) and all(_is_storable(each) for each in sensing)


def frozen_outputs(
    step: TrainingStep, batches: Callable[[Sequence[str]], Iterable[Batch]], transforms: Sequence[Transform]
) -> Tensors:
    """Return each frozen encoder's outputs (windows, 2, size): unaugmented, and with jitter and `transforms`.

    `batches(features)` gives all the windows, a block at a time.
    """
    network, outputs = step.network, Tensors()
    for number, (part, encoder) in enumerate(zip(network.config.encoders, network.encoders, strict=True)):
        if not _is_storable(part):
            continue
        versions = []
        for jittered in (False, True):
            encoder.train(jittered)
            for layer in encoder.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.eval()
            blocks = []
            for batch in batches(part.features):
                for transform in transforms if jittered else ():
                    transform(batch)
                with torch.no_grad(), step.autocast():
                    blocks.append(encoder(batch.history, demonstrated=True).float())
            versions.append(torch.cat(blocks))
        outputs[output_of(number)] = torch.stack(versions, 1)
    return outputs


def noise_scales(outputs: Tensors, fraction: float) -> Tensors:
    """Return the noise scale (size,) for each of the `frozen_outputs`: `fraction` of its standard deviation."""
    return {name: fraction * table[:, 0].contiguous().std(0, correction=0) for name, table in outputs.items()}


def add_drawn(batch: Batch, outputs: Tensors, rows: Tensor, scales: Tensors) -> None:
    """Add the stored `outputs` at `rows` to the batch, each plain or augmented at random, with noise of `scales`."""
    device, mine = batch.actions.device, batch.mine
    for name, scale in scales.items():
        versions = torch.randint(2, rows.shape, device=device)
        noise = torch.randn(len(rows), len(scale), device=device)
        batch.history[name] = torch.addcmul(outputs[name][rows.to(device)[mine], versions[mine]], noise[mine], scale)


class StoredFeatures:
    """The frozen encoders' precomputed outputs for the given training `windows` of a dataset."""

    def __init__(self, step: TrainingStep, data: TrainingData, windows: Tensor, rooms: Sequence[Transform]) -> None:
        blocks = windows.split(BLOCK_ROWS)
        self._outputs = frozen_outputs(step, lambda features: (data.batch(each, features) for each in blocks), rooms)
        self._scales = noise_scales(self._outputs, step.settings.feature_noise)

    def add_to(self, batch: Batch, numbers: Tensor) -> None:
        """Add the outputs to `batch`. `numbers` (batch,) are the indices of its windows among the stored ones."""
        add_drawn(batch, self._outputs, numbers, self._scales)
