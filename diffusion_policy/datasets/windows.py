"""Fixed-length windows over episodes. A window that overhangs its episode repeats the first or the last row."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.errors import SettingsError

SHORTEST_CHUNK = 12


def create_sample_indices(
    episode_ends: ArrayLike, sequence_length: int, pad_before: int = 0, pad_after: int = 0
) -> np.ndarray:
    """Index all windows: int64 (windows, 4) of buffer start, buffer end, sample start and sample end.

    Dataset rows `buffer start:buffer end` fill the window's positions `sample start:sample end`. The rest is padding.
    """
    start, first, end = _windows(episode_ends, sequence_length, pad_before, pad_after)
    buffer_start, buffer_end = np.maximum(start, first), np.minimum(start + sequence_length, end)
    return np.stack([buffer_start, buffer_end, buffer_start - start, buffer_end - start], axis=1)


def window_rows(episode_ends: ArrayLike, sequence_length: int, pad_before: int = 0, pad_after: int = 0) -> np.ndarray:
    """The dataset row at each window position, int64 (windows, sequence_length), in `create_sample_indices` order."""
    start, first, end = _windows(episode_ends, sequence_length, pad_before, pad_after)
    rows = start[:, None] + np.arange(sequence_length)
    return np.clip(rows, first[:, None], end[:, None] - 1, out=rows)


def episodes_per_task(episodes: int, instructions: int) -> float:
    """With under two episodes per instruction, the instructions are taken for wordings of one task."""
    return episodes / instructions if episodes >= 2 * instructions else episodes


def default_chunk(length: float, control_hz: float | None, episodes: float) -> tuple[int, int]:
    """The actions that the default recipe predicts and executes, for `episodes` per task of a median `length`.

    A chunk is a fraction of the episode and not a time, since simulators and people move at very different speeds.
    From ten episodes to fifty, more of it is executed. Beyond that, less is predicted past what is executed.
    """
    steps = round(max(SHORTEST_CHUNK, min(length**1.8 / 500, length / 4, 2 * (control_hz or 50), 128)))
    surplus, scarcity = 1 - min(1, 50 / episodes), min(1, 10 / episodes)
    return round(steps * (1 - surplus / 3)), min(round(steps * (1 / 2 - scarcity**2 / 6)), steps // 2)


def fewest_steps(pred_horizon: int, obs_horizon: int, action_horizon: int) -> int:
    """The length of the shortest episode that gives a window, once it is padded."""
    return max(1, pred_horizon - obs_horizon - action_horizon + 2)


def sample_sequence(
    train_data: Mapping[str, np.ndarray],
    sequence_length: int,
    buffer_start_idx: int,
    buffer_end_idx: int,
    sample_start_idx: int,
    sample_end_idx: int,
) -> dict[str, np.ndarray]:
    """One window, (sequence_length, ...), of each array, for one row of `create_sample_indices`."""
    offsets = np.clip(np.arange(sequence_length), sample_start_idx, sample_end_idx - 1) - sample_start_idx
    return {key: array[buffer_start_idx:buffer_end_idx][offsets] for key, array in train_data.items()}


def _windows(
    episode_ends: ArrayLike, sequence_length: int, pad_before: int, pad_after: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each window's unclipped start row, and its episode's first row and end row. All three are (windows,)."""
    if sequence_length < 1:
        raise SettingsError(f"sequence_length is {sequence_length}. Make it at least 1.")
    if not (0 <= pad_before < sequence_length and 0 <= pad_after < sequence_length):
        raise SettingsError(
            f"pad_before is {pad_before} and pad_after is {pad_after}. Keep both between 0 and {sequence_length - 1}, "
            "so that every window holds a recorded row."
        )
    ends = np.asarray(episode_ends, dtype=np.int64)
    lengths = np.diff(ends, prepend=0)
    counts = np.where(lengths > 0, np.maximum(lengths - sequence_length + pad_before + pad_after + 1, 0), 0)
    first = np.repeat(ends - lengths, counts)
    place_in_episode = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return first - pad_before + place_in_episode, first, np.repeat(ends, counts)
