"""Keeping what a simulator showed during practice, and cutting each episode into training windows."""

from collections.abc import Sequence

import numpy as np

from diffusion_policy.evaluation.rollout import Rollout
from diffusion_policy.improve.experience import Columns
from diffusion_policy.improve.guard import Guarded
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.simulator import Step
from diffusion_policy.transforms.base import ACTIONS, path_of

WINDOWS_WITH_FRAMES, WINDOWS_WITHOUT = 24, 48
"""About how many windows an episode gives. Drawing a frame costs as much as several steps of physics."""


def window_stride(spec: Spec, episode_steps: float, *, frames: bool) -> int:
    """The steps between windows. Where that is about as often, windows use the frames that plans need anyway."""
    stride = episode_steps / (WINDOWS_WITH_FRAMES if frames else WINDOWS_WITHOUT)
    if frames and spec.action_horizon <= 1.5 * stride:
        return spec.action_horizon * max(1, round(stride / spec.action_horizon))
    return max(1, round(stride))


class Recorder:
    """A simulator that keeps the latest batch's vectors at every step, and its frames where a window reads them."""

    def __init__(self, simulator: Guarded, spec: Spec) -> None:
        self._simulator, self._spec = simulator, spec
        self.stride, self.frames_kept, self.player_sees = 1, 0, True
        """The steps between windows, the frames of each, and whether the policy that plays reads any."""
        self._steps: list[tuple[np.ndarray, Arrays]] = []
        self._now: tuple[Arrays, bool] | None = None
        """The latest observation, and whether its frames were drawn for it."""

    def reset(self, seeds: Sequence[int]) -> None:
        self._steps, self._now = [], None
        self._simulator.reset(seeds)

    def observe(self, rows: np.ndarray) -> Arrays:
        return self._look(rows, draw=self.player_sees)

    def observe_without_drawing(self, rows: np.ndarray) -> Arrays:
        return self._look(rows, draw=False)

    def _keeps_frames(self) -> bool:
        return -len(self._steps) % self.stride < self.frames_kept

    def _look(self, rows: np.ndarray, *, draw: bool) -> Arrays:
        draw = draw or self._keeps_frames() or not self._steps
        if self._now is None or (draw and not self._now[1]):
            observe = self._simulator.observe if draw else self._simulator.observe_without_drawing
            self._now = observe(rows), draw
        return self._now[0]

    def step(self, rows: np.ndarray, actions: np.ndarray) -> Step:
        seen, dropped = self._look(rows, draw=False), () if self._keeps_frames() else self._spec.sensors
        self._steps.append((rows, {name: values for name, values in seen.items() if name not in dropped}))
        self._now = None
        return self._simulator.step(rows, actions)

    def snapshot(self, rows: np.ndarray) -> np.ndarray:
        return self._simulator.snapshot(rows)

    def close(self) -> None:
        self._simulator.close()

    def windows(self, row: int, rollout: Rollout, paths: Sequence[str]) -> Columns:
        steps = [
            {name: values[np.searchsorted(rows, row)] for name, values in seen.items()}
            for rows, seen in self._steps[: rollout.episode.length]
        ]
        return cut_windows(self._spec, steps, rollout.actions, self.stride, self.frames_kept, paths)


def cut_windows(
    spec: Spec, steps: list[Arrays], actions: np.ndarray, stride: int, frames: int, paths: Sequence[str]
) -> Columns:
    """One episode's windows: what was observed, with so many `frames`, the actions, and the `paths` of some vectors."""
    latest = np.arange(0, len(steps), stride)[:, None]
    window = (latest + np.arange(spec.pred_horizon) - spec.executed.start).clip(0, len(steps) - 1)
    history, columns = window[:, : spec.obs_horizon], {ACTIONS: actions[window]}
    for name in steps[0]:
        if name in spec.sensors:  # Older frames than the policy reads repeat the oldest that it does.
            drawn = np.maximum(history, latest - frames + 1)
            columns[name] = np.array([[steps[step][name] for step in each] for each in drawn.tolist()])
        else:
            values = np.array([each[name] for each in steps], None if name in spec.of_kind("text") else np.float32)
            columns |= {name: values[history]} | ({path_of(name): values[window]} if name in paths else {})
    return columns


def joined(episodes: Sequence[Columns]) -> tuple[Columns, np.ndarray]:
    """The windows of all the episodes, and how many each has."""
    columns = {name: np.concatenate([each[name] for each in episodes]) for name in next(iter(episodes), ())}
    return columns, np.array([len(each[ACTIONS]) for each in episodes], np.int64)
