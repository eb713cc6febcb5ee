"""Many episodes of the compiled simulator, any subset of which can be started, stepped or drawn."""

import gymnasium
import numpy as np
from numpy.typing import ArrayLike, NDArray

from pusht_sim import batch_checks, checks, geometry
from pusht_sim.compiled import frames
from pusht_sim.compiled.dynamics import Worlds
from pusht_sim.compiled.shading import SIZE
from pusht_sim.compiled.starts import sample_starts

FRAME_SHAPE = (SIZE, SIZE, 3)


class Batch:
    """`count` episodes with one goal. It has no step limit and ends no episode: the caller chooses which go on.

    `rows` is an array of episode indices, or None for all. Arguments and results have one entry for each of `rows`,
    and every result is a new array. With two `pushers`, a state is (7,) and an action (4,), and there are no frames.
    """

    def __init__(
        self, count: int, goal_pose: ArrayLike = geometry.GOAL_POSE, legacy: bool = True, *, pushers: int = 1
    ) -> None:
        self.count = batch_checks.as_count(count, "count")
        if pushers not in (1, 2):
            raise ValueError(f"pushers must be 1 or 2; got {pushers!r}")
        self.legacy, self.pushers = legacy, int(pushers)
        self._goal_pose = checks.as_goal_pose(goal_pose)
        self._worlds = Worlds(self.count, self._goal_pose, self.pushers)
        self._all = np.arange(self.count, dtype=np.int64)
        self._started = np.zeros(self.count, np.bool_)
        self._all_started = False

    @property
    def goal_pose(self) -> NDArray[np.float64]:
        """The goal's (x, y, angle)."""
        return np.array(self._goal_pose)

    def reset(self, seeds: ArrayLike, rows: ArrayLike | None = None) -> NDArray[np.float64]:
        """Start episodes where `PushTEnv.reset(seed=...)` does. Returns their coverage."""
        rows = self._rows(rows, distinct=True)
        starts = np.empty((len(rows), 2 * self.pushers + 3))
        sample_starts(batch_checks.as_seeds(seeds, len(rows)), starts)
        return self._place(rows, geometry.legacy_placement(starts) if self.legacy else starts)

    def restore(self, states: ArrayLike, rows: ArrayLike | None = None) -> NDArray[np.float64]:
        """Start episodes at rest in recorded (n, 5) states. Returns their coverage."""
        rows = self._rows(rows, distinct=True)
        return self._place(rows, batch_checks.as_states(states, len(rows), self.pushers))

    def step(self, rows: ArrayLike | None, actions: ArrayLike) -> NDArray[np.float64]:
        """Drive the pushers towards (n, 2) targets, clipped to the world, for one step. Returns the coverage."""
        rows = self._started_rows(rows, distinct=True)
        return self._worlds.step(rows, batch_checks.as_table(actions, "actions", (len(rows), 2 * self.pushers)))

    def states(self, rows: ArrayLike | None = None) -> NDArray[np.float64]:
        """Return the states, (n, 5): pusher x, y; block x, y; block angle modulo 2 pi."""
        rows = self._started_rows(rows, distinct=False)
        return self._worlds.states.copy() if rows is self._all else self._worlds.states.take(rows, axis=0)

    def draw(self, rows: ArrayLike | None = None) -> NDArray[np.uint8]:
        """Return RGB frames, (n, 96, 96, 3)."""
        if self.pushers > 1:
            raise ValueError("Compiled frames show one pusher: give these states to pusht_sim.drawing.draw instead")
        states = self.states(rows)
        pictures = np.empty((len(states), *FRAME_SHAPE), np.uint8)
        frames.draw(states, self._goal_pose, pictures)
        return pictures

    def _place(self, rows: NDArray[np.int64], states: NDArray[np.float64]) -> NDArray[np.float64]:
        coverage = self._worlds.place(rows, states)
        if not self._all_started:
            self._started[rows] = True
            self._all_started = bool(self._started.all())
        return coverage

    def _rows(self, rows: ArrayLike | None, *, distinct: bool) -> NDArray[np.int64]:
        return self._all if rows is None else batch_checks.as_rows(rows, self.count, distinct=distinct)

    def _started_rows(self, rows: ArrayLike | None, *, distinct: bool) -> NDArray[np.int64]:
        rows = self._rows(rows, distinct=distinct)
        if not (self._all_started or self._started[rows].all()):
            raise gymnasium.error.ResetNeeded("An episode has not started: call reset() first")
        return rows
