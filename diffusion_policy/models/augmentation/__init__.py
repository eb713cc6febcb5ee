"""The training batch, and the interface of the transforms that augment it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

from torch import Tensor

from diffusion_policy.models.layers import Tensors

ACTIONS = "recorded_actions"
"""The key of the actions among the dataset's columns. It differs from "action" and "actions", common feature names."""


def path_key(name: str) -> str:
    """The batch key of the vector `name` at every step of a window, (batch, pred_horizon, size)."""
    return f"recorded_path:{name}"


@dataclass
class Batch:
    """One training process's share of a batch, unnormalised.

    `mine` is this process's slice of the whole batch. A transform draws random numbers for all `windows` and keeps that
    slice, so the result does not depend on the number of processes.
    """

    history: Tensors
    actions: Tensor
    windows: Tensor
    """(whole batch, pred_horizon): the dataset's row for each step of each window."""
    mine: slice
    last_rows: Tensor | None = None
    """(rows,): for each row of the dataset, the last row of its episode that may be trained on."""
    take: Callable[[str, Tensor], Tensor] | None = None
    """`take(name, rows)` reads a dataset column. It and `last_rows` are None in reinforcement learning (no dataset)."""


class Transform(Protocol):
    random: ClassVar[bool]
    """Whether the transform draws random numbers. If so, `Auxiliary` networks, which train in parallel, skip it."""

    def __call__(self, batch: Batch) -> None: ...
