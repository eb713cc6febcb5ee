"""Training on stored features: the encoders of the sensors are frozen, and their outputs are worked out once.

An update then costs a small fraction of one that reads frames, and the robot can be displaced in it.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from diffusion_policy.encoders.base import DEMONSTRATED, EncoderConfig
from diffusion_policy.layers import Tensors
from diffusion_policy.policy.config import PolicyConfig
from diffusion_policy.policy.network import output_of
from diffusion_policy.training.batches.data import TrainingData
from diffusion_policy.training.step import TrainingStep
from diffusion_policy.transforms.base import Batch, Transform

BLOCK_ROWS = 64


def reads_sensors(config: PolicyConfig) -> list[EncoderConfig]:
    """The encoders that read a sensor in training."""
    return [each for each in config.encoders if set(each.training_features()) & {*config.spec.sensors}]


def can_store(config: PolicyConfig) -> bool:
    return bool(sensing := reads_sensors(config)) and all(each.storable for each in sensing)


def frozen_outputs(
    step: TrainingStep, batches: Callable[[Sequence[str]], Iterable[Batch]], transforms: Sequence[Transform]
) -> Tensors:
    """Each frozen encoder's outputs (windows, 2, size): as a robot would see them, and jittered after `transforms`.

    `batches(features)` gives all the windows, a block at a time.
    """
    network, outputs = step.network, Tensors()
    for number, (part, encoder) in enumerate(zip(network.config.encoders, network.encoders, strict=True)):
        if not part.storable:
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
                    blocks.append(encoder(batch.history | {DEMONSTRATED: batch.actions}).float())
            versions.append(torch.cat(blocks))
        outputs[output_of(number)] = torch.stack(versions, 1)
    return outputs


def noise_scales(outputs: Tensors, fraction: float) -> Tensors:
    """The noise that is added to each of `frozen_outputs` when it is drawn is this fraction of its spread."""
    return {name: fraction * table[:, 0].contiguous().std(0, correction=0) for name, table in outputs.items()}


def add_drawn(batch: Batch, outputs: Tensors, rows: Tensor, scales: Tensors) -> None:
    """Give each window of the batch one version of the `outputs` at its row, with noise."""
    device, mine = batch.actions.device, batch.mine
    for name, scale in scales.items():
        versions = torch.randint(2, rows.shape, device=device)
        noise = torch.randn(len(rows), len(scale), device=device)
        batch.history[name] = torch.addcmul(outputs[name][rows.to(device)[mine], versions[mine]], noise[mine], scale)


class StoredFeatures:
    """The frozen outputs for some training `windows` of a dataset."""

    def __init__(self, step: TrainingStep, data: TrainingData, windows: Tensor, rooms: Sequence[Transform]) -> None:
        blocks = windows.split(BLOCK_ROWS)
        self._outputs = frozen_outputs(step, lambda features: (data.batch(each, features) for each in blocks), rooms)
        self._scales = noise_scales(self._outputs, step.settings.feature_noise)

    def add_to(self, batch: Batch, numbers: Tensor) -> None:
        """`numbers` are the places of the batch's windows among those that are stored."""
        add_drawn(batch, self._outputs, numbers, self._scales)
