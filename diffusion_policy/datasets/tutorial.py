"""The Push-T image dataset under the name and signature that the authors' notebook gives it."""

import os

import numpy as np
from torch.utils.data import Dataset

from diffusion_policy.datasets.checks.findings import Findings
from diffusion_policy.datasets.formats.readers import open_source
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.statistics import get_data_stats, normalize_data
from diffusion_policy.datasets.windows import fewest_steps, window_rows
from diffusion_policy.errors import DataError, SettingsError


class PushTImageDataset(Dataset[dict[str, np.ndarray]]):
    """The Push-T training windows, held in memory with the frames as uint8.

    An item holds float32 arrays: `image` (obs_horizon, 3, H, W) in [0, 1], and `agent_pos` (obs_horizon, 2) and
    `action` (pred_horizon, 2), both scaled to [-1, 1] by `stats`.
    """

    def __init__(
        self, dataset_path: str | os.PathLike[str], pred_horizon: int, obs_horizon: int, action_horizon: int
    ) -> None:
        if not (1 <= obs_horizon <= pred_horizon and 1 <= action_horizon <= pred_horizon):
            raise SettingsError(
                f"obs_horizon is {obs_horizon} and action_horizon is {action_horizon}. "
                f"Keep both between 1 and pred_horizon, which is {pred_horizon}."
            )
        self.pred_horizon, self.obs_horizon, self.action_horizon = pred_horizon, obs_horizon, action_horizon
        fewest = fewest_steps(pred_horizon, obs_horizon, action_horizon)
        # No file stays open, so a DataLoader's workers can fork or unpickle the dataset.
        with open_source(dataset_path) as source:
            self._rows = window_rows(source.episode_ends, pred_horizon, obs_horizon - 1, action_horizon - 1)
            if not len(self._rows):
                raise DataError(
                    f"No episode of {source.path} has the {fewest} steps "
                    "that one window needs. Lower pred_horizon, or record longer episodes."
                )
            vectors = {
                "agent_pos": _read_first(source, "vector", "agent_pos", "state")[:, :2],
                "action": _read_first(source, "vector", "action"),
            }
            findings = Findings(source, vectors)
            if np.diff(source.episode_ends, prepend=0).min() < fewest:
                findings.check_lengths(pred_horizon, fewest)
            self._rows = findings.inlier_windows(self._rows)
            self._frames = _read_first(source, "image", "img", "image")
        self.stats = {key: get_data_stats(values[~findings.outlier_rows]) for key, values in vectors.items()}
        self._normalised = {key: normalize_data(values, self.stats[key]) for key, values in vectors.items()}
        findings.log()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        rows = self._rows[index]
        observed = rows[: self.obs_horizon]
        return {
            "image": np.moveaxis(self._frames[observed], -1, 1).astype(np.float32, order="C") / 255,
            "agent_pos": self._normalised["agent_pos"][observed],
            "action": self._normalised["action"][rows],
        }


def _read_first(source: EpisodeSource, kind: str, *keys: str) -> np.ndarray:
    for key in keys:
        if key in source.columns and source.columns[key].kind == kind:
            return source.read_all(key)
    present = ", ".join(f"{key} {column.shape}" for key, column in source.columns.items())
    raise DataError(
        f"{source.path} has no {kind} column named {' or '.join(map(repr, keys))}; it holds {present}. "
        "Rename the column, or pass a Push-T dataset."
    )
