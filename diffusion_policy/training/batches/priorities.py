"""Batches that favour the windows whose latest denoising loss was high."""

import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from diffusion_policy.errors import CheckpointError
from diffusion_policy.policy.devices import move

log = logging.getLogger(__name__)


class PrioritizedOrder:
    """A batch is drawn one update before it is used, so that frames on disk can be read ahead."""

    def __init__(self, count: int, batch_size: int, seed: int, device: torch.device) -> None:
        from diffusion_policy.replay import ProportionalBuffer  # It imports numba, which other runs do without.

        self.batch_size, self.seed, self.device = batch_size, seed, device
        self.buffer = ProportionalBuffer(count, seed=seed)
        self.buffer.add({"window": np.arange(count, dtype=np.int32)})  # A window's id is its number.
        self._current = self._upcoming = self._draw(0, 0.0)

    def advance(self, step: int, progress: float) -> tuple[Tensor, Tensor]:
        """The windows' numbers for update `step`, and for the one after it."""
        self._current, self._upcoming = self._upcoming, self._draw(step + 1, progress)
        return move(self._current[0], self.device), move(self._upcoming[0], self.device)

    def weigh(self, losses: Tensor) -> Tensor:
        """Note the batch's `losses` (draws * batch,) as its priorities, and return their weighted mean."""
        numbers, weights = self._current
        losses = losses.view(-1, self.batch_size).mean(0)
        errors = losses.detach().cpu().numpy()
        if np.isfinite(errors).all():  # Otherwise the loop ends the run, with a message that fits training.
            self.buffer.update(numbers.numpy(), errors)
        # Over the weights' own sum, so that gradient clipping and the logged loss keep the scale of a uniform run.
        return (losses * move(weights / weights.sum(), losses.device)).sum()

    def _draw(self, step: int, progress: float) -> tuple[Tensor, Tensor]:
        _, numbers, weights = self.buffer.sample(self.batch_size, progress)
        # Draws come in the order of the windows, and it is always a batch's first half that is mirrored.
        order = np.random.default_rng([self.seed, step]).permutation(self.batch_size)
        return torch.from_numpy(numbers[order]), torch.from_numpy(weights[order])

    def state(self) -> dict[str, Tensor]:
        tensors = {name: torch.from_numpy(array) for name, array in self.buffer.state().items()}
        return tensors | {"upcoming": self._upcoming[0], "upcoming_weights": self._upcoming[1]}

    def restore(self, tensors: Mapping[str, Tensor], source: Path) -> None:
        from diffusion_policy.replay.saved import PRIORITIES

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
