"""The one imitation loop: update, log, check and save until the budget is spent."""

import logging
import math
import time
from dataclasses import replace
from typing import Any

from diffusion_policy.policy.checkpoint import save_checkpoint
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.tasks.task import Task
from diffusion_policy.terminal import progress_bar
from diffusion_policy.training.board import Board
from diffusion_policy.training.checks import describe, held_out_errors, quick_to_sample, selection_rollouts, warm_up
from diffusion_policy.training.curves import plot_curves
from diffusion_policy.training.interrupts import deferred_interrupts
from diffusion_policy.training.journal import Journal
from diffusion_policy.training.learner import Learner
from diffusion_policy.training.optimisation import learning_rate
from diffusion_policy.training.run_folder import RunFolder

log = logging.getLogger(__name__)

LOG_EVERY = 50


class Loop:
    def __init__(self, learner: Learner, task: Task | None, folder: RunFolder, started: float) -> None:
        self.learner, self.task, self.folder = learner, task, folder
        self.settings = settings = learner.settings
        steps_an_epoch = math.ceil(len(learner.data.training) / settings.batch_size)
        steps = min(settings.steps or math.inf, steps_an_epoch * (settings.epochs or math.inf))
        self.journal = Journal(
            folder, learner.restore, started, steps=steps, minutes=settings.minutes, checks=settings.checks
        )
        self.position = self.journal.position
        if settings.tensorboard and learner.team.leads:
            self.journal.board = Board(folder.path, self.position.step)
        self._rate, self._began = 0.0, time.monotonic()

    def run(self, *, progress: bool) -> None:
        journal, position, settings = self.journal, self.position, self.settings
        team = self.learner.team
        team.require_same(position.step, "how far the run has come", "Give every machine the same run folder.")
        if not team.leads:
            self._follow()
            return
        if self.task and settings.rollouts and not position.finished:
            warm_up(self.task, self.learner.data.spec)
        with deferred_interrupts() as interrupted, progress_bar("Training", 1.0, enabled=progress) as bar:
            while not position.finished and ((spent := journal.spent()) < 1 or position.step == 0):
                spent = min(spent, 0.999999)
                self._rate = learning_rate(settings, position.step, spent)
                team.leaders(True, self._rate)
                journal.count_update(self.learner.update(position.step, self._rate, spent))
                if position.step % LOG_EVERY == 0:
                    self._log_losses()
                if journal.take_due_check():
                    self._check(final=False)
                if interrupted.is_set():
                    self._save()
                    log.warning("Stopped at update %d. The policy is usable, and --resume goes on.", position.step)
                    team.leaders(False, 0)
                    raise KeyboardInterrupt
                if journal.save_is_due():
                    self._save()
                bar(spent, journal.note("loss", "score"))
            team.leaders(False, 0)
            if not position.finished:
                self._save()  # Rollouts can take a while, and a kill during them should not cost updates.
                self._check(final=True)
                position.finished = True
            self._save()
            bar(1.0, journal.note("loss", "score"))
        plot_curves(journal.records, self.folder.curves_file)
        if journal.board:
            journal.board.close()

    def _follow(self) -> None:
        """Update whenever the leader does, at its learning rate."""
        with deferred_interrupts():
            while (order := self.learner.team.leaders(False, 0))[0]:
                self.learner.update(self.position.step, order[1])
                self.position.step += 1

    def _log_losses(self) -> None:
        if self.journal.record_losses(learning_rate=self._rate) and self.learner.data.streams:
            self.journal.record({"data_wait_share": self.learner.data.waited_s / (time.monotonic() - self._began)})

    def _check(self, *, final: bool) -> None:
        self._log_losses()
        began = time.monotonic()
        policy = quick_to_sample(TorchPolicy(self.learner.average.network))
        figures: dict[str, Any] = held_out_errors(policy, self.learner.data, self.settings.holdout_windows)
        if self.task and self.settings.rollouts:
            deadline = began + self.journal.check_allowance_s()
            figures |= selection_rollouts(policy, self.task, self.settings.rollouts, deadline)
        if figures:
            self.journal.record(figures)
            log.info("Update %d: %s.", self.position.step, describe(figures))
        if not final:
            plot_curves(self.journal.records, self.folder.curves_file)
        self.position.check_s = time.monotonic() - began

    def _save(self) -> None:
        self._log_losses()
        self.journal.require_finite(self.learner.network.state_dict().values(), "weights")
        self.journal.save(self.learner.state(), self._save_policy, self.settings.save_every_s)

    def _save_policy(self, done: dict[str, Any]) -> None:
        network = self.learner.average.network
        network.config = replace(network.config, training=network.config.training | done)
        save_checkpoint(self.folder.checkpoint, network, network.config)
