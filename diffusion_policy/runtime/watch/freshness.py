"""Noticing that a sensor has stopped. A picture may rest while the robot does, so each is judged by the others."""

from collections.abc import Mapping

import numpy as np

from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.spec import Feature, Spec

FROZEN_S, FEWEST_STEPS = 0.3, 4
"""A camera that is slower than the control loop repeats its frames for less than this."""
STALE_S, FEWEST_STALE_STEPS = 1.0, 24
"""A robot may take a while to follow its first command."""
MOVED_SHARE = 0.05
"""Of an entry's recorded range."""
SAMPLES = 4096
"""Of a frame's numbers. Only if these repeat are all compared."""


class Freshness:
    def __init__(self, spec: Spec, repeats: Mapping[str, int | None]) -> None:
        """`repeats` is how long each sensor's frames usually repeated in the demonstrations. None is for good."""
        rate, self._spec = spec.control_hz or 0, spec
        self._frozen_steps = {
            name: max(FEWEST_STEPS, round(FROZEN_S * rate), 2 * usual)
            for name in spec.sensors
            if (usual := repeats.get(name, 0)) is not None
        }
        # One of several may be a picture of the goal. If nothing says so, it has to be seen to change first.
        self._known_to_change = {name for name in spec.sensors if name in repeats or len(spec.sensors) == 1}
        self._stale_steps = max(FEWEST_STALE_STEPS, round(STALE_S * rate))
        self._least = {name: _least_motion(spec.observations[name]) for name in spec.vectors}
        self._least_command = _least_motion(spec.action)
        self._velocities = np.array(spec.action.moves)
        self.reset()

    def reset(self) -> None:
        self._since: dict[str, Arrays] = {}
        """For each feature, the observation in which it last changed."""
        self._repeats: dict[str, int] = {}
        self._live = set(self._known_to_change)
        self._first_action: np.ndarray | None = None
        """Since anything last changed."""
        self._fault: tuple[str, str] | None = None

    def fault(self, step: Arrays, last_action: np.ndarray | None) -> str | None:
        """Call it at every step. A fault lasts until what stopped changes again."""
        for name in (*self._spec.sensors, *self._spec.vectors):
            if name in self._since and _same(step[name], self._since[name][name]):
                self._repeats[name] += 1
            else:
                self._live |= {name} & self._since.keys()
                self._since[name], self._repeats[name] = step, 0
        unchanged = min(self._repeats.values())
        if not unchanged or self._first_action is None:
            self._first_action = last_action
        if self._fault and not self._repeats.get(self._fault[0], unchanged):
            self._fault = None
        for name, steps in self._frozen_steps.items():
            stopped = name in self._live and self._repeats[name] >= steps
            if stopped and not self._fault and self._moved(self._since[name], step):
                self._fault = name, f"{name!r} is frozen: it has not changed while the robot moved. Check the camera."
        if not self._fault and unchanged >= self._stale_steps and self._commanded(last_action):
            self._fault = (
                "",
                "The observations are stale: none has changed while actions were sent. Check the robot's connection.",
            )
        return self._fault[1] if self._fault else None

    def _moved(self, then: Arrays, now: Arrays) -> bool:
        return any((np.abs(now[name] - then[name]) > least).any() for name, least in self._least.items())

    def _commanded(self, action: np.ndarray | None) -> bool:
        if action is None or self._first_action is None:
            return False
        return bool((np.abs(action - np.where(self._velocities, 0, self._first_action)) > self._least_command).any())


def _least_motion(feature: Feature) -> np.ndarray | float:
    """An entry that hardly moved is measured by the livelier ones, or its noise would count as motion."""
    if not (feature.low and feature.high):
        return np.inf
    spans = np.subtract(feature.high, feature.low)
    return MOVED_SHARE * spans.clip(min=np.median(spans))


def _same(one: np.ndarray, other: np.ndarray) -> bool:
    stride = one.size // SAMPLES + 1
    return one.flat[::stride].tobytes() == other.flat[::stride].tobytes() and (
        stride == 1 or np.array_equal(one, other)
    )
