"""`EpisodeSource`, the interface that the reader of every dataset format implements."""

import logging
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from diffusion_policy.datasets.columns import (
    CAMERA_SIDE,
    TASK_NUMBER,
    Texts,
    bookkeeping_keys,
    find_action_keys,
    image_shape,
    instruction_key,
    label_keys,
    named_as_image,
    privileged_keys,
    range_data_by_name,
    range_data_by_shape,
)
from diffusion_policy.datasets.files import checked_episode_ends, require_memory, valid_fps
from diffusion_policy.datasets.identity import signature
from diffusion_policy.datasets.pixels import PixelRange, pixel_range, to_uint8
from diffusion_policy.errors import DataError, printable
from diffusion_policy.runtime.clouds import without_bad_points, without_holes
from diffusion_policy.runtime.trials.folder import HOLDING
from diffusion_policy.spec import INSTRUCTION, SENSORS, Kind

if TYPE_CHECKING:
    from diffusion_policy.datasets.video import Clip

log = logging.getLogger(__name__)

BLOCK_BYTES = 8 * 2**20
RANGE_SAMPLES = 16


@dataclass(frozen=True)
class Column:
    """A column's kind, and the shape of one row as `read` returns it. The kind "other" keeps its stored shape."""

    kind: Kind | Literal["other"]
    shape: tuple[int, ...]
    names: tuple[str, ...] | None = None
    """The names of a vector's entries, if the dataset gives them."""
    wide_shape: tuple[int, ...] | None = field(default=None, compare=False, repr=False)
    """The stored row shape of a column that is image-shaped but not uint8, and so may or may not be a camera."""


@dataclass(frozen=True)
class Gap:
    """A column's missing data, such as a lost chunk or video. Reading the affected rows raises a DataError."""

    key: str
    episodes: tuple[int, ...]
    """The indices of the affected episodes, from 0."""
    cause: str
    """A message that gives the cause and the remedy."""


class EpisodeSource(ABC):
    """A dataset as named columns with one row per timestep, episode after episode. A format implements `_read`."""

    quick_to_read = True
    """False where frames are decoded from video or pictures, so that training caches them."""
    reading_threads = 8
    """The number of threads that may read blocks of rows (see `blocks`) at the same time."""

    def __init__(
        self,
        path: Path,
        columns: Mapping[str, Column],
        episode_ends: np.ndarray,
        attributes: Mapping[str, Any],
        *,
        fps: float | None = None,
        warnings: Iterable[str] = (),
        action_keys: Iterable[str] | None = None,
        bookkeeping: Iterable[str] | None = None,
        validation_episodes: Iterable[int] | None = None,
        episode_numbers: Iterable[int] | None = None,
    ) -> None:
        """Set up the dataset. If `action_keys` or `bookkeeping` is None, it is inferred from the columns' names."""
        self.path = path
        self.columns = dict(columns)
        self.episode_ends = checked_episode_ends(episode_ends, path)
        self.attributes = attributes
        self.steps = int(self.episode_ends[-1])
        self.fps = valid_fps(fps)
        indices = range(len(self.episode_ends))
        self.episode_numbers = np.fromiter(indices if episode_numbers is None else episode_numbers, np.int64)
        """Each episode's number in messages and in --episodes. Leaving an episode out does not renumber the rest."""
        self.next_number = int(self.episode_numbers.max()) + 1
        self.validation_episodes = tuple(sorted(set(validation_episodes or ()))) or None
        self.warnings: list[str] = []
        """Messages about what was left out or overruled when the dataset was opened."""
        for text in warnings:
            self.warn(text)
        self.doubtful: set[str] = set()
        """Image-shaped columns that may be cameras, but are read as numbers because uint8 would round them."""
        self.instruction: str | None = None
        """An instruction that the user gave for every step, in place of the dataset's own."""
        self._texts: dict[str, Texts] = {}
        self._pixel_ranges: dict[str, PixelRange] = {}
        self._sampling = threading.Lock()
        self._wide = {key: column.wide_shape for key, column in columns.items() if column.wide_shape}
        for key, shape in self._wide.items():
            self.columns[key] = Column("image", columns[key].shape) if self._is_image(key) else Column("other", shape)
        for key, column in self.columns.items():
            if column.kind == "other" and (found := range_data_by_name(key, column.shape)) and self.holds_numbers(key):
                self.columns[key] = Column(*found)
        vectors = [key for key, column in columns.items() if column.kind == "vector"]
        self.action_keys = find_action_keys(vectors) if action_keys is None else tuple(action_keys)
        """The action's column, or its parts in order. Empty if unclear; `action` and `actions` if both exist."""
        unobserved = {*(bookkeeping_keys(columns) if bookkeeping is None else bookkeeping), *label_keys(columns)}
        if any(column.kind in SENSORS for column in self.columns.values()):
            unobserved |= privileged_keys(columns)
        self.bookkeeping = frozenset(unobserved).intersection(columns).difference(self.action_keys)
        """The columns that a policy does not observe by default, such as indices, timestamps, rewards and labels."""

    @property
    def parts(self) -> Sequence["EpisodeSource"]:
        """The datasets that were concatenated to make this dataset, or `[self]` if it is a single dataset."""
        return [self]

    def origin(self) -> tuple["EpisodeSource", np.ndarray]:
        """The full dataset that this one is a `Subset` of (or `self`), and the kept episodes' indices in it."""
        return self, np.arange(len(self.episode_ends))

    def has_clips(self, key: str) -> bool:
        """Whether a camera's frames lie in video files, which can be decoded without this reader."""
        return False

    def clips(self, key: str, indices: np.ndarray) -> list["Clip"]:
        """The video `Clip` of each episode in `indices`, if `has_clips(key)`. Call it on the dataset from `origin`."""
        raise NotImplementedError

    def read(self, key: str, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop`, exclusive: images as uint8 (rows, H, W, 3) in RGB, vectors as float32 (rows, n).

        Depth and points are float32 in their own units, with zeros for holes and for points that are not finite.
        """
        self._require_rows(key, start, stop)
        if (column := self.columns[key]).kind == "text":
            return np.array((texts := self.read_text(key)).distinct, object)[texts.numbers[start:stop]]
        rows = self._read(key, int(start), int(stop))
        if column.kind in ("depth", "points"):
            cleaned = without_holes if column.kind == "depth" else without_bad_points
            return cleaned(rows.reshape(stop - start, *column.shape))
        if column.kind == "vector":
            with np.errstate(over="ignore"):  # what float32 cannot hold becomes infinite, and is reported below
                rows = rows.astype(np.float32, copy=False).reshape(stop - start, *column.shape)
        self._require_finite(key, rows, start)
        if column.kind != "image":
            return rows
        white = self._pixel_range(key).white if key in self._wide else 255
        return to_uint8(rows, white, f"'{key}' in {self.path}")

    def read_stored(self, key: str, start: int, stop: int) -> np.ndarray:
        """Like `read`, but keeps the stored type, shape and any NaN. Images become uint8 if that loses nothing."""
        self._require_rows(key, start, stop)
        kind = self.columns[key].kind
        if kind == "text" or (kind == "image" and (key not in self._wide or self._pixel_range(key).exact)):
            return self.read(key, start, stop)
        return self._read(key, int(start), int(stop))

    def read_all(self, key: str) -> np.ndarray:
        """A whole column, (steps, *shape), converted block by block so that only the result is ever held whole."""
        column = self._column(key)
        self._require_room(key, self.steps)
        whole = np.empty((self.steps, *column.shape), self._dtype(key))

        def fill(block: tuple[int, int]) -> None:
            whole[slice(*block)] = self.read(key, *block)

        # Decompression and conversion both release the interpreter lock; each further thread would hold another block.
        with ThreadPoolExecutor(min(self.reading_threads, 2)) as pool:
            list(pool.map(fill, self.blocks(key)))
        return whole

    def read_text(self, key: str) -> Texts:
        """A whole column of text."""
        if key not in self._texts:
            self._texts[key] = self._read_text(key)
        return self._texts[key]

    def instructions(self) -> Texts | None:
        """Each step's language instruction, from a text column, `task_index` or one dataset-wide text, or None."""
        key = instruction_key(key for key, column in self.columns.items() if column.kind == "text")
        if key and self.instruction is None:
            return self.read_text(key)
        tasks, numbered = self.attributes.get("tasks"), self.columns.get(TASK_NUMBER)
        if isinstance(tasks, dict) and numbered and numbered.shape == (1,) and self.instruction is None:
            numbers, rows = np.unique(self.read_all(TASK_NUMBER)[:, 0], return_inverse=True)
            return Texts.of([str(tasks.get(f"{number:.0f}") or "") for number in numbers], rows)
        text = self.attributes.get(INSTRUCTION) if self.instruction is None else self.instruction
        return Texts((text,), np.zeros(self.steps, np.int64)) if isinstance(text, str) else None

    def read_clock(self, key: str) -> np.ndarray:
        """A whole column of timestamps, float64 (steps,), in the dataset's own unit."""
        return self.read_stored(key, 0, self.steps).astype(np.float64).ravel()

    def blocks(self, key: str) -> Iterator[tuple[int, int]]:
        """Split a column into (start, stop) row ranges of a few megabytes each, aligned with the stored chunks."""
        rows = self._block_rows(key)
        return ((start, min(start + rows, self.steps)) for start in range(0, self.steps, rows))

    def holds_numbers(self, key: str) -> bool:
        """Whether a column is numeric, as opposed to text, objects or empty rows."""
        return 0 not in self._column(key).shape and self._column(key).kind != "text"

    def gaps(self) -> list[Gap]:
        """List the missing data, judging by which files exist. `open_source` usually leaves those episodes out."""
        return []

    def take_as_image(self, key: str) -> None:
        """Read a column listed in `doubtful` as a camera from now on, with its values rounded to uint8."""
        self.doubtful.remove(key)
        self.columns[key] = Column("image", image_shape(self._wide[key]) or ())

    def take_as_range_data(self, key: str) -> None:
        """Read a column of the kind "other" as depth or as points from now on, if its shape allows that."""
        if (range_data := range_data_by_shape(self.columns[key].shape)) and self.holds_numbers(key):
            self.columns[key] = Column(*range_data)

    def number_from(self, first: int) -> None:
        """Add `first` to each episode's number, so that the numbering continues from a preceding dataset."""
        self.episode_numbers, self.next_number = self.episode_numbers + first, self.next_number + first

    def locate(self, row: int) -> tuple[int, int]:
        """Convert a row of the dataset to (episode number, timestep within that episode)."""
        episode, step, _ = next(self._by_episode(row, row + 1))
        return int(self.episode_numbers[episode]), step

    def warn(self, text: str) -> None:
        self.warnings.append(printable(text))
        log.warning("%s", self.warnings[-1])

    def signature(self, key: str | None = None) -> str:
        """A hash of the files' content. With `key`, a format may hash only the files that hold that column."""
        return signature(self.path)

    @abstractmethod
    def close(self) -> None:
        """Release any open file. Closing twice is harmless."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def _read(self, key: str, start: int, stop: int) -> np.ndarray:
        """Read rows as they are stored, decoding any compressed frames. Several threads call this at once."""

    def _read_text(self, key: str) -> Texts:
        """Read a whole text column. Only formats that have text columns implement this."""
        raise NotImplementedError

    def _rows_stored_together(self, key: str) -> int:
        return 1

    def _block_rows(self, key: str) -> int:
        row_bytes, together = max(self._row_bytes(key), 1), self._rows_stored_together(key)
        return together * max(BLOCK_BYTES // (row_bytes * together), 1)

    def _by_episode(self, start: int, stop: int) -> Iterator[tuple[int, int, slice]]:
        """Split a row range by episode. Yields (episode index, first timestep in the range, slice of the range)."""
        row, episode = start, int(np.searchsorted(self.episode_ends, start, side="right"))
        while row < stop:
            first, end = int(self.episode_ends[episode - 1]) if episode else 0, int(self.episode_ends[episode])
            yield episode, row - first, slice(row - start, min(end, stop) - start)
            row, episode = end, episode + 1

    def _is_image(self, key: str) -> bool:
        """Whether to read an image-shaped, non-uint8 column as a camera. An uncertain column is left unrounded."""
        shape = self._wide[key]
        named = named_as_image(key, shape)
        try:
            if named is False or (named and self._read(key, 0, 0).dtype.kind == "f"):
                return named
            found = self._pixel_range(key)
        except DataError:  # Reading this column reports the error, and other columns stay usable.
            return bool(named)
        if not found.exact and found.in_range and (named or sorted(shape)[1] >= CAMERA_SIDE):
            self.doubtful.add(key)
        return found.exact

    def _pixel_range(self, key: str) -> PixelRange:
        """Infer a column's pixel range once, from samples along its length, so that all frames are scaled alike."""

        def samples() -> Iterator[np.ndarray]:
            size, faults = self._rows_stored_together(key), []
            starts = np.unique(np.linspace(0, self.steps - 1, RANGE_SAMPLES).astype(int) // size * size).tolist()
            for start in starts:
                try:
                    yield self._read(key, start, min(start + size, self.steps))
                except DataError as error:  # The damage may lie in an episode that is left out.
                    faults.append(error)
            if len(faults) == len(starts):
                raise faults[0]

        with self._sampling:
            if key not in self._pixel_ranges:
                self._pixel_ranges[key] = pixel_range(samples())
        return self._pixel_ranges[key]

    def _dtype(self, key: str) -> np.dtype:
        kind = self._column(key).kind
        if kind == "other":
            return self._read(key, 0, 0).dtype
        return np.dtype({"image": np.uint8, "text": object}.get(kind, np.float32))

    def _row_bytes(self, key: str) -> int:
        return math.prod(self._column(key).shape) * self._dtype(key).itemsize

    def _column(self, key: str) -> Column:
        if key not in self.columns:
            raise DataError(f"{self.path} has no column '{key}'. Use one of: {', '.join(self.columns)}.")
        return self.columns[key]

    def _require_rows(self, key: str, start: int, stop: int) -> None:
        self._column(key)
        if not 0 <= start <= stop <= self.steps:
            raise IndexError(f"Rows {start} to {stop} are not within the {self.steps} steps of {self.path}.")
        self._require_room(key, stop - start)

    def _require_room(self, key: str, rows: int) -> None:
        require_memory(rows * self._row_bytes(key), f"Column '{key}' of {self.path}")

    def _require_finite(self, key: str, rows: np.ndarray, start: int) -> None:
        if rows.dtype.kind != "f" or np.isfinite(rows).all():
            return
        row = start + int(np.isfinite(rows).reshape(len(rows), -1).all(axis=1).argmin())
        episode, step = self.locate(row)
        raise DataError(
            f"Column '{key}' of {self.path} holds NaN or infinity in episode {episode}, row {row} "
            f"(step {step} of that episode, counting from 0). Repair the row, or add --skip-episodes {episode}."
        )


def column_for(dtype: np.dtype | None, shape: tuple[int, ...]) -> Column:
    """Classify a column as vector, image or other by its stored dtype (None if not numeric) and row shape."""
    if dtype is None or 0 in shape:
        return Column("other", shape)
    if sum(size > 1 for size in shape) <= 1:
        return Column("vector", (math.prod(shape),))
    if dtype.kind != "b" and (image := image_shape(shape)):
        return Column("image", image, wide_shape=None if dtype == np.uint8 else shape)
    return Column("other", shape)


def text_column(shape: tuple[int, ...]) -> Column:
    return Column("text", ()) if math.prod(shape) == 1 else Column("other", shape)


def is_trial_data(part: EpisodeSource) -> bool:
    """Whether the dataset's actions are a policy's commands from recorded trials, even after `convert`."""
    return HOLDING in part.columns
