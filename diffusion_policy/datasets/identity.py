"""Recognising episodes by their actions, whichever file or format they now lie in."""

import hashlib

import numpy as np


def episode_spans(episode_ends: np.ndarray) -> np.ndarray:
    """(episodes, 2) of start and stop."""
    return np.stack([np.concatenate([[0], episode_ends[:-1]]), episode_ends], axis=1)


def episode_mark(actions: np.ndarray) -> str:
    return hashlib.sha256(actions.astype("<f4").tobytes()).hexdigest()[:12]
