"""Videos of an evaluation's best and worst episodes, in H.264 through the encoder inside PyAV's wheel."""

import logging
from bisect import insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

from diffusion_policy.errors import OutputError
from diffusion_policy.evaluation.rollout import Episode, Rollout
from diffusion_policy.storage import atomic_file, make_folder
from diffusion_policy.tasks.task import Task

log = logging.getLogger(__name__)

VIDEO_SIDE = 512


def _frame_rate(task: Task) -> float:
    return task.control_hz or 10.0


def _rollout_frames(task: Task, rollout: Rollout) -> Iterator[np.ndarray]:
    """Yield a captioned frame for each step. The last is held for a second, to show the outcome."""
    episode = rollout.episode
    for step, picture in enumerate(rollout.film(task)):
        # Large enough to watch, and with the even sides that H.264 needs.
        zoom = max(1, VIDEO_SIDE // max(picture.shape))
        frame = cv2.resize(picture, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_NEAREST_EXACT)
        frame = np.ascontiguousarray(frame[: len(frame) // 2 * 2, : frame.shape[1] // 2 * 2])
        caption = f"seed {episode.seed}   step {step}"
        if step:
            caption += f"   reward {rollout.rewards[step - 1]:.3f}"
        last = step == episode.length
        if last and episode.success:
            caption += "   success"
        ink = (60, 60, 60) if frame[:40].mean() > 160 else (255, 255, 255)
        cv2.putText(frame, caption, (16, 30), cv2.FONT_HERSHEY_SIMPLEX, 0.6, ink, 1, cv2.LINE_AA)
        yield from [frame] * (round(_frame_rate(task)) if last else 1)


def write_video(path: Path, frames: Iterable[np.ndarray], fps: float) -> None:
    """Encode `frames`, RGB uint8 (height, width, 3) with an even height and width, as an H.264 MP4 file."""
    try:
        # faststart puts the index first, so that a browser can play the file before it has all of it.
        with atomic_file(path) as partial, av.open(str(partial), "w", "mp4", {"movflags": "faststart"}) as container:
            stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1000), {"preset": "veryfast"})
            stream.pix_fmt = "yuv420p"
            for index, frame in enumerate(frames):
                if index == 0:
                    stream.height, stream.width = frame.shape[:2]
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
            container.mux(stream.encode())
    except (av.FFmpegError, av.codec.codec.UnknownCodecError) as error:
        raise OutputError(f"Cannot encode {path} as H.264 ({error}). Install PyAV's wheel: pip install av") from error


@dataclass(frozen=True)
class Video:
    episode: Episode
    path: Path
    among_best: bool


def _rank(episode: Episode) -> tuple[bool, float, int]:
    return not episode.success, -episode.score, episode.length


class Highlights:
    """Keeps each rollout's first snapshot, and `count` rollouts in full: half the best ones, and half the worst."""

    def __init__(self, count: int) -> None:
        self.starts: list[np.ndarray] = []
        self._count = count
        self._kept: list[Rollout] = []

    def add(self, rollout: Rollout) -> None:
        self.starts.append(rollout.snapshots[0].copy())
        insort(self._kept, rollout, key=lambda kept: _rank(kept.episode))
        if len(self._kept) > self._count:
            del self._kept[(self._count + 1) // 2]

    def write_videos(self, task: Task, folder: Path) -> list[Video]:
        """Write the kept episodes, from the best to the worst. A failure to encode is only a warning."""
        videos: list[Video] = []
        try:
            for rank, rollout in enumerate(self._kept):
                make_folder(folder)
                path = folder / f"seed-{rollout.episode.seed}.mp4"
                write_video(path, _rollout_frames(task, rollout), _frame_rate(task))
                videos.append(Video(rollout.episode, path, among_best=2 * rank < len(self._kept)))
        except (OutputError, ImportError) as error:
            log.warning("The scores are saved, but not every video is. %s", error)
        return videos
