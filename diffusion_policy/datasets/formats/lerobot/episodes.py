"""Matching the episodes that a LeRobot dataset lists with the files that it has."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from diffusion_policy.datasets.formats.lerobot.meta import (
    MAX_EPISODES,
    Footer,
    ListedEpisode,
    Meta,
    Span,
    as_numbers,
    read_columns,
    read_footer,
)
from diffusion_policy.errors import COPY_AGAIN, DataError, some
from diffusion_policy.storage import is_lfs_pointer

_LABELS = ("episode_index", "frame_index", "timestamp", "task_index")
"""The columns in which a table's rows give their own episode, step, time and task."""


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of one table."""

    table: Path
    first: int
    length: int
    labels: dict[str, np.ndarray]
    """The `_LABELS` columns that hold a number on every row, each (length,)."""

    def part(self, start: int, length: int) -> "Rows":
        labels = {key: values[start : start + length] for key, values in self.labels.items()}
        return Rows(self.table, self.first + start, length, labels)

    def by_episode(self) -> dict[int, list["Rows"]]:
        """Map each `episode_index` to its runs of consecutive rows. Empty if the table lacks that column."""
        runs: dict[int, list[Rows]] = {}
        if (episodes := self.labels.get("episode_index")) is not None:
            starts = np.flatnonzero(np.append(True, episodes[1:] != episodes[:-1]))
            for start, length in zip(starts.tolist(), np.diff(starts, append=self.length).tolist(), strict=True):
                runs.setdefault(int(episodes[start]), []).append(self.part(start, length))
        return runs

    def times_s(self, fps: float) -> np.ndarray:
        """Each row's time in seconds, from frame counts if timestamps do not rise (as with float32 time of day)."""
        for key, per_second in (("timestamp", 1), ("frame_index", fps)):
            if key in self.labels and (np.diff(times_s := self.labels[key].astype(float) / per_second) > 0).all():
                return times_s
        return np.arange(self.length) / fps

    def second_take(self, fps: float) -> str | None:
        """Describe the evidence that these rows are not one continuous recording, or return None."""
        for key, slack in (("frame_index", 0), ("timestamp", 1 / fps), ("episode_index", 0)):
            if key in self.labels:
                values = self.labels[key].astype(float)
                breaks = np.diff(values) != 0 if key == "episode_index" else np.diff(values) < -slack
                if breaks.any():
                    row = int(breaks.argmax()) + 1
                    return f"{key} goes from {values[row - 1]:g} to {values[row]:g} at its row {row}"
        return None

    def skips_steps(self) -> bool:
        """Whether frame_index jumps unevenly. Keeping every second or third step throughout does not count."""
        strides = np.diff(self.labels.get("frame_index", np.zeros(0)).astype(float))
        return len(strides) > 0 and strides.max() > strides.min() > 0


def _read_rows(table: Path, footer: Footer) -> Rows:
    labels = {}
    keys = [key for key in _LABELS if footer.rows and footer.dtypes.get(key) is not None]
    for key, column in read_columns(table, keys).items():
        with suppress(DataError):  # Blanks make it useless as a label. Reading it as a column reports them.
            values = as_numbers(column, table, key).ravel()
            if len(values) == footer.rows and np.isfinite(values).all():
                labels[key] = values
    return Rows(table, 0, footer.rows, labels)


@dataclass(frozen=True)
class StoredEpisode:
    index: int
    """The dataset's own number for the episode."""
    rows: Rows
    videos: dict[str, Span]
    second_take: str | None
    """The evidence, if any, that the rows are not one continuous recording. Reading them then raises an error."""


class Inventory:
    """The listed episodes whose tables and videos all exist, and warnings about the episodes that are left out."""

    def __init__(self, meta: Meta) -> None:
        self._meta, self._absence = meta, cache(_absence)
        self.warnings: list[str] = []
        self.footers: dict[Path, Footer] = {}
        self.listed = meta.episodes()
        self._tables = self._read_tables()
        self._runs = {table: rows.by_episode() for table, rows in self._tables.items()}
        if not self.listed:
            self._list_from_tables()
        located = self._locate_rows()
        self.cameras = self._cameras([each for each in self.listed if each.index in located])
        self.episodes: list[StoredEpisode] = []
        lost: dict[str, list[tuple[int, Path]]] = defaultdict(list)
        for each in self.listed:
            if loss := self._lost_video(each) if each.index in located else self._lost_rows(each):
                lost[loss[0]].append((each.index, loss[1]))
                continue
            rows, *later = located[each.index]
            again = f"more rows have its number from row {later[0].first} of the table on" if later else None
            videos = {key: each.videos[key] for key in self.cameras}
            self.episodes.append(StoredEpisode(each.index, rows, videos, again or rows.second_take(meta.fps)))
        losses = [
            f"Episodes {some([index for index, _ in cases])} of {len(self.listed)} are left out: {cause} {cases[0][1]}."
            for cause, cases in lost.items()
        ]
        if not self.episodes:
            causes = " ".join([*losses, *self.warnings]) or "It lists none, and its tables name none."
            raise DataError(f"{meta.root} has no usable episode. {causes} {COPY_AGAIN}")
        self.warnings += [f"{loss} {COPY_AGAIN}" for loss in losses]
        self._check_counts(whole=not lost)

    def tasks(self) -> dict[int, str]:
        """Map each `task_index` to its text, from the tasks file or else from the episodes that list a single task."""
        texts = {each.index: each.tasks[0] for each in self.listed if len(each.tasks) == 1}
        return self._meta.tasks() or {
            int(each.rows.labels["task_index"][0]): texts[each.index]
            for each in self.episodes
            if each.index in texts and "task_index" in each.rows.labels
        }

    def _read_tables(self) -> dict[Path, Rows]:
        """Read the `_LABELS` columns of every table, even if unlisted: edits and merges leave the metadata stale."""
        named, tables = dict.fromkeys(each.table for each in self.listed), {}
        for table in named | dict.fromkeys(sorted(self._meta.root.glob("data/**/[!.]*.parquet"))):
            try:
                if not self._absence(table):
                    self.footers[table] = read_footer(table)
                    tables[table] = _read_rows(table, self.footers[table])
            except DataError as error:
                if table in named:
                    raise
                self.warnings.append(f"A table that no episode names is left out. {error}")
        return tables

    def _list_from_tables(self) -> None:
        meta = self._meta
        self.warnings.append(
            f"{meta.root} has no list in meta/episodes or meta/episodes.jsonl, so its tables say which episodes there "
            f"are. {COPY_AGAIN}"
        )
        indices = {index for runs in self._runs.values() for index in runs}
        if meta.own_tables and isinstance(total := meta.info.get("total_episodes"), int) and total <= MAX_EPISODES:
            indices = set(range(total))
        self.listed = [meta.described({"episode_index": index}) for index in sorted(indices)]

    def _locate_rows(self) -> dict[int, list[Rows]]:
        """Find each episode's runs of rows, trusting the `episode_index` column over metadata that may be stale."""
        listed_in, found_in = defaultdict(list), defaultdict(list)
        for each in self.listed:
            listed_in[each.table].append(each)
        known = {each.index for each in self.listed}
        # With one table per episode, the file's name overrules its `episode_index`, since files get renumbered.
        own = listed_in.keys() & self._tables.keys() if self._meta.own_tables else set()
        for table in self._tables.keys() - own:
            for index, runs in self._runs[table].items():
                found_in[index].append(runs)
        located, moved = {}, []
        for each in self.listed:
            if each.table in own:
                found = [self._tables[each.table]]
            elif each.table in self._tables and not self._runs[each.table]:
                found = _by_offset(each, listed_in[each.table], self._tables[each.table])
            else:
                found = self._runs.get(each.table, {}).get(each.index, [])
                whole = [runs for runs in found_in[each.index] if each.length in (None, runs[0].length)]
                if len(whole) == 1 and whole[0] is not found:
                    found = whole[0]
                    moved.append((each.index, found[0].table))
            if found and found[0].length:
                located[each.index] = found
        if moved:
            self.warnings.append(
                f"Episodes {some([index for index, _ in moved])} are not in the tables that their records name. They "
                f"are read from where they lie, such as {moved[0][1]}."
            )
        spare = sorted(
            (index, runs[0].table) for index in found_in for runs in found_in[index] if runs is not located.get(index)
        )
        for listed, cause in ((False, "no record lists them"), (True, "these episodes have other rows as well")):
            if cases := [(index, table) for index, table in spare if (index in known) == listed]:
                self.warnings.append(
                    f"Rows of episodes {some(sorted({index for index, _ in cases}))}, as in {cases[0][1]}, are left "
                    f"out: {cause}. Correct the list of episodes, or remove those rows."
                )
        return located

    def _cameras(self, placed: list[ListedEpisode]) -> list[str]:
        cameras = []
        for key in self._meta.cameras:
            files = [each.videos[key].file for each in placed if key in each.videos]
            if not all(map(self._absence, files)):
                cameras.append(key)
            elif placed:
                cause = f"{files[0]} is {self._absence(files[0])}" if files else "no episode's record names one"
                self.warnings.append(
                    f"{self._meta.file} declares the camera '{key}', which has no video files: {cause}. It is left out."
                )
        return cameras

    def _lost_rows(self, episode: ListedEpisode) -> tuple[str, Path]:
        if absence := self._absence(episode.table):
            return f"their tables are {absence}, such as", episode.table
        return "their rows are not found whole in one table, and their records name tables such as", episode.table

    def _lost_video(self, episode: ListedEpisode) -> tuple[str, Path] | None:
        for key in self.cameras:
            if key not in episode.videos:
                return f"their records name no video of '{key}' in", self._meta.root / "meta"
            if absence := self._absence(episode.videos[key].file):
                return f"their videos are {absence}, such as", episode.videos[key].file
        return None

    def _check_counts(self, *, whole: bool) -> None:
        meta, lengths = self._meta, {each.index: each.length for each in self.listed}
        valid = [each for each in self.episodes if not each.second_take]
        if miscounted := [each.index for each in valid if lengths[each.index] not in (None, each.rows.length)]:
            self.warnings.append(
                f"Episodes {some(miscounted)} of {meta.root} differ from their listed lengths, which are ignored."
            )
        if gapped := [each.index for each in valid if each.rows.skips_steps()]:
            self.warnings.append(
                f"Episodes {some(gapped)} of {meta.root} lack rows: their frame_index jumps. Check that it should."
            )
        found = {"total_episodes": len(self.episodes), "total_frames": sum(each.rows.length for each in self.episodes)}
        self.warnings += [
            f"{meta.file} says that {name} is {meta.info[name]!r}, but its files hold {count}."
            for name, count in found.items()
            if whole and meta.info.get(name, count) != count
        ]


def _absence(file: Path) -> str | None:
    if not file.is_file():
        return "missing"
    return "replaced by a Git LFS pointer (run `git lfs pull`)" if is_lfs_pointer(file) else None


def _by_offset(episode: ListedEpisode, listed_in: list[ListedEpisode], rows: Rows) -> list[Rows]:
    """Locate an episode's rows by counting, in a table whose rows do not name their episodes."""
    if episode.first_index is None:
        start = sum(each.length or 0 for each in listed_in if each.index < episode.index)
    else:
        start = episode.first_index - min(each.first_index or 0 for each in listed_in)
    length = episode.length or 0
    return [rows.part(start, length)] if start + length <= rows.length else []
