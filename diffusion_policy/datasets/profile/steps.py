"""The steps that a profile is fitted to."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from diffusion_policy.datasets.identity import episode_spans


@dataclass(frozen=True)
class Steps:
    """Unbroken stretches of steps, laid end to end."""

    actions: np.ndarray
    """(steps, action size)."""
    vectors: Mapping[str, np.ndarray]
    """Each observed vector, (steps, size)."""
    spans: np.ndarray
    """(stretches, 2): the start and the stop of each."""

    @classmethod
    def within(cls, actions: np.ndarray, vectors: Mapping[str, np.ndarray], stretches: np.ndarray) -> "Steps":
        """The rows of a whole dataset that lie in `stretches`, (count, 2)."""
        stretches = stretches[stretches[:, 1] > stretches[:, 0]]
        rows = np.concatenate([np.arange(start, stop) for start, stop in stretches])
        spans = episode_spans(np.cumsum(stretches[:, 1] - stretches[:, 0]))
        return cls(actions[rows], {name: values[rows] for name, values in vectors.items()}, spans)

    @cached_property
    def remaining(self) -> np.ndarray:
        """(steps,): how many more steps follow each one in its stretch."""
        return np.repeat(self.spans[:, 1], np.diff(self.spans)[:, 0]) - np.arange(len(self.actions)) - 1
