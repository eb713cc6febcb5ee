"""What a policy would have planned along a recorded episode, and which alarms its controller would have raised."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from diffusion_policy.datasets.zarr.trials import Plans, TrialEvent
from diffusion_policy.errors import NonFiniteError, ObservationError
from diffusion_policy.runtime import served
from diffusion_policy.runtime.controller import Controller
from diffusion_policy.runtime.noise import Seed
from diffusion_policy.runtime.policy import Policy, about

NEVER_STALE_S = 1e9


class Planning:
    """Gives one episode's observations to a controller. It stands between that and the policy, to keep each plan."""

    def __init__(self, policy: Policy, seed: int) -> None:
        # The speed that a server asks of a robot does not hold for a recording.
        self._policy, self.spec, self.about = policy, policy.spec, about(policy) | {served.KEY: None}
        # No robot follows these actions, so the guards and the clock have nothing to judge.
        self._controller = Controller(self, seed, limits=False, check_observations=False, max_age_s=NEVER_STALE_S)
        self._step = 0
        self._plans: dict[int, np.ndarray] = {}
        self._alarms: list[TrialEvent] = []
        self._errors: dict[str, TrialEvent] = {}

    def predict(
        self, history: Mapping[str, ArrayLike], seed: Seed = None, *, full: bool = False, **options: Any
    ) -> np.ndarray:
        chunks = self._policy.predict(history, seed, full=True, **options)
        self._plans[self._step] = chunks[0].copy()
        return chunks if full else chunks[:, : self.spec.action_horizon]

    def observe(self, steps: np.ndarray, observations: Mapping[str, np.ndarray]) -> None:
        """Each observation is (steps, ...)."""
        logger = logging.getLogger(Controller.__module__)
        logger.addFilter(_silence)  # It would print each alarm, without saying of which episode.
        try:
            for row, self._step in enumerate(steps.tolist()):
                try:
                    self._controller.act({name: values[row] for name, values in observations.items()})
                except (ObservationError, NonFiniteError) as error:
                    self._errors.setdefault(str(error), TrialEvent(self._step, "error", str(error)))
                new = self._controller.alarms[len(self._alarms) :]
                self._alarms += [TrialEvent(self._step, "alarm", each.message, each.cause) for each in new]
        finally:
            logger.removeFilter(_silence)

    @property
    def plans(self) -> Plans:
        actions = np.reshape(list(self._plans.values()), (-1, self.spec.full_horizon, self.spec.action_size))
        return Plans(np.array(list(self._plans), np.int64), actions)

    @property
    def events(self) -> list[TrialEvent]:
        return [*self._alarms, *self._errors.values()]


def _silence(_: logging.LogRecord) -> bool:
    return False
