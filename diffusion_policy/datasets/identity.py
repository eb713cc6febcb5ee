"""Recognising episodes by their numbers, whichever file or format they now lie in."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from diffusion_policy.errors import some

SHORTEST_PART = 16
"""Fewer steps than this may lie in a longer episode by chance."""


def episode_spans(episode_ends: np.ndarray) -> np.ndarray:
    """(episodes, 2) of start and stop."""
    return np.stack([np.concatenate([[0], episode_ends[:-1]]), episode_ends], axis=1)


def stretches_within(stretches: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """The unbroken runs of `kept` rows in each of the stretches, (count, 2), in their order."""
    edges = (
        start + np.flatnonzero(np.diff(kept[start:stop], prepend=False, append=False)) for start, stop in stretches
    )
    return np.concatenate([np.empty(0, np.int64), *edges]).reshape(-1, 2)


def episode_mark(actions: np.ndarray) -> str:
    return hashlib.sha256(actions.astype("<f4").tobytes()).hexdigest()[:12]


def find_copies(columns: Sequence[np.ndarray], episode_ends: np.ndarray) -> dict[int, tuple[int, int]]:
    """For each episode that repeats another, or an unbroken part of one: that other, and the step where it begins.

    `columns` are (steps, n). The original is the longest, and of equals the first; it is never itself a copy.
    """
    rows = np.zeros(int(episode_ends[-1]), np.uint64)
    for column in columns:
        for entry in (column.astype(np.float32) + 0.0).view(np.uint32).T:  # Adding 0 makes -0 the same as 0.
            rows = (rows ^ (rows >> np.uint64(29)) ^ entry) * np.uint64(0x9E3779B97F4A7C15)
    _, kinds, counts = np.unique(rows, return_inverse=True, return_counts=True)
    by_kind, kind_ends = np.argsort(kinds, kind="stable"), np.cumsum(counts)
    starts, stops = episode_spans(episode_ends).T
    lengths, copies = stops - starts, {}
    is_original = np.zeros(len(starts), bool)
    for episode in np.argsort(-lengths, kind="stable").tolist():
        own = kinds[starts[episode] : stops[episode]]
        rarest = int(counts[own].argmin())  # Only where that row recurs can the episode recur.
        firsts = by_kind[kind_ends[own[rarest]] - counts[own[rarest]] : kind_ends[own[rarest]]] - rarest
        hosts = np.searchsorted(episode_ends, firsts, side="right")
        fits = is_original[hosts] & (firsts >= 0) & (firsts + len(own) <= stops[hosts])
        firsts = firsts[fits & ((lengths[hosts] == len(own)) | (len(own) >= SHORTEST_PART))]
        for step, kind in enumerate(own):
            if not len(firsts := firsts[kinds[firsts + step] == kind]):
                is_original[episode] = True
                break
        else:
            host = int(np.searchsorted(episode_ends, firsts[0], side="right"))
            copies[episode] = host, int(firsts[0] - starts[host])
    return dict(sorted(copies.items()))


def describe_copies(copies: Mapping[int, tuple[int, int]], episode_numbers: np.ndarray) -> str:
    repeats, originals = episode_numbers[list(copies)], episode_numbers[[original for original, _ in copies.values()]]
    return (
        f"Episodes {some(repeats.tolist())} repeat the actions and states of {some(originals.tolist())}, whole or in "
        "part. Each is trained on only where its original is, so that nothing held out is also trained on."
    )
