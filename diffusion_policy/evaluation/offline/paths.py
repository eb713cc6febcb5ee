"""Diagnostics from recorded trajectories: the policy's reaction to object positions, camera delay, and coverage."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from diffusion_policy.evaluation.offline.replay import Replay
from diffusion_policy.models.augmentation.state import time_warp
from diffusion_policy.runtime.balancing import entry_scales
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.spec import DEFAULT_HZ

SHORTEST_STEPS = 12
AT_THE_OBJECTS = (0.25, 0.5)
"""The part of an episode, as fractions of its length, in which the robot is taken to be at the objects."""
UNDER_WAY = 0.1
"""Gripper changes in this first fraction of an episode count as preparation, not as a grasp."""
STOP_DISTANCE, STOP_SPEED = 0.15, 0.3
"""The robot counts as stopped at an object once it is `STOP_DISTANCE` times its path's extent from the start, and has
slowed to `STOP_SPEED` times its top speed so far."""
SMALLEST_SCALE = 0.3
"""The floor on an entry's scale, as a fraction of its vector's largest, so that near-constant entries stay small."""
TRUSTED_FIT = 0.5


def _arm_entries(replay: Replay) -> list[int]:
    """List the action's entries that make up a path: positions, steps or velocities, but no gripper or rotation."""
    action, joints = replay.spec.action, replay.parts().get("joints", [])
    return [entry for entry in joints if replay.roles[entry] and not action.rotation_at(entry)]


def _answering_values(replay: Replay, entries: Iterable[int]) -> list[np.ndarray]:
    """Return the state values that respond to the given action `entries`, as arrays of shape (steps, 1 or more)."""
    responses = replay.spec.action.responses
    return [
        replay.vectors[each.feature][:, slice(None) if each.index is None else [each.index]]
        for each in (responses[entry] for entry in entries if responses)
        if each
    ]


def _episodes_by_task(replay: Replay) -> list[np.ndarray]:
    """Return one array of episode indices for each instruction, without episodes of under `SHORTEST_STEPS` steps."""
    starts, stops = replay.active.T
    episodes = np.flatnonzero(stops - starts >= SHORTEST_STEPS)
    tasks = replay.instructions.numbers[starts[episodes]] if replay.instructions else np.zeros(len(episodes))
    return [episodes[tasks == task] for task in np.unique(tasks)]


def _warped_rows(replay: Replay, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    every, scaled = np.concatenate(list(map(np.arange, starts, stops))), []
    for values in (replay.actions, *replay.vectors.values()):
        scales = entry_scales(values[every].std(0, dtype=float), 1, fraction=SMALLEST_SCALE)
        scaled.append(values[every] / np.where(scales > 0, scales, 1))
    steps = np.split(np.hstack(scaled), np.cumsum(stops - starts)[:-1])
    return starts + np.stack([time_warp(max(steps, key=len), each) for each in steps], 1)


class _Paths:
    """The paths that the robot took in some episodes of one task, aligned in time so that they can be compared.

    A stage is a timestep of the longest episode. The other episodes are stretched evenly to its length or, if `warped`,
    aligned by dynamic time warping, which matches their most similar timesteps and so understates their differences.
    """

    def __init__(self, replay: Replay, episodes: np.ndarray, *, warped: bool) -> None:
        self._replay, self._entries = replay, _arm_entries(replay)
        self._adds_up = np.array([role in ("step", "velocity") for role in replay.roles])
        starts, self._stops = replay.active[episodes].T
        starts = np.maximum(starts, replay.episode_start[starts] + 1)  # Each row needs an action before it.
        evenly = np.linspace(starts, self._stops - 1, (self._stops - starts).max()).round().astype(int)
        self.rows = _warped_rows(replay, starts, self._stops) if warped else evenly
        """The dataset row of each episode at each stage, (stages, episodes)."""
        self.places = np.stack([self._place(entry) for entry in self._entries], -1, dtype=float)
        """The robot's position, (stages, episodes, entries), in action units. Delta actions are accumulated."""
        self.at_the_objects = slice(*(round(fraction * len(self.rows)) for fraction in AT_THE_OBJECTS))
        self.extent = float(np.linalg.norm(np.ptp(self.places.mean(1), axis=0)))
        """The diagonal of the mean path's bounding box, in the units of `places`."""

    def _place(self, entry: int) -> np.ndarray:
        replay, action = self._replay, self._replay.spec.action
        if not self._adds_up[entry]:
            return replay.actions[self.rows, entry]
        response = action.responses[entry] if action.responses else None
        if response and response.index is not None and not response.frame and response.fit > TRUSTED_FIT:
            return replay.vectors[response.feature][self.rows, response.index] / response.scale
        so_far = np.cumsum(replay.actions[:, entry] - action.at_rest[entry], dtype=float)
        return so_far[self.rows] - so_far[self.rows[0]]

    def first_grasp(self) -> slice | None:
        """Find the first stage after `UNDER_WAY` at which the median gripper action has moved by half its range."""
        start, entries = round(UNDER_WAY * len(self.rows)), self._replay.parts().get("gripper", [])
        grips = np.median(self._replay.actions[:, entries][self.rows], axis=1)
        changed = (np.abs(grips[start:] - grips[start]) > np.ptp(grips, axis=0) / 2).any(1)
        return slice(stage := start + int(changed.argmax()), stage + 1) if changed.any() else None

    def first_stop(self) -> slice | None:
        """Find the aligned timestep at which the robot, averaged over episodes, first pauses after it has set off."""
        path = self.places.mean(1)
        speeds = np.linalg.norm(path[3:] - path[:-3], axis=1)
        away = np.linalg.norm(path[:-3] - path[0], axis=1) > STOP_DISTANCE * self.extent
        stopped = away & (speeds < STOP_SPEED * np.maximum.accumulate(speeds))
        return slice(stage := int(stopped.argmax()), stage + 1) if stopped.any() else None

    def mean_place(self, chunks: np.ndarray) -> np.ndarray:
        """Return the mean position (..., entries) that `chunks` (..., steps, action size) command, as in `places`."""
        return np.where(self._adds_up, chunks.cumsum(-2, dtype=float), chunks)[..., self._entries].mean(-2)

    def motion(self, stages: int) -> np.ndarray:
        """Return the mean displacement over the recorded chunk at each of the first `stages` stages.

        The result is (stages, episodes, entries), in the units of `places`.
        """
        replay, rows = self._replay, self.rows[:stages]
        ahead = np.minimum(rows[..., None] + np.arange(replay.spec.full_horizon), self._stops[:, None] - 1)
        before = np.where(self._adds_up, 0, replay.actions[rows - 1])
        return self.mean_place(replay.actions[ahead] - before[:, :, None])


MOST_PARTNERS, MOMENTS = 10, 3
STILL_TOGETHER = 0.15
"""Scenes are swapped between episodes only until the robots' positions differ by this fraction of their later
difference (z in `measure_reaction`). After that, the arm's own position in a frame would reveal z."""
LEAST_SPREAD = 0.04
"""If the paths' spread falls to this fraction of their extent, the objects are taken to lie in the same place in every
episode, and the reaction to them cannot be measured."""
LEAST_CORRELATION, ENTRY_CORRELATION = 0.3, 0.7
"""Thresholds on the correlation between early motion and later position (x and z in `measure_reaction`). If it is below
`LEAST_CORRELATION` overall, only the action entries whose own exceeds `ENTRY_CORRELATION` are used."""
OWN_FIT = 0.8
"""A state entry describes the robot, not the scene, if the entries that respond to the action linearly explain at least
this fraction of its variance."""


@dataclass(frozen=True)
class Reaction:
    gain: float
    episodes: int
    """The number of episodes whose scenes were shown to the policy together with other episodes' robot states."""
    unseen: bool
    """Whether all of the episodes that supplied a scene were held out from training."""


def measure_reaction(replay: Replay, most_episodes: int) -> Reaction | None:
    """Measure whether the policy reacts to where the objects are, without labels. None if the data cannot tell.

    Early in two episodes a and b of one task, the robot stands in about the same place, and the objects do not. Where
    the robot goes later tells where they lay. So for many such pairs, with a unseen in training if possible, let

        z = (where the robot goes later in a) - (the same in b),
        x = (the demonstrator's motion over the next chunk in a) - (the same in b),
        y = (the policy's motion, given the robot of b and the scene of a) - (its motion, given all of b).

    The gain is sum(y . z) / sum(x . z): 1 if the policy turns towards the objects as far as the demonstrator did, and 0
    if it is blind. Projecting on z drops a person's tremor and haste, which are in x and which no policy could foresee.
    """
    tasks = [episodes for episodes in _episodes_by_task(replay) if len(episodes) > 2]
    if not (tasks and _arm_entries(replay) and (replay.spec.sensors or any(replay.spec.action.responses or ()))):
        return None
    usable = np.concatenate(tasks)
    unseen = usable[~replay.trained[usable]] if replay.held_out else usable[:0]
    starts = np.sort(replay.active[unseen if len(unseen) else usable, 0])
    shown, sums = replay.episode_of[replay.spread(starts, most_episodes)], []
    for episodes in tasks:
        if len(own := np.intersect1d(episodes, shown)):
            partners = np.random.default_rng(0).permutation(np.setdiff1d(episodes, shown))[:MOST_PARTNERS]
            paths = _Paths(replay, np.concatenate([own, partners]), warped=True)
            # A short reach is over before the usual part of the episode. Then a grasp or a stop marks the object.
            stages = filter(None, [paths.at_the_objects, paths.first_grasp(), paths.first_stop()])
            tried = (_swap_scenes(replay, paths, len(own), at) for at in stages)
            sums += next(filter(None, tried), [])
    policy, demonstrator = np.reshape(sums, (-1, 2)).sum(0)
    return Reaction(float(policy / demonstrator), len(sums), bool(len(unseen))) if demonstrator > 0 else None


def _swap_scenes(replay: Replay, paths: _Paths, shown: int, at_the_objects: slice) -> list[np.ndarray]:
    """Return the sums (y . z, x . z) of `measure_reaction` for each of the first `shown` episodes of `paths`.

    `at_the_objects` selects the stages at which z is measured. The list is empty if the paths do not reveal the
    objects' positions.
    """
    places = paths.places - paths.places.mean(1, keepdims=True)
    later = places[at_the_objects]
    z = later.mean(0)
    parted = (places * z).sum((1, 2)) > STILL_TOGETHER * np.square(z).sum()
    x = paths.motion(max(1, int(parted.argmax())))
    x -= x.mean(1, keepdims=True)
    if (turning := (x * z).sum((1, 2))).max() <= 0:
        return []
    telling = np.flatnonzero(turning >= turning.max() / 2)
    stages = np.unique(telling[np.linspace(0, len(telling) - 1, MOMENTS).round().astype(int)])
    if _correlation(x[stages], z, axis=None) < LEAST_CORRELATION:  # One erratic entry may hide the others.
        kept = _correlation(x[stages], z, axis=(0, 1)) > ENTRY_CORRELATION
        z, later = z * kept, later * kept
    in_one_place = np.sqrt(np.square(later).sum(2).mean(1).min()) <= LEAST_SPREAD * paths.extent
    scattered = np.square(places[stages]).sum() > len(stages) * np.square(z).sum()  # Robots vary more than objects.
    if in_one_place or scattered:
        return []

    scene, sums = _scene_inputs(replay, paths.rows[: at_the_objects.start].ravel()), np.zeros((shown, 2))
    for stage in stages:
        now, history = replay.history(paths.rows[stage])
        if len(now) < len(z):  # A depth frame or a cloud is empty.
            continue
        seeds = np.full(len(now), stage)  # The same sampling noise for all, so that only the scene differs.
        plain = replay.policy.predict(history, seed=seeds, full=True)
        for a in range(shown):
            swapped = {name: np.where(which, history[name][a], history[name]) for name, which in scene.items()}
            y = paths.mean_place(replay.policy.predict(history | swapped, seed=seeds, full=True) - plain)
            sums[a] += (y * (z[a] - z)).sum(), ((x[stage, a] - x[stage]) * (z[a] - z)).sum()
    return list(sums)


def _correlation(x: np.ndarray, z: np.ndarray, axis: tuple[int, ...] | None) -> np.ndarray:
    """Correlate `x` (stages, episodes, entries) with `z` (episodes, entries). Both are centred over the episodes."""
    z = np.broadcast_to(z, x.shape)
    return (x * z).sum(axis) / (np.sqrt(np.square(x).sum(axis) * np.square(z).sum(axis)) + 1e-30)


def _scene_inputs(replay: Replay, rows: np.ndarray) -> Arrays:
    """Return a boolean mask for each observation, True where it describes the scene and not the robot.

    `rows` are dataset rows from before the objects move. Cameras and other sensors count wholly as scene.
    """
    scene = {name: np.array(True) for name in replay.spec.sensors}
    if answering := _answering_values(replay, range(replay.spec.action_size)):
        robot = np.hstack([each[rows] - each[rows].mean(0, dtype=float) for each in answering])
        for name, values in replay.vectors.items():
            centred = values[rows] - values[rows].mean(0, dtype=float)
            unexplained = centred - robot @ np.linalg.lstsq(robot, centred, rcond=None)[0]
            scene[name] = np.square(unexplained).sum(0) > (1 - OWN_FIT) * np.square(centred).sum(0)
    return scene


EPISODES, MOST_STEPS, BLOCK_STEPS, SIDE_PIXELS = 4, 200, 32, 64
HARMLESS_S, HARMLESS_STEPS, LONGEST_S = 0.15, 3, 1.0
"""A camera delay of up to `HARMLESS_S` seconds or `HARMLESS_STEPS` steps is normal. The search ends at `LONGEST_S`."""
LEAST_DELAY_CORRELATION, LEAST_GAIN = 0.45, 0.25
"""A camera delay is reported if arm speed and image change correlate above `LEAST_DELAY_CORRELATION` at that delay, and
by `LEAST_GAIN` more than at any harmless delay."""


def camera_delays(replay: Replay) -> dict[str, int]:
    """Find the cameras whose frames were recorded clearly later than the state, with each one's delay in steps.

    An image changes most when the arm moves fastest, so the delay is the lag at which image change and speed correlate
    best. Errors on held-out episodes cannot show this fault, since those episodes have it too.
    """
    hz, (starts, stops) = replay.spec.control_hz or DEFAULT_HZ, replay.active.T
    lengths = np.minimum(stops - starts, MOST_STEPS)
    episodes = np.flatnonzero(lengths >= np.median(lengths))[:EPISODES]
    harmless = max(round(HARMLESS_S * hz), HARMLESS_STEPS)
    longest = min(round(LONGEST_S * hz), int(lengths[episodes].min()) // 3)
    if longest <= harmless or not (arm := _answering_values(replay, _arm_entries(replay))):
        return {}
    spans = [slice(int(starts[each]), int(starts[each] + lengths[each])) for each in episodes]
    states, delays = np.hstack(arm), {}
    speeds = [np.linalg.norm(_changes(states[span]), axis=1) for span in spans]
    for name in replay.spec.images:
        changes = [np.abs(_changes(_small_frames(replay, name, span))).mean((1, 2)) for span in spans]
        agreement = np.array([_delay_correlation(speeds, changes, delay) for delay in range(longest + 1)])
        if agreement.max() > max(LEAST_DELAY_CORRELATION, agreement[: harmless + 1].max() + LEAST_GAIN):
            delays[name] = int(agreement.argmax())
    return delays


def _small_frames(replay: Replay, name: str, span: slice) -> np.ndarray:
    """Read a camera's frames in `span`, subsampled and in grey: float32 (steps, height, width)."""
    key = replay.layout.observations[name].selection.parts[0].key
    stride = max(1, max(replay.spec.observations[name].shape[:2]) // SIDE_PIXELS)
    firsts = range(span.start, span.stop, BLOCK_STEPS)
    blocks = (replay.source.read(key, first, min(first + BLOCK_STEPS, span.stop)) for first in firsts)
    return np.concatenate([each[:, ::stride, ::stride].mean(-1, dtype=np.float32) for each in blocks])


def _changes(values: np.ndarray) -> np.ndarray:
    """Return the differences over two timesteps, not one, since a slow camera repeats each frame."""
    return values[2:] - values[:-2]


def _delay_correlation(speeds: list[np.ndarray], changes: list[np.ndarray], delay: int) -> float:
    """Correlate the arm's speed with the change of the picture `delay` steps later, over all episodes."""
    earlier, later = [each[: len(each) - delay] for each in speeds], [each[delay:] for each in changes]
    x, y = (np.concatenate([each - each.mean() for each in series]) for series in (earlier, later))
    return float(x @ y / (np.linalg.norm(x) * np.linalg.norm(y) or 1))


MOST_EPISODES, MOST_TASKS = 500, 8


@dataclass(frozen=True)
class Coverage:
    """How closely the demonstrations cover the places that a task takes the robot to. The policy plays no part."""

    episodes: int
    """The number of the task's episodes in this data that the policy was trained on."""
    gap: float
    """The mean distance from an episode to the nearest other, as a fraction of the extent of the robot's path."""


def measure_coverage(replay: Replay) -> Coverage | None:
    """Return the coverage of the task with the sparsest training episodes, or None if no task can be measured.

    Episodes are compared by the robot's position at the objects and at the episode's end.
    """
    if not _arm_entries(replay):
        return None
    tasks = sorted((each[replay.trained[each]] for each in _episodes_by_task(replay)), key=len)
    found = []
    for episodes in [each for each in tasks if len(each) > 1][:MOST_TASKS]:
        paths = _Paths(replay, episodes[:MOST_EPISODES], warped=False)
        points = np.hstack([paths.places[paths.at_the_objects].mean(0), paths.places[-1]])
        distances = np.linalg.norm(points[:, None] - points, axis=-1) / 2**0.5
        if paths.extent:
            found.append(Coverage(len(episodes), float(np.sort(distances)[:, 1].mean()) / paths.extent))
    return max(found, key=lambda each: each.gap, default=None)
