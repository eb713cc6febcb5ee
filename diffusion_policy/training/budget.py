"""A run's clock, and how much of its budget is spent."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from diffusion_policy.training.recipes.settings import RunSettings
from diffusion_policy.training.run_folder import Position

log = logging.getLogger(__name__)

CHECK_SHARE = 0.15
"""Under a budget in minutes, checks take at most about this share of it."""
CHECK_UPDATES = 150
"""A check without rollouts takes no longer than about this many updates."""
LOADING_SHARE, LOADING_S = 0.25, 10.0
"""Loading counts up to the larger of these, so that a first download cannot leave no time to train."""


class Budget:
    def __init__(self, position: Position, started: float, settings: RunSettings, most_steps: float) -> None:
        """`started` is the `time.monotonic()` from which this process's time counts."""
        self._position, self._checks, self._origin = position, settings.checks, started - position.elapsed_s
        self._steps, self._seconds = min(settings.steps or math.inf, most_steps), 60 * (settings.minutes or math.inf)
        self._rolls_out = bool(settings.rollouts)
        self.check_allowance_s = CHECK_SHARE * self._seconds / settings.checks
        self._loading_ends = started + max(LOADING_SHARE * self._seconds, LOADING_S)
        if (excess_s := time.monotonic() - self._loading_ends) > 0:
            log.warning("Loading was slow, so %.0f seconds of it do not count against --minutes.", excess_s)
            self._origin += excess_s

    def allows_loading(self) -> bool:
        """Whether loading that goes on beside the updates still counts against the budget."""
        return time.monotonic() < self._loading_ends

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._origin += time.monotonic() - began

    def elapsed_s(self) -> float:
        return time.monotonic() - self._origin

    def spent(self) -> float:
        by_time = 0.0
        if self._seconds < math.inf:
            # Until a check has been timed, keep back the most that it can take. The second is for saving and plotting.
            step = self._position.step
            most_s = math.inf if self._rolls_out or not step else CHECK_UPDATES * self.elapsed_s() / step
            reserve_s = min(1.3 * self._position.check_s or most_s, self.check_allowance_s) + 1
            by_time = self.elapsed_s() / max(self._seconds - reserve_s, self._seconds / 2)
        return max(self._position.step / self._steps, by_time)

    def take_due_check(self) -> bool:
        """Whether a check before the last one has come due since the previous call."""
        if self._position.checks_done < (due := int(self.spent() * self._checks)) < self._checks:
            self._position.checks_done = due
            return True
        return False
