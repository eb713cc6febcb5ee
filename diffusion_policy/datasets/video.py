"""Frames of a video file, found by their times."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import av
import numpy as np

from diffusion_policy.datasets.source import COPY_AGAIN, require_plausible_row
from diffusion_policy.errors import DataError

SKIP_FRAMES = 60
"""A gap of up to this many frames is decoded through. Seeking goes back to a key frame, which may cost more."""
# FFmpeg goes by content, not by name, and would follow a playlist to other files and to the network.
_PLAIN_FILES = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "file"}


class VideoCursor:
    """Keeps its place, so that consecutive reads decode each frame once."""

    def __init__(self, file: Path) -> None:
        self.file = file
        with self._blaming():
            self._container = av.open(str(file.absolute()), container_options=_PLAIN_FILES, metadata_errors="ignore")
        stream = next(iter(self._container.streams.video), None)
        if stream is None or stream.codec_context is None or not (stream.time_base and stream.width and stream.height):
            self.close()
            raise DataError(f"The video {file} is corrupt: it has no pictures that can be decoded. {COPY_AGAIN}")
        self._stream, self._tick_s = stream, float(stream.time_base)
        self.shape = (stream.height, stream.width, 3)
        require_plausible_row(self.shape, f"The video {file}")
        self.frames = stream.frames  # 0 if the container does not count them
        self.fps = float(stream.average_rate or 0)
        self.duration_s = stream.duration * self._tick_s if stream.duration else None
        self._decoded: Iterator[av.VideoFrame] | None = None
        self._last_s = 0.0

    def read(self, start_s: float, fps: float, out: np.ndarray) -> None:
        """Fill `out`, uint8 (rows, H, W, 3), with the frames at `start_s`, `start_s + 1 / fps` and so on."""
        early_s, late_s = 0.5 / max(fps, self.fps), 0.5 / fps
        origin = self._stream.start_time or 0
        with self._blaming():
            if self._decoded is None or not self._last_s < start_s - early_s < self._last_s + SKIP_FRAMES / fps:
                self._seek(origin + int(start_s / self._tick_s), origin + int((start_s + late_s) / self._tick_s))
            assert self._decoded is not None
            for row in range(len(out)):
                wanted_s = start_s + row / fps
                for frame in self._decoded:
                    self._last_s = ((frame.pts or 0) - origin) * self._tick_s
                    if self._last_s >= wanted_s - early_s:
                        break
                else:
                    raise self.too_short(wanted_s)
                if self._last_s > wanted_s + late_s:
                    raise DataError(f"The video {self.file} has no frame at {wanted_s:.3f} s. Check the dataset's fps.")
                if (frame.height, frame.width, 3) != out.shape[1:] or frame.is_corrupt:
                    raise DataError(f"The video {self.file} is corrupt at {wanted_s:.3f} s. {COPY_AGAIN}")
                out[row] = frame.to_ndarray(format="rgb24")

    def too_short(self, wanted_s: float) -> DataError:
        return DataError(f"The video {self.file} ends before its episode does, at {wanted_s:.3f} s. {COPY_AGAIN}")

    def close(self) -> None:
        self._decoded = None
        self._container.close()

    def _seek(self, tick: int, latest_tick: int) -> None:
        # With reordered frames, the key frame that a seek finds can be shown after the time asked for.
        for target in (tick, tick - int(1 / self._tick_s), 0):
            self._container.seek(max(target, 0), stream=self._stream)
            frames = self._container.decode(self._stream)
            first = next(frames, None)
            if first is not None and (first.pts or 0) <= latest_tick:
                break
        self._decoded = chain([] if first is None else [first], frames)

    @contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except (av.FFmpegError, OverflowError) as error:
            detail = getattr(error, "strerror", error)
            raise DataError(f"The video {self.file} is truncated or corrupt ({detail}). {COPY_AGAIN}") from error
