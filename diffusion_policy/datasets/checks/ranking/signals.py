"""The actions and the states, made comparable: without units, wrapped angles, or idle starts and ends."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from diffusion_policy.datasets.checks.reach import entries_of
from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.spec import Feature

MOST_ENTRIES = 64
"""Of the state. More are rarely the robot's own, and cost time."""


@dataclass(frozen=True)
class Signals:
    """The entries that move, of episodes laid end to end."""

    values: np.ndarray
    """float32 (steps, n), each entry centred and over its size."""
    names: list[str]
    kinds: np.ndarray
    """(n,): state, position, velocity, gripper, or switch for a state of two values."""
    spans: np.ndarray

    @cached_property
    def episodes(self) -> np.ndarray:
        """(steps,): each row's episode."""
        return np.repeat(np.arange(len(self.spans)), self.lengths)

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.spans[:, 1] - self.spans[:, 0]

    def of_kind(self, *kinds: str) -> np.ndarray:
        return np.flatnonzero(np.isin(self.kinds, kinds))

    def steps(self, values: np.ndarray) -> np.ndarray:
        """The change to the next row, which is 0 at an episode's end."""
        change = np.diff(values, axis=0, append=values[-1:])
        change[self.spans[:, 1] - 1] = 0
        return change

    def means(self, values: np.ndarray) -> np.ndarray:
        """(episodes, n), of (steps, n)."""
        return np.add.reduceat(values, self.spans[:, 0], dtype=float) / self.lengths[:, None]


def make_signals(
    actions: np.ndarray,
    action: Feature,
    vectors: Mapping[str, np.ndarray],
    names: Mapping[str, Sequence[str] | None],
    active: np.ndarray,
) -> Signals:
    """`active`, (episodes, 2), has the rows to keep, and `action` has roles."""
    rows = np.concatenate([np.arange(start, stop) for start, stop in active])
    ends = np.cumsum(active[:, 1] - active[:, 0])
    spans, roles = episode_spans(ends), action.roles or ()
    usual = "position" if "position" in roles else "velocity"
    columns: list[np.ndarray] = []
    labels, kinds = [], []
    for key, values in [(None, actions), *sorted(vectors.items(), key=lambda item: item[1].shape[1])]:
        known = action.names if key is None else names.get(key)
        room = None if key is None else actions.shape[1] + MOST_ENTRIES - len(columns)
        if room == 0:
            break
        for index, entry in enumerate(entries_of(_continuous(values[rows, :room], spans), spans)):
            if not entry.reach:
                continue
            columns.append(((entry.values - entry.values.mean()) / entry.size).clip(-1e3, 1e3).astype(np.float32))
            title = f"{key or 'action'}[{index}]"
            labels.append(title if not known else known[index] if key is None else f"observed {known[index]}")
            if key is None:
                kinds.append("gripper" if entry.switches else roles[index] or usual)
            else:
                kinds.append("switch" if entry.switches else "state")
    table = np.stack(columns, 1) if columns else np.zeros((len(rows), 0), np.float32)
    return Signals(table, labels, np.array(kinds, str), spans)


def _continuous(values: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """A quaternion that changes sign and an angle that wraps have not jumped. Changes `values`."""
    for start in _quaternions(values[:: 1 + len(values) // 2000]):
        own = values[:, start : start + 4]
        own[1:] *= np.cumprod(np.where((own[1:] * own[:-1]).sum(1) < 0, -1, 1))[:, None]
        usual = np.linalg.eigh(own.T @ own)[1][:, -1]
        own *= np.repeat(np.where(np.add.reduceat(own @ usual, spans[:, 0]) < 0, -1, 1), np.diff(spans)[:, 0])[:, None]
    for index in np.flatnonzero(np.abs(np.ptp(values, axis=0) - math.tau) < 0.1):
        unwrapped = np.unwrap(values[:, index])
        lasts = unwrapped[spans[:, 1] - 1]
        turns = np.round((lasts - np.angle(np.exp(1j * lasts).mean())) / math.tau)
        values[:, index] = unwrapped - math.tau * np.repeat(turns, np.diff(spans)[:, 0])
    return values


def _quaternions(sample: np.ndarray) -> list[int]:
    """Where four entries nearly always have length one. A spoiled episode must not hide them."""
    found: list[int] = []
    fours = [np.abs(sample[:, start : start + 4]) for start in range(sample.shape[1] - 3)]
    misses = [float(np.quantile(np.abs(np.linalg.norm(four, axis=1) - 1), 0.8)) for four in fours]
    for start in np.argsort(misses).tolist():
        # A gripper of -1 or 1 beside three small turns has that length too.
        varies = len(np.unique(fours[start][:, fours[start].mean(0).argmax()])) > 3
        if misses[start] < 0.005 and varies and all(abs(start - other) >= 4 for other in found):
            found.append(start)
    return found
