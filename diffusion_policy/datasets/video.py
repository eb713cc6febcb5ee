"""Decoding compressed frames: videos, whose frames are found by time, and single JPEG, PNG or TIFF files."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image, TiffImagePlugin

from diffusion_policy.datasets.files import require_plausible_row
from diffusion_policy.errors import COPY_AGAIN, DataError
from diffusion_policy.memory import raise_if_out_of_memory
from diffusion_policy.storage import refuse_lfs_pointer

# FFmpeg goes by content, not by name, and would follow a playlist to other files and to the network.
_PLAIN_FILES = {"format_whitelist": "mov,matroska,avi", "protocol_whitelist": "file"}
# From version 17, PyAV shares a frame's conversion among threads, which takes several times the work.
_ONE_THREAD: dict[str, Any] = {"threads": 1} if int(av.__version__.partition(".")[0]) >= 17 else {}
ROUNDING_S = 1e-3  # Matroska counts in milliseconds.

_LAST_BYTES = {b"\xff\xd8\xff": b"\xff\xd9", b"\x89PN": b"IEND\xaeB`\x82"}
_TIFF_FIRST_BYTES = (b"II*\0", b"MM\0*")
_PNG_BITS, _PNG_COLOUR = 24, 25  # Where a PNG's header has them.


@dataclass(frozen=True)
class Clip:
    """An episode's frames in a video: all that any thread needs to decode them."""

    file: Path
    index: tuple[np.ndarray, np.ndarray]
    """The times of the video's frames and key frames, as in `Video.index`."""
    numbers: np.ndarray
    """(steps,): the number of each row's frame."""

    def group_starts(self) -> np.ndarray:
        """Split the clip into groups to decode separately. Returns the steps at or right after each new key frame."""
        ticks, keys = self.index
        groups = np.searchsorted(keys, ticks[self.numbers], side="right")
        since_key = self.numbers - np.searchsorted(ticks, keys[(groups - 1).clip(min=0)])
        return np.flatnonzero((np.diff(groups, prepend=-1) != 0) | (since_key <= 1))

    def open(self) -> "Video":
        """Open the video without decoding threads of its own, since other threads decode other clips."""
        video = Video(self.file, threads=1)
        video.index = self.index
        return video


class Video:
    """An open video file. `frames_at` turns times into frame numbers without decoding, and `read` decodes them.

    It keeps its position, so that consecutive reads decode each frame once. Use it from one thread at a time.
    """

    def __init__(self, file: Path, *, levels: bool = False, threads: int = 0) -> None:
        """Open `file` for uint8 RGB frames (H, W, 3). `levels` keeps the bit depth, and gives (H, W) if not RGB."""
        self.file, self._levels = file, levels
        refuse_lfs_pointer(file, DataError)
        with self._as_data_error():
            self._container = av.open(str(file.absolute()), container_options=_PLAIN_FILES, metadata_errors="ignore")
        stream = next(iter(self._container.streams.video), None)
        if not (stream and stream.codec_context and stream.time_base and stream.width and stream.format):
            self.close()
            raise DataError(f"The video {file} is corrupt: it has no pictures that can be decoded. {COPY_AGAIN}")
        self._stream, self._tick_s = stream, float(stream.time_base)
        stream.codec_context.thread_count, form = threads, stream.format
        self.bits = form.components[0].bits
        self.colours = "rgb" if form.is_rgb or form.has_palette else "yuv" if len(form.components) > 2 else "grey"
        size = stream.height, stream.width
        self.shape = size if levels and self.colours != "rgb" else (*size, 3)
        require_plausible_row(self.shape, f"The video {file}")
        self._converter = VideoReformatter()  # Setting one up costs more than converting a frame.
        self._decoded: Iterator[av.VideoFrame] = iter(())
        self._number, self._frame = -1, np.empty(0)

    @cached_property
    def times_s(self) -> np.ndarray:
        """When each frame is shown, rising from 0: (frames,)."""
        ticks, _ = self.index
        return (ticks - ticks[0]) * self._tick_s

    @cached_property
    def period_s(self) -> float:
        """The median time from one frame to the next; 0 for a single frame."""
        return float(np.median(np.diff(self.times_s))) if len(self.times_s) > 1 else 0.0

    def frames_at(self, times_s: np.ndarray, row_period_s: float, what: str) -> np.ndarray:
        """The number of the frame nearest to each time. `what` names the rows, as in "Episode 3 of demos"."""
        numbers = nearest(self.times_s, times_s)
        far = self.too_far(numbers, times_s, row_period_s)
        if far.any():
            step = int(far.argmax())
            fault = "ends before it does" if times_s[step] > self.times_s[-1] else "has no frame there"
            raise DataError(
                f"{what} needs a frame at {times_s[step]:.3f} s for its step {step}, but the video {self.file} "
                f"{fault}: the nearest is at {self.times_s[numbers[step]]:.3f} s. "
                "Check the dataset's times and fps, or remove the episode."
            )
        return numbers

    def too_far(self, numbers: np.ndarray, times_s: np.ndarray, row_period_s: float) -> np.ndarray:
        """Mark the frames in `numbers` that are over half a row period from their wanted `times_s`: bool (rows,).

        If the video's rate is lower than the rows', each frame stays valid until the next frame is due.
        """
        late_s = times_s - self.times_s[numbers]
        earliest_s = -max(row_period_s, self.period_s) / 2
        latest_s = max(row_period_s / 2, self.period_s - row_period_s / 2)
        return ~((earliest_s - ROUNDING_S <= late_s) & (late_s <= latest_s + ROUNDING_S))

    def read(self, numbers: np.ndarray, out: np.ndarray) -> None:
        """Fill `out`, (rows, *shape), with the frames of these numbers. Rising order is the quickest."""
        for row, frame in enumerate(self.frames(numbers)):
            out[row] = frame

    def frames(self, numbers: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the frames of these numbers one by one, without copying them."""
        for number in numbers.tolist():
            if number != self._number:
                with self._as_data_error():
                    self._frame, self._number = self._pixels(self._decode(number)), number
            yield self._frame

    def close(self) -> None:
        self._decoded = iter(())
        self._container.close()

    @cached_property
    def index(self) -> tuple[np.ndarray, np.ndarray]:
        """Each frame's time and each key frame's, in the stream's ticks. Reads the packets, and decodes none."""
        ticks, keys = [], []
        with self._as_data_error():
            for packet in self._container.demux(self._stream):
                if packet.is_corrupt:
                    raise DataError(f"The video {self.file} is truncated or corrupt. {COPY_AGAIN}")
                if (tick := packet.dts if packet.pts is None else packet.pts) is None or not packet.size:
                    continue
                if packet.is_keyframe:
                    keys.append(tick)
                if not packet.is_discard:  # A file that was cut without encoding hides frames before its start.
                    ticks.append(tick)
        if not ticks:
            raise DataError(f"The video {self.file} is corrupt: it has no pictures that can be decoded. {COPY_AGAIN}")
        return np.sort(ticks), np.sort(keys or ticks[:1])

    def _decode(self, number: int) -> av.VideoFrame:
        ticks, keys = self.index
        tick, last, self._number = ticks[number], self._number, -1
        key = max(int(np.searchsorted(keys, tick, side="right")) - 1, 0)
        # Seeking empties the decoder, so it pays only where it skips more than a few frames.
        onward = 0 <= last < number and np.searchsorted(ticks, keys[key]) <= last + 8
        # With reordered frames, a seek can land after the key frame that it asked for.
        for start in [None] * int(onward) + [int(keys[key]), int(keys[max(key - 1, 0)]), int(keys[0]) - 1]:
            if start is not None:
                self._container.seek(start, stream=self._stream)
                self._decoded = self._container.decode(self._stream)
            frame = next((each for each in self._decoded if each.pts is not None and each.pts >= tick), None)
            if frame and frame.pts == tick and (frame.height, frame.width) == self.shape[:2] and not frame.is_corrupt:
                return frame
        raise DataError(f"The video {self.file} is corrupt at {self.times_s[number]:.3f} s. {COPY_AGAIN}")

    def _pixels(self, frame: av.VideoFrame) -> np.ndarray:
        if len(self.shape) == 3:
            deep = self._levels and self.bits > 8
            return self._converter.reformat(frame, format="rgb48le" if deep else "rgb24", **_ONE_THREAD).to_ndarray()
        # Straight from the plane: a conversion would stretch the levels.
        kind = "u1" if self.bits <= 8 else ">u2" if frame.format.is_big_endian else "<u2"
        return np.frombuffer(memoryview(frame.planes[0]), kind).reshape(frame.height, -1)[:, : frame.width]

    @contextmanager
    def _as_data_error(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except (av.FFmpegError, OverflowError) as error:
            detail = getattr(error, "strerror", error)
            raise DataError(f"The video {self.file} is truncated or corrupt ({detail}). {COPY_AGAIN}") from error


def nearest(rising: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The index in the sorted array `rising` of the value nearest to each of `wanted`."""
    return np.searchsorted((rising[1:] + rising[:-1]) / 2, wanted)


def is_picture(content: bytes) -> bool:
    return content[:3] in _LAST_BYTES or content[:4] in _TIFF_FIRST_BYTES


def decode_picture(content: bytes, label: str) -> np.ndarray:
    """Decode a picture at its stored bit depth: colour as (H, W, 3) in RGB, and grey or depth as (H, W)."""
    try:
        if content[:4] in _TIFF_FIRST_BYTES:
            return _decode_tiff(content, label)
        with Image.open(io.BytesIO(content), formats=("PNG", "JPEG")) as image:
            require_plausible_row((image.height, image.width, 3), f"A picture of {label}")
            # A decoder would take the padding that follows a cut-off picture for more of it.
            if _LAST_BYTES[content[:3]] not in content:
                raise ValueError("no end marker")
            if image.format == "PNG" and content[_PNG_BITS] == 16 and content[_PNG_COLOUR]:
                image.verify()  # Pillow cuts colour to 8 bits, and OpenCV does not say why it fails.
                deep = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
                if deep is None:
                    raise ValueError("not decoded")
                return deep[..., ::-1]
            return np.asarray(image if image.mode in ("L", "I", "I;16") else image.convert("RGB"))
    except DataError:
        raise
    except (KeyError, OSError, SyntaxError, TypeError, ValueError, cv2.error, Image.DecompressionBombError) as error:
        raise_if_out_of_memory(error, f"decoding a picture of {label}")
        raise DataError(f"A picture of {label} is corrupt, or not PNG, JPEG or TIFF. {COPY_AGAIN}") from error


def _decode_tiff(content: bytes, label: str) -> np.ndarray:
    """Decode with OpenCV. Pillow reads only the size: it cuts colour to 8 bits, and cannot open float RGB."""
    file, tags = io.BytesIO(content), TiffImagePlugin.ImageFileDirectory_v2(content[:8].ljust(8))
    file.seek(tags.next)
    tags.load(file)
    size = int(tags[TiffImagePlugin.IMAGELENGTH]), int(tags[TiffImagePlugin.IMAGEWIDTH])
    require_plausible_row((*size, 3), f"A picture of {label}")
    values = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ValueError("not decoded")
    return values if values.ndim == 2 else values[..., 2::-1]
