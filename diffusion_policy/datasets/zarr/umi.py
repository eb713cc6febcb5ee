"""UMI's datasets. A hand-held gripper gets no commands, so they store none: the action is where it went next."""

from pathlib import Path

import numpy as np

from diffusion_policy.datasets.columns import roles
from diffusion_policy.datasets.source import Column
from diffusion_policy.datasets.zarr.videos import ZarrWithVideos

ACTION = "action"


class ZarrWithUmiAction(ZarrWithVideos):
    """A zarr with UMI's columns and no action gets one: each gripper's position, rotation and width a step later."""

    def __init__(self, path: Path) -> None:
        self._pose_keys: list[str] = []
        super().__init__(path)
        if self.action_keys or ACTION in self.columns:
            return
        grippers = roles.umi_grippers({key: column.shape for key, column in self.columns.items()})
        self._pose_keys = [key for gripper in grippers for key in gripper if key in self.columns]
        if self._pose_keys:
            axes = {key: ("_x", "_y", "_z") if self.columns[key].shape == (3,) else ("",) for key in self._pose_keys}
            names = tuple(key + axis for key in self._pose_keys for axis in axes[key])
            self.columns[ACTION], self.action_keys = Column("vector", (len(names),), names), (ACTION,)

    def holds_numbers(self, key: str) -> bool:
        return self._is_made(key) or super().holds_numbers(key)

    def _read(self, key: str, start: int, stop: int) -> np.ndarray:
        if not self._is_made(key):
            return super()._read(key, start, stop)
        rows = np.arange(start, stop)
        later = np.minimum(rows + 1, self.episode_ends[np.searchsorted(self.episode_ends, rows, side="right")] - 1)
        end = int(later.max(initial=start - 1)) + 1
        return np.column_stack([self.read_stored(part, start, end)[later - start] for part in self._pose_keys])

    def _rows_stored_together(self, key: str) -> int:
        return super()._rows_stored_together(self._pose_keys[0] if self._is_made(key) else key)

    def _is_made(self, key: str) -> bool:
        return key == ACTION and bool(self._pose_keys)
