"""Finding the idle steps of a dataset, which training leaves out.

In an idle step the robot is told to do nothing, and does nothing. Each entry is measured against its own range and
noise, and time against the median episode, so no unit or rate matters. Doubtful steps are kept. Waiting for a
signal is not idling either (see `wait_ends`).
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import cv2
import numpy as np

from diffusion_policy.datasets.checks.findings import ReadRows
from diffusion_policy.datasets.identity import episode_spans
from diffusion_policy.datasets.profile.fit import fit_profile
from diffusion_policy.runtime.balancing import entry_scales
from diffusion_policy.spec import Feature, Spec

STILL = 0.02
"""An entry (one dimension of a vector) is still if it varies by at most this fraction of its `EntryMotion.size`."""
NOISE_WIDTH = 7
"""The width of the band that noise stays in, in standard deviations."""
MOST_NOISE = 0.1
"""The noise estimate is capped at this fraction of an entry's `reach`, since more may be jerky motion."""
MOST_SAMPLES = 50_000


@dataclass(frozen=True)
class EntryMotion:
    """The range of motion and the noise level of one entry (dimension) of a vector, for thresholds without units."""

    values: np.ndarray
    reach: float
    """The entry's typical range within an episode in which it moves."""
    size: float
    """The scale that normalises the entry: its `reach` or, if it only jitters, up to the other entries' reach."""
    tolerance: float
    """The entry counts as still in a window if its maximum minus its minimum there is at most this threshold."""
    only_noise: bool
    slight: bool
    """Whether the reach is small beside that of the vector's other entries."""
    switches: bool
    """Whether the entry takes only two values."""


def entry_motions(values: np.ndarray, spans: np.ndarray) -> Iterator[EntryMotion]:
    """Measure the scale and the noise level of each entry of `values` (steps, n) in the episodes `spans` (count, 2)."""
    ranges = np.maximum.reduceat(values, spans[:, 0]).astype(float) - np.minimum.reduceat(values, spans[:, 0])
    reaches = [float(np.quantile(each[each > 0], 0.75, method="lower")) if each.any() else 0.0 for each in ranges.T]
    scales = entry_scales(np.array(reaches), method="lower").tolist()
    rows = np.flatnonzero(~np.isin(np.arange(len(values) - 2), [spans[:, 1] - 1, spans[:, 1] - 2]))
    rows = np.sort(np.random.default_rng(0).permutation(rows)[:MOST_SAMPLES])
    for index, (reach, scale) in enumerate(zip(reaches, scales, strict=True)):
        column = values[:, index].astype(float)
        moves = column[rows + 1] - column[rows]
        bends = np.abs(column[rows + 2] - column[rows + 1] - moves)
        # A jittering joint takes the other entries' scale. An entry in smaller units has a short path, so does not.
        path = float(np.abs(moves).mean()) * len(values) / len(spans)
        size = max(reach, min(scale, 25 * reach, 4 * path))
        # White noise of deviation 1 gives second differences whose lower quartile is 0.78, and whose mean is 1.95.
        noise = min(NOISE_WIDTH * float(np.quantile(bends, 0.25)) / 0.78, MOST_NOISE * reach)
        only_noise = NOISE_WIDTH * float(np.minimum(bends, 2 * reach).mean()) / 1.95 > reach > 0
        switches = reach > 0 and bool(((column == column.min()) | (column == column.max())).all())
        yield EntryMotion(column, reach, size, max(STILL * size, noise), only_noise, reach < scale / 4, switches)


SHORTEST_FRACTION, SHORTEST_STEPS = 0.03, 6
"""The robot is idle only if it is still for this fraction of the median episode, and for at least this many steps."""
FEWEST_TRIMMED = 10
"""An idle start or end of fewer steps is kept. It does no harm, and may be a last fine touch."""
TREMOR = 3
"""The factor on STILL for a position target while the observed state is still, since an operator's hand trembles."""


def active_rows(
    actions: np.ndarray, vectors: Mapping[str, np.ndarray], episode_ends: np.ndarray, action: Feature | None = None
) -> np.ndarray:
    """Give each episode's start and stop row without its idle start and end: int64 (episodes, 2).

    Both are the episode's first row if it is idle throughout. The arguments are those of `idle_rows`.
    """
    return active_spans(idle_rows(actions, vectors, episode_ends, action), episode_ends)


def active_spans(idle: np.ndarray, episode_ends: np.ndarray) -> np.ndarray:
    """Each episode's start and stop row without its idle start and end, (episodes, 2), from the mask `idle`."""
    spans, active = episode_spans(episode_ends), np.append(np.flatnonzero(~idle), len(idle))
    first, after = np.searchsorted(active, spans.T)
    kept = np.stack([active[first], active[after - 1] + 1], 1)
    kept = np.where(np.abs(kept - spans) < FEWEST_TRIMMED, spans, kept)
    return np.where((after > first)[:, None], kept, spans[:, :1])


def idle_rows(
    actions: np.ndarray, vectors: Mapping[str, np.ndarray], episode_ends: np.ndarray, action: Feature | None = None
) -> np.ndarray:
    """Mark the idle steps, bool (steps,), given `actions` (steps, size) and the observed `vectors`, each (steps, n).

    `action` gives the entries' names and roles. If it has no roles, they are fitted to the data.
    """
    return idle_and_still_rows(actions, vectors, episode_ends, action)[0]


def idle_and_still_rows(
    actions: np.ndarray, vectors: Mapping[str, np.ndarray], episode_ends: np.ndarray, action: Feature | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks, bool (steps,): `idle_rows`, and the steps in which the state is still whatever the action."""
    spans = episode_spans(episode_ends)
    lengths, rows = spans[:, 1] - spans[:, 0], np.arange(len(actions))
    steps = max(SHORTEST_STEPS, round(SHORTEST_FRACTION * float(np.median(lengths))))
    firsts, ends = np.repeat(spans, lengths, axis=0).T
    still = rows + steps <= ends  # Whether the window that begins at each row is still.
    if not still.any():
        return still, still
    watched = False
    # The median of three drops a lone glitch, such as a first reading left over from the episode before.
    middle = np.maximum(np.minimum(np.maximum(rows, firsts + 1), ends - 2), 1)
    for entry in (each for values in vectors.values() for each in entry_motions(values, spans)):
        if entry.reach and not entry.only_noise:
            before, own, after = entry.values[middle - 1], entry.values[middle], entry.values[middle + 1]
            low, high = _extremes(own.clip(np.minimum(before, after), np.maximum(before, after)), steps)
            still &= high - low <= entry.tolerance
            watched = True
    idle = still.copy()
    action = profiled_action(actions, vectors, episode_ends, action)
    roles = action.roles or ()
    for entry, role, rest in zip(entry_motions(actions, spans), roles, action.at_rest, strict=True):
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
    """Mark the rows that lie in a window of `steps` rows. `windows`, bool (rows,), marks each window's first row."""
    begun = np.cumsum(windows)
    return begun > np.concatenate([np.zeros(steps, int), begun[:-steps]])


def profiled_action(
    actions: np.ndarray, vectors: Mapping[str, np.ndarray], episode_ends: np.ndarray, action: Feature | None
) -> Feature:
    """Return `action` if it has roles, and otherwise the action of a robot profile that is fitted to the data."""
    if action and action.roles:
        return action
    observations = {name: Feature("vector", values.shape[1:]) for name, values in vectors.items()}
    spec = Spec(observations=observations, action=action or Feature("vector", actions.shape[1:]))
    return fit_profile(spec, vectors, actions, episode_spans(episode_ends)).action


def _extremes(column: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray]:
    """The minimum and the maximum of `column` in the window of `steps` rows that begins at each row."""
    low, high, covered = column.copy(), column.copy(), 1
    while covered < steps:
        shift = min(covered, steps - covered)
        low[:-shift], high[:-shift] = np.minimum(low[:-shift], low[shift:]), np.maximum(high[:-shift], high[shift:])
        covered += shift
    return low, high


LEAST_CHANGE = 0.1
"""A change in an observation is a signal to start if it exceeds this fraction of the entry's or the pixel's range."""
LEAST_DEPTH_CHANGE = 0.05
"""A change in a depth map is a signal to start if it exceeds this fraction of the median depth."""
LEAST_CLOUD_CHANGE = 0.02
"""A change in a point cloud is a signal to start if this fraction of its points enter or leave one grid cell."""
WAIT_NOISE_WIDTH = 8
"""A signal must also be this many times the median change from one step to the next."""
PICTURE_CELLS, CLOUD_CELLS = 64, 4
"""The number of cells along each side of the grid that a picture or a cloud is reduced to."""
SETTLING_STEPS = 3
"""This many of an episode's first readings may be left over from the episode before."""
FOLLOWING_STEPS = 4
"""A change is no signal if the robot's own motion changes the value as much within this many steps of starting."""


@dataclass(frozen=True)
class _Signals:
    values: np.ndarray
    """(rows, features): one observation, flattened, at each row of an episode's idle start and two later rows."""
    least_change: np.ndarray | float


def wait_ends(
    actions: np.ndarray,
    vectors: Mapping[str, np.ndarray],
    sensors: Mapping[str, tuple[str, ReadRows]],
    spans: np.ndarray,
    first_active: np.ndarray,
) -> np.ndarray:
    """Find the row at which each episode's wait ends, or its first row if there is no wait: int64 (episodes,).

    The robot waits if it sets off only after something that it observes has changed. The wait ends once the
    observations look as they do when the robot sets off. From then on the robot only idles.

    Args:
        actions: (steps, size).
        vectors: Each observed vector, (steps, size).
        sensors: The kind of each camera, depth camera and point cloud, and how to read its frames.
        spans: (episodes, 2), each episode's start and stop row.
        first_active: (episodes,), the row at which each episode's idle start ends.
    """
    ends = spans[:, 0].copy()
    if not len(idling := np.flatnonzero(first_active > spans[:, 0] + SETTLING_STEPS)):
        return ends
    tolerances = np.array([entry.tolerance for entry in entry_motions(actions, spans)])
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
    for entry in entry_motions(values, spans):
        yield np.inf if entry.only_noise else LEAST_CHANGE * (entry.reach if entry.switches else entry.size)


def _onset(actions: np.ndarray, idle_steps: int, tolerances: np.ndarray) -> int:
    """Find the step of an episode's first action that asks for motion. Its observation still shows the robot at rest.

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
    """Count the steps until the observation last differs from its value when the robot starts, `values[-2]`."""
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
    """Summarise each cloud by the fraction of its points, and of each colour, that lies in each cell of a grid."""
    box = np.stack([clouds[..., :3].min((0, 1)), clouds[..., :3].max((0, 1))], 1).tolist()
    colours = clouds[..., 3:] / max(np.abs(clouds[..., 3:]).max(initial=0), 1e-12)
    weights = np.concatenate([np.ones_like(clouds[..., :1]), colours], -1) / clouds.shape[1]
    fractions = [
        [np.histogramdd(cloud[:, :3], CLOUD_CELLS, box, weights=each)[0] for each in own.T]
        for cloud, own in zip(clouds, weights, strict=True)
    ]
    return _Signals(np.reshape(fractions, (len(clouds), -1)), LEAST_CLOUD_CHANGE)


_SIGNALS = {"image": _image_signals, "depth": _depth_signals, "points": _cloud_signals}
