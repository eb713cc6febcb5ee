"""The one practice loop: collect, update, check and save until the budget is spent."""

import logging
import time
from dataclasses import replace
from typing import Any

from diffusion_policy.improve.actor import Weights
from diffusion_policy.improve.learner import Learner
from diffusion_policy.improve.pool import Pool
from diffusion_policy.improve.tally import Tally
from diffusion_policy.policy.checkpoint import save_checkpoint
from diffusion_policy.policy.network import PolicyNetwork
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.tasks.task import Task
from diffusion_policy.terminal import progress_bar
from diffusion_policy.training.checks import describe, selection_rollouts
from diffusion_policy.training.curves import PRACTICE_PANELS, REWARD_PANEL, plot_curves
from diffusion_policy.training.interrupts import deferred_interrupts
from diffusion_policy.training.journal import Journal

log = logging.getLogger(__name__)

LOG_EVERY = 100


class PracticeLoop:
    def __init__(self, learner: Learner, network: PolicyNetwork, task: Task, journal: Journal) -> None:
        self.learner, self.network, self.task, self.journal = learner, network, task, journal
        self.settings, self.position = learner.settings, journal.position
        self._tally, self._spent, self._replaced = Tally(journal.latest), 0.0, 0

    def run(self, pool: Pool, *, progress: bool) -> None:
        journal, position, learner = self.journal, self.position, self.learner
        with deferred_interrupts() as interrupted, progress_bar("Practising", 1.0, enabled=progress) as bar:
            while (spent := journal.spent()) < 1 or position.step == 0:
                self._spent = min(spent, 1.0)
                if learner.hungry or learner.hoards:
                    self._collect(pool)
                if not learner.hungry:
                    journal.count_update(learner.update(self._spent))
                    if position.step % LOG_EVERY == 0:
                        self._log()
                    if journal.take_due_check():
                        self._check()
                    if journal.save_is_due():
                        self._save()
                if interrupted.is_set():
                    if position.step:
                        self._save()
                        log.warning("Stopped at update %d. The policy is usable, and --resume goes on.", position.step)
                    raise KeyboardInterrupt
                bar(spent, journal.note("practice_success" if self.task.success() else "practice_total_reward"))
            self._save()

    def finish(self) -> TorchPolicy:
        """The last check and save. By now the actors have given their cores back."""
        if not self.position.finished:
            self._check()
            self.position.finished = True
        self._save()
        return self._policy()

    def _collect(self, pool: Pool) -> None:
        began, waits = time.monotonic(), self.learner.hungry
        rounds = pool.collect(self._weights, wait=waits)
        self._tally.waited_s += waits * (time.monotonic() - began)
        self._replaced = pool.replaced
        for experience in rounds:
            self._tally.add(experience, self.position.step)
            self.learner.absorb(experience)

    def _weights(self) -> Weights:
        arrays = {name: value.cpu().numpy().copy() for name, value in self.learner.acting.state_dict().items()}
        return Weights(arrays, self.position.step, self._spent)

    def _log(self) -> None:
        if self.journal.record_losses(learning_rate=self.learner.learning_rate(self._spent)):
            self.journal.record(self._tally.take() | {"actors_replaced": self._replaced})

    def _policy(self) -> TorchPolicy:
        assert self.network.chooser is not None
        self.network.chooser.load_state_dict(self.learner.average.chooser.state_dict())
        return TorchPolicy(self.network, folder=self.journal.folder.checkpoint)

    def _check(self) -> None:
        self._log()
        began = time.monotonic()
        if self.settings.rollouts:
            deadline = began + self.journal.check_allowance_s()
            if figures := selection_rollouts(self._policy(), self.task, self.settings.rollouts, deadline):
                self.journal.record(figures)
                extra = "mean length {mean_length:.0f}, total reward {mean_total_reward:.4g}".format(**figures)
                log.info("Update %d: %s; %s.", self.position.step, describe(figures), extra)
        # Where success is what pays, the environment's own reward may well fall as episodes get shorter.
        hidden = REWARD_PANEL if self.settings.reward == "success" else None
        panels = {title: series for title, series in PRACTICE_PANELS.items() if title != hidden}
        plot_curves(self.journal.records, self.journal.folder.curves_file, panels)
        self.position.check_s = time.monotonic() - began

    def _save(self) -> None:
        self._log()
        self.journal.require_finite(self.learner.live.parameters(), "weights")
        self.journal.save(self.learner.state(), self._save_policy, self.settings.save_every_s)

    def _save_policy(self, done: dict[str, Any]) -> None:
        config = self._policy().config
        played = {"practice_episodes": self.journal.latest.get("practice_episodes", 0)}
        self.network.config = replace(config, training=config.training | done | played)
        save_checkpoint(self.journal.folder.checkpoint, self.network, self.network.config)
