"""A run's life, for imitation and for practice: update, log, check and save until the budget is spent."""

import logging
import math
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
from diffusion_policy.policy.checkpoint import save_checkpoint
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.tasks.task import Task
from diffusion_policy.terminal import progress_bar
from diffusion_policy.training.budget import Budget
from diffusion_policy.training.card import model_card
from diffusion_policy.training.checks import SelectionRollouts, describe
from diffusion_policy.training.curves import Panels, plot_curves
from diffusion_policy.training.interrupts import deferred_interrupts
from diffusion_policy.training.metrics import MetricsLog
from diffusion_policy.training.recipes.settings import RunSettings
from diffusion_policy.training.run_folder import RunFolder
from diffusion_policy.training.state import Resumable

log = logging.getLogger(__name__)

SAVE_SHARE = 0.05
"""Saves take at most about this share of the time."""


@dataclass(frozen=True)
class Run:
    policy: TorchPolicy = field(repr=False)
    out: Path
    steps: int
    metrics: list[dict[str, Any]] = field(repr=False)
    """The lines of `metrics.jsonl`."""


class RunLoop(ABC):
    """If the folder holds a run, it goes on from there. Call `spend`, and then `finish`."""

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
        self.budget, self.metrics = Budget(self.position, started, settings, most_steps), MetricsLog(records)
        self.rollouts = SelectionRollouts(task, settings.rollouts) if task and settings.rollouts else None
        self._save_at_s = self.position.elapsed_s

    @abstractmethod
    def update(self, spent: float) -> dict[str, Tensor]:
        """With this share of the budget gone. Returns the losses, or none if it had to wait."""

    @abstractmethod
    def policy(self) -> TorchPolicy: ...

    @abstractmethod
    def figures(self) -> dict[str, Any]:
        """To log beside the losses."""

    def validate(self) -> tuple[TorchPolicy, dict[str, Any]]:
        """The policy to roll out, and what was measured without a simulator."""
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
        """Metrics, resume state, policy: in this order, a kill between any two of them loses nothing."""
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
        self._save_at_s = self.budget.elapsed_s() + (every_s and max(every_s, (time.monotonic() - began) / SAVE_SHARE))
        return TorchPolicy(network, folder=self.folder.checkpoint)

    def _require_finite(self, tensors: Iterable[Tensor], what: str) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise NonFiniteError(
                f"The {what} became NaN or infinite by update {self.position.step}. The last save is untouched. "
                "Start a new run with a lower --learning-rate."
            )


@contextmanager
def torch_state(threads: int | None, device: torch.device) -> Iterator[None]:
    """Set the thread count. Afterwards, put that and the caller's random numbers back.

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
