"""Whether the robot was asked to move, and whether it was seen to, by the measure of its profile."""

import numpy as np

from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.rotations import difference, distance
from diffusion_policy.spec import Feature, Response, Spec

MOVED_SHARE = 0.05
"""An entry has moved once it has crossed this fraction of its recorded range."""


def responses_to_motion(spec: Spec) -> dict[int, Response]:
    """By the action's entry, what answers it. Fingers are left out, since they stop wherever they meet an object."""
    pairs = zip(spec.action.responses or (), spec.action.roles or (), strict=False)
    return {index: response for index, (response, role) in enumerate(pairs) if response and role != "gripper"}


class SeenMotion:
    """Reads the observed entries that answer the action or, where none is known to, all of them."""

    def __init__(self, spec: Spec) -> None:
        responses = responses_to_motion(spec).values()
        answering = {name: np.full(spec.observations[name].shape, not responses) for name in spec.vectors}
        for each in responses:
            answering[each.feature][slice(None) if each.index is None else each.index] = True
        self._features = {name: spec.observations[name] for name in spec.vectors}
        self._least = {name: _least_motion(self._features[name], entries) for name, entries in answering.items()}

    def between(self, then: Arrays, now: Arrays) -> bool:
        """`now` may hold several steps."""
        gaps = ((distance(self._features[name], now[name], then[name]), least) for name, least in self._least.items())
        return any((gap > least).any() for gap, least in gaps)


class AskedMotion:
    def __init__(self, action: Feature, steps: int) -> None:
        """A step or a velocity asks for motion once it amounts to a small one that is kept up for `steps`."""
        self._action, self._moves, self._rest = action, np.array(action.moves), np.array(action.at_rest)
        counted = np.array(action.roles or [None] * action.shape[0]) != "gripper"
        self.least = _least_motion(action, counted & ~self._moves)
        """(action size,): the sum of `in_step` at which an entry has asked for motion."""
        if action.change:  # A target that is planned from a frozen state gets only one chunk ahead of it.
            self.least = np.minimum(self.least, 2 * _balanced(np.array(action.change), counted & ~self._moves))
        if action.low and action.high:
            speeds = np.abs(np.array([action.low, action.high]) - self._rest).max(0)
            self.least = np.minimum(self.least, MOVED_SHARE * steps * _balanced(speeds, self._moves))

    def in_step(self, action: np.ndarray, before: np.ndarray | None) -> np.ndarray:
        """(action size,): how far `action`, which was sent after `before`, asks each entry to move."""
        change = 0 if before is None else difference(self._action, action, before)
        return np.where(self._moves, action - self._rest, change)


def _least_motion(feature: Feature, counted: np.ndarray) -> np.ndarray:
    if not (feature.low and feature.high):
        return np.full(feature.shape, np.inf)
    return MOVED_SHARE * _balanced(np.subtract(feature.high, feature.low), counted)


def _balanced(sizes: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """An entry that hardly moved is measured by the livelier ones, or its noise would count as motion.

    Entries that are not `counted`, or that never moved, get infinity.
    """
    counted = counted & (sizes > 0)
    return np.where(counted, sizes.clip(min=np.median(sizes[counted]) if counted.any() else 0), np.inf)
