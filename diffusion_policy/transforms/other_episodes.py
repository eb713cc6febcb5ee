"""Hiding which episode a state is from."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from diffusion_policy.transforms.base import Batch

MOST_PEERS = 24
BAND_STEPS, THINNING = 512, 8
"""`warp` weighs at most so many matches for each step. They lie around the match of every eighth step."""
BLUR = "the blur of the state"
"""The name under which a batch's history holds what to add to the state."""
BLUR_SHARE = "the share of the blur that remains"
"""The name under which it holds that, (batch, 1), so that the encoder's own noise fades with the blur."""


@dataclass
class EpisodeBlur:
    """Draws, for each window, a multiple of how two other episodes differ at the same stage of the task.

    They differ in where the objects lay, and agree in the hand's height and grip. So a blurred state still tells the
    stage, but only the camera tells where to go.
    """

    random: ClassVar[bool] = True
    states: Tensor
    """(rows, size), as their encoder scales them."""
    peers: Tensor
    """(rows, peers): the rows of some training episodes that are at the same stage."""
    now: int
    """A window's latest observed step."""
    share: float = 1.0

    @classmethod
    def aligned(cls, states: Tensor, steps: np.ndarray, tasks: list[tuple[np.ndarray, np.ndarray]], now: int) -> Self:
        """Stages are matched by warping time, among the whole episodes (count, 2) of each task.

        `steps` is (rows, size), in units that may be compared. A step of a correction is at the stage of its nearest.
        """
        tasks = [(whole, partial) if len(whole) else (partial, whole) for whole, partial in tasks]
        peers = np.zeros((len(steps), min(max(len(whole) for whole, _ in tasks), MOST_PEERS)), np.int64)
        for stretches, corrections in tasks:
            longest = steps[slice(*stretches[np.diff(stretches).argmax()])]
            paths = np.stack([start + warp(longest, steps[start:stop]) for start, stop in stretches], 1)
            chosen = paths[:, np.arange(peers.shape[1]) % len(stretches)]
            for (start, stop), path in zip(stretches, paths.T, strict=True):
                peers[start:stop] = chosen[np.searchsorted(path, np.arange(start, stop))]
            stride = -(-len(longest) // BAND_STEPS)
            for start, stop in corrections:
                gaps = torch.cdist(torch.from_numpy(steps[start:stop]), torch.from_numpy(longest[::stride]))
                peers[start:stop] = chosen[stride * gaps.argmin(1).numpy()]
        return cls(states, torch.from_numpy(peers), now)

    def faded(self, share: float) -> Self:
        return replace(self, share=share * self.share)

    def __call__(self, batch: Batch) -> None:
        count, home = len(batch.windows), batch.windows.device
        pairs = torch.randint(self.peers.shape[1], (count, 2), device=home)
        # The tables are copied to the device at the first update only.
        self.peers, self.states = self.peers.to(home), self.states.to(batch.actions.device)
        rows = self.peers[batch.windows[:, self.now, None], pairs][batch.mine]
        multiple = torch.randn(count, 1, device=batch.actions.device)[batch.mine]
        batch.history[BLUR_SHARE] = torch.full_like(multiple, self.share)
        batch.history[BLUR] = self.share * multiple * self.states[rows.to(self.states.device)].diff(dim=1)[:, 0]


def warp(longer: np.ndarray, shorter: np.ndarray) -> np.ndarray:
    """For each step of `longer`, the matching step of `shorter`. It goes from first to last, by 0, 1 or 2 at a time.

    This is dynamic time warping. Long episodes are matched only within a band around the match of thinned copies of
    them, so the time grows in proportion to their length.
    """
    width, firsts = min(len(shorter), BAND_STEPS), np.zeros(len(longer), np.int64)
    if width < len(shorter):
        coarse = THINNING * warp(longer[::THINNING], shorter[::THINNING])
        firsts = (coarse.repeat(THINNING)[: len(longer)] - width // 2).clip(0, len(shorter) - width)
    costs = np.full(2 + len(shorter), np.inf)
    before = np.lib.stride_tricks.sliding_window_view(costs, len(shorter))[::-1]  # After a move of 0, 1 and 2.
    costs[2], moves = 0, np.zeros((len(longer), width), np.int8)
    for row, (earlier, first) in enumerate(pairwise(firsts.tolist()), 1):
        band = slice(first, first + width)
        moves[row] = before[:, band].argmin(0)
        costs[2:][band] = before[:, band].min(0) + np.square(shorter[band] - longer[row]).sum(1)
        costs[2:][earlier:first] = np.inf  # The band has left these behind.
    path = np.full(len(longer), len(shorter) - 1)
    for row in range(len(longer) - 1, 0, -1):
        path[row - 1] = path[row] - moves[row, path[row] - firsts[row]]
    return path
