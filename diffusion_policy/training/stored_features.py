"""The second stage of training: the encoders of the sensors are frozen, and their outputs are worked out once.

An update then costs a small fraction of one that reads frames, and the robot can be displaced in it.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from diffusion_policy.encoders.base import DEMONSTRATED
from diffusion_policy.layers import Tensors
from diffusion_policy.policy.network import PolicyNetwork, output_of
from diffusion_policy.training.batches.data import TrainingData
from diffusion_policy.transforms.base import Batch, Transform

BLOCK_ROWS = 64


class StoredFeatures:
    """Each frozen encoder's output for some training windows, once as a robot would see it and once jittered."""

    def __init__(
        self,
        network: PolicyNetwork,
        data: TrainingData,
        windows: Tensor,
        noise: float,
        transforms: Sequence[Transform],
        autocast: Callable[[], AbstractContextManager],
    ) -> None:
        """`noise` is added to each output when it is drawn, as a fraction of that output's standard deviation.

        The `transforms` are applied to the jittered version.
        """
        self.windows, self._tables, self._noise = windows, Tensors(), Tensors()
        for number, encoder in enumerate(network.encoders):
            if not network.config.encoders[number].storable:
                continue
            versions = []
            for jittered in (False, True):
                encoder.train(jittered)
                for part in encoder.modules():
                    if isinstance(part, nn.BatchNorm2d):
                        part.eval()
                outputs = []
                for block in windows.split(BLOCK_ROWS):
                    batch = data.batch(block, network.config.encoders[number].features)
                    for transform in transforms if jittered else ():
                        transform(batch)
                    with torch.no_grad(), autocast():
                        outputs.append(encoder(batch.history | {DEMONSTRATED: windows}).float())
                versions.append(torch.cat(outputs))
            self._tables[output_of(number)] = torch.cat(versions)
            self._noise[output_of(number)] = noise * versions[0].std(0, correction=0)

    def add_to(self, batch: Batch, numbers: Tensor) -> None:
        """`numbers` are the places of the batch's windows among those that are stored."""
        device = batch.actions.device
        for name, table in self._tables.items():
            rows = numbers.to(device) + len(self.windows) * torch.randint(2, numbers.shape, device=device)
            noise = torch.randn(len(rows), table.shape[1], device=device)
            batch.history[name] = torch.addcmul(table[rows[batch.mine]], noise[batch.mine], self._noise[name])
