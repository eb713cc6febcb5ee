"""Checking a dataset for outliers, constant entries, short or copied episodes and dead sensors, and warning of each.

A dead camera is black, covered, or stuck on one frame. Training leaves its episodes out.
"""

import logging
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from diffusion_policy.datasets.identity import describe_copies, find_copies, segments_within
from diffusion_policy.datasets.layout import Layout, has_several_instructions
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.datasets.statistics import constant_dimensions, get_data_stats
from diffusion_policy.errors import DataError, printable, some

logger = logging.getLogger(__name__)

RARE_FRACTION, MOST_FRACTION = 0.01, 0.1
RESTING = 0.01
"""An entry is at rest if its range is below this fraction of the other entries' median range, which is used instead."""
RARE_GAP, RARE_GAP_AT_REST = 5, 100
"""A rare value is an outlier if its gap to the other values exceeds this multiple of their range."""
COMMON_GAP, COMMON_GAP_AT_REST = 200, 1e6
"""The larger gap threshold for a recurring value, which may be part of the task, such as a brief gripper command."""
ABSURD = 1e19
"""A larger magnitude is always an outlier, because its square overflows float32."""
OTHER_UNITS = 10
FEWEST_STEPS, FEWEST_EPISODES = 20, 4
FROZEN_STEPS = 10
MOVED_FRACTION = 0.05
"""Repeated frames count as a frozen camera only if a vector entry moves by this fraction of its range meanwhile."""
MOST_LISTED = 8
_HAS_OUTLIER = "has an outlier"


def outlier_values(values: np.ndarray, episode_ends: np.ndarray) -> np.ndarray:
    """Mark the outliers in finite `values` (steps, n), such as glitches, sentinels or other units: bool (steps, n).

    One outlier would squeeze all other values into a sliver of the scaled range. A long tail is no outlier, however
    long. An outlier lies beyond an empty gap that is many times as wide as the range of the other values. That range
    leaves out the extremes, unlike an entry's scale, which is measured once the outliers are gone.
    """
    outliers = np.abs(values) > ABSURD
    if len(values) < FEWEST_STEPS:
        return outliers
    all_ordered = np.sort(values, axis=0)
    most = math.ceil(MOST_FRACTION * len(values))
    widths = all_ordered[-1 - most].astype(np.float64) - all_ordered[most]
    for entry, width in enumerate(widths):
        others = np.delete(widths, entry)
        typical_width = float(np.median(others[others > 0])) if others.any() else 1.0
        resting = typical_width if width < RESTING * typical_width else None
        column, ordered = values[:, entry].astype(np.float64), all_ordered[:, entry].astype(np.float64)
        high = _highest_inlier(column, ordered, episode_ends, resting)
        low = -_highest_inlier(-column, -ordered[::-1], episode_ends, resting)
        if (far := (column < low) | (column > high)).any():
            outliers[far, entry] |= ~_other_form(column[far], column[~far])
    return outliers | _in_other_units(values, episode_ends)


def _highest_inlier(column: np.ndarray, ordered: np.ndarray, episode_ends: np.ndarray, resting: float | None) -> float:
    """Find the threshold above which values of `column` (steps,) are outliers, or inf if none are.

    `ordered` is `column` sorted. `resting` is a floor on the range for an entry at rest, and None for any other.
    """
    steps = len(ordered)
    rare, most = max(math.ceil(RARE_FRACTION * steps), 2), math.ceil(MOST_FRACTION * steps)
    places = np.arange(steps - 1 - most, steps - 1)
    beyond = steps - 1 - places
    # As many values are left off the other end, which may hold outliers too.
    within = ordered[places] - ordered[np.maximum(beyond, rare)]
    gaps = (ordered[places + 1] - ordered[places]) / np.maximum(within, resting or 0)
    rare_gap, common_gap = (RARE_GAP_AT_REST, COMMON_GAP_AT_REST) if resting else (RARE_GAP, COMMON_GAP)
    for index in np.flatnonzero(gaps > rare_gap):
        highest = float(ordered[places[index]])
        hit = np.unique(np.searchsorted(episode_ends, np.flatnonzero(column > highest), side="right"))
        recurs = len(hit) >= max(len(episode_ends) / 2, 3)
        if gaps[index] > common_gap or (beyond[index] <= rare and not recurs):
            return highest
    return math.inf


def _other_form(far: np.ndarray, inliers: np.ndarray) -> np.ndarray:
    """Whether each `far` value may be an inlier's rotation in another form: a negated quaternion or a wrapped angle.

    Such values are not marked as outliers, but no rotation is declared. The robot profile cannot decide this: it is
    fitted after outliers are removed, and recognises only whole quaternions and angles that span most of a turn.
    """
    forms = np.stack([-far, far - math.tau, far + math.tau])
    near = np.abs(forms - (inliers.min() + inliers.max()) / 2) <= np.ptp(inliers)
    return near.any(axis=0) & (np.abs(far) <= math.tau + 1e-3)


def _in_other_units(values: np.ndarray, episode_ends: np.ndarray) -> np.ndarray:
    """Mark episodes recorded in other units (degrees among radians), where most entries are far off: (steps, 1)."""
    outliers = np.zeros((len(values), 1), bool)
    if len(episode_ends) < FEWEST_EPISODES:
        return outliers
    distances = np.split(np.abs(values - np.median(values, axis=0).astype(np.float64)), episode_ends[:-1])
    reach = np.quantile([each.max(0) for each in distances], 0.75, axis=0, method="lower")
    for rows, end in zip(distances, episode_ends, strict=True):
        far = (np.median(rows, axis=0) > OTHER_UNITS * reach)[reach > 0]
        outliers[end - len(rows) : end] = len(far) > 1 and far.mean() >= 0.5
    return outliers


class Findings:
    """The warnings about a dataset. The constructor checks the vector columns, and `check_*` methods add warnings."""

    def __init__(
        self, source: EpisodeSource, vectors: Mapping[str, np.ndarray], used: Mapping[str, np.ndarray] | None = None
    ) -> None:
        """Check `vectors`, whole columns (steps, n) of `source`. `used` masks each column's entries to check."""
        self._source, self._vectors, self._logged = source, vectors, 0
        self.warnings = [
            f"{key!r} is shaped like an image, but bytes cannot hold it, so it is read as numbers. If it is a camera, "
            "name it in --observe."
            for key in sorted(source.doubtful)
        ]
        self.outlier_rows = np.zeros(source.steps, bool)
        """bool (steps,): the rows with an outlier. They are left out of the scaling and of the windows."""
        self.episodes: set[int] = set()
        """The numbers of the episodes that are too short, or have an outlier, an empty sensor or a frozen camera."""
        for key, values in sorted(vectors.items()):
            self._check_vector(key, values, used[key] if used else np.ones(values.shape[1], bool))

    def log(self) -> None:
        """Log the warnings that have not been logged yet."""
        for text in self.warnings[self._logged :]:
            logger.warning("%s", printable(text))
        self._logged = len(self.warnings)

    def hold_over_outliers(self, values: np.ndarray, rows: np.ndarray) -> None:
        """Replace each outlier among `rows` of `values` with the last inlier row, as goals are read outside windows."""
        inliers, outliers = self.inlier_rows(), rows[self.outlier_rows[rows]]
        values[outliers] = values[inliers[np.maximum(np.searchsorted(inliers, outliers) - 1, 0)]]

    def inlier_rows(self) -> np.ndarray:
        return self.inlier_windows(np.arange(self._source.steps)[:, None])[:, 0]

    def inlier_windows(self, windows: np.ndarray) -> np.ndarray:
        """Keep the windows that hold no outlier. `windows` is (count, steps), the rows of each."""
        inliers = windows[~self.outlier_rows[windows].any(axis=1)]
        if len(windows) and not len(inliers):
            cause = next(text for text in self.warnings if _HAS_OUTLIER in text)
            raise DataError(f"Every window of {self._source.path} holds an outlier. {cause}")
        return inliers

    def check_lengths(self, window_steps: int, fewest_steps: int) -> None:
        """Warn of episodes under `window_steps` long. Those under `fewest_steps` give no window, even when padded."""
        lengths, numbers = np.diff(self._source.episode_ends, prepend=0), self._source.episode_numbers
        short, unused = numbers[lengths < window_steps].tolist(), numbers[lengths < fewest_steps].tolist()
        if not short:
            return
        self.episodes.update(short)
        outcome = "They give only padded windows"
        if unused:
            listed = some(unused, MOST_LISTED)
            outcome = f"Not trained on at all, with under {fewest_steps} steps: {len(unused)}, {listed}"
        self.warnings.append(
            f"Episodes {some(short, MOST_LISTED)} are shorter than a window of {window_steps} steps: {len(short)} of "
            f"{len(lengths)} episodes. {outcome}. Leave them out with --skip-episodes, or lower --pred-horizon."
        )

    def check_copies(self, columns: Sequence[np.ndarray]) -> dict[int, tuple[int, int]]:
        """Warn of copied episodes, and return them as `find_copies` does. `columns` are the action and the vectors."""
        if copies := find_copies(columns, self._source.episode_ends):
            self.warnings.append(describe_copies(copies, self._source.episode_numbers))
        return copies

    def check_empty(self, key: str, rows: Sequence[int]) -> None:
        """Warn of the `rows` in which a depth camera or a point cloud shows nothing."""
        if rows:
            episodes = sorted({self._source.locate(row)[0] for row in rows})
            self.episodes.update(episodes)
            self.warnings.append(
                f"{key!r} is empty in {len(rows):,} steps of episodes {some(episodes, MOST_LISTED)}: all is zero or "
                "NaN. Check the camera and any crop, or leave those out with --skip-episodes."
            )

    def check_camera(self, key: str, repeated_rows: Sequence[int]) -> None:
        """Warn of a frozen camera. In `repeated_rows`, the frame equals the one before."""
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
            least = MOVED_FRACTION * np.ptp(self._inliers(values), axis=0)
            moved.append([(np.ptp(values[start:stop], axis=0) > least).any() for start, stop in runs])
        if len(frozen := runs[np.any(moved, axis=0)] if moved else runs):
            episodes = sorted({source.locate(start)[0] for start in frozen[:, 0]})
            self.episodes.update(episodes)
            self.warnings.append(
                f"{key!r} is frozen for up to {np.diff(frozen).max()} steps in episodes {some(episodes, MOST_LISTED)}, "
                "while other columns change. Check the camera, or leave those out with --skip-episodes."
            )

    def _check_vector(self, key: str, values: np.ndarray, used: np.ndarray) -> None:
        outliers = outlier_values(values, self._source.episode_ends) & used
        if outliers.any():
            self._unmark_within_tasks(values, outliers)
        rows = np.flatnonzero(outliers.any(axis=1))
        self.outlier_rows[rows] = True
        affected = np.unique(np.searchsorted(self._source.episode_ends, rows, side="right"))
        self.episodes.update(self._source.episode_numbers[affected].tolist())
        stats = get_data_stats(np.delete(values, rows, axis=0) if len(rows) < len(values) else values)
        if len(rows):
            entry = int(np.where(outliers[rows[0]], np.abs(values[rows[0]]), -1).argmax())
            places = ["episode {} step {}".format(*self._source.locate(row)) for row in rows[:MOST_LISTED]]
            rest = f", where the rest lie from {stats['min'][entry]:.4g} to {stats['max'][entry]:.4g}"
            self.warnings.append(
                f"{key!r} {_HAS_OUTLIER}, {values[rows[0], entry]:g}, in dimension {entry}"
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

    def _unmark_within_tasks(self, values: np.ndarray, outliers: np.ndarray) -> None:
        """Unmark the values that are usual within their own task, however far they are from the other tasks'."""
        ends = self._source.episode_ends
        if not has_several_instructions(self._source) or (instructions := self._source.instructions()) is None:
            return
        lengths, tasks = np.diff(ends, prepend=0), instructions.merged().numbers[ends - 1]
        for task in np.unique(tasks[np.add.reduceat(outliers.any(1), ends - lengths) > 0]):
            if (own := tasks == task).sum() > 1:
                rows = np.repeat(own, lengths)
                outliers[rows] &= outlier_values(values[rows], np.cumsum(lengths[own]))

    def _inliers(self, values: np.ndarray) -> np.ndarray:
        return values if self.outlier_rows.all() else values[~self.outlier_rows]


def check_layout(source: EpisodeSource, layout: Layout) -> Findings:
    """Check the entries of the vectors that a policy with this layout learns from."""
    used: dict[str, np.ndarray] = {}
    for view in (layout.action, *layout.observations.values(), *layout.extras.values()):
        for part in view.selection.parts if view.feature.kind == "vector" else ():
            used.setdefault(part.key, np.zeros(source.columns[part.key].shape, bool))[part.entries] = True
    return Findings(source, {key: source.read_all(key) for key in used}, used)


ReadRows = Callable[[np.ndarray], np.ndarray]
"""A function that reads a column's values at the given rows of the dataset."""

SAMPLED_FRAMES = 12
"""The number of frames of each episode that are checked for a dead camera."""
SAMPLED_SIDE = 32
"""A frame is subsampled to about this many pixels along each side."""
BLANK_FRACTION = 0.1
"""A blank frame has less than this fraction of the usual contrast."""
NOISE_LEVEL = 12
"""Two frames show different scenes if their median pixel difference exceeds this many levels out of 255."""
DEAD_FRACTION = 0.25
"""A camera is dead in an episode if it is blank for this fraction of the episode."""
MOST_NEIGHBOURS = 4000


def blank_frames(frames: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """Mark the blank (black or covered) frames among uint8 `frames` (count, height, width, 3): bool (count,).

    `episodes` (count,) is each frame's episode. A plain background from which the robot is absent is not blank, and
    neither is a flat picture that is a passing part of most episodes, such as a wrist camera's close view of a table.
    """
    # The mean of four neighbours halves the noise of a dark sensor.
    height, width = (side // 2 * 2 for side in frames.shape[1:3])
    if not (height and width):
        return np.zeros(len(frames), bool)
    pixels = frames[:, :height, :width].reshape(len(frames), height // 2, 2, width // 2, 2, 3).mean((2, 4), np.float32)
    contrasts = pixels.std((1, 2)).mean(1)
    flat = contrasts < BLANK_FRACTION * np.quantile(contrasts, 0.9)
    if not flat.any():
        return flat
    gaps = np.abs(pixels[flat] - np.median(pixels[~flat], axis=0))
    blank = flat.copy()
    blank[flat] = np.median(gaps.max(3), axis=(1, 2)) > NOISE_LEVEL
    numbers = np.unique(episodes, return_inverse=True)[1]
    fractions = np.bincount(numbers, blank) / np.bincount(numbers)
    passing = (fractions > 0) & (fractions < 1)
    return blank & ~passing[numbers] if passing.mean() > 0.5 else blank


def subsampled(frames: np.ndarray) -> np.ndarray:
    """Keep only as many pixels of `frames` (count, height, width, 3) as `blank_frames` needs."""
    return frames[:, :: max(1, frames.shape[1] // SAMPLED_SIDE), :: max(1, frames.shape[2] // SAMPLED_SIDE)].copy()


def blank_episodes(kind: str, read: ReadRows, spans: np.ndarray) -> np.ndarray:
    """Mark the episodes, `spans` (episodes, 2), in which a camera is blank, or in which depth or a cloud is empty."""
    samples = (read(_sampled_rows(span)) for span in spans)
    if kind == "image":
        blank = blank_frames(np.concatenate([*map(subsampled, samples)]), np.arange(len(spans)).repeat(SAMPLED_FRAMES))
    else:
        blank = np.concatenate([~each.any((1, 2)) for each in samples])
    return blank.reshape(-1, SAMPLED_FRAMES).mean(1) >= DEAD_FRACTION


def may_be_frozen(read: ReadRows, spans: np.ndarray) -> bool:
    """Test cheaply, on a few frames per episode, whether `frozen_episodes` could find a frozen episode.

    A frame that lasts for over half of an episode fills at least half of that episode's samples in a row.
    """
    samples = (read(_sampled_rows(span)) for span in spans)
    return any(sum(map(np.array_equal, each[1:], each[:-1])) >= SAMPLED_FRAMES // 2 - 2 for each in samples)


def frozen_episodes(repeated: np.ndarray, vectors: Mapping[str, np.ndarray], spans: np.ndarray) -> np.ndarray:
    """Mark the episodes in which a sensor gave one frame for most of the time while the robot moved.

    `repeated`, bool (steps,), marks the frames that equal the one before. A picture without noise also rests while the
    robot is out of view, so a sensor is frozen only if it does change at the same states in the other episodes.
    """
    frozen, runs = np.zeros(len(spans), bool), segments_within(spans, repeated)
    episodes = np.searchsorted(spans[:, 1], runs[:, 0], side="right")
    long = 2 * np.diff(runs)[:, 0] > np.diff(spans)[episodes, 0]
    if not vectors or not 0 < 2 * long.sum() < len(spans):
        return frozen
    states = np.concatenate(list(vectors.values()), 1)
    states = states / np.maximum(np.ptp(states, axis=0), 1e-12)  # Even a small entry's motion may show in a frame.
    candidates = np.random.default_rng(0).permutation(len(states))[:MOST_NEIGHBOURS]
    for run, episode in zip(runs[long], episodes[long], strict=True):
        own = states[_sampled_rows(run)]
        others = candidates[(candidates < spans[episode, 0]) | (candidates >= spans[episode, 1])]
        if len(others) and np.ptp(own, axis=0).max() > MOVED_FRACTION:
            nearest = others[np.square(own[:, None] - states[others]).sum(2).argmin(1)]
            frozen[episode] = repeated[nearest].mean() < 0.5
    return frozen


def _sampled_rows(span: np.ndarray) -> np.ndarray:
    return span[0] + (np.arange(SAMPLED_FRAMES) * 2 + 1) * (span[1] - span[0]) // (2 * SAMPLED_FRAMES)
