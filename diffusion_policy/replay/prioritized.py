"""The two forms of prioritized experience replay (Schaul et al., 2016).

An item of priority p is drawn with probability P = p ** alpha, normalised. With N items, its importance weight is (N P)
** -beta over the largest such weight. That ratio is (the smallest P / P) ** beta, so the code needs neither N nor the
sum of the priorities.
"""

from typing import Any

import numpy as np

from diffusion_policy.replay.arguments import HUGE, as_number
from diffusion_policy.replay.buffer import Buffer
from diffusion_policy.replay.sum_tree import RankTree, SumTree


def _annealed(beta: float, progress: float) -> float:
    return beta + (1 - beta) * progress


class ProportionalBuffer(Buffer):
    """Proportional prioritization: an item's priority is p = abs(error) + epsilon, and at most `cap`."""

    _KIND = "proportional"

    def __init__(
        self,
        capacity: int,
        *,
        alpha: float = 0.6,
        beta: float = 0.4,
        epsilon: float = 0.01,
        cap: float | None = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(capacity, seed=seed)
        self._alpha, self._beta = as_number("alpha", alpha), as_number("beta", beta)
        self._epsilon = as_number("epsilon", epsilon, 0, HUGE)
        self._cap = None if cap is None else as_number("cap", cap, 1 / HUGE, HUGE)
        self._tree = SumTree(capacity)

    def _draw(self, quantiles: np.ndarray, progress: float) -> tuple[np.ndarray, np.ndarray]:
        tree = self._tree
        slots = tree._find(quantiles * tree.total)
        weights = (tree.minimum / tree.values.take(slots)) ** _annealed(self._beta, progress)
        return slots, weights.astype(np.float32)

    def _prioritize(self, ids: np.ndarray, errors: np.ndarray) -> None:
        priorities = errors + self._epsilon
        if self._cap is not None:
            np.minimum(priorities, self._cap, out=priorities)
        self._tree._set(ids % self.capacity, priorities**self._alpha)

    def _priorities(self) -> np.ndarray:
        return self._tree.values[: len(self)]

    def _reset_priorities(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        self._tree = SumTree(self.capacity)
        self._tree._set(ids % self.capacity, priorities)

    def _settings(self) -> dict[str, Any]:
        own = {"alpha": self._alpha, "beta": self._beta, "epsilon": self._epsilon, "cap": self._cap}
        return super()._settings() | own


class RankBuffer(Buffer):
    """Rank-based prioritization: priority = 1 / rank by abs(error). Ranks are exact, and ties go to the newer item."""

    _KIND = "rank"

    def __init__(self, capacity: int, *, alpha: float = 0.7, beta: float = 0.5, seed: int | None = None) -> None:
        super().__init__(capacity, seed=seed)
        self._alpha, self._beta = as_number("alpha", alpha), as_number("beta", beta)
        self._ranking = RankTree(self.capacity)
        self._cumulative = np.cumsum(np.arange(1.0, self.capacity + 1) ** -self._alpha)

    def _draw(self, quantiles: np.ndarray, progress: float) -> tuple[np.ndarray, np.ndarray]:
        last = len(self) - 1
        ranks = self._cumulative[:last].searchsorted(quantiles * self._cumulative[last], side="right")
        weights = ((ranks + 1) / len(self)) ** (self._alpha * _annealed(self._beta, progress))
        return self._ranking.find(ranks), weights.astype(np.float32)

    def _prioritize(self, ids: np.ndarray, errors: np.ndarray) -> None:
        self._ranking.update(ids, errors)

    def _priorities(self) -> np.ndarray:
        return self._ranking.keys[: len(self)]

    def _reset_priorities(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        self._ranking = RankTree(self.capacity)
        order = np.lexsort((ids, priorities))  # In order, each insertion walks nodes that are still in the cache.
        self._ranking.update(ids[order], priorities[order])

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"alpha": self._alpha, "beta": self._beta}
