"""LeRobot datasets of versions 2.0, 2.1 and 3.0: parquet tables, with cameras as videos or as pictures in them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from diffusion_policy.datasets.lerobot_columns import StoredColumn, TableColumn, VideoColumn
from diffusion_policy.datasets.lerobot_episodes import usable_episodes
from diffusion_policy.datasets.lerobot_meta import Meta
from diffusion_policy.datasets.parquet import Footer
from diffusion_policy.datasets.source import Column, EpisodeSource, column_for
from diffusion_policy.errors import DataError


def is_lerobot(path: Path) -> bool:
    marks = ("meta/info.json", "meta/episodes.jsonl", "meta/episodes", "meta_data/info.json")
    return any((path / mark).exists() for mark in marks) and not (path / "meta/episode_ends").exists()


class LeRobotSource(EpisodeSource):
    """Opening reads the metadata, each table's footer, and one row or video header for each column."""

    quick_to_read = False
    _reading_threads = 1  # A second would overtake the first, and send the column's cursor back.

    def __init__(self, path: Path) -> None:
        meta = Meta(path)
        self._episodes, footers, warnings = usable_episodes(meta)
        self._stored: dict[str, StoredColumn] = {}
        columns = {}
        for key in dict.fromkeys([*meta.features, *footers[0].dtypes]):
            if key in meta.cameras and key in self._episodes[0].videos:
                if _is_depth(meta.features[key]):
                    warnings.append(f"'{key}' of {path} is a depth video, which is not decoded. It is left out.")
                    continue
                self._stored[key] = VideoColumn(key, self._episodes[0], meta.fps)
            elif key in meta.cameras or key.startswith("__"):  # pandas leaves its index as __index_level_0__
                continue
            elif lacking := sum(key not in footer.dtypes for footer in footers):
                warnings.append(
                    f"'{key}' is missing from {lacking} of the {len(footers)} tables of {path}. It is left out."
                )
                continue
            elif (dtype := _common_dtype(key, footers)) is not None or meta.features.get(key, {}).get(
                "dtype"
            ) == "image":
                try:
                    self._stored[key] = TableColumn(key, self._episodes[0], dtype)
                except DataError as error:
                    if key == "action" or key.startswith(("action.", "observation.")):
                        raise
                    warnings.append(f"{error} Until then it is left out.")
                    continue
            stored = self._stored.get(key)
            column = column_for(stored.dtype, stored.shape) if stored else Column("other", ())
            columns[key] = replace(column, names=meta.names(key, *column.shape)) if column.kind == "vector" else column
        super().__init__(
            path,
            columns,
            np.cumsum([episode.length for episode in self._episodes]),
            {"robot_type": robot} if isinstance(robot := meta.info.get("robot_type"), str) else {},
            fps=meta.fps,
            warnings=[*meta.warnings, *warnings],
        )
        undeclared = {key for key in columns if key not in meta.features and not key.startswith("observation.")}
        self.bookkeeping |= undeclared.difference(self.action_keys)

    def holds_numbers(self, key: str) -> bool:
        return key in self._stored and super().holds_numbers(key)

    def blocks(self, key: str) -> Iterator[tuple[int, int]]:
        if isinstance(stored := self._stored.get(key), VideoColumn):
            stored.check_headers(self._episodes)
        return super().blocks(key)

    def close(self) -> None:
        for stored in self._stored.values():
            stored.close()

    def _read(self, key: str, start: int, stop: int) -> np.ndarray:
        return self._with_images_as_bytes(key, start, stop, self._read_rows)

    def _read_rows(self, key: str, start: int, stop: int) -> np.ndarray:
        if key not in self._stored:
            raise DataError(
                f"'{key}' of {self.path} holds objects or text, which are never decoded. Save it as numbers."
            )
        stored = self._stored[key]
        rows = np.empty((stop - start, *stored.shape), stored.dtype)
        for episode, step, part in self._by_episode(start, stop):
            stored.read(self._episodes[episode], step, rows[part])
        return rows


def _common_dtype(key: str, footers: list[Footer]) -> np.dtype | None:
    """Tables written one by one can differ, as when one episode's values all happen to be whole."""
    dtypes = [footer.dtypes[key] for footer in footers]
    numeric = {dtype for dtype in dtypes if dtype is not None}
    return None if any(dtype is None for dtype in dtypes) else np.result_type(*numeric)


def _is_depth(feature: dict) -> bool:
    infos = (feature.get("info"), feature.get("video_info"))
    return any(
        isinstance(info, dict) and (info.get("video.is_depth_map") or info.get("is_depth_map")) for info in infos
    )
