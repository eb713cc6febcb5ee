"""LeRobot datasets of versions 2.0, 2.1 and 3.0: parquet tables, with cameras as videos or as pictures in them."""

import functools
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from diffusion_policy.datasets.columns import Texts, range_data_by_shape
from diffusion_policy.datasets.formats.lerobot.columns import StoredColumn, TableColumn, VideoColumn, video_settings
from diffusion_policy.datasets.formats.lerobot.episodes import Inventory, StoredEpisode
from diffusion_policy.datasets.formats.lerobot.meta import Footer, Meta, read_columns
from diffusion_policy.datasets.source import Column, EpisodeSource, column_for
from diffusion_policy.datasets.subset import as_ranges
from diffusion_policy.datasets.video import Clip
from diffusion_policy.errors import DataError, some

MOST_CAUSES = 3


def is_lerobot(path: Path) -> bool:
    markers = ("meta/info.json", "meta/episodes.jsonl", "meta/episodes", "meta_data/info.json")
    return any((path / marker).exists() for marker in markers) and not (path / "meta/episode_ends").exists()


class LeRobotSource(EpisodeSource):
    """A LeRobot folder. Opening reads the metadata, each table's footer and labels, and a sample of each column."""

    quick_to_read = False
    reading_threads = 1  # A second thread would overtake the first, and send the column's cursor back.

    def __init__(self, path: Path) -> None:
        meta = Meta(path)
        inventory = Inventory(meta)
        self._episodes, warnings = inventory.episodes, inventory.warnings
        footers = [inventory.footers[table] for table in dict.fromkeys(each.rows.table for each in self._episodes)]
        self._stored: dict[str, StoredColumn] = {}
        columns = {}
        for key in dict.fromkeys([*meta.features, *footers[0].dtypes]):
            feature, fault = meta.features.get(key, {}), None
            stored: StoredColumn | None = None
            if key in inventory.cameras:
                stored = video = VideoColumn(key, feature, inventory, meta.fps, self.warn)
                fault = video.fault
            elif key in meta.cameras or key.startswith("__"):
                continue  # A camera without videos (already reported), or the index column of pandas.
            elif lacking := sum(key not in footer.dtypes for footer in footers):
                fault = f"is missing from {lacking} of the {len(footers)} tables"
            elif (dtype := _common_dtype(key, footers)) is not None or feature.get("dtype") == "image":
                stored = TableColumn(key, self._episodes[0], dtype)
            if fault:
                warnings.append(f"'{key}' of {path} {fault}. It is left out.")
            elif stored:
                self._stored[key] = stored
                column = (
                    Column("other", stored.shape) if stored.is_measurement else column_for(stored.dtype, stored.shape)
                )
                if video_settings(feature)["is_depth_map"] and (range_data := range_data_by_shape(stored.shape)):
                    column = Column(*range_data)
                names = meta.names(key, *column.shape) if column.kind == "vector" else None
                columns[key] = replace(column, names=names)
            else:
                columns[key] = Column("text" if all(key in footer.texts for footer in footers) else "other", ())
        robot, tasks = meta.info.get("robot_type"), {str(index): text for index, text in inventory.tasks().items()}
        attributes = {"robot_type": robot if isinstance(robot, str) else None, "tasks": tasks}
        super().__init__(
            path,
            columns,
            np.cumsum([episode.rows.length for episode in self._episodes]),
            {name: value for name, value in attributes.items() if value},
            fps=meta.fps,
            warnings=warnings,
            episode_numbers=[episode.index for episode in self._episodes],
        )
        self.next_number = inventory.listed[-1].index + 1
        undeclared = {key for key in columns if key not in meta.features and not key.startswith("observation.")}
        self.bookkeeping |= undeclared.difference(self.action_keys)

    def holds_numbers(self, key: str) -> bool:
        return key in self._stored and super().holds_numbers(key)

    def read_clock(self, key: str) -> np.ndarray:
        if all(key in each.rows.labels for each in self._episodes):  # Opening has read it already.
            return np.concatenate([each.rows.labels[key] for each in self._episodes], dtype=np.float64)
        return super().read_clock(key)

    def blocks(self, key: str) -> Iterator[tuple[int, int]]:
        self._require_readable(key, self._episodes)  # Now, and not after an hour of decoding.
        return super().blocks(key)

    def has_clips(self, key: str) -> bool:
        return isinstance(stored := self._stored.get(key), VideoColumn) and not stored.is_measurement

    def clips(self, key: str, indices: np.ndarray) -> list[Clip]:
        episodes, stored = [self._episodes[index] for index in indices], self._stored[key]
        assert isinstance(stored, VideoColumn)
        self._require_readable(key, episodes)
        return list(map(stored.clip, episodes))

    def signature(self, key: str | None = None) -> str:
        return self._stored[key].signature(self._episodes) if key in self._stored else super().signature(key)

    def close(self) -> None:
        for stored in self._stored.values():
            stored.close()

    def _read(self, key: str, start: int, stop: int) -> np.ndarray:
        if key not in self._stored:
            raise DataError(
                f"'{key}' of {self.path} holds objects, which are never decoded. Save it as numbers or as text."
            )
        stored = self._stored[key]
        rows = np.empty((stop - start, *stored.shape), stored.dtype)
        for episode, step, part in self._by_episode(start, stop):
            self._require_readable(key, [self._episodes[episode]])
            stored.read(self._episodes[episode], step, rows[part])
        return rows

    def _read_text(self, key: str) -> Texts:
        column = functools.lru_cache(1)(lambda table: read_columns(table, [key])[key])
        rows = [episode.rows for episode in self._episodes]
        return Texts.of(text for each in rows for text in column(each.table).slice(each.first, each.length).to_pylist())

    def _require_readable(self, key: str, episodes: list[StoredEpisode]) -> None:
        """Raise if `key` is unreadable in any of `episodes`. The error lists them all, for one --skip-episodes."""
        faults = {
            each.index: f"Episode {each.index} is not one take in order: {each.second_take}, in {each.rows.table}."
            for each in episodes
            if each.second_take
        }
        if key in self._stored:
            faults |= self._stored[key].faults(episodes)
        if faults:
            before = int(self.episode_numbers[0]) - self._episodes[0].index  # The offset from datasets joined earlier.
            causes = list(dict.fromkeys(faults[index].replace(f"{self.path}{os.sep}", "") for index in sorted(faults)))
            raise DataError(
                f"Episodes {some(sorted(faults))} of {self.path} cannot give '{key}'. {' '.join(causes[:MOST_CAUSES])} "
                f"Repair the dataset, or add --skip-episodes {as_ranges(before + index for index in faults)}."
            )


def _common_dtype(key: str, footers: list[Footer]) -> np.dtype | None:
    """A dtype that holds `key` in every table, or None if not numeric. One table may have ints and another floats."""
    dtypes = [footer.dtypes[key] for footer in footers]
    numeric = {dtype for dtype in dtypes if dtype is not None}
    return None if any(dtype is None for dtype in dtypes) else np.result_type(*numeric)
