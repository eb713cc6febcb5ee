"""How smoothly actions follow each other."""

from dataclasses import dataclass

import numpy as np

from diffusion_policy.evaluation.rollout import Rollout


@dataclass(frozen=True)
class Smoothness:
    """Mean Euclidean lengths in the action's own units, each None if no episode was long enough to have one."""

    jump: float | None = None
    """From the last action of one chunk to the first of the next."""
    step: float | None = None
    """From one action to the next within a chunk."""
    acceleration: float | None = None
    """From one of those changes to the next, anywhere. A jump that is only spread out still shows here."""


class SmoothnessMeter:
    def __init__(self) -> None:
        self._sums, self._counts = np.zeros(3), np.zeros(3, int)

    def add(self, rollout: Rollout) -> None:
        steps, accelerations = (np.linalg.norm(np.diff(rollout.actions, n, 0), axis=1) for n in (1, 2))
        joins = rollout.switches[1:] - 1
        parts = steps[joins], np.delete(steps, joins), accelerations
        self._sums += [part.sum() for part in parts]
        self._counts += [len(part) for part in parts]

    def result(self) -> Smoothness:
        pairs = zip(self._sums.tolist(), self._counts.tolist(), strict=True)
        return Smoothness(*(total / count if count else None for total, count in pairs))
