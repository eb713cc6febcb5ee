"""Muon (Jordan et al., 2024): momentum, orthogonalised.

It equals `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"`, but also takes convolutions, treats matrices of one
shape as a batch, and does not insist on bfloat16, which many CPUs only emulate. It can also orthogonalise blocks of
rows apart, which on a CPU costs a fraction of the whole matrix's time.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
"""Each step maps a singular value s to a s + b s^3 + c s^5, which drives all of them towards 1."""


def orthogonalise(matrices: Tensor, steps: int = 5) -> Tensor:
    """(batch, rows, columns), with rows <= columns, to the same with singular values near 1."""
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    a, b, c = NEWTON_SCHULZ
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        lr: float,
        weight_decay: float,
        dtype: torch.dtype,
        steps: int = 5,
        block_rows: int | None = None,
    ) -> None:
        by_shape = defaultdict(list)
        for parameter in parameters:
            by_shape[tuple(sorted(parameter.flatten(1).shape))].append(parameter)
        super().__init__([{"params": group} for group in by_shape.values()], {"lr": lr, "weight_decay": weight_decay})
        self.dtype, self.steps, self.block_rows = dtype, steps, block_rows

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        self.step_share(0, 1)

    @torch.no_grad()
    def step_share(self, share: int, shares: int) -> None:
        """One of several threads' part of a step."""
        for number, group in enumerate(self.param_groups):
            mine = group["params"][(share + number) % shares :: shares]
            if not (parameters := [parameter for parameter in mine if parameter.grad is not None]):
                continue
            rows, columns = sorted(parameters[0].flatten(1).shape)
            updates = parameters[0].new_empty((len(parameters), rows, columns), dtype=self.dtype)
            for parameter, update in zip(parameters, updates, strict=True):
                state = self.state[parameter]
                if not state:
                    state["momentum"] = torch.zeros_like(parameter)
                momentum = state["momentum"].lerp_(parameter.grad, 1 - MOMENTUM)
                _shaped_like(parameter, update).copy_(parameter.grad.lerp(momentum, MOMENTUM))
            # This scale gives the update the size of AdamW's, so that the two share a learning rate.
            size = group["lr"] * 0.2 * columns**0.5
            block = max(count for count in range(1, min(self.block_rows or rows, rows) + 1) if rows % count == 0)
            updates = orthogonalise(updates.view(-1, block, columns), self.steps).view(updates.shape)
            for parameter, update in zip(parameters, updates, strict=True):
                parameter.mul_(1 - group["lr"] * group["weight_decay"]).sub_(
                    _shaped_like(parameter, update), alpha=size
                )


def _shaped_like(parameter: Tensor, wide: Tensor) -> Tensor:
    return (wide if len(wide) == len(parameter) else wide.T).view(parameter.shape)
