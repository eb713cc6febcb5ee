"""A share of each batch on each core.

A small network's operations are too short to split among cores, so each core runs the whole network on rows of its
own. BatchNorm sees one share at a time.
"""

import copy
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from diffusion_policy.layers.randomness import generator
from diffusion_policy.policy.network import PolicyNetwork
from diffusion_policy.training.optim.parallel import on_threads

FEWEST_ROWS = 32
"""A pass of fewer takes nearly as long, since most of it is dispatch."""
MOST_SHARDS = 4
"""Beyond this, threads mostly wait for Python's lock."""


def shard_count(batch_size: int, threads: int) -> int:
    most = min(threads, MOST_SHARDS, batch_size // FEWEST_ROWS)
    return max((count for count in range(2, most + 1) if batch_size % count == 0), default=1)


class Shards:
    def __init__(self, network: PolicyNetwork, batch_size: int, count: int) -> None:
        # The copies have the same parameters, but buffers of their own, so that no two threads write to one.
        shared = {id(parameter): parameter for parameter in network.parameters()}
        self._networks = [network, *(copy.deepcopy(network, dict(shared)) for _ in range(count - 1))]
        self._rows, self.count = batch_size // count, count

    def backward(self, loss_of: Callable[[PolicyNetwork, slice], Tensor], parameters: list[nn.Parameter]) -> Tensor:
        """Give the `parameters` the gradient of the shares' mean loss, and return that loss."""

        def share(number: int, seed: int) -> list[Tensor]:
            token = generator.set(torch.Generator().manual_seed(seed))
            try:
                loss = loss_of(self._networks[number], slice(number * self._rows, (number + 1) * self._rows))
            finally:
                generator.reset(token)
            loss = loss / self.count
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
            return [loss.detach(), *(each.contiguous() for each in gradients)]  # AdamW needs the weights' layout.

        seeds = torch.randint(2**31, (self.count,)).tolist()
        total, *others = on_threads([partial(share, *each) for each in enumerate(seeds)])
        for other in others:
            total = list(torch._foreach_add(total, other))
        for parameter, gradient in zip(parameters, total[1:], strict=True):
            parameter.grad = gradient
        return total[0]
