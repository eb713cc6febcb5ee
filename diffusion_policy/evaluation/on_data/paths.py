"""The paths that the robot took in some episodes of one task, aligned in time so that they can be compared."""

from collections.abc import Iterable

import numpy as np

from diffusion_policy.evaluation.on_data.replay import Replay
from diffusion_policy.transforms.other_episodes import warp

SHORTEST_STEPS = 12
AT_THE_OBJECTS = (0.25, 0.5)
"""The part of an episode, as fractions of its length, in which the robot is taken to be at the objects."""
UNDER_WAY = 0.1
"""A gripper that changes within this fraction of an episode only makes ready."""
STOP_DISTANCE, STOP_SPEED = 0.15, 0.3
"""The robot has stopped at something once it is this fraction of its path's extent from the start, and has slowed to
this fraction of its top speed so far."""
SMALLEST_SCALE = 0.3
"""An entry that hardly moves is not magnified: its scale is at least this fraction of the largest in its vector."""
TRUSTED_FIT = 0.5


def arm_entries(replay: Replay) -> list[int]:
    """The entries of the action that are plain positions, steps or velocities. A path is made of these."""
    action, joints = replay.spec.action, replay.parts().get("joints", [])
    return [entry for entry in joints if replay.roles[entry] and not action.rotation_at(entry)]


def answers(replay: Replay, entries: Iterable[int]) -> list[np.ndarray]:
    """The observed entries that answer these entries of the action, each as (steps, 1 or more)."""
    responses = replay.spec.action.responses
    return [
        replay.vectors[each.feature][:, slice(None) if each.index is None else [each.index]]
        for each in (responses[entry] for entry in entries if responses)
        if each
    ]


def by_task(replay: Replay) -> list[np.ndarray]:
    """The episodes of each instruction that are long enough to have a path."""
    starts, stops = replay.active.T
    episodes = np.flatnonzero(stops - starts >= SHORTEST_STEPS)
    tasks = replay.told.numbers[starts[episodes]] if replay.told else np.zeros(len(episodes))
    return [episodes[tasks == task] for task in np.unique(tasks)]


def _warped_rows(replay: Replay, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    every, scaled = np.concatenate(list(map(np.arange, starts, stops))), []
    for values in (replay.actions, *replay.vectors.values()):
        deviations = values[every].std(0, dtype=float)
        scaled.append(values[every] / np.maximum(deviations, SMALLEST_SCALE * deviations.max() or 1))
    steps = np.split(np.hstack(scaled), np.cumsum(stops - starts)[:-1])
    return starts + np.stack([warp(max(steps, key=len), each) for each in steps], 1)


class Paths:
    """A stage is a step of the longest episode. Each other one is stretched evenly to its length, or `warped`.

    Dynamic time warping matches the moments at which the robots are most alike, and so understates how paths differ.
    """

    def __init__(self, replay: Replay, episodes: np.ndarray, *, warped: bool) -> None:
        self._replay, self._entries = replay, arm_entries(replay)
        self._adds_up = np.array([role in ("step", "velocity") for role in replay.roles])
        starts, self._stops = replay.active[episodes].T
        starts = np.maximum(starts, replay.episode_start[starts] + 1)  # Each row needs an action before it.
        evenly = np.linspace(starts, self._stops - 1, (self._stops - starts).max()).round().astype(int)
        self.rows = _warped_rows(replay, starts, self._stops) if warped else evenly
        """(stages, episodes): the row of each episode at each stage."""
        self.places = np.stack([self._place(entry) for entry in self._entries], -1, dtype=float)
        """(stages, episodes, entries): where the robot is, in the units of its targets or of the sum of its steps."""
        self.at_the_objects = slice(*(round(share * len(self.rows)) for share in AT_THE_OBJECTS))
        self.extent = float(np.linalg.norm(np.ptp(self.places.mean(1), axis=0)))
        """The size of the mean path."""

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
        """The stage at which most episodes' grippers first change, once the robot is under way."""
        start, entries = round(UNDER_WAY * len(self.rows)), self._replay.parts().get("gripper", [])
        grips = np.median(self._replay.actions[:, entries][self.rows], axis=1)
        changed = (np.abs(grips[start:] - grips[start]) > np.ptp(grips, axis=0) / 2).any(1)
        return slice(stage := start + int(changed.argmax()), stage + 1) if changed.any() else None

    def first_stop(self) -> slice | None:
        """The stage at which the mean path first slows down, away from the start."""
        path = self.places.mean(1)
        speeds = np.linalg.norm(path[3:] - path[:-3], axis=1)
        away = np.linalg.norm(path[:-3] - path[0], axis=1) > STOP_DISTANCE * self.extent
        stopped = away & (speeds < STOP_SPEED * np.maximum.accumulate(speeds))
        return slice(stage := int(stopped.argmax()), stage + 1) if stopped.any() else None

    def mean_place(self, chunks: np.ndarray) -> np.ndarray:
        """(..., entries): the mean place along `chunks` (..., steps, action size), in the units of `places`."""
        return np.where(self._adds_up, chunks.cumsum(-2, dtype=float), chunks)[..., self._entries].mean(-2)

    def motion(self, stages: int) -> np.ndarray:
        """(stages, episodes, entries): how far the demonstrator moves over a chunk, from each of the first stages."""
        replay, rows = self._replay, self.rows[:stages]
        ahead = np.minimum(rows[..., None] + np.arange(replay.spec.full_horizon), self._stops[:, None] - 1)
        before = np.where(self._adds_up, 0, replay.actions[rows - 1])
        return self.mean_place(replay.actions[ahead] - before[:, :, None])
