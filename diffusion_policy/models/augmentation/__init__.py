"""The training batch, and the interface of the transforms that augment it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

from torch import Tensor

from diffusion_policy.models.layers import Tensors

ACTIONS = "recorded_actions"
"""The key of the actions' column. It stands beside the features' names, which often include "action" or "actions"."""


def path_key(name: str) -> str:
    """The batch key of the vector `name` at every step of a window, (batch, pred_horizon, size)."""
    return f"recorded_path:{name}"


@dataclass
class Batch:
    """One process's part of a batch, in raw units.

    A transform draws random numbers for all `windows` and keeps the slice `mine`, so any number of processes agree.
    """

    history: Tensors
    actions: Tensor
    windows: Tensor
    """(whole batch, pred_horizon): the dataset's row for each step of each window."""
    mine: slice
    last_rows: Tensor | None = None
    """(rows,): for each row of the dataset, the last row of its episode that may be trained on."""
    take: Callable[[str, Tensor], Tensor] | None = None
    """Reads a column at any rows. Like `last_rows`, it is None during practice, which has no dataset."""


class Transform(Protocol):
    random: ClassVar[bool]
    """Whether it draws random numbers. An auxiliary network trains in parallel, so it gets only those that do not."""

    def __call__(self, batch: Batch) -> None: ...
