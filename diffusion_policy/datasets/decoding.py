"""Decoding videos into the frame cache on every core, while their frames are already being read.

Threads work through the videos in the background. A reader that asks for a frame which is not there yet decodes it at
once, helped by those threads. So the frames returned never depend on the background threads' progress.
"""

import logging
import math
import os
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Self

import cv2
import msgspec
import numpy as np
from filelock import BaseFileLock, Timeout

from diffusion_policy.datasets import frame_cache
from diffusion_policy.datasets.frame_cache import Metadata, Resize, Survey
from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.video import Clip, Video
from diffusion_policy.errors import OutputError
from diffusion_policy.terminal import progress_bar

log = logging.getLogger(__name__)

MOST_THREADS = 16
SEGMENT_ROWS = 128
"""A thread decodes a segment of about this many consecutive frames of one camera. The segments are shuffled, in the
same order for each camera, so that what is ready at any time is a fair sample of the episodes."""
_ROW_INFO = np.dtype([("ready", "?"), ("low", "u1"), ("high", "u1"), ("digest", "<u4")])


class VideoFrames:
    """One camera's frames in the disk cache. The file is sized for the whole dataset, so all subsets share it.

    Its unit of work is a group: rows that are best decoded together, as `Clip.group_starts` gives them.
    """

    dtype = np.dtype(np.uint8)

    def __init__(
        self, decoder: "Decoder", source: EpisodeSource, key: str, size: tuple[int, int], beside: Collection[Path]
    ) -> None:
        whole, episodes = source.origin()
        spans = episode_spans(whole.episode_ends)
        self._rows = np.concatenate([np.arange(*span) for span in spans[episodes]])
        """The row in the whole dataset of each row of `source`."""
        self._decoder, self._key, self._size = decoder, key, size
        self.shape, self._row_bytes = (source.steps, *size, 3), 3 * math.prod(size)
        self.signature, self._access = source.signature(key), threading.Lock()
        content = self.signature if whole is source else whole.signature(key)
        self.path = frame_cache.entry_path(f"{content} {key} {whole.steps} {size} by rows")
        self._metadata = Metadata(frame_cache.dataset_id(source.path), key, size, Survey(0, 0, [], 0))
        self._row_info = np.zeros(whole.steps, _ROW_INFO)
        self._groups: list[tuple[Clip, int, slice]] = []
        """Each group's clip, the row at which that clip begins, and the group's steps within the clip."""
        self._group_of = np.zeros(whole.steps, np.int64)
        self.segments: list[range] = []
        """Ranges of group numbers. One thread decodes all the groups of a segment, in order."""
        with frame_cache.as_cache_error(key):
            self._lock = decoder.locked(self.path)
            try:
                self._load_metadata(source)
                lacking = episodes[~np.logical_and.reduceat(self._row_info["ready"], spans[:, 0])[episodes]]
                if len(lacking):
                    self._plan(whole, lacking, spans, beside)
                self._file = self.path.open("rb+" if len(lacking) else "rb", buffering=0)
            except BaseException:
                self._lock.release()
                raise
        weakref.finalize(self, self._file.close)
        self.started = np.zeros(len(self._groups), bool)
        if not self._groups:
            self._lock.release()

    @property
    def survey(self) -> Survey:
        """The summary of the frames. It is valid only once all of them are decoded."""
        info = self._row_info[self._rows]
        repeats = np.flatnonzero(info["digest"][1:] == info["digest"][:-1]) + 1
        return Survey(int(info["low"].min()), int(info["high"].max()), repeats.tolist(), 0)

    def ready(self) -> np.ndarray:
        """bool (steps,): the rows that can be read without waiting."""
        return self._row_info["ready"][self._rows]

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        rows = self._rows[rows]
        if len(missing := rows[~self._row_info["ready"][rows]]):
            groups = np.unique(self._group_of[missing]).tolist()
            self._decoder.decode_now(self, groups, lambda: bool(self._row_info["ready"][missing].all()))
        with self._access:
            frame_cache.read_rows(self._file, rows, out)

    def prefetch(self, rows: np.ndarray) -> None:
        frame_cache.prefetch_rows(self._file, self._rows[rows], self._row_bytes)

    def rows_in(self, group: int) -> int:
        steps = self._groups[group][2]
        return steps.stop - steps.start

    def decode(self, group: int, video_of: Callable[[Clip], Video], resize: Resize) -> None:
        clip, first_row, steps = self._groups[group]
        for row, frame in enumerate(video_of(clip).frames(clip.numbers[steps]), first_row + steps.start):
            # Not `frame[None]`, whose stride of zero would have torch give its result plane by plane.
            small = np.ascontiguousarray(resize(frame.reshape(1, *frame.shape), self._size))
            # The sum tells apart frames that differ only in noise, which shrinking averages away.
            digest = zlib.crc32(small.data, int(sum(cv2.sumElems(frame))) % 2**32)
            with self._access, frame_cache.as_cache_error(self._key):
                self._file.seek(row * self._row_bytes)
                if self._file.write(small.data) != self._row_bytes:
                    raise OSError("the disk is full")
            self._row_info[row] = False, small.min(), small.max(), digest
            self._row_info["ready"][row] = True

    def save(self) -> None:
        """Flush the frames to disk, record which rows the file holds, and unlock it for other processes."""
        if self._lock.is_locked:
            with suppress(OSError, OutputError):  # Without the metadata, the frames are only decoded again.
                os.fsync(self._file.fileno())
                self._metadata.rows = self._row_info.tobytes()
                frame_cache.write_metadata(self.path, self._metadata)
            self._lock.release()

    def _load_metadata(self, source: EpisodeSource) -> None:
        with suppress(FileNotFoundError, ValueError, msgspec.MsgspecError):
            metadata = frame_cache.use_metadata(self.path)
            whole = self.path.stat().st_size == len(self._row_info) * self._row_bytes
            if whole and len(metadata.rows) == self._row_info.nbytes:
                self._metadata, self._row_info = metadata, np.frombuffer(metadata.rows, _ROW_INFO).copy()
                frame_cache.warn_again(source, metadata.survey)

    def _plan(self, whole: EpisodeSource, episodes: np.ndarray, spans: np.ndarray, beside: Collection[Path]) -> None:
        """Divide the undecoded rows of `episodes` into groups and segments, and make room for them in the cache."""
        warned, ready = len(whole.warnings), self._row_info["ready"]
        for clip, first_row in zip(whole.clips(self._key, episodes), spans[episodes, 0].tolist(), strict=True):
            starts, rows = clip.group_starts(), slice(first_row, first_row + len(clip.numbers))
            lengths, first = np.diff(starts, append=len(clip.numbers)), len(self._groups)
            lacking = ~np.logical_and.reduceat(ready[rows], starts)
            self._group_of[rows] = np.repeat(first + np.cumsum(lacking) - 1, lengths)
            starts, stops = starts[lacking], (starts + lengths)[lacking]
            self._groups += [(clip, first_row, steps) for steps in map(slice, starts.tolist(), stops.tolist())]
            cuts = first + np.unique(starts // SEGMENT_ROWS, return_index=True)[1]
            self.segments += [range(*each) for each in pairwise([*cuts.tolist(), len(self._groups)])]
        self._metadata.survey.warnings += whole.warnings[warned:]
        needed = int((~self.ready()).sum()) * self._row_bytes
        frame_cache.make_room(self.path, self._metadata, needed, beside)
        frame_cache.announce(self.path, self._metadata, needed)
        if not ready.any():
            self.path.with_suffix(".json").unlink(missing_ok=True)  # First: it must never describe an empty file.
            with self.path.open("ab") as file:
                file.truncate(len(ready) * self._row_bytes)


Job = tuple[VideoFrames, int]
"""One unit of decoding work: a camera's frames, and the index of the group of rows to decode."""


class Decoder:
    """The threads that decode one command's videos. Close it, or use it in a `with` block.

    It starts `cores - 1` threads (from 1 to MOST_THREADS), because a caller that waits for frames decodes too.
    """

    def __init__(self, resize: Resize, cores: int) -> None:
        self._resize, self._thread_count = resize, min(max(cores - 1, 1), MOST_THREADS)
        self._cameras: list[VideoFrames] = []
        self._threads: list[threading.Thread] = []
        self._changed = threading.Condition()
        self._segments: list[tuple[float, VideoFrames, range]] = []
        self._requested: deque[Job] = deque()
        self._error: BaseException | None = None
        self._closed, self._total_rows = False, 0
        self.rows_left = 0
        """How many frames, of all cameras together, have not been decoded yet."""
        self._local = threading.local()
        self._videos: list[dict[bool, Video]] = []

    def add(self, source: EpisodeSource, key: str, size: tuple[int, int], beside: Collection[Path] = ()) -> VideoFrames:
        """Begin to decode a column for which `source.has_clips`. The source may be closed afterwards."""
        frames = VideoFrames(self, source, key, size, beside)
        ranks = np.random.default_rng(0).random(len(frames.segments)).tolist()
        with self._changed:
            self._cameras.append(frames)
            self._segments += [(rank, frames, each) for rank, each in zip(ranks, frames.segments, strict=True)]
            self._segments.sort(key=lambda each: each[0])
            rows = sum(map(frames.rows_in, range(len(frames.started))))
            self.rows_left, self._total_rows = self.rows_left + rows, self._total_rows + rows
            self._changed.notify_all()
        while self.rows_left and len(self._threads) < self._thread_count:
            self._threads.append(threading.Thread(target=self._serve, name="decoder", daemon=True))
            self._threads[-1].start()
        return frames

    def locked(self, path: Path) -> BaseFileLock:
        """Lock a cache entry. If it is busy, first finish and unlock this decoder's entries, to avoid a deadlock."""
        lock = frame_cache.lock_of(path)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            self.finish()
            lock.acquire()
        return lock

    def decode_now(self, frames: VideoFrames, groups: list[int], done: Callable[[], bool]) -> None:
        """Decode `groups` ahead of all other work, with the threads' help, and wait until `done()` is true."""
        with self._changed:
            self._requested.extend((frames, group) for group in groups)
            self._changed.notify_all()
        self._decode_requested(self._requested.popleft)
        self._wait_until(done)

    def decode_segment(self) -> bool:
        """Decode one segment in the caller's thread. Returns False if none is left to take."""
        with self._changed:
            if self._closed or self._error or not self._segments:
                return False
            _, frames, groups = self._segments.pop()
        for group in groups:
            self._decode_requested(self._requested.pop)
            self._decode(frames, group, requested=False)
        return True

    def finish(self) -> None:
        """Decode all remaining frames, and re-raise any error from the decoding threads."""
        if self.rows_left:
            with progress_bar("Decoding", total := self._total_rows) as bar:
                while self.decode_segment():
                    bar(total - self.rows_left, f"{total - self.rows_left:,} of {total:,} frames")
                self._wait_until(lambda: not self.rows_left)
                bar(total, f"{total:,} frames")
        self._release()

    def raise_any_error(self) -> None:
        if self._error:
            raise self._error

    def close(self) -> None:
        """Stop the decoding threads. The frames decoded so far stay in the cache."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()
        self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _release(self) -> None:
        for videos in self._videos:
            while videos:
                videos.popitem()[1].close()
        for frames in self._cameras:
            frames.save()

    def _wait_until(self, done: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: done() or self._error or self._closed)
        self.raise_any_error()
        assert done(), "The decoder was closed before its frames were read."

    def _serve(self) -> None:
        with suppress(BaseException):  # `_decode` has kept the error for the readers.
            while not (self._closed or self._error):
                self._decode_requested(self._requested.pop)
                self.decode_segment()
                with self._changed:
                    self._changed.wait_for(lambda: self._requested or self._segments or self._closed)

    def _decode_requested(self, take: Callable[[], Job]) -> None:
        """Decode the requested groups. Reader and threads `take` from opposite ends, so each opens few files."""
        while not (self._closed or self._error):
            with self._changed:
                if not self._requested:
                    return
                frames, group = take()
            self._decode(frames, group, requested=True)

    def _decode(self, frames: VideoFrames, group: int, *, requested: bool) -> None:
        with self._changed:
            if frames.started[group] or self._closed or self._error:
                return
            frames.started[group] = True
        try:
            frames.decode(group, lambda clip: self._video(clip, requested), self._resize)
        except BaseException as error:
            with self._changed:
                self._error = self._error or error
                self._changed.notify_all()
            raise
        with self._changed:
            self.rows_left -= frames.rows_in(group)
            self._changed.notify_all()

    def _video(self, clip: Clip, requested: bool) -> Video:
        """This thread's open video of `clip`. Requested and background work each keep their own, to avoid seeking."""
        if (videos := getattr(self._local, "videos", None)) is None:
            self._videos.append(videos := vars(self._local).setdefault("videos", {}))
        if requested in videos and videos[requested].file != clip.file:
            videos.pop(requested).close()
        if requested not in videos:
            videos[requested] = clip.open()
        return videos[requested]
