"""Decoding videos into the frame cache on every core, while their frames are already being read.

Threads work through the videos in the background. A reader that asks for a frame which is not there yet decodes it at
once, with their help. So what is read never depends on how far they have come.
"""

import logging
import math
import os
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Self

import cv2
import msgspec
import numpy as np
from filelock import BaseFileLock, Timeout

from diffusion_policy.datasets import frame_cache
from diffusion_policy.datasets.frame_cache import Note, Resize, Survey
from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.video import Clip, Video
from diffusion_policy.errors import OutputError
from diffusion_policy.terminal import progress_bar

log = logging.getLogger(__name__)

MOST_THREADS = 16
STRETCH_ROWS = 128
"""A thread decodes about so many frames of one camera in a row. The stretches are shuffled, the same for each camera,
so that what is ready at any time is a fair sample of the episodes."""
_FACTS = np.dtype([("ready", "?"), ("low", "u1"), ("high", "u1"), ("digest", "<u4")])


class VideoFrames:
    """One camera's frames in the cache. The file has room for the whole dataset, so any choice of episodes shares it.

    Its unit of work is a group: rows that are best decoded together, as `Clip.group_starts` gives them.
    """

    dtype = np.dtype(np.uint8)

    def __init__(
        self, decoder: "Decoder", source: EpisodeSource, key: str, size: tuple[int, int], beside: Collection[Path]
    ) -> None:
        whole, places = source.origin()
        spans = episode_spans(whole.episode_ends)
        self._rows = np.concatenate([np.arange(*span) for span in spans[places]])
        """Where each row of `source` lies in the whole dataset."""
        self._decoder, self._key, self._size = decoder, key, size
        self.shape, self._row_bytes = (source.steps, *size, 3), 3 * math.prod(size)
        self.signature, self._access = source.signature(key), threading.Lock()
        content = self.signature if whole is source else whole.signature(key)
        self.path = frame_cache.entry_path(f"{content} {key} {whole.steps} {size} by rows")
        self._note = Note(frame_cache.place_of(source.path), key, size, Survey(0, 0, [], 0))
        self._facts = np.zeros(whole.steps, _FACTS)
        self._groups: list[tuple[Clip, int, slice]] = []
        """Each one's clip, the row at which that begins, and its steps there."""
        self._group_of = np.zeros(whole.steps, np.int64)
        self.stretches: list[range] = []
        """Each is a range of the groups' numbers, which one thread decodes in a row."""
        with frame_cache.blaming_the_cache(key):
            self._lock = decoder.locked(self.path)
            try:
                self._recall(source)
                lacking = places[~np.logical_and.reduceat(self._facts["ready"], spans[:, 0])[places]]
                if len(lacking):
                    self._plan(whole, lacking, spans, beside)
                self._file = self.path.open("rb+" if len(lacking) else "rb", buffering=0)
            except BaseException:
                self._lock.release()
                raise
        weakref.finalize(self, self._file.close)
        self.begun = np.zeros(len(self._groups), bool)
        if not self._groups:
            self._lock.release()

    @property
    def survey(self) -> Survey:
        """Call it once all frames are decoded."""
        facts = self._facts[self._rows]
        repeats = np.flatnonzero(facts["digest"][1:] == facts["digest"][:-1]) + 1
        return Survey(int(facts["low"].min()), int(facts["high"].max()), repeats.tolist(), 0)

    def ready(self) -> np.ndarray:
        """bool (steps,): the rows that can be read without waiting."""
        return self._facts["ready"][self._rows]

    def read(self, rows: np.ndarray, out: np.ndarray) -> None:
        rows = self._rows[rows]
        if len(missing := rows[~self._facts["ready"][rows]]):
            groups = np.unique(self._group_of[missing]).tolist()
            self._decoder.decode_now(self, groups, lambda: bool(self._facts["ready"][missing].all()))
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
            with self._access, frame_cache.blaming_the_cache(self._key):
                self._file.seek(row * self._row_bytes)
                if self._file.write(small.data) != self._row_bytes:
                    raise OSError("the disk is full")
            self._facts[row] = False, small.min(), small.max(), digest
            self._facts["ready"][row] = True

    def keep(self) -> None:
        """Note which frames the file holds, once they are surely on the disk, and let other processes at it."""
        if self._lock.is_locked:
            with suppress(OSError, OutputError):  # Without the note, they are only decoded again.
                os.fsync(self._file.fileno())
                self._note.rows = self._facts.tobytes()
                frame_cache.write_note(self.path, self._note)
            self._lock.release()

    def _recall(self, source: EpisodeSource) -> None:
        with suppress(FileNotFoundError, ValueError, msgspec.MsgspecError):
            note = frame_cache.used_note(self.path)
            whole = self.path.stat().st_size == len(self._facts) * self._row_bytes
            if whole and len(note.rows) == self._facts.nbytes:
                self._note, self._facts = note, np.frombuffer(note.rows, _FACTS).copy()
                frame_cache.warn_again(source, note.survey)

    def _plan(self, whole: EpisodeSource, places: np.ndarray, spans: np.ndarray, beside: Collection[Path]) -> None:
        """Divide what the episodes at `places` lack into groups and stretches, and make room for it."""
        warned, ready = len(whole.warnings), self._facts["ready"]
        for clip, first_row in zip(whole.clips(self._key, places), spans[places, 0].tolist(), strict=True):
            starts, rows = clip.group_starts(), slice(first_row, first_row + len(clip.numbers))
            lengths, first = np.diff(starts, append=len(clip.numbers)), len(self._groups)
            lacking = ~np.logical_and.reduceat(ready[rows], starts)
            self._group_of[rows] = np.repeat(first + np.cumsum(lacking) - 1, lengths)
            starts, stops = starts[lacking], (starts + lengths)[lacking]
            self._groups += [(clip, first_row, steps) for steps in map(slice, starts.tolist(), stops.tolist())]
            cuts = first + np.unique(starts // STRETCH_ROWS, return_index=True)[1]
            self.stretches += [range(*each) for each in pairwise([*cuts.tolist(), len(self._groups)])]
        self._note.survey.warnings += whole.warnings[warned:]
        needed = int((~self.ready()).sum()) * self._row_bytes
        frame_cache.make_room(self.path, self._note, needed, beside)
        frame_cache.announce(self.path, self._note, needed)
        if not ready.any():
            self.path.with_suffix(".json").unlink(missing_ok=True)  # First: it must never describe an empty file.
            with self.path.open("ab") as file:
                file.truncate(len(ready) * self._row_bytes)


Job = tuple[VideoFrames, int]
"""A camera, and one of its groups."""


class Decoder:
    """The threads that decode one command's videos. Close it, or use it in a `with` block.

    A reader that waits decodes too, so there is one thread fewer than `cores`. But there is always one.
    """

    def __init__(self, resize: Resize, cores: int) -> None:
        self._resize, self._thread_count = resize, min(max(cores - 1, 1), MOST_THREADS)
        self._cameras: list[VideoFrames] = []
        self._threads: list[threading.Thread] = []
        self._changed = threading.Condition()
        self._stretches: list[tuple[float, VideoFrames, range]] = []
        self._asked_for: deque[Job] = deque()
        self._error: BaseException | None = None
        self._closed, self._total_rows = False, 0
        self.rows_left = 0
        """How many frames, of all cameras together, have not been decoded yet."""
        self._own = threading.local()
        self._videos: list[dict[bool, Video]] = []

    def add(self, source: EpisodeSource, key: str, size: tuple[int, int], beside: Collection[Path] = ()) -> VideoFrames:
        """Begin to decode a column for which `source.has_clips`. The source may be closed afterwards."""
        frames = VideoFrames(self, source, key, size, beside)
        ranks = np.random.default_rng(0).random(len(frames.stretches)).tolist()
        with self._changed:
            self._cameras.append(frames)
            self._stretches += [(rank, frames, each) for rank, each in zip(ranks, frames.stretches, strict=True)]
            self._stretches.sort(key=lambda each: each[0])
            rows = sum(map(frames.rows_in, range(len(frames.begun))))
            self.rows_left, self._total_rows = self.rows_left + rows, self._total_rows + rows
            self._changed.notify_all()
        while self.rows_left and len(self._threads) < self._thread_count:
            self._threads.append(threading.Thread(target=self._serve, name="decoder", daemon=True))
            self._threads[-1].start()
        return frames

    def locked(self, path: Path) -> BaseFileLock:
        """Take the lock of a cache entry. Before waiting for it, finish and release our own, so none can deadlock."""
        lock = frame_cache.lock_of(path)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            self.finish()
            lock.acquire()
        return lock

    def decode_now(self, frames: VideoFrames, groups: list[int], done: Callable[[], bool]) -> None:
        with self._changed:
            self._asked_for.extend((frames, group) for group in groups)
            self._changed.notify_all()
        self._decode_asked_for(self._asked_for.popleft)
        self._wait_until(done)

    def decode_a_stretch(self) -> bool:
        """In the caller's thread. False if there is none left to take."""
        with self._changed:
            if self._closed or self._error or not self._stretches:
                return False
            _, frames, groups = self._stretches.pop()
        for group in groups:
            self._decode_asked_for(self._asked_for.pop)
            self._decode(frames, group, asked_for=False)
        return True

    def finish(self) -> None:
        """Decode all that is left, and raise whatever went wrong."""
        if self.rows_left:
            with progress_bar("Decoding", total := self._total_rows) as bar:
                while self.decode_a_stretch():
                    bar(total - self.rows_left, f"{total - self.rows_left:,} of {total:,} frames")
                self._wait_until(lambda: not self.rows_left)
                bar(total, f"{total:,} frames")
        self._release()

    def raise_any_error(self) -> None:
        if self._error:
            raise self._error

    def close(self) -> None:
        """Stop. What has been decoded stays in the cache."""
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
            frames.keep()

    def _wait_until(self, done: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: done() or self._error or self._closed)
        self.raise_any_error()
        assert done(), "The decoder was closed before its frames were read."

    def _serve(self) -> None:
        with suppress(BaseException):  # `_decode` has kept it for the readers.
            while not (self._closed or self._error):
                self._decode_asked_for(self._asked_for.pop)
                self.decode_a_stretch()
                with self._changed:
                    self._changed.wait_for(lambda: self._asked_for or self._stretches or self._closed)

    def _decode_asked_for(self, take: Callable[[], Job]) -> None:
        """The reader takes groups from one end and the threads from the other, so that each keeps to few files."""
        while not (self._closed or self._error):
            with self._changed:
                if not self._asked_for:
                    return
                frames, group = take()
            self._decode(frames, group, asked_for=True)

    def _decode(self, frames: VideoFrames, group: int, *, asked_for: bool) -> None:
        with self._changed:
            if frames.begun[group] or self._closed or self._error:
                return
            frames.begun[group] = True
        with self._announcing_the_outcome(frames.rows_in(group)):
            frames.decode(group, lambda clip: self._video(clip, asked_for), self._resize)

    @contextmanager
    def _announcing_the_outcome(self, rows: int) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            with self._changed:
                self._error = self._error or error
                self._changed.notify_all()
            raise
        with self._changed:
            self.rows_left -= rows
            self._changed.notify_all()

    def _video(self, clip: Clip, asked_for: bool) -> Video:
        """Each thread holds two open, so that a reader's request does not cost it its place in a stretch."""
        if (videos := getattr(self._own, "videos", None)) is None:
            self._videos.append(videos := vars(self._own).setdefault("videos", {}))
        if asked_for in videos and videos[asked_for].file != clip.file:
            videos.pop(asked_for).close()
        if asked_for not in videos:
            videos[asked_for] = clip.open()
        return videos[asked_for]
