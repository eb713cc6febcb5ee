"""What an evaluation keeps of its rollouts: each one's start, and the best and the worst in full."""

import logging
from bisect import insort
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from diffusion_policy.errors import OutputError
from diffusion_policy.evaluation.rollout import Episode, Rollout
from diffusion_policy.storage import make_folder
from diffusion_policy.tasks.task import Task

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Film:
    episode: Episode
    path: Path
    among_best: bool


def _rank(episode: Episode) -> tuple[bool, float, int]:
    return not episode.success, -episode.score, episode.length


class Highlights:
    def __init__(self, videos: int) -> None:
        self.starts: list[np.ndarray] = []
        self._videos = videos
        self._kept: list[Rollout] = []

    def add(self, rollout: Rollout) -> None:
        self.starts.append(rollout.snapshots[0].copy())
        insort(self._kept, rollout, key=lambda kept: _rank(kept.episode))
        if len(self._kept) > self._videos:
            del self._kept[(self._videos + 1) // 2]

    def write_videos(self, task: Task, folder: Path) -> list[Film]:
        """From the best episode to the worst. A failure to encode is only a warning."""
        films: list[Film] = []
        try:
            for rank, rollout in enumerate(self._kept):
                from diffusion_policy.evaluation.video import frame_rate, rollout_frames, write_video

                make_folder(folder)
                path = folder / f"seed-{rollout.episode.seed}.mp4"
                write_video(path, rollout_frames(task, rollout), frame_rate(task))
                films.append(Film(rollout.episode, path, among_best=2 * rank < len(self._kept)))
        except (OutputError, ImportError) as error:
            log.warning("The scores are saved, but not every video is. %s", error)
        return films
