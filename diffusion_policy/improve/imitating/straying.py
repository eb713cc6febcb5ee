"""How an episode leaves the policy's own course, and what each of its chunks then teaches.

A shift is in the denoiser's units. A time is a share of a usual success's length, so past 1 an episode is overdue.
"""

import math
from collections import deque
from dataclasses import dataclass, replace

import numpy as np

ONSETS, DURATIONS, SPREADS = (-0.1, 0.8), (0.2, 0.6), (0.15, 1.0)
"""The least and the most, of a new detour."""
REMEMBERED, REUSED_SHARE, MUTATION = 32, 0.6, 0.4
WANDER_TIMES, WANDER_SPREADS, WANDER_PERSISTENCE = (1.0, 1.4), (0.4, 1.7), 0.7
"""It starts gently, as the policy may only be slow. One that is stuck pulls back, and would undo a small shift."""
DETOUR_WORTH, WANDER_WORTH = 4.0, 2.0
"""In plain successes. These are where the policy has most to learn."""
DETOUR_WEIGHT, WANDER_DISCOUNT = 3.0, 0.75


@dataclass(frozen=True)
class Detour:
    """One shift, held for a part of the episode."""

    onset: float
    duration: float
    shift: np.ndarray

    def covers(self, times: np.ndarray) -> np.ndarray:
        """Of the chunks that begin at `times`, those that it overlaps."""
        return (self.onset < np.append(times[1:], np.inf)) & (times < self.onset + self.duration)


class Straying:
    def __init__(self, size: int, random: np.random.Generator) -> None:
        self._size, self._random = size, random
        self.helped: deque[Detour] = deque(maxlen=REMEMBERED)
        """The detours that have lately mended a failure."""

    def detour(self, failed: Detour | None) -> Detour:
        """The opposite of one that has just `failed`. Otherwise a new one, or one like those that have helped."""
        if failed:
            return replace(failed, shift=-failed.shift)
        random, direction = self._random, self._random.standard_normal(self._size)
        if random.random() < REUSED_SHARE * len(self.helped) / (len(self.helped) + 4):
            old = self.helped[random.integers(len(self.helped))]
            spread = np.sqrt(np.mean(old.shift**2))
            return replace(old, shift=math.sqrt(1 - MUTATION**2) * old.shift + MUTATION * spread * direction)
        spread = math.exp(random.uniform(*np.log(SPREADS)))
        return Detour(random.uniform(*ONSETS), random.uniform(*DURATIONS), spread * direction)

    def shifts(self, times: np.ndarray, detour: Detour | None) -> np.ndarray:
        """(chunks, size): any detour, and a random walk once the episode is overdue."""
        walk, kept = self._random.standard_normal((len(times), self._size)), WANDER_PERSISTENCE
        for chunk in range(1, len(times)):
            walk[chunk] = kept * walk[chunk - 1] + math.sqrt(1 - kept**2) * walk[chunk]
        shifts = walk * np.interp(times, WANDER_TIMES, WANDER_SPREADS, left=0)[:, None]
        return shifts + np.outer(detour.covers(times), detour.shift) if detour else shifts


def overdue(times: np.ndarray) -> np.ndarray:
    return times >= WANDER_TIMES[0]


def worth(times: np.ndarray, detour: Detour | None) -> np.ndarray:
    """Of each chunk of a success. A long episode is worth no more than a short one."""
    late = overdue(times)
    if late.any():  # Only the end of a random walk is known to have led anywhere.
        end = WANDER_DISCOUNT ** np.arange(len(times))[::-1]
        return WANDER_WORTH * end / end.sum() + 0.5 * ~late / len(times)
    weights = np.where(detour.covers(times), DETOUR_WEIGHT, 1) if detour else np.ones(len(times))
    return (DETOUR_WORTH if detour else 1) * weights / weights.sum()
