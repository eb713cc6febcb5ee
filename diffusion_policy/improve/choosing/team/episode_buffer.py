"""Whole episodes of a team, as (episode, time, agent, ...)."""

import numpy as np

from diffusion_policy.improve.experience import Experience, learnable, padded, step_mask
from diffusion_policy.replay import Buffer, Sample

COLUMNS = ("features", "chunks", "choice", "available", "present", "state", "reward")


class EpisodeBuffer:
    """Pads episodes to `longest` decisions, and keeps them in any of the replay buffers.

    Beside the `COLUMNS`, a sample has `mask` for the places that hold a decision and `learnable` for those of them that
    have a target, both (episode, time).
    """

    def __init__(self, replay: Buffer, longest: int) -> None:
        self.replay, self._longest = replay, longest

    def add(self, experience: Experience) -> None:
        mask = step_mask(experience.lengths, self._longest)
        items = {name: padded(experience.columns[name], mask) for name in COLUMNS}
        targeted = learnable(experience.lengths, experience.terminated, self._longest)
        self.replay.add(items | {"mask": mask, "learnable": targeted})

    def sample(self, count: int, progress: float) -> Sample:
        """Cut to the longest episode in it."""
        items, ids, weights = self.replay.sample(count, progress)
        longest = int(np.count_nonzero(items["mask"].any(0)))
        return Sample({name: values[:, :longest] for name, values in items.items()}, ids, weights)
