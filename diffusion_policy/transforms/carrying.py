"""Telling from their motions whether a hand carries an object."""

import numpy as np
import torch
from torch import Tensor

LEAST_TRAVEL = 0.15
"""Motions are compared over a stretch in which a hand covers this fraction of its spread."""


def carried(objects: Tensor, hands: Tensor, stretches: np.ndarray) -> Tensor:
    """bool (rows, objects, hands), from positions (rows, objects, axes) and (rows, hands, axes) in the same units.

    An object is carried if it has moved as the hand has since the hand was last some way off, and will go on to, unless
    the hand goes nowhere else. So a grasp that has not lifted anything yet does not count, and a pause on the way does.
    """
    result = torch.zeros(*objects.shape[:2], hands.shape[1], dtype=torch.bool)
    rows = torch.from_numpy(np.concatenate([np.arange(start, stop) for start, stop in stretches]))
    for number, hand in enumerate(hands.unbind(1)):
        travel = LEAST_TRAVEL * hand[rows].std(0).norm()
        for start, stop in stretches.tolist():
            own, things = hand[start:stop], objects[start:stop]
            covered = torch.cat([torch.zeros(1), own.diff(dim=0).norm(dim=1).cumsum(0)])
            earlier = (torch.searchsorted(covered, covered - travel) - 1).clamp(min=0)
            moved = (own - own[earlier])[:, None]
            slipped = (things - things[earlier] - moved).norm(dim=-1)
            result[start:stop, :, number] = slipped < 0.5 * moved.norm(dim=-1)
    return result & (result.cumsum(-1) == 1)  # Of two hands that hold one object, the first carries it.
