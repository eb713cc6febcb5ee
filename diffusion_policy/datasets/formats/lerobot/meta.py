"""Reading a LeRobot dataset's `meta/` folder, and the parquet tables in which it stores both metadata and steps."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from diffusion_policy.datasets.files import MAX_STEPS, require_plausible_row, valid_fps
from diffusion_policy.errors import COPY_AGAIN, DataError, UserError, require
from diffusion_policy.memory import raise_if_out_of_memory
from diffusion_policy.storage import refuse_lfs_pointer

BUFFER_BYTES = 2**20

MAX_META_BYTES = 2**28
MAX_EPISODES = 1_000_000
_FIELD = re.compile(r"\{(\w+)(?::(0?\d)?d)?\}")
_RECORD_COLUMNS = re.compile(
    r"episode_index|length|tasks|dataset_from_index|(data|videos/.+)/((chunk|file)_index|(from|to)_timestamp)"
)
_DEFAULT_PATHS = {
    (2, "data_path"): "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    (2, "video_path"): "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    (3, "data_path"): "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    (3, "video_path"): "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}
_VIDEO_SUFFIXES = (".mp4", ".mkv", ".avi", ".mov", ".webm")


@dataclass(frozen=True)
class Span:
    """The video file that holds an episode, and the episode's start and end in it, according to the metadata."""

    file: Path
    start_s: float | None
    end_s: float | None


@dataclass(frozen=True)
class ListedEpisode:
    """An episode as the metadata describes it. Its files need not exist."""

    index: int
    length: int | None
    table: Path
    first_index: int | None
    """The index of the episode's first row, counted over the whole dataset."""
    videos: dict[str, Span]
    """The episode's video file and times for each camera, except cameras whose metadata fields are blank."""
    tasks: tuple[str, ...]


class Meta:
    """The `meta/` folder: the dataset's features, and the files that each episode lies in."""

    def __init__(self, root: Path) -> None:
        self.root, self.file = root, root / "meta/info.json"
        if not self.file.is_file():
            raise DataError(f"{self.file} is missing. {COPY_AGAIN} LeRobot 1.x must first be converted by LeRobot.")
        try:
            self.info: dict[str, Any] = json.loads(_content(self.file))
            version = str(self.info["codebase_version"])
            self.features: dict[str, dict[str, Any]] = dict(self.info["features"])
            for key, feature in self.features.items():
                require_plausible_row(tuple(map(int, feature.get("shape") or ())), f"'{key}' in {self.file}")
        except DataError:
            raise
        except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
            raise DataError(f"{self.file} is damaged ({error!r}). {COPY_AGAIN}") from error
        major = version.removeprefix("v").partition(".")[0]
        if major not in ("2", "3"):
            raise DataError(f"{self.file} is of LeRobot {version}. Convert it to 2.0, 2.1 or 3.0 with LeRobot.")
        self._version = int(major)
        self.own_tables = "{episode_index" in str(self._template("data_path"))
        if (fps := valid_fps(self.info.get("fps"))) is None:
            raise DataError(f"The fps in {self.file} is {self.info.get('fps')!r}. Set it to the steps a second.")
        self.fps = fps
        self.cameras = [key for key, feature in self.features.items() if feature.get("dtype") == "video"]

    def episodes(self) -> list[ListedEpisode]:
        """The episodes listed in episodes.jsonl (version 2) or in parquet tables (version 3), sorted by index."""
        listed = {}
        for file, records in self._records():
            try:
                for record in records:
                    episode = self.described(record)
                    if not 0 <= (episode.length or 0) <= MAX_STEPS:
                        raise ValueError(f"an episode claims {episode.length:,} steps, and the limit is {MAX_STEPS:,}")
                    listed[episode.index] = episode
            except DataError:
                raise
            except KeyError as error:
                raise DataError(f"An episode in {file} has no {error}. Add it to each record.") from error
            except (ArithmeticError, AttributeError, RecursionError, TypeError, ValueError) as error:
                raise DataError(f"{file} is damaged ({error!r}). {COPY_AGAIN}") from error
        return [listed[index] for index in sorted(listed)]

    def described(self, record: dict[str, Any]) -> ListedEpisode:
        """Parse one episode's record. Only its index is required; the rest is later found in the files, or reported."""
        if (index := _integer(record.get("episode_index"))) is None:
            raise KeyError("episode_index")
        chunks_size = self.info.get("chunks_size") if self.info.get("chunks_size") is not None else 1000
        if not isinstance(chunks_size, int | float) or not 1 <= chunks_size < math.inf:
            raise DataError(f"The chunks_size in {self.file} is {chunks_size!r}. Set it to the episodes a folder.")

        def place(prefix: str) -> dict[str, int]:
            files = {name: _integer(record.get(f"{prefix}/{name}")) or 0 for name in ("chunk_index", "file_index")}
            return {"episode_index": index, "episode_chunk": index // int(chunks_size), **files}

        videos = {}
        for key in self.cameras:
            start_s, end_s = (_number(record.get(f"videos/{key}/{end}_timestamp")) for end in ("from", "to"))
            needed = [f"videos/{key}/{name}" for name in ("chunk_index", "file_index", "from_timestamp")]
            if not any(name in record and _number(record[name]) is None for name in needed):
                file = self._path("video_path", video_key=key, **place(f"videos/{key}"))
                videos[key] = Span(self._find_video(file), start_s, end_s)
        tasks = record.get("tasks")
        return ListedEpisode(
            index,
            _integer(record.get("length")),
            self._path("data_path", **place("data")),
            _integer(record.get("dataset_from_index")),
            videos,
            tuple(each for each in (tasks if isinstance(tasks, list) else [tasks]) if isinstance(each, str)),
        )

    def tasks(self) -> dict[int, str]:
        """Map each `task_index` to its text. Empty if the tasks file is missing or unreadable."""
        lined, tabled = self.root / "meta/tasks.jsonl", self.root / "meta/tasks.parquet"
        refuse_lfs_pointer(tabled if tabled.is_file() else lined, DataError)
        try:
            records = _read_records(tabled, re.compile(".*"), MAX_EPISODES) if tabled.is_file() else _lines(lined)
            # pandas stores the text as the table's index, under a name of its own.
            return {int(each["task_index"]): str(each.get("task", each.get("__index_level_0__"))) for each in records}
        except (ArithmeticError, KeyError, OSError, RecursionError, TypeError, ValueError):
            return {}

    def names(self, key: str, size: int) -> tuple[str, ...] | None:
        """The names of a vector's entries. Writers give a list, a nested list, or lists under keys such as "motors"."""
        names = self.features.get(key, {}).get("names")
        if isinstance(names, dict):
            names = list(names.values())
        if not isinstance(names, list):
            return None
        flat = [name for part in names for name in (part if isinstance(part, list) else [part])]
        return tuple(flat) if len(flat) == size and all(isinstance(name, str) for name in flat) else None

    def _records(self) -> list[tuple[Path, Iterator[dict[str, Any]]]]:
        tables = sorted([*self.root.glob("meta/episodes/**/[!.]*.parquet"), *self.root.glob("meta/episodes.parquet")])
        lined = self.root / "meta/episodes.jsonl"
        if lined.is_file() and (self._version == 2 or not tables):
            return [(lined, _lines(lined))]
        return [(file, _read_records(file, _RECORD_COLUMNS, MAX_EPISODES)) for file in tables]

    def _find_video(self, video: Path) -> Path:
        """Locate a video. Converters put the camera's folder above or below the chunk's, whatever the template says."""
        if video.exists():
            return video
        alike = self._videos_by_parts.get(frozenset(video.with_suffix("").parts), [])
        return alike[0] if len(alike) == 1 else video

    @cached_property
    def _videos_by_parts(self) -> dict[frozenset[str], list[Path]]:
        files = defaultdict(list)
        for file in self.root.glob("videos/**/*"):
            if file.suffix.lower() in _VIDEO_SUFFIXES:
                files[frozenset(file.with_suffix("").parts)].append(file)
        return files

    def _template(self, name: str) -> object:
        return self.info.get(name) or _DEFAULT_PATHS[self._version, name]

    def _path(self, name: str, **fields: int | str) -> Path:
        """Fill in a path template. `str.format` would let it reach into objects or ask for a gigabyte of padding."""

        def fill(field: re.Match[str]) -> str:
            value = fields.get(field[1], field[0])
            return format(value, field[2] or "") if isinstance(value, int) else value

        template = self._template(name)
        path = _FIELD.sub(fill, template) if isinstance(template, str) else ""
        if re.search(r"[{}\\:\0]", path) or {"", ".."} & set(path.split("/")):
            raise DataError(
                f"The {name} in {self.file} gives {path[:200]!r}. Make it a path inside the dataset's folder, "
                f"with no fields but {', '.join(fields)}."
            )
        return self.root / path


def _number(value: Any) -> float | None:
    """Parse a finite number, or None for a blank. pandas writes blanks as NaN, and some converters use lists of one."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return None if value is None or not math.isfinite(float(value)) else float(value)


def _integer(value: Any) -> int | None:
    return None if (number := _number(value)) is None else int(number)


def _lines(file: Path) -> Iterator[dict[str, Any]]:
    yield from (json.loads(line) for line in _content(file).splitlines() if line.strip())


def _content(file: Path) -> bytes:
    refuse_lfs_pointer(file, DataError)
    if (size := file.stat().st_size) > MAX_META_BYTES:
        raise DataError(f"{file} has {size:,} bytes, past the limit of {MAX_META_BYTES:,}. {COPY_AGAIN}")
    return file.read_bytes()


@dataclass(frozen=True)
class Footer:
    rows: int
    dtypes: dict[str, np.dtype | None]
    """The numeric type of each column, however deeply nested in lists; None if it does not hold numbers."""
    texts: frozenset[str]
    """The columns of strings."""


def read_footer(file: Path) -> Footer:
    with _as_data_error(file), _open(file) as table:
        types = {field.name: field.type for field in table.schema_arrow}
        texts = (name for name, kind in types.items() if _types().is_string(kind) or _types().is_large_string(kind))
        return Footer(table.metadata.num_rows, {name: _dtype(kind) for name, kind in types.items()}, frozenset(texts))


def _read_records(file: Path, wanted: re.Pattern[str], most_rows: int) -> Iterator[dict[str, Any]]:
    with _as_data_error(file), _open(file, most_rows) as table:
        columns = [name for name in table.schema_arrow.names if wanted.fullmatch(name)]
        for batch in table.iter_batches(1024, columns=columns, use_threads=False):
            yield from batch.to_pylist()


def read_columns(file: Path, keys: list[str]) -> dict[str, Any]:
    """Read whole columns, as Arrow arrays."""
    with _as_data_error(file), _open(file) as table:
        whole = table.read(keys, use_threads=False)
        return {key: whole[key].combine_chunks() for key in keys}


def as_numbers(values: Any, file: Path, key: str) -> np.ndarray:
    """An Arrow array of numbers, or of lists of equal lengths, as (rows, ...). A missing float becomes NaN."""
    shape = [len(values)]
    values = getattr(values, "storage", values)  # An extension type, such as a tensor, wraps plain lists.
    while hasattr(values.type, "value_type") and hasattr(values, "flatten"):
        sizes = {values.type.list_size} if hasattr(values.type, "list_size") else set(values.value_lengths().tolist())
        if values.null_count or len(sizes) > 1:
            raise DataError(f"'{key}' in {file} has rows that are missing or of unequal sizes. Repair that table.")
        shape.append(sizes.pop() if sizes else 0)
        values = values.flatten()
    if values.null_count and not _types().is_floating(values.type):
        raise DataError(f"'{key}' in {file} has missing values. Repair that table.")
    return values.to_numpy(zero_copy_only=False).reshape(shape)


class ColumnCursor:
    """Reads a column a few rows at a time. It keeps its position, since a row group can only be read from its start.

    One row group may hold a whole file's pictures.
    """

    def __init__(self, file: Path, key: str, batch_rows: int) -> None:
        self.file, self._key, self._batch_rows = file, key, batch_rows
        with _as_data_error(file):
            self._table = _open(file)
            groups = [self._table.metadata.row_group(group).num_rows for group in range(self._table.num_row_groups)]
        self._group_starts = np.cumsum([0, *groups])
        self._batches: Iterator[Any] | None = None
        self._batch: Any = ()
        self._row = 0  # The table row at which `_batch` starts.

    def read(self, start: int, stop: int) -> Iterator[Any]:
        """Yield Arrow arrays that together hold the column's rows from `start` to `stop`, exclusive."""
        group = int(np.searchsorted(self._group_starts, start, side="right")) - 1
        with _as_data_error(self.file):
            if self._batches is None or start < self._row or self._group_starts[group] > self._row + len(self._batch):
                groups = range(group, self._table.num_row_groups)
                self._batches = self._table.iter_batches(self._batch_rows, groups, [self._key], use_threads=False)
                self._batch, self._row = (), int(self._group_starts[group])
            while start < stop:
                if start >= self._row + len(self._batch):
                    self._row += len(self._batch)
                    self._batch = next(self._batches).column(self._key)
                    continue
                piece = self._batch[start - self._row : stop - self._row]
                start += len(piece)
                yield piece

    def close(self) -> None:
        self._batches, self._batch = None, ()
        self._table.close()


def _open(file: Path, most_rows: int = MAX_STEPS) -> Any:
    refuse_lfs_pointer(file, DataError)
    table = require("pyarrow.parquet", "lerobot").ParquetFile(
        file.absolute(), buffer_size=BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
    )
    if (rows := table.metadata.num_rows) > most_rows:
        table.close()
        raise DataError(f"{file} claims {rows:,} rows, past the limit of {most_rows:,}. {COPY_AGAIN}")
    return table


@contextmanager
def _as_data_error(file: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Arrow's classes derive from several of Python's.
        raise_if_out_of_memory(error, f"reading {file}")
        detail = " ".join(str(error).split()) or "it ends early"
        raise DataError(f"The table {file} is truncated or corrupt ({detail}). {COPY_AGAIN}") from error


def _types() -> Any:
    return require("pyarrow.types", "lerobot")


def _dtype(kind: Any) -> np.dtype | None:
    types, kind = _types(), getattr(kind, "storage_type", kind)
    while types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        kind = kind.value_type
    if types.is_boolean(kind):
        return np.dtype(bool)
    tests = {"f": types.is_floating, "i": types.is_signed_integer, "u": types.is_unsigned_integer}
    return next((np.dtype(f"{code}{kind.bit_width // 8}") for code, test in tests.items() if test(kind)), None)
