"""Training on several cores, and in several processes.

Our matrices are small, so torch gains little from splitting one among cores. Independent jobs, each with cores of its
own, gain more.
"""

import copy
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, distributed, nn

from diffusion_policy.errors import SettingsError, require
from diffusion_policy.models.devices import pick_device
from diffusion_policy.models.layers import generator
from diffusion_policy.models.network import PolicyNetwork

T = TypeVar("T")
FEWEST_ROWS = 32
"""The minimum rows in a shard of a batch. Fewer take nearly as long, since most of the time is dispatch overhead."""
MOST_SHARDS = 4
"""The maximum shards of a batch. With more, the threads mostly wait for Python's GIL."""
TIMEOUT = timedelta(hours=12)
"""How long the other processes wait while the leader checks the policy, or decodes a large dataset."""


@contextmanager
def sharing_cores(jobs: int) -> Iterator[None]:
    """Limit torch to 1 / `jobs` of its threads. Hold the limit between jobs too, or idle OpenMP threads busy-wait."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // jobs))
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def on_threads(jobs: Sequence[Callable[[], T]]) -> list[T]:
    """Run `jobs` concurrently, the first on this thread, each with this thread's torch thread count."""

    def run(job: Callable[[], T], threads: int) -> T:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        return job()

    others = [_thread(number).submit(run, job, torch.get_num_threads()) for number, job in enumerate(jobs[1:])]
    try:
        return [jobs[0](), *(other.result() for other in others)]
    finally:
        wait(others)


@functools.cache
def _thread(number: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, thread_name_prefix=f"diffusion_policy-{number}")


# A forked child inherits the pools without their threads.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_thread.cache_clear)


def shard_count(batch_size: int, threads: int) -> int:
    most = min(threads, MOST_SHARDS, batch_size // FEWEST_ROWS)
    return max((count for count in range(2, most + 1) if batch_size % count == 0), default=1)


class Shards:
    """Data parallelism over CPU cores: each runs the network on its shard of a batch. BatchNorm is per shard."""

    def __init__(self, network: PolicyNetwork, batch_size: int, count: int) -> None:
        # The copies have the same parameters, but buffers of their own, so that no two threads write to one.
        shared = {id(parameter): parameter for parameter in network.parameters()}
        self._networks = [network, *(copy.deepcopy(network, dict(shared)) for _ in range(count - 1))]
        self._rows, self.count = batch_size // count, count

    def backward(self, loss_of: Callable[[PolicyNetwork, slice], Tensor], parameters: list[nn.Parameter]) -> Tensor:
        """Give the `parameters` the gradient of the shards' mean loss, and return that loss."""

        def shard(number: int, seed: int) -> list[Tensor]:
            token = generator.set(torch.Generator().manual_seed(seed))
            try:
                loss = loss_of(self._networks[number], slice(number * self._rows, (number + 1) * self._rows))
            finally:
                generator.reset(token)
            loss = loss / self.count
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
            return [loss.detach(), *(each.contiguous() for each in gradients)]  # AdamW needs the weights' layout.

        seeds = torch.randint(2**31, (self.count,)).tolist()
        total, *others = on_threads([partial(shard, *each) for each in enumerate(seeds)])
        for other in others:
            total = list(torch._foreach_add(total, other))
        for parameter, gradient in zip(parameters, total[1:], strict=True):
            parameter.grad = gradient
        return total[0]


class ProcessGroup:
    """The processes that train together under `accelerate launch`. With only one, the methods do nothing.

    Each process takes an equal shard of every batch. The leader (rank 0) alone checks, logs and saves.
    """

    def __init__(self, device: torch.device, rank: int = 0, size: int = 1) -> None:
        self.device, self.rank, self.size, self.leads = device, rank, size, rank == 0
        # Control values are sent between CPUs, over gloo, so that sharing one never makes a GPU wait.
        self._hosts = distributed.new_group(backend="gloo", timeout=TIMEOUT) if size > 1 else None

    @classmethod
    def join(cls, device_name: str) -> "ProcessGroup":
        if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "RANK" not in os.environ:
            return cls(pick_device(device_name))
        device = pick_device(device_name, int(os.environ.get("LOCAL_RANK", "0")))
        state = require("accelerate", "accelerate").PartialState(cpu=device.type != "cuda")
        return cls(
            state.device if device.type == "cuda" else torch.device("cpu"), state.process_index, state.num_processes
        )

    def shard(self, batch_size: int, flag: str) -> slice:
        """This process's rows of a batch."""
        count, spare = divmod(batch_size, self.size)
        if spare:
            raise SettingsError(f"{flag} is {batch_size}, for {self.size} processes. Use a multiple of {self.size}.")
        return slice(self.rank * count, (self.rank + 1) * count)

    def broadcast(self, *values: float) -> list[float]:
        """Return the leader's `values` in every process, once all of them have asked."""
        if self.size == 1:
            return list(values)
        total = torch.tensor(values, dtype=torch.float64) * self.leads
        distributed.all_reduce(total, group=self._hosts)
        return total.tolist()

    def require_same(self, value: float, what: str, remedy: str) -> None:
        if self.broadcast(value) != [value]:
            raise SettingsError(f"Process {self.rank} and the first differ in {what}. {remedy}")

    def average(self, tensors: Sequence[Tensor]) -> None:
        """Average `tensors` over the processes, in place and in one message."""
        if self.size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors]) / self.size
            distributed.all_reduce(flat)
            for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(mean.view(tensor.shape))
