"""The processes that train together under `accelerate launch`. Alone, every method here does nothing."""

import os
from collections.abc import Sequence
from datetime import timedelta

import torch
from torch import Tensor, distributed

from diffusion_policy.errors import SettingsError
from diffusion_policy.extras import require
from diffusion_policy.policy.devices import pick_device

PATIENCE = timedelta(hours=12)
"""The others wait while the leader checks the policy, or decodes a large dataset."""


class ProcessGroup:
    """Each process takes an equal share of every batch. The leader alone checks, logs and saves."""

    def __init__(self, device: torch.device, rank: int = 0, size: int = 1) -> None:
        self.device, self.rank, self.size, self.leads = device, rank, size, rank == 0
        # Decisions travel between hosts, so that sharing one never makes a GPU wait.
        self._hosts = distributed.new_group(backend="gloo", timeout=PATIENCE) if size > 1 else None

    @classmethod
    def join(cls, device_name: str) -> "ProcessGroup":
        if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ:
            return cls(pick_device(device_name))
        device = pick_device(device_name, int(os.environ.get("LOCAL_RANK", "0")))
        state = require("accelerate", "accelerate").PartialState(cpu=device.type != "cuda")
        return cls(
            state.device if device.type == "cuda" else torch.device("cpu"), state.process_index, state.num_processes
        )

    def share(self, batch_size: int, flag: str) -> slice:
        """This process's rows of a batch."""
        count, spare = divmod(batch_size, self.size)
        if spare:
            raise SettingsError(f"{flag} is {batch_size}, for {self.size} processes. Use a multiple of {self.size}.")
        return slice(self.rank * count, (self.rank + 1) * count)

    def leaders(self, *values: float) -> list[float]:
        """The leader's values. Nobody gets them before everyone has asked."""
        if self.size == 1:
            return list(values)
        total = torch.tensor(values, dtype=torch.float64) * self.leads
        distributed.all_reduce(total, group=self._hosts)
        return total.tolist()

    def require_same(self, value: float, what: str, remedy: str) -> None:
        if self.leaders(value) != [value]:
            raise SettingsError(f"Process {self.rank} and the first differ in {what}. {remedy}")

    def average(self, tensors: Sequence[Tensor]) -> None:
        """In place, in one message."""
        if self.size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors]) / self.size
            distributed.all_reduce(flat)
            for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(mean.view(tensor.shape))
