"""What a batch transform works on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

from torch import Tensor

from diffusion_policy.models.layers import Tensors

ACTIONS = "the recorded actions"
"""Their name for `take`."""


def path_of(name: str) -> str:
    """The name under which a batch holds a vector's recorded values at every step of its windows."""
    return f"the path of {name}"


@dataclass
class Batch:
    """This process's share of a batch, raw. Draw random numbers for all `windows`, and keep those of `mine`."""

    history: Tensors
    actions: Tensor
    windows: Tensor
    """(whole batch, pred_horizon): rows of the dataset."""
    mine: slice
    last_rows: Tensor | None = None
    """For each row of the dataset, the last one of its episode that may be trained on."""
    take: Callable[[str, Tensor], Tensor] | None = None
    """A column's values at any rows. Like `last_rows`, it is missing in practice, which has no dataset."""


class Transform(Protocol):
    random: ClassVar[bool]
    """An encoder's auxiliary network trains beside the rest, so it gets only the transforms that draw no numbers."""

    def __call__(self, batch: Batch) -> None: ...
