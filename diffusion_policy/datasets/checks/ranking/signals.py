"""The actions and the states, made comparable: without units, wrapped angles, or idle starts and ends."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from diffusion_policy.datasets.checks.reach import entries_of
from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.datasets.profile.rotations import continuous
from diffusion_policy.spec import Spec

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
    delays: np.ndarray
    """(n,): the steps until an entry of the action shows in the state. NaN if it never does, and for the state's."""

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


def make_signals(actions: np.ndarray, vectors: Mapping[str, np.ndarray], spec: Spec, active: np.ndarray) -> Signals:
    """`spec` has the robot's profile, and `active`, (episodes, 2), the rows to keep."""
    rows = np.concatenate([np.arange(start, stop) for start, stop in active])
    ends = np.cumsum(active[:, 1] - active[:, 0])
    spans, action = episode_spans(ends), spec.action
    roles = ["velocity" if moves else role for role, moves in zip(action.roles or (), action.moves, strict=True)]
    usual = "position" if "position" in roles else "velocity"
    columns: list[np.ndarray] = []
    labels, kinds, delays = [], [], []
    for key, values in [(None, actions), *sorted(vectors.items(), key=lambda item: item[1].shape[1])]:
        feature = action if key is None else spec.observations[key]
        known = feature.names
        room = None if key is None else actions.shape[1] + MOST_ENTRIES - len(columns)
        if room == 0:
            break
        # Backwards, because episodes end more alike than they begin, and angles are put on one turn at the first step.
        unwrapped = continuous(feature, values[rows[::-1]], len(rows) - spans[::-1, ::-1])[::-1, :room]
        for index, entry in enumerate(entries_of(unwrapped, spans)):
            if not entry.reach:
                continue
            columns.append(((entry.values - entry.values.mean()) / entry.size).clip(-1e3, 1e3).astype(np.float32))
            title = f"{key or 'action'}[{index}]"
            labels.append(title if not known else known[index] if key is None else f"observed {known[index]}")
            response = action.responses[index] if key is None and action.responses else None
            delays.append(response.lag + action.moves[index] if response else np.nan)
            if key is None:
                kinds.append("gripper" if entry.switches else roles[index] or usual)
            else:
                kinds.append("switch" if entry.switches else "state")
    table = np.stack(columns, 1) if columns else np.zeros((len(rows), 0), np.float32)
    return Signals(table, labels, np.array(kinds, str), spans, np.array(delays, float))
