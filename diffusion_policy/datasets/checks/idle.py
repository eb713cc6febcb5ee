"""The steps in which the robot is told to do nothing, and does nothing.

Each entry is measured against its own reach and noise, and time against the usual episode, so no unit or rate matters.
In doubt a step is not idle, because training leaves idle steps out.
"""

from collections.abc import Mapping

import numpy as np

from diffusion_policy.datasets.checks.reach import STILL, entries_of
from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.datasets.profile.fit import fit_profile
from diffusion_policy.spec import Feature, Role, Spec

SHORTEST_SHARE, SHORTEST_STEPS = 0.03, 6
"""Stillness counts if it lasts this share of the usual episode, and at least these steps."""
FEWEST_TRIMMED = 10
"""Steps. A shorter idle start or end does no harm, and may be a last fine touch."""
TREMOR = 3
"""A target may stray this many times as far, if the robot is seen to stay still: a person's hand trembles."""


def active_rows(
    actions: np.ndarray, vectors: Mapping[str, np.ndarray], episode_ends: np.ndarray, action: Feature | None = None
) -> np.ndarray:
    """int64 (episodes, 2): each one's first row that is not idle, and one past its last, as rows of `actions`.

    An idle start or end of under `FEWEST_TRIMMED` steps is kept.
    Both are the episode's first row if it is idle throughout. The arguments are those of `idle_rows`.
    """
    return active_spans(idle_rows(actions, vectors, episode_ends, action), episode_ends)


def active_spans(idle: np.ndarray, episode_ends: np.ndarray) -> np.ndarray:
    """As `active_rows`, from what `idle_rows` gave."""
    spans, active = episode_spans(episode_ends), np.append(np.flatnonzero(~idle), len(idle))
    first, after = np.searchsorted(active, spans.T)
    kept = np.stack([active[first], active[after - 1] + 1], 1)
    kept = np.where(np.abs(kept - spans) < FEWEST_TRIMMED, spans, kept)
    return np.where((after > first)[:, None], kept, spans[:, :1])


def idle_rows(
    actions: np.ndarray, vectors: Mapping[str, np.ndarray], episode_ends: np.ndarray, action: Feature | None = None
) -> np.ndarray:
    """bool (steps,), of `actions` (steps, size) and the observed `vectors`, name -> (steps, n).

    `action` gives the entries' names and roles. Without roles, they are worked out from the data.
    """
    return idle_and_still_rows(actions, vectors, episode_ends, action)[0]


def idle_and_still_rows(
    actions: np.ndarray, vectors: Mapping[str, np.ndarray], episode_ends: np.ndarray, action: Feature | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """`idle_rows`, and the rows in which nothing is seen to move, whatever the robot is told."""
    spans = episode_spans(episode_ends)
    lengths, rows = spans[:, 1] - spans[:, 0], np.arange(len(actions))
    steps = max(SHORTEST_STEPS, round(SHORTEST_SHARE * float(np.median(lengths))))
    firsts, ends = np.repeat(spans, lengths, axis=0).T
    still = rows + steps <= ends  # Whether the window that begins at each row is still.
    if not still.any():
        return still, still
    watched = False
    # The median of three drops a lone glitch, such as a first reading left over from the episode before.
    middle = np.maximum(np.minimum(np.maximum(rows, firsts + 1), ends - 2), 1)
    for entry in (each for values in vectors.values() for each in entries_of(values, spans)):
        if entry.reach and not entry.only_noise:
            before, own, after = entry.values[middle - 1], entry.values[middle], entry.values[middle + 1]
            low, high = _extremes(own.clip(np.minimum(before, after), np.maximum(before, after)), steps)
            still &= high - low <= entry.tolerance
            watched = True
    idle = still.copy()
    action = _profiled(actions, vectors, episode_ends, action)
    roles = action.roles or ()
    for entry, role, rest in zip(entries_of(actions, spans), roles, action.at_rest, strict=True):
        if entry.only_noise and entry.slight:
            continue
        low, high = _extremes(entry.values, steps)
        trembles = watched and role == "position" and not entry.switches
        steady = high - low <= max(entry.tolerance, min(TREMOR * STILL * entry.size, 0.9 * entry.reach) * trembles)
        if role == "gripper" or (role is None and entry.switches):
            steady &= steady[np.maximum(rows - steps + 1, firsts)]  # The fingers take time to follow.
        elif role in ("step", "velocity") or (role is None and "position" not in roles):
            nearly_zero = STILL * np.quantile(np.abs(entry.values - rest), 0.99)
            steady &= (low <= rest + nearly_zero) & (high >= rest - nearly_zero)
        idle &= steady
    return _covered(idle, steps), _covered(still if watched else idle, steps)


def _covered(windows: np.ndarray, steps: int) -> np.ndarray:
    """The rows that lie in one of the windows, which are marked at their first rows."""
    begun = np.cumsum(windows)
    return begun > np.concatenate([np.zeros(steps, int), begun[:-steps]])


def roles_of(
    actions: np.ndarray, vectors: Mapping[str, np.ndarray], episode_ends: np.ndarray, action: Feature | None
) -> tuple[Role | None, ...]:
    return _profiled(actions, vectors, episode_ends, action).roles or ()


def _profiled(
    actions: np.ndarray, vectors: Mapping[str, np.ndarray], episode_ends: np.ndarray, action: Feature | None
) -> Feature:
    if action and action.roles:
        return action
    observations = {name: Feature("vector", values.shape[1:]) for name, values in vectors.items()}
    spec = Spec(observations=observations, action=action or Feature("vector", actions.shape[1:]))
    return fit_profile(spec, vectors, actions, episode_spans(episode_ends)).action


def _extremes(column: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most of the `steps` rows from each row on."""
    low, high, covered = column.copy(), column.copy(), 1
    while covered < steps:
        shift = min(covered, steps - covered)
        low[:-shift], high[:-shift] = np.minimum(low[:-shift], low[shift:]), np.maximum(high[:-shift], high[shift:])
        covered += shift
    return low, high
