"""The checks, and their warnings."""

import logging
import math
from collections.abc import Mapping, Sequence

import numpy as np

from diffusion_policy.datasets.identity import describe_copies, find_copies
from diffusion_policy.datasets.layout import Layout, has_several
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.statistics import constant_dimensions, get_data_stats
from diffusion_policy.errors import DataError, printable, some

# MERGED Values so far from the rest of their column that they cannot be motion: glitches, sentinels, or other units.
# MERGED One of them would squeeze all the others into a sliver of the scaled range. A long tail is not wild, however long:
# MERGED only values beyond an empty stretch that is many times as wide as all that lies within it.


RARE_SHARE, MOST_SHARE = 0.01, 0.1
RESTING = 0.01
"""An entry rests if its usual range is below this share of the other entries'. It is then measured by theirs."""
RARE_GAP, RARE_GAP_AT_REST = 5, 100
"""For values in few steps of few episodes."""
COMMON_GAP, COMMON_GAP_AT_REST = 200, 1e6
"""For values that recur, and so may be part of the task, as a gripper's brief command is."""
ABSURD = 1e19
"""Its square is more than float32 holds."""
OTHER_UNITS = 10
FEWEST_STEPS, FEWEST_EPISODES = 20, 4


def wild_values(values: np.ndarray, episode_ends: np.ndarray) -> np.ndarray:
    """bool (steps, n), of finite `values` (steps, n)."""
    wild = np.abs(values) > ABSURD
    if len(values) < FEWEST_STEPS:
        return wild
    rising = np.sort(values, axis=0)
    most = math.ceil(MOST_SHARE * len(values))
    widths = rising[-1 - most].astype(np.float64) - rising[most]
    for entry, width in enumerate(widths):
        others = np.delete(widths, entry)
        yardstick = float(np.median(others[others > 0])) if others.any() else 1.0
        resting = yardstick if width < RESTING * yardstick else None
        column, ordered = values[:, entry].astype(np.float64), rising[:, entry].astype(np.float64)
        high = _highest_tame(column, ordered, episode_ends, resting)
        low = -_highest_tame(-column, -ordered[::-1], episode_ends, resting)
        if (far := (column < low) | (column > high)).any():
            wild[far, entry] |= ~_other_form(column[far], column[~far])
    return wild | _in_other_units(values, episode_ends)


def _highest_tame(column: np.ndarray, rising: np.ndarray, episode_ends: np.ndarray, resting: float | None) -> float:
    """`resting` is the yardstick of an entry that has no range of its own."""
    steps = len(rising)
    rare, most = max(math.ceil(RARE_SHARE * steps), 2), math.ceil(MOST_SHARE * steps)
    places = np.arange(steps - 1 - most, steps - 1)
    beyond = steps - 1 - places
    # As many values are left off the other end, which may be wild too.
    within = rising[places] - rising[np.maximum(beyond, rare)]
    gaps = (rising[places + 1] - rising[places]) / np.maximum(within, resting or 0)
    rare_gap, common_gap = (RARE_GAP_AT_REST, COMMON_GAP_AT_REST) if resting else (RARE_GAP, COMMON_GAP)
    for index in np.flatnonzero(gaps > rare_gap):
        highest = float(rising[places[index]])
        hit = np.unique(np.searchsorted(episode_ends, np.flatnonzero(column > highest), side="right"))
        recurs = len(hit) >= max(len(episode_ends) / 2, 3)
        if gaps[index] > common_gap or (beyond[index] <= rare and not recurs):
            return highest
    return math.inf


def _other_form(far: np.ndarray, tame: np.ndarray) -> np.ndarray:
    """Whether each may be the same rotation as the others: a quaternion changes sign, and an angle wraps."""
    forms = np.stack([-far, far - math.tau, far + math.tau])
    near = np.abs(forms - (tame.min() + tame.max()) / 2) <= np.ptp(tame)
    return near.any(axis=0) & (np.abs(far) <= math.tau + 1e-3)


def _in_other_units(values: np.ndarray, episode_ends: np.ndarray) -> np.ndarray:
    """Whole episodes, such as one in degrees among radians: most entries mostly lie far beyond the others' reach."""
    wild = np.zeros((len(values), 1), bool)
    if len(episode_ends) < FEWEST_EPISODES:
        return wild
    distances = np.split(np.abs(values - np.median(values, axis=0).astype(np.float64)), episode_ends[:-1])
    reach = np.quantile([each.max(0) for each in distances], 0.75, axis=0, method="lower")
    for rows, end in zip(distances, episode_ends, strict=True):
        far = (np.median(rows, axis=0) > OTHER_UNITS * reach)[reach > 0]
        wild[end - len(rows) : end] = len(far) > 1 and far.mean() >= 0.5
    return wild


logger = logging.getLogger(__name__)

FROZEN_STEPS = 10
MOVED_SHARE = 0.05
"""A picture may rest while the robot does. It is frozen if a vector crosses this share of its range meanwhile."""
MOST_LISTED = 8
_WILD = "has a wild value"


class Findings:
    """Checks the vectors at once, and whatever else it is given. The warnings collect in the order of the checks."""

    def __init__(
        self, source: EpisodeSource, vectors: Mapping[str, np.ndarray], used: Mapping[str, np.ndarray] | None = None
    ) -> None:
        """`vectors` are whole columns of `source`, (steps, n). `used`, bool (n,), says which of their entries count."""
        self._source, self._vectors, self._logged = source, vectors, 0
        self.warnings = [
            f"{key!r} is shaped like an image, but bytes cannot hold it, so it is read as numbers. If it is a camera, "
            "name it in --observe."
            for key in sorted(source.doubtful)
        ]
        self.wild_rows = np.zeros(source.steps, bool)
        """Nothing is scaled by these rows, and no window that holds one is used."""
        self.episodes: set[int] = set()
        """The numbers of those that are too short, or have a wild value, an empty sensor or a frozen camera."""
        for key, values in sorted(vectors.items()):
            self._check_vector(key, values, used[key] if used else np.ones(values.shape[1], bool))

    def log(self) -> None:
        """Give the warnings that have not yet been given."""
        for text in self.warnings[self._logged :]:
            logger.warning("%s", printable(text))
        self._logged = len(self.warnings)

    def hold_over_wild_rows(self, values: np.ndarray, rows: np.ndarray) -> None:
        """Among `rows`, repeat the last tame one, for whatever reads beyond its window, such as a later goal."""
        tame, wild = self.tame_rows(), rows[self.wild_rows[rows]]
        values[wild] = values[tame[np.maximum(np.searchsorted(tame, wild) - 1, 0)]]

    def tame_rows(self) -> np.ndarray:
        return self.tame_windows(np.arange(self._source.steps)[:, None])[:, 0]

    def tame_windows(self, windows: np.ndarray) -> np.ndarray:
        """Of `windows`, the rows of each, (count, steps): those that hold no wild row."""
        tame = windows[~self.wild_rows[windows].any(axis=1)]
        if len(windows) and not len(tame):
            cause = next(text for text in self.warnings if _WILD in text)
            raise DataError(f"Every window of {self._source.path} holds a wild value. {cause}")
        return tame

    def check_lengths(self, window_steps: int, fewest_steps: int) -> None:
        """`fewest_steps` give one window, once they are padded."""
        lengths, numbers = np.diff(self._source.episode_ends, prepend=0), self._source.episode_numbers
        short, unused = numbers[lengths < window_steps].tolist(), numbers[lengths < fewest_steps].tolist()
        if not short:
            return
        self.episodes.update(short)
        outcome = "They give only padded windows"
        if unused:
            outcome = (
                f"Not trained on at all, with under {fewest_steps} steps: {len(unused)}, {some(unused, MOST_LISTED)}"
            )
        self.warnings.append(
            f"Episodes {some(short, MOST_LISTED)} are shorter than a window of {window_steps} steps: {len(short)} of "
            f"{len(lengths)} episodes. {outcome}. Leave them out with --skip-episodes, or lower --pred-horizon."
        )

    def check_copies(self, columns: Sequence[np.ndarray]) -> dict[int, tuple[int, int]]:
        """As `find_copies`, of the action and the observed vectors."""
        if copies := find_copies(columns, self._source.episode_ends):
            self.warnings.append(describe_copies(copies, self._source.episode_numbers))
        return copies

    def check_empty(self, key: str, rows: Sequence[int]) -> None:
        """`rows` are those in which depth or points show nothing."""
        if rows:
            episodes = sorted({self._source.locate(row)[0] for row in rows})
            self.episodes.update(episodes)
            self.warnings.append(
                f"{key!r} is empty in {len(rows):,} steps of episodes {some(episodes, MOST_LISTED)}: all is zero or "
                "NaN. Check the camera and any crop, or leave those out with --skip-episodes."
            )

    def check_camera(self, key: str, repeated_rows: Sequence[int]) -> None:
        """`repeated_rows` are those whose frame equals the one before."""
        source, repeats = self._source, np.isin(np.arange(self._source.steps), repeated_rows)
        if source.steps > 1 and repeats[1:].all():
            self.warnings.append(f"{key!r} is frozen: every frame is the same. Check the camera.")
            return
        changes = ~repeats
        changes[[0, *source.episode_ends[:-1]]] = True
        starts = np.flatnonzero(changes)
        runs = np.stack([starts, np.append(starts[1:], source.steps)], 1)
        runs, moved = runs[runs[:, 1] - starts >= FROZEN_STEPS], []
        for values in self._vectors.values() if len(runs) else ():
            least = MOVED_SHARE * np.ptp(self._tame(values), axis=0)
            moved.append([(np.ptp(values[start:stop], axis=0) > least).any() for start, stop in runs])
        if len(frozen := runs[np.any(moved, axis=0)] if moved else runs):
            episodes = sorted({source.locate(start)[0] for start in frozen[:, 0]})
            self.episodes.update(episodes)
            self.warnings.append(
                f"{key!r} is frozen for up to {np.diff(frozen).max()} steps in episodes {some(episodes, MOST_LISTED)}, "
                "while other columns change. Check the camera, or leave those out with --skip-episodes."
            )

    def _check_vector(self, key: str, values: np.ndarray, used: np.ndarray) -> None:
        wild = wild_values(values, self._source.episode_ends) & used
        if wild.any():
            self._excuse_tasks(values, wild)
        rows = np.flatnonzero(wild.any(axis=1))
        self.wild_rows[rows] = True
        spoiled = np.unique(np.searchsorted(self._source.episode_ends, rows, side="right"))
        self.episodes.update(self._source.episode_numbers[spoiled].tolist())
        stats = get_data_stats(np.delete(values, rows, axis=0) if len(rows) < len(values) else values)
        if len(rows):
            entry = int(np.where(wild[rows[0]], np.abs(values[rows[0]]), -1).argmax())
            places = ["episode {} step {}".format(*self._source.locate(row)) for row in rows[:MOST_LISTED]]
            rest = f", where the rest lie from {stats['min'][entry]:.4g} to {stats['max'][entry]:.4g}"
            self.warnings.append(
                f"{key!r} {_WILD}, {values[rows[0], entry]:g}, in dimension {entry}"
                f"{self._named(key, [entry])} of row {rows[0]} ({places[0]}){rest * (len(rows) < len(values))}. "
                + f"{len(rows):,} rows have such values, next {', '.join(places[1:])}. " * (len(rows) > 1)
                + "Training leaves those steps out, of its windows and of its scaling. Check how they were recorded."
            )
        if constant := [entry for entry in constant_dimensions(stats) if used[entry]]:
            self.warnings.append(
                f"{key!r} is constant in dimensions {some(constant, MOST_LISTED)}{self._named(key, constant)}, which "
                "are scaled to 0. Check that they were recorded."
            )

    def _named(self, key: str, entries: Sequence[int]) -> str:
        names = self._source.columns[key].names
        return f" ({', '.join(names[entry] for entry in entries[:MOST_LISTED])})" if names else ""

    def _excuse_tasks(self, values: np.ndarray, wild: np.ndarray) -> None:
        """What all episodes of a task do is not wild, however far it is from what the other tasks do."""
        ends = self._source.episode_ends
        if not has_several(self._source) or (told := self._source.instructions()) is None:
            return
        lengths, tasks = np.diff(ends, prepend=0), told.merged().numbers[ends - 1]
        for task in np.unique(tasks[np.add.reduceat(wild.any(1), ends - lengths) > 0]):
            if (own := tasks == task).sum() > 1:
                rows = np.repeat(own, lengths)
                wild[rows] &= wild_values(values[rows], np.cumsum(lengths[own]))

    def _tame(self, values: np.ndarray) -> np.ndarray:
        return values if self.wild_rows.all() else values[~self.wild_rows]


def check_layout(source: EpisodeSource, layout: Layout) -> Findings:
    """The checks of the vectors that a policy learns from."""
    used: dict[str, np.ndarray] = {}
    for view in (layout.action, *layout.observations.values(), *layout.extras.values()):
        for part in view.selection.parts if view.feature.kind == "vector" else ():
            used.setdefault(part.key, np.zeros(source.columns[part.key].shape, bool))[part.entries] = True
    return Findings(source, {key: source.read_all(key) for key in used}, used)
