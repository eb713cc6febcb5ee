"""The loop of a run, for imitation and for practice: update, log, check and save until the budget is spent."""

import logging
import math
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import ThreadpoolController
from torch import Tensor

from diffusion_policy.errors import NonFiniteError
from diffusion_policy.memory import reusing_freed_memory
from diffusion_policy.models.checkpoint import save_checkpoint
from diffusion_policy.models.torch_policy import TorchPolicy
from diffusion_policy.tasks.task import Task
from diffusion_policy.terminal import progress_bar
from diffusion_policy.training.metrics import MetricsLog, Panels, SelectionRollouts, describe, plot_curves
from diffusion_policy.training.recipes.settings import RunSettings
from diffusion_policy.training.run_folder import Position, RunFolder, model_card
from diffusion_policy.training.step import Resumable

log = logging.getLogger(__name__)


CHECK_FRACTION = 0.15
"""Under a budget in minutes, checks take at most about this fraction of it."""
CHECK_UPDATES = 150
"""A check without rollouts takes no longer than about this many updates."""
LOADING_FRACTION, LOADING_S = 0.25, 10.0
"""At most this fraction of the budget or these seconds, whichever is more, are charged for loading, so that a first
download leaves time to train."""
SAVE_FRACTION = 0.05
"""Saves take at most about this fraction of the time."""


class Budget:
    """A run's clock, and how much of its budget in updates or minutes is spent."""

    def __init__(
        self, position: Position, started: float, settings: RunSettings, most_steps: float, *, rolls_out: bool
    ) -> None:
        """`started` is the `time.monotonic()` from which time counts. `rolls_out` says whether checks play episodes."""
        self._position, self._checks, self._origin = position, settings.checks, started - position.elapsed_s
        self._steps, self._seconds = min(settings.steps or math.inf, most_steps), 60 * (settings.minutes or math.inf)
        self._rolls_out = rolls_out
        self.check_allowance_s = CHECK_FRACTION * self._seconds / settings.checks
        self._loading_ends = started + max(LOADING_FRACTION * self._seconds, LOADING_S)
        if (excess_s := time.monotonic() - self._loading_ends) > 0:
            log.warning("Loading was slow, so %.0f seconds of it do not count against --minutes.", excess_s)
            self._origin += excess_s

    def allows_loading(self) -> bool:
        """Whether the loading allowance still lasts, so that background decoding counts against the budget."""
        return time.monotonic() < self._loading_ends

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._origin += time.monotonic() - began

    def elapsed_s(self) -> float:
        return time.monotonic() - self._origin

    def spent(self) -> float:
        """The fraction of the tightest budget that is gone."""
        by_time = 0.0
        if self._seconds < math.inf:
            # Reserve time for the last check (its upper bound until one is timed), plus 1 s for saving and plotting.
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


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """Let Ctrl-C wait for the end of an update, so that what is saved is consistent.

    Yields an event that the first SIGINT or SIGTERM sets. A second one interrupts at once.
    """
    requested = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield requested
        return

    def handle(*_: object) -> None:
        if requested.is_set():
            raise KeyboardInterrupt
        requested.set()

    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


@dataclass(frozen=True)
class Run:
    policy: TorchPolicy = field(repr=False)
    out: Path
    steps: int
    metrics: list[dict[str, Any]] = field(repr=False)
    """The lines of `metrics.jsonl`."""


class RunLoop(ABC):
    """A run's loop. If the folder holds a run, the loop goes on from there. Call `spend`, and then `finish`."""

    label: str
    log_every: int
    shown: tuple[str, ...]
    """The metrics beside the progress bar."""
    panels: Panels

    def __init__(
        self,
        learner: Resumable,
        settings: RunSettings,
        task: Task | None,
        folder: RunFolder,
        started: float,
        most_steps: float = math.inf,
    ) -> None:
        self._learner, self._settings, self.folder = learner, settings, folder
        self.position, records = folder.resume(learner.restore)
        self.rollouts = SelectionRollouts(task, settings.rollouts) if task and settings.rollouts else None
        self.budget = Budget(self.position, started, settings, most_steps, rolls_out=self.rollouts is not None)
        self.metrics = MetricsLog(records)
        self._save_at_s = self.position.elapsed_s

    @abstractmethod
    def update(self, spent: float) -> dict[str, Tensor]:
        """Make one update at the fraction `spent` of the budget. Returns the losses, or {} if it only waited."""

    @abstractmethod
    def policy(self) -> TorchPolicy: ...

    @abstractmethod
    def figures(self) -> dict[str, Any]:
        """The metrics to log beside the losses."""

    def validate(self) -> tuple[TorchPolicy, dict[str, Any]]:
        """Return the policy to roll out, and the metrics that need no simulator."""
        return self.policy(), {}

    def spend(self, *, progress: bool) -> None:
        position = self.position
        if self._settings.tensorboard:
            self.metrics.open_tensorboard(self.folder.path, position.step)
        with deferred_interrupts() as interrupted, progress_bar(self.label, 1.0, enabled=progress) as bar:
            while (spent := self.budget.spent()) < 1 or position.step == 0:
                if losses := self.update(min(spent, 0.999999)):
                    position.step += 1
                    self.metrics.add_losses(losses)
                    if position.step % self.log_every == 0:
                        self._log()
                    if self.budget.take_due_check():
                        self._check()
                if position.step and (interrupted.is_set() or (losses and self.budget.elapsed_s() >= self._save_at_s)):
                    self._save()
                if interrupted.is_set():
                    if position.step:
                        log.warning("Stopped at update %d. The policy is usable, and --resume goes on.", position.step)
                    raise KeyboardInterrupt
                figures = [f"{key} {self.metrics.latest[key]:.3f}" for key in self.shown if key in self.metrics.latest]
                bar(spent, "  ".join([f"update {position.step}", *figures]))
            self._save()  # The last check can take a while, and a kill during it should not cost updates.

    def finish(self) -> Run:
        with deferred_interrupts():
            if not self.position.finished:
                self._check()
                self.position.finished = True
            policy = self._save()
            self.folder.write_card(model_card(policy.config, self.metrics.latest))
        return Run(policy, self.folder.path, self.position.step, self.metrics.records)

    def close(self) -> None:
        self.metrics.close()
        if self.rollouts:
            self.rollouts.close()

    def _log(self) -> None:
        if losses := self.metrics.take_losses():
            self._require_finite(losses.values(), "loss")
            figures = {name: loss.item() for name, loss in losses.items()} | self.figures()
            self.metrics.record(self.position.step, self.budget.elapsed_s(), figures)

    def _check(self) -> None:
        self._log()
        began = time.monotonic()
        policy, figures = self.validate()
        if self.rollouts:
            figures |= self.rollouts.play(policy, began + self.budget.check_allowance_s)
        if figures:
            self.metrics.record(self.position.step, self.budget.elapsed_s(), figures)
            log.info("Update %d: %s.", self.position.step, describe(figures))
        plot_curves(self.metrics.records, self.folder.curves_file, self.panels)
        self.position.check_s = time.monotonic() - began

    def _save(self) -> TorchPolicy:
        """Save the metrics, the resume state and the policy. In this order, a kill between any two loses nothing."""
        self._log()
        began, position, state = time.monotonic(), self.position, self._learner.state()
        self._require_finite((value for name, value in state.items() if name.startswith("live/")), "weights")
        if not position.finished:
            position.elapsed_s = self.budget.elapsed_s()
        self.folder.write_metrics(self.metrics.records)
        self.folder.write_state(state, position)
        network = self.policy().network
        done = {"updates": position.step, "minutes": round(position.elapsed_s / 60, 2), "finished": position.finished}
        network.config = replace(network.config, training=network.config.training | done)
        save_checkpoint(self.folder.checkpoint, network)
        every_s = self._settings.save_every_s
        self._save_at_s = self.budget.elapsed_s() + (
            every_s and max(every_s, (time.monotonic() - began) / SAVE_FRACTION)
        )
        return TorchPolicy(network, folder=self.folder.checkpoint)

    def _require_finite(self, tensors: Iterable[Tensor], what: str) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise NonFiniteError(
                f"The {what} became NaN or infinite by update {self.position.step}. The last save is untouched. "
                "Start a new run with a lower --learning-rate."
            )


@contextmanager
def torch_state(threads: int | None, device: torch.device) -> Iterator[None]:
    """Set torch's thread count, and on exit restore it and the caller's random number generator state.

    NumPy gets one thread. Its matrices here are small, and its threads spin while they wait for a core that is decoding
    videos, which makes registering a frame ten times as slow.
    """
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        devices = [device] if device.type == "cuda" else []
        with (
            torch.random.fork_rng(devices=devices),
            torch.enable_grad(),
            reusing_freed_memory(),
            ThreadpoolController().select(prefix="libscipy_openblas").limit(limits=1),
        ):
            yield
    finally:
        torch.set_num_threads(before)
