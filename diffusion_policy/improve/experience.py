"""What actors and the learner send each other."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import nn

from diffusion_policy.evaluation.rollout import Episode
from diffusion_policy.policy.config import PolicyConfig

Columns = dict[str, np.ndarray]
Stage = Literal["watching", "imitating", "choosing", "teaching"]
"""In a run with a teacher: the policy plays, the teacher practises in one of two ways, or both play for the policy."""


def arrays_of(network: nn.Module) -> Columns:
    return {name: value.cpu().numpy().copy() for name, value in network.state_dict().items()}


def load_arrays(network: nn.Module, arrays: Columns) -> None:
    network.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})


@dataclass(frozen=True)
class TeacherWeights:
    config: PolicyConfig
    arrays: Columns


@dataclass(frozen=True)
class Weights:
    """Those of what is learning: a chooser, or a whole network."""

    arrays: dict[str, np.ndarray]
    version: int
    progress: float = 0.0
    """The share of the budget that is spent."""
    stage: Stage | None = None
    teacher: TeacherWeights | None = None


@dataclass
class Experience:
    """Whole episodes. A decision is one choice of a chunk, and the columns hold each episode's in turn.

    The last decision of an episode that ran out of time is only a state to bootstrap from.
    """

    columns: Columns
    """`features`, `chunks` (decisions, proposals, steps, size), `reward`, and what the exploration adds.

    A team's have an agent axis after the first, apart from `reward` and the global `state`. Where the policy
    itself learns they are windows, and an episode that teaches nothing has none.
    """
    lengths: np.ndarray
    """(episodes,), in decisions."""
    terminated: np.ndarray
    episodes: list[Episode] = field(default_factory=list)
    version: int = 0
    """The learner's update count when it sent the weights that played."""
    first_errors: np.ndarray | None = None
    """For Ape-X: the actor's own TD error for each transition."""
    actor: int = 0
    node: str = ""
    dropped: int = 0
    """Rounds that the actor has thrown away since it last delivered one, because its queue was full."""
    stage: Stage | None = None

    @property
    def decisions(self) -> int:
        return int(self.lengths.sum())

    @property
    def size_bytes(self) -> int:
        extra = 0 if self.first_errors is None else self.first_errors.nbytes
        return extra + sum(column.nbytes for column in self.columns.values())


def step_mask(lengths: np.ndarray, longest: int | None = None) -> np.ndarray:
    """(episodes, time): which places hold a decision."""
    return np.arange(longest or lengths.max()) < lengths[:, None]


def padded(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """(decisions, ...) as (episodes, time, ...), with zeros after each episode."""
    table = np.zeros((*mask.shape, *values.shape[1:]), values.dtype)
    table[mask] = values
    return table


def learnable(lengths: np.ndarray, terminated: np.ndarray, longest: int | None = None) -> np.ndarray:
    """(episodes, time): the decisions that have a target."""
    return step_mask(lengths - ~terminated, longest or int(lengths.max()))
