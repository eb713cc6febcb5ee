"""The steps in which the robot is told to do nothing, and does nothing.

Each entry is measured against its own reach and noise, and time against the usual episode, so no unit or rate matters.
In doubt a step is not idle, because training leaves idle steps out.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import cv2
import numpy as np

from diffusion_policy.datasets.checks.findings import MOVED_SHARE
from diffusion_policy.datasets.identity import episode_spans, stretches_within
from diffusion_policy.datasets.profile.fit import fit_profile
from diffusion_policy.spec import Feature, Role, Spec

# MERGED How far each entry of a vector moves, and how noisy it is: a measure for it that needs no units.


STILL = 0.02
"""A still entry stays within this share of its size."""
NOISE_WIDTH = 7
"""In standard deviations."""
MOST_NOISE = 0.1
"""Of an entry's reach. More may be rough motion."""
MOST_SAMPLES = 50_000


@dataclass(frozen=True)
class Entry:
    values: np.ndarray
    reach: float
    """Its range within an episode that uses it."""
    size: float
    """What to measure it by: its reach or, if it only trembles, that of the other entries."""
    tolerance: float
    """It is still while it stays within this."""
    only_noise: bool
    slight: bool
    """Beside the other entries of its vector."""
    switches: bool
    """Between two values."""


def entries_of(values: np.ndarray, spans: np.ndarray) -> Iterator[Entry]:
    """Of `values` (steps, n), whose episodes are `spans` (episodes, 2)."""
    ranges = np.maximum.reduceat(values, spans[:, 0]).astype(float) - np.minimum.reduceat(values, spans[:, 0])
    reaches = [float(np.quantile(each[each > 0], 0.75, method="lower")) if each.any() else 0.0 for each in ranges.T]
    common = float(np.quantile(reaches, 0.75, method="lower"))
    rows = np.flatnonzero(~np.isin(np.arange(len(values) - 2), [spans[:, 1] - 1, spans[:, 1] - 2]))
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:MOST_SAMPLES])
    for index, reach in enumerate(reaches):
        column = values[:, index].astype(float)
        moves = column[rows + 1] - column[rows]
        bends = np.abs(column[rows + 2] - column[rows + 1] - moves)
        # A joint that only trembles is held to the others' measure. One in smaller units differs by its short path.
        path = float(np.abs(moves).mean()) * len(values) / len(spans)
        size = max(reach, min(common, 25 * reach, 4 * path))
        # White noise of deviation 1 gives second differences whose lower quartile is 0.78, and whose mean is 1.95.
        noise = min(NOISE_WIDTH * float(np.quantile(bends, 0.25)) / 0.78, MOST_NOISE * reach)
        only_noise = NOISE_WIDTH * float(np.minimum(bends, 2 * reach).mean()) / 1.95 > reach > 0
        switches = reach > 0 and bool(((column == column.min()) | (column == column.max())).all())
        yield Entry(column, reach, size, max(STILL * size, noise), only_noise, reach < common / 4, switches)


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


# MERGED Telling a wait from idling: the robot waits if it sets off only after something that it observes has changed.


ReadRows = Callable[[np.ndarray], np.ndarray]
"""A column's values at the given rows of the dataset."""

LEAST_CHANGE = 0.1
"""A signal changes by this fraction of a vector entry's range, or of the range of a colour."""
LEAST_DEPTH_CHANGE = 0.05
"""As a fraction of the median depth."""
LEAST_CLOUD_CHANGE = 0.02
"""The fraction of a cloud's points that enter or leave one cell of a grid."""
WAIT_NOISE_WIDTH = 8
"""A signal also changes by this many times its median change from one step to the next."""
PICTURE_CELLS, CLOUD_CELLS = 64, 4
"""Along each side."""
SETTLING_STEPS = 3
"""An episode's first readings may be left over from the one before."""
FOLLOWING_STEPS = 4
"""What changes as much in these steps after the robot sets off is the robot's own motion."""


@dataclass(frozen=True)
class _Signals:
    values: np.ndarray
    """(rows, count)."""
    least_change: np.ndarray | float


def wait_ends(
    actions: np.ndarray,
    vectors: Mapping[str, np.ndarray],
    sensors: Mapping[str, tuple[str, ReadRows]],
    spans: np.ndarray,
    first_active: np.ndarray,
) -> np.ndarray:
    """int64 (episodes,): the row from which each episode looks as it does when the robot sets off.

    The robot waits before that row, and only idles after it. It is the episode's first row if there is no wait.

    Args:
        actions: (steps, size).
        vectors: Each observed vector, (steps, size).
        sensors: The kind of each camera, depth camera and point cloud, and how to read its frames.
        spans: (episodes, 2), the first row of each and the one after its last.
        first_active: (episodes,), the row at which each one's idle start ends.
    """
    ends = spans[:, 0].copy()
    if not len(idling := np.flatnonzero(first_active > spans[:, 0] + SETTLING_STEPS)):
        return ends
    tolerances = np.array([entry.tolerance for entry in entries_of(actions, spans)])
    least = {name: np.array(list(_least_changes(values, spans))) for name, values in vectors.items()}
    for episode in idling:
        first, stop = spans[episode]
        onset = _onset(actions[first:stop], first_active[episode] - first, tolerances)
        rows = np.append(np.arange(first, first + onset + 1), min(first + onset + FOLLOWING_STEPS, stop - 1))
        observed = [_Signals(values[rows].astype(float), least[name]) for name, values in vectors.items()]
        observed += [_SIGNALS[kind](read(rows)) for kind, read in sensors.values()]
        if (steps := max(map(_steps_before_last_change, observed), default=0)) > SETTLING_STEPS:
            ends[episode] += steps
    return ends


def _least_changes(values: np.ndarray, spans: np.ndarray) -> Iterator[float]:
    for entry in entries_of(values, spans):
        yield np.inf if entry.only_noise else LEAST_CHANGE * (entry.reach if entry.switches else entry.size)


def _onset(actions: np.ndarray, idle_steps: int, tolerances: np.ndarray) -> int:
    """The step of an episode's first action that asks for motion. Its observation still shows the robot at rest.

    The idle start ends earlier than that if something else moves first, and later if the robot starts gently.
    """
    away = (np.abs(actions[idle_steps:] - np.median(actions[:idle_steps], axis=0)) > tolerances).any(1)
    onset = idle_steps + int(away.argmax())
    changes = np.abs(np.diff(actions[: onset + 1], axis=0))
    moving = (changes > WAIT_NOISE_WIDTH / 2 * np.median(changes, axis=0) + tolerances / 100).any(1)
    while onset > 1 and moving[onset - 1] and moving[onset - 2]:
        onset -= 1
    return onset


def _steps_before_last_change(signals: _Signals) -> int:
    """The rows are those of the idle start, the one at which the robot sets off, and a later one."""
    before, (setting_off, later) = signals.values[:-2], signals.values[-2:]
    noise = np.median(np.abs(np.diff(signals.values[:-1], axis=0)), axis=0)
    least = np.maximum(np.maximum(signals.least_change, WAIT_NOISE_WIDTH * noise), np.abs(later - setting_off))
    return int(np.flatnonzero((np.abs(before - setting_off) > least).any(1)).max(initial=-1)) + 1


def _cells(frames: np.ndarray) -> np.ndarray:
    size = [min(side, PICTURE_CELLS) for side in frames.shape[2:0:-1]]
    return np.array([cv2.resize(frame, size, interpolation=cv2.INTER_AREA).ravel() for frame in frames], np.float32)


def _image_signals(frames: np.ndarray) -> _Signals:
    return _Signals(_cells(frames), LEAST_CHANGE * 255)


def _depth_signals(frames: np.ndarray) -> _Signals:
    usual = np.median(seen) if (seen := frames[-2][frames[-2] > 0]).size else np.inf
    return _Signals(_cells(frames), LEAST_DEPTH_CHANGE * float(usual))


def _cloud_signals(clouds: np.ndarray) -> _Signals:
    """The fraction of the points in each cell of a grid, and of each colour that they have between them."""
    box = np.stack([clouds[..., :3].min((0, 1)), clouds[..., :3].max((0, 1))], 1).tolist()
    colours = clouds[..., 3:] / max(np.abs(clouds[..., 3:]).max(initial=0), 1e-12)
    weights = np.concatenate([np.ones_like(clouds[..., :1]), colours], -1) / clouds.shape[1]
    shares = [
        [np.histogramdd(cloud[:, :3], CLOUD_CELLS, box, weights=each)[0] for each in own.T]
        for cloud, own in zip(clouds, weights, strict=True)
    ]
    return _Signals(np.reshape(shares, (len(clouds), -1)), LEAST_CLOUD_CHANGE)


_SIGNALS = {"image": _image_signals, "depth": _depth_signals, "points": _cloud_signals}


# MERGED Finding the episodes in which a camera was dead: black, covered, or stuck on one frame.


SAMPLES = 12
"""So many frames of each episode are looked at."""
SIDE = 32
"""About so many of a frame's pixels are looked at, each way."""
BLANK_SHARE = 0.1
"""A blank frame has less than this fraction of the usual contrast."""
NOISE_LEVEL = 12
"""Of 255. Two pictures that mostly differ by more than this do not show the same scene."""
DEAD_SHARE = 0.25
"""A camera is dead in an episode if it is blank for this fraction of it."""
MOST_NEIGHBOURS = 4000


def blank_frames(frames: np.ndarray, episodes: np.ndarray) -> np.ndarray:
    """bool (count,): which of the uint8 `frames` (count, height, width, 3) show nothing, where others show a scene.

    `episodes` (count,) has each one's episode. A plain background from which the robot is absent is not blank, and
    neither is a flat picture that is a passing part of most episodes, such as a wrist camera's close view of a table.
    """
    # The mean of four neighbours halves the noise of a dark sensor.
    height, width = (side // 2 * 2 for side in frames.shape[1:3])
    if not (height and width):
        return np.zeros(len(frames), bool)
    pixels = frames[:, :height, :width].reshape(len(frames), height // 2, 2, width // 2, 2, 3).mean((2, 4), np.float32)
    contrasts = pixels.std((1, 2)).mean(1)
    flat = contrasts < BLANK_SHARE * np.quantile(contrasts, 0.9)
    if not flat.any():
        return flat
    gaps = np.abs(pixels[flat] - np.median(pixels[~flat], axis=0))
    blank = flat.copy()
    blank[flat] = np.median(gaps.max(3), axis=(1, 2)) > NOISE_LEVEL
    numbers = np.unique(episodes, return_inverse=True)[1]
    shares = np.bincount(numbers, blank) / np.bincount(numbers)
    passing = (shares > 0) & (shares < 1)
    return blank & ~passing[numbers] if passing.mean() > 0.5 else blank


def subsampled(frames: np.ndarray) -> np.ndarray:
    """Enough of `frames` (count, height, width, 3) for `blank_frames`."""
    return frames[:, :: max(1, frames.shape[1] // SIDE), :: max(1, frames.shape[2] // SIDE)].copy()


def blank_episodes(kind: str, read: ReadRows, spans: np.ndarray) -> np.ndarray:
    """bool (episodes,), of a sensor's episodes `spans` (episodes, 2). Depth or a cloud is blank if it is empty."""
    samples = (read(_spread_within(span)) for span in spans)
    if kind == "image":
        blank = blank_frames(np.concatenate([*map(subsampled, samples)]), np.arange(len(spans)).repeat(SAMPLES))
    else:
        blank = np.concatenate([~each.any((1, 2)) for each in samples])
    return blank.reshape(-1, SAMPLES).mean(1) >= DEAD_SHARE


def may_be_frozen(read: ReadRows, spans: np.ndarray) -> bool:
    """False if a few frames of each episode show that `frozen_episodes` would find none.

    A frame that lasts for over half of an episode is that of at least half of its samples, one after the other.
    """
    samples = (read(_spread_within(span)) for span in spans)
    return any(sum(map(np.array_equal, each[1:], each[:-1])) >= SAMPLES // 2 - 2 for each in samples)


def frozen_episodes(repeated: np.ndarray, vectors: Mapping[str, np.ndarray], spans: np.ndarray) -> np.ndarray:
    """bool (episodes,): those in which a sensor gave one frame for most of the time, while the robot moved.

    `repeated`, bool (steps,), marks the frames that equal the one before. A picture without noise also rests while the
    robot is out of view, so a sensor is frozen only where it goes on changing in the other episodes.
    """
    frozen, runs = np.zeros(len(spans), bool), stretches_within(spans, repeated)
    episodes = np.searchsorted(spans[:, 1], runs[:, 0], side="right")
    long = 2 * np.diff(runs)[:, 0] > np.diff(spans)[episodes, 0]
    if not vectors or not 0 < 2 * long.sum() < len(spans):
        return frozen
    states = np.concatenate(list(vectors.values()), 1)
    states = states / np.maximum(np.ptp(states, axis=0), 1e-12)
    candidates = np.random.default_rng(0).permutation(len(states))[:MOST_NEIGHBOURS]
    for run, episode in zip(runs[long], episodes[long], strict=True):
        own = states[_spread_within(run)]
        others = candidates[(candidates < spans[episode, 0]) | (candidates >= spans[episode, 1])]
        if len(others) and np.ptp(own, axis=0).max() > MOVED_SHARE:
            nearest = others[np.square(own[:, None] - states[others]).sum(2).argmin(1)]
            frozen[episode] = repeated[nearest].mean() < 0.5
    return frozen


def _spread_within(span: np.ndarray) -> np.ndarray:
    return span[0] + (np.arange(SAMPLES) * 2 + 1) * (span[1] - span[0]) // (2 * SAMPLES)
