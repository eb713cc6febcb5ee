"""The three ways in which LeRobot stores a column: numbers in the tables, pictures in the tables, and videos."""

import hashlib
import math
import threading
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from diffusion_policy.datasets.formats.lerobot.episodes import Inventory, StoredEpisode
from diffusion_policy.datasets.formats.lerobot.meta import ColumnCursor, as_numbers
from diffusion_policy.datasets.formats.lerobot.timing import SPARE_ROWS, Claim, Matches, match
from diffusion_policy.datasets.identity import signature
from diffusion_policy.datasets.source import BLOCK_BYTES
from diffusion_policy.datasets.video import Clip, Video, decode_picture
from diffusion_policy.errors import DataError

DEPTH_BITS = 12
_DEFAULTS = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}  # the first three in metres


class StoredColumn(ABC):
    """Reads one column, with at most one file open. The first episode gives its shape: info.json's is often wrong."""

    shape: tuple[int, ...]
    dtype: np.dtype
    is_measurement = False
    """Whether the column holds depth, or pictures of over 8 bits, which are read as numbers and never as a camera."""

    def __init__(self, key: str) -> None:
        self.key = key
        self._cursor: Any = None
        self._lock = threading.RLock()

    def read(self, episode: StoredEpisode, step: int, out: np.ndarray) -> None:
        """Fill `out` with the episode's rows from `step` on."""
        with self._lock:
            try:
                self._fill(episode, step, out)
            except BaseException:
                self.close()  # The cursor's position is no longer known.
                raise

    def close(self) -> None:
        with self._lock:
            if self._cursor is not None:
                self._cursor.close()
            self._cursor = None

    def faults(self, episodes: list[StoredEpisode]) -> dict[int, str]:
        """The reason why each unreadable episode cannot be read, by its index. Nothing is decoded, so this is quick."""
        return {}

    @abstractmethod
    def signature(self, episodes: list[StoredEpisode]) -> str:
        """A hash of the files that the column is read from, and of which parts of them are read."""

    @abstractmethod
    def _fill(self, episode: StoredEpisode, step: int, out: np.ndarray) -> None: ...

    def _require_shape(self, shape: tuple[int, ...], file: Path) -> None:
        if shape != self.shape and not math.prod(shape) == math.prod(self.shape) == 1:
            raise DataError(
                f"'{self.key}' has shape {shape} in {file}, but {self.shape} in the first episode. "
                "Store every episode alike."
            )


class TableColumn(StoredColumn):
    """A column in the parquet tables: numbers or, if `dtype` is None, embedded pictures."""

    def __init__(self, key: str, first: StoredEpisode, dtype: np.dtype | None) -> None:
        super().__init__(key)
        self._pictures = dtype is None
        with closing(ColumnCursor(first.rows.table, key, 1)) as cursor:
            (piece,) = cursor.read(first.rows.first, first.rows.first + 1)
        if dtype is None:
            row = _picture(piece[0].as_py(), f"'{key}' in {first.rows.table}")
            self.shape, self.dtype, self.is_measurement = row.shape, row.dtype, row.dtype != np.uint8
        else:  # An optional column may begin with nothing, which must not keep the others from being read.
            self.shape = as_numbers(piece, first.rows.table, key).shape[1:] if not piece.null_count else ()
            self.dtype = dtype

    def signature(self, episodes: list[StoredEpisode]) -> str:
        tables = signature(*dict.fromkeys(each.rows.table for each in episodes))
        places = [(each.rows.first, each.rows.length) for each in episodes]
        return hashlib.sha256(f"{tables} {places}".encode()).hexdigest()

    def _fill(self, episode: StoredEpisode, step: int, out: np.ndarray) -> None:
        if self._cursor is None or self._cursor.file != episode.rows.table:
            self.close()
            batch_rows = min(max(BLOCK_BYTES // max(out[0].nbytes, 1), 1), 4096)
            self._cursor = ColumnCursor(episode.rows.table, self.key, batch_rows)
        start, done, file = episode.rows.first + step, 0, episode.rows.table
        for piece in self._cursor.read(start, start + len(out)):
            for rows in self._decoded(piece, file):
                self._require_shape(rows.shape[1:], file)
                if self._pictures and rows.dtype != self.dtype:
                    raise DataError(
                        f"'{self.key}' has pictures of {rows.dtype} in {file}, but of {self.dtype} in the first "
                        "episode. Store every episode alike."
                    )
                out[done : done + len(rows)] = rows.reshape(len(rows), *self.shape)
                done += len(rows)

    def _decoded(self, piece: Any, file: Path) -> Iterator[np.ndarray]:
        if self._pictures:
            decode = partial(_picture, label=f"'{self.key}' in {file}")
            with ThreadPoolExecutor(cv2.getNumberOfCPUs()) as pool:
                yield from (picture[None] for picture in pool.map(decode, piece.to_pylist()))
        else:
            yield as_numbers(piece, file, self.key)


class VideoColumn(StoredColumn):
    def __init__(
        self, key: str, feature: dict[str, Any], inventory: Inventory, fps: float, warn: Callable[[str], None]
    ) -> None:
        super().__init__(key)
        self._fps, self._warn, self._claims = fps, warn, _claims(key, inventory, fps)
        self._files = list(dict.fromkeys(each.videos[key].file for each in inventory.episodes))
        self._matches: dict[Path, Matches] = {}
        self._indexes: dict[Path, tuple[np.ndarray, np.ndarray]] = {}
        self._depths: np.ndarray | None = None
        settings = video_settings(feature)
        with closing(_first_readable(self._files)) as video:
            self._coding = video.bits, video.colours
            # 10-bit YUV is ordinary camera video. Grey or RGB of over 8 bits is how measurements are stored as video.
            self.is_measurement = settings["is_depth_map"] or (video.bits > 8 and video.colours != "yuv")
            self.shape = video.shape[:2] if self.is_measurement and video.colours != "rgb" else video.shape
        self.dtype = np.dtype(np.uint16 if self.is_measurement and video.bits > 8 else np.uint8)
        self.fault: str | None = None
        """The reason why the whole column cannot be read, if there is one."""
        if settings["is_depth_map"] and video.bits == DEPTH_BITS and video.colours != "rgb":
            self._depths, self.dtype = _depths_of_levels(settings), np.dtype(np.float32)
            if self._depths is None:
                self.fault = "is a depth video whose depth_min, depth_max and shift do not define a valid range"
        elif settings["is_depth_map"] and video.colours != "grey":
            self.fault = f"is a depth video in {video.bits}-bit colour, whose coding is not known"

    def signature(self, episodes: list[StoredEpisode]) -> str:
        checksum = hashlib.sha256(signature(*self._files).encode())
        numbers = {file: number for number, file in enumerate(self._files)}
        for episode in episodes:
            span = episode.videos[self.key]
            checksum.update(f"{numbers[span.file]} {span.start_s} {span.end_s}".encode())
            checksum.update(episode.rows.times_s(self._fps).tobytes())
        return checksum.hexdigest()

    def faults(self, episodes: list[StoredEpisode]) -> dict[int, str]:
        faults = {}
        with self._lock:
            for episode in episodes:
                file = episode.videos[self.key].file
                try:
                    if fault := self._matched(file).faults.get(episode.index):
                        faults[episode.index] = f"Episode {episode.index} {fault}, in {file}."
                except DataError as error:
                    faults[episode.index] = str(error)
        return faults

    def clip(self, episode: StoredEpisode) -> Clip:
        """Locate an episode's frames in its video. Call it only after `faults` has found no fault in the episode."""
        file = episode.videos[self.key].file
        return Clip(file, self._indexes[file], self._matches[file].frames[episode.index])

    def _matched(self, file: Path) -> Matches:
        if file not in self._matches:
            matches = self._matches[file] = match(self._opened(file), self._claims[file], self._fps)
            self._indexes[file] = self._opened(file).index
            if matches.unclaimed > SPARE_ROWS and not matches.faults:
                self._warn(
                    f"The last {matches.unclaimed} frames of {file}, after episode {self._claims[file][-1].index}, "
                    "belong to no listed episode, and are left out. Check the listed times with `inspect --out`."
                )
        return self._matches[file]

    def _opened(self, file: Path) -> Video:
        if self._cursor is None or self._cursor.file != file:
            self.close()
            self._cursor = Video(file, levels=self.is_measurement)
        video: Video = self._cursor
        self._require_shape(video.shape, file)
        if self.is_measurement and (video.bits, video.colours) != self._coding:
            raise DataError(f"'{self.key}' changes its pixel format in {file}. Store every episode alike.")
        return video

    def _fill(self, episode: StoredEpisode, step: int, out: np.ndarray) -> None:
        file = episode.videos[self.key].file
        numbers = self._matched(file).frames[episode.index][step : step + len(out)]
        if self._depths is None:
            self._opened(file).read(numbers, out)
        else:
            self._opened(file).read(numbers, levels := np.empty(out.shape, np.uint16))
            self._depths.take(levels, out=out, mode="clip")


def video_settings(feature: dict[str, Any]) -> dict[str, Any]:
    """Collect a feature's video settings. Releases differ in where they put them, and in the prefix `video.`."""
    parts = [part for part in (feature, feature.get("video_info"), feature.get("info")) if isinstance(part, dict)]
    settings = {name.removeprefix("video."): value for part in parts for name, value in part.items()}
    flags = (part.get(name) for part in parts for name in ("is_depth_map", "video.is_depth_map"))
    return settings | {"is_depth_map": any(flags)}


def _depths_of_levels(settings: dict[str, Any]) -> np.ndarray | None:
    """The distance that each 12-bit level of a depth video stands for, float32 (4096,). None for invalid settings.

    The unit is the recorded one: metres, unless the settings say millimetres.
    """
    low, high, shift, logarithmic = (
        default if settings.get(name) is None else settings[name] for name, default in _DEFAULTS.items()
    )
    if not all(isinstance(each, int | float) and abs(each) < 1e9 for each in (low, high, shift)):
        return None
    if high <= low or (logarithmic and low + shift <= 0):
        return None
    count = 2**DEPTH_BITS
    depths_m = np.geomspace(low + shift, high + shift, count) - shift if logarithmic else np.linspace(low, high, count)
    depths_m[0] = 0  # What the sensor did not see was clipped to the lowest level.
    return (depths_m * (1000 if settings.get("depth_unit") == "mm" else 1)).astype(np.float32)


def _picture(cell: object, label: str) -> np.ndarray:
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    if not isinstance(content, bytes):
        raise DataError(f"A picture of {label} is not in the table. Save the dataset with its images embedded.")
    return decode_picture(content, label)


def _claims(key: str, inventory: Inventory, fps: float) -> dict[Path, list[Claim]]:
    """Map each of a camera's video files to the episodes listed in it. Left-out episodes still occupy their frames."""
    usable = {each.index: each for each in inventory.episodes if not each.second_take}
    claims = defaultdict(list)
    for each in inventory.listed:
        if span := each.videos.get(key):
            rows = usable[each.index].rows if each.index in usable else None
            times_s = rows.times_s(fps) if rows else None
            claims[span.file].append(Claim(each.index, span, rows.length if rows else each.length or 0, times_s))
    return claims


def _first_readable(files: list[Path]) -> Video:
    """Open the first readable video, so that a corrupt first file does not make the whole camera unreadable."""
    for file in files[:-1]:
        try:
            return Video(file)
        except DataError:
            continue
    return Video(files[-1])
