"""Zarrs with columns that are not stored as arrays: videos beside the zarr, and UMI's derived action."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np

from diffusion_policy.datasets.columns import privileged_keys, umi_grippers
from diffusion_policy.datasets.files import valid_fps
from diffusion_policy.datasets.formats.zarr.files import FolderFiles
from diffusion_policy.datasets.formats.zarr.source import ZarrSource
from diffusion_policy.datasets.identity import signature
from diffusion_policy.datasets.source import Column, Gap
from diffusion_policy.datasets.video import Clip, Video
from diffusion_policy.errors import COPY_AGAIN, DataError, some

REPLAY_BUFFER = "replay_buffer.zarr"
SUFFIXES = (".mp4", ".mkv", ".avi", ".mov")
MAX_OVERRUN_S = 1.0
"""The seconds that a video may run past its episode's last row. A longer video is from another recording."""

ACTION = "action"


class ZarrWithVideos(ZarrSource):
    """The Diffusion Policy authors' real-robot layout: `replay_buffer.zarr` beside `videos/<episode>/<camera>.mp4`.

    Any videos become the columns `camera_0`, `camera_1` and so on. Each video starts at its episode's step 0.
    """

    def __init__(self, path: Path) -> None:
        self._videos: dict[str, dict[int, str]] = {}
        self._held, self._lock = ExitStack(), threading.RLock()
        self._current: tuple[str, Video, np.ndarray] | None = None
        super().__init__(path)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._find_videos()
            for key, names in self._videos.items():
                self.columns[key] = Column("image", self._frame_shape(list(names.values())))
            on_failure.pop_all()
        if self._videos:
            self.quick_to_read, self.reading_threads = False, 1
            self.bookkeeping |= privileged_keys(self.columns)
            self.fps = self.fps or self._rate_of_rows()

    def gaps(self) -> list[Gap]:
        episodes = range(len(self.episode_ends))
        lacking = {key: [each for each in episodes if each not in names] for key, names in self._videos.items()}
        return super().gaps() + [
            Gap(key, tuple(each), self._no_video(key, each)) for key, each in lacking.items() if each
        ]

    def holds_numbers(self, key: str) -> bool:
        return key in self._videos or super().holds_numbers(key)

    def has_clips(self, key: str) -> bool:
        return key in self._videos and isinstance(self._video_files, FolderFiles)

    def clips(self, key: str, indices: np.ndarray) -> list[Clip]:
        with self._lock:
            opened = (self._open(key, index) for index in indices.tolist())
            return [Clip(video.file, video.index, numbers) for video, numbers in opened]

    def signature(self, key: str | None = None) -> str:
        if not (self._videos and self.path.is_dir()):
            return super().signature(key)
        return signature(self.path / self._root, self._video_files.path / self._folder)

    def close(self) -> None:
        self._release()
        super().close()

    def _read(self, key: str, start: int, stop: int) -> np.ndarray:
        if key not in self._videos:
            return super()._read(key, start, stop)
        rows = np.empty((stop - start, *self.columns[key].shape), np.uint8)
        with self._lock:
            for episode, step, part in self._by_episode(start, stop):
                video, numbers = self._open(key, episode)
                video.read(numbers[step : step + part.stop - part.start], rows[part])
        return rows

    def _rows_stored_together(self, key: str) -> int:
        return 1 if key in self._videos else super()._rows_stored_together(key)

    def _find_videos(self) -> None:
        self._video_files, self._folder = (
            self._files,
            "".join(f"{part}/" for part in self._root.split("/")[:-2]) + "videos/",
        )
        if not self._root and self.path.resolve().name == REPLAY_BUFFER:
            self._video_files = FolderFiles(self.path.resolve().parent)
        spare = []
        for episode, camera, name in _videos_in(self._video_files.walk(self._folder)):
            if episode >= len(self.episode_ends):
                spare.append(episode)
            elif (key := f"camera_{camera}" if camera.isdecimal() else camera) not in self.columns:
                self._videos.setdefault(key, {})[episode] = self._folder + name
        if spare:
            self.warn(f"{self.path} has videos of episodes {some(sorted(set(spare)))}, but no rows. They are left out.")

    def _frame_shape(self, names: list[str]) -> tuple[int, ...]:
        """The frame shape of the first video that opens. A damaged one may belong to an episode that is left out."""
        for name in names:
            try:
                with self._video_files.on_disk(name) as file, closing(Video(file)) as video:
                    return video.shape
            except DataError as error:
                fault = error
        raise fault

    def _rate_of_rows(self) -> float | None:
        with suppress(DataError):
            if len(times_s := self._times_s(0)) > 1:
                return valid_fps(round(1 / float(np.median(np.diff(times_s))), 2))
        return None

    def _times_s(self, episode: int) -> np.ndarray:
        """The time of each of an episode's rows since its first, (steps,)."""
        start, stop = int(self.episode_ends[episode - 1]) if episode else 0, int(self.episode_ends[episode])
        if "timestamp" in self.columns and self.columns["timestamp"].shape == (1,):
            stamps = self.read_stored("timestamp", start, stop).astype(np.float64).ravel()
            if (np.diff(stamps) > 0).all():
                return stamps - stamps[0]
        elif self.fps:
            return np.arange(stop - start) / self.fps
        raise DataError(
            f"Episode {self.episode_numbers[episode]} of {self.path} has no rising times by which to choose its "
            "frames. Store data/timestamp in seconds, as float64, or in its place the root attribute fps."
        )

    def _open(self, key: str, episode: int) -> tuple[Video, np.ndarray]:
        """Open an episode's video, and return it with the frame number of each of the episode's rows, (steps,)."""
        if episode not in self._videos[key]:
            raise DataError(self._no_video(key, [episode]))
        name = self._videos[key][episode]
        if self._current is None or self._current[0] != name:
            self._release()
            video = self._held.enter_context(closing(Video(self._held.enter_context(self._video_files.on_disk(name)))))
            if video.shape != self.columns[key].shape:
                raise DataError(
                    f"{name} of {self.path} has frames of {video.shape}, and the first episode's are "
                    f"{self.columns[key].shape}. Add --skip-episodes {self.episode_numbers[episode]}."
                )
            self._current = name, video, self._frame_numbers(video, episode)
        return self._current[1:]

    def _frame_numbers(self, video: Video, episode: int) -> np.ndarray:
        steps, number = int(np.diff(self.episode_ends, prepend=0)[episode]), self.episode_numbers[episode]
        if len(video.times_s) == steps:  # One frame a row is right at any rate.
            return np.arange(steps)
        times_s, end_s = self._times_s(episode), video.times_s[-1]
        period_s, what = float(np.median(np.diff(times_s))) if steps > 1 else 0.0, f"Episode {number} of {self.path}"
        if end_s > times_s[-1] + period_s + MAX_OVERRUN_S:
            raise DataError(
                f"{what} lasts {times_s[-1] + period_s:.1f} s and its video {video.file} {end_s:.1f} s, so it is not "
                f"known which frames are its own. Check that they are of one take, or add --skip-episodes {number}."
            )
        times_s[-1] = np.clip(end_s, times_s[-1] - period_s, times_s[-1])  # The cameras may also stop a moment early.
        return video.frames_at(times_s, period_s, what)

    def _no_video(self, key: str, episodes: list[int]) -> str:
        folders = [f"{self._folder}{episode}" for episode in episodes]
        return f"{self._video_files.path} has no video of '{key}' in {some(folders)}. {COPY_AGAIN}"

    def _release(self) -> None:
        with self._lock:
            self._current = None
            self._held.close()


def _videos_in(names: Iterator[str]) -> list[tuple[int, str, str]]:
    """The (episode, camera, file name) of each video. Copies, such as `0 (1).mp4`, and hidden files are skipped."""
    found = []
    for name in names:
        episode, _, file = name.partition("/")
        camera, dot, suffix = file.rpartition(".")
        if episode.isdecimal() and f"{dot}{suffix}".lower() in SUFFIXES and camera.replace("_", "").isalnum():
            found.append((int(episode), camera, name))
    return sorted(found)


class ZarrWithUmiAction(ZarrWithVideos):
    """Derives an action for a UMI zarr that stores none: each gripper's pose and width at the next timestep.

    A hand-held gripper gets no commands, so UMI's datasets store none.
    """

    def __init__(self, path: Path) -> None:
        self._pose_keys: list[str] = []
        super().__init__(path)
        if self.action_keys or ACTION in self.columns:
            return
        grippers = umi_grippers({key: column.shape for key, column in self.columns.items()})
        self._pose_keys = [key for gripper in grippers for key in gripper if key in self.columns]
        if self._pose_keys:
            axes = {key: ("_x", "_y", "_z") if self.columns[key].shape == (3,) else ("",) for key in self._pose_keys}
            names = tuple(key + axis for key in self._pose_keys for axis in axes[key])
            self.columns[ACTION], self.action_keys = Column("vector", (len(names),), names), (ACTION,)

    def holds_numbers(self, key: str) -> bool:
        return self._is_derived(key) or super().holds_numbers(key)

    def _read(self, key: str, start: int, stop: int) -> np.ndarray:
        if not self._is_derived(key):
            return super()._read(key, start, stop)
        rows = np.arange(start, stop)
        later = np.minimum(rows + 1, self.episode_ends[np.searchsorted(self.episode_ends, rows, side="right")] - 1)
        end = int(later.max(initial=start - 1)) + 1
        return np.column_stack([self.read_stored(part, start, end)[later - start] for part in self._pose_keys])

    def _rows_stored_together(self, key: str) -> int:
        return super()._rows_stored_together(self._pose_keys[0] if self._is_derived(key) else key)

    def _is_derived(self, key: str) -> bool:
        return key == ACTION and bool(self._pose_keys)
