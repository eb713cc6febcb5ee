"""Whether each entry of an action commands a position, a velocity or a gripper.

A wrong answer makes a robot that should hold still run away or fly to zero, so without evidence there is none.
"""

from collections.abc import Mapping

import numpy as np

from diffusion_policy.datasets.statistics import CONSTANT_RANGE
from diffusion_policy.runtime.holding import named_role
from diffusion_policy.spec import Role, Spec

MOST_VALUES = 2_000_000
LAGS = (1, 3, 8)
"""Steps in which a robot may follow a command."""
TRACKS = 0.5
"""A position misses its observed counterpart by less than this share of its own spread."""
DRIVES, SURELY_DRIVES = 0.6, 0.9
"""A velocity correlates by more than this with the change of something observed."""


def find_roles(
    spec: Spec, vectors: Mapping[str, np.ndarray], actions: np.ndarray, episodes: np.ndarray
) -> tuple[Role | None, ...]:
    """`vectors` are name -> (steps, size), `actions` (steps, action size), and `episodes` each step's number."""
    size, actions = actions.shape[1], actions.astype(np.float64)
    low, high = actions.min(0), actions.max(0)
    varies = high - low > CONSTANT_RANGE * np.maximum(1, np.abs(high))
    tracked, drives = _evidence(spec, vectors, actions, episodes)
    switches = (np.minimum(actions - low, high - actions) <= 0.2 * (high - low)).mean(0) > 0.95
    # A robot is at rest before and after its work. If an entry is zero then, it may be a velocity, whatever it tracks.
    firsts, little = np.flatnonzero(np.diff(episodes, prepend=-1)), 0.05 * (high - low)
    rests = np.maximum(*(np.median(np.abs(actions[rows]), 0) for rows in (firsts, firsts - 1))) < little

    def by_itself(at: int) -> Role | None:
        named = named_role(spec.action.names[at]) if spec.action.names else None
        # A grip comes last, after a move in the plane at least. One that is never used is told from a steady
        # velocity only by the three entries before it.
        grips = at == size - 1 and switches[at] and at >= (2 if varies[at] else 3)
        if named == "gripper" or (grips and not named):
            return "velocity" if drives[at] > SURELY_DRIVES else "gripper" if named or drives[at] < DRIVES else None
        if drives[at] > DRIVES:
            return None if named == "position" else "velocity"
        return named or (None if tracked[at] == "position" and rests[at] else tracked[at])

    own = [by_itself(at) for at in range(size)]
    for at in np.flatnonzero((drives < SURELY_DRIVES) & (low > -little)).tolist():
        # Among positions, a grip that is open while the arm comes down would pass for a velocity that goes one way.
        if own[at] == "velocity" and own.count("position") > 3 * own.count("velocity") and not spec.action.names:
            own[at] = None
    arm = _manner(own)

    def by_the_others(at: int) -> Role | None:
        """An arm is commanded in one way. Its base or its gripper may not be, and those tend to come last."""
        both_ways = low[at] < -little[at] and high[at] > little[at]
        if drives[at] > DRIVES:  # Its evidence points both ways.
            return None
        if not varies[at]:
            return "position" if arm == "position" else "velocity" if low[at] == 0 else None
        if arm and switches[at] and len(np.unique(actions[:, at])) == 2:
            return "gripper"
        if arm == "position":
            joint = tracked[at] and (not both_ways or "position" in own[at + 1 :])
            return arm if joint or low[at] * high[at] > 0 else None
        return arm if both_ways and at < size - 1 and not tracked[at] else None

    roles = [role or by_the_others(at) for at, role in enumerate(own)]
    for each in spec.action.rotations:
        values = actions[:, each.entries]
        w = None if each.kind == "axis-angle" else np.abs(values[:, each.kind.index("w")]).clip(max=1)
        angles = np.linalg.norm(values, axis=1) if w is None else 2 * np.arccos(w)
        # No step turns by a radian, time after time.
        role = "position" if np.median(angles) > 1 else _manner(own[each.entries]) or arm
        roles[each.entries] = [role] * values.shape[1]
    return tuple(roles)


def _manner(roles: list[Role | None]) -> Role | None:
    """Position or velocity, if these have the one and not the other."""
    found = set(roles) - {"gripper", None}
    return found.pop() if len(found) == 1 else None


def _evidence(
    spec: Spec, vectors: Mapping[str, np.ndarray], actions: np.ndarray, episodes: np.ndarray
) -> tuple[list[Role | None], np.ndarray]:
    """For each entry: the role of any observed entry that it tracks, and how well it explains the change of one."""
    size = actions.shape[1]
    titles = [
        f"{name} {entry}"
        for name, values in vectors.items()
        for entry in spec.observations[name].names or [""] * values.shape[1]
    ]
    rows = np.arange(0, len(actions), 1 + len(actions) * (size + len(titles)) // MOST_VALUES)
    misfits, correlations = np.full((size, len(titles)), np.inf), np.zeros((size, len(titles)))
    for lag in LAGS:
        now = rows[rows + lag < len(actions)]
        now = now[episodes[now] == episodes[now + lag]]
        if len(now) < 10 or not titles:
            break
        before, after = (np.hstack([each[at] for each in vectors.values()], dtype=float) for at in (now, now + lag))
        sent = actions[now]
        spreads = sent.var(0)[:, None]
        squares = np.square(sent).mean(0)[:, None] - 2 * sent.T @ after / len(now) + np.square(after).mean(0)
        misfits = np.minimum(misfits, np.sqrt((squares.clip(min=0) + 1e-12) / (spreads + 1e-30)))
        # Clipped, for a jump such as that of an angle that wraps.
        moves = (after - before).clip(*np.quantile(after - before, [0.01, 0.99], axis=0))
        meant = np.mean([actions[now + step] for step in range(lag)], 0)
        # A velocity is in proportion to the change. So it has to fit both with an intercept and without one.
        fits = np.minimum(_cosines(meant, moves), _cosines(meant - meant.mean(0), moves - moves.mean(0)))
        correlations = np.maximum(correlations, fits)
    tracks = misfits < TRACKS
    # What is commanded as a position is driven by no other entry, though on a curve one may look like it.
    # Nor does a grip drive the lifting that follows it, which another entry explains better.
    correlations[correlations < 0.9 * correlations.max(0)] = 0
    drives = correlations[:, ~tracks.any(0)].max(1, initial=0)
    tracked: list[Role | None] = [None] * size
    for index in np.flatnonzero(tracks.any(1)):
        tracked[index] = "velocity" if named_role(titles[misfits[index].argmin()]) == "velocity" else "position"
    return tracked, drives


def _cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Between each column of the one and each of the other."""
    return first.T @ second / (np.outer(np.linalg.norm(first, axis=0), np.linalg.norm(second, axis=0)) + 1e-30)
