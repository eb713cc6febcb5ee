"""The one imitation loop: update, log, check and save until the budget is spent."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from diffusion_policy.errors import CheckpointError, NonFiniteError
from diffusion_policy.policy.checkpoint import WEIGHTS_FILE, save_checkpoint
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.tasks.task import Task
from diffusion_policy.terminal import progress_bar
from diffusion_policy.training.board import Board
from diffusion_policy.training.checks import describe, held_out_errors, quick_to_sample, selection_rollouts, warm_up
from diffusion_policy.training.curves import plot_curves
from diffusion_policy.training.interrupts import deferred_interrupts
from diffusion_policy.training.learner import Learner
from diffusion_policy.training.optimisation import learning_rate
from diffusion_policy.training.run_folder import Position, RunFolder

log = logging.getLogger(__name__)

LOG_EVERY = 50
CHECK_SHARE = 0.15
"""Under a budget in minutes, checks take at most about this share of it."""
LOADING_SHARE, LOADING_S = 0.25, 10.0
"""Loading counts up to the larger of these, so that a first download cannot leave no time to train."""
SAVE_SHARE = 0.05
"""Saves take at most about this share of the time."""


class Loop:
    def __init__(self, learner: Learner, task: Task | None, folder: RunFolder, started: float) -> None:
        """`started` is the `time.monotonic()` from which this process's time counts against the budget."""
        self.learner, self.task, self.folder = learner, task, folder
        self.settings = settings = learner.settings
        self.position, self.records = self._restore()
        self._origin = started - self.position.elapsed_s
        steps_an_epoch = math.ceil(len(learner.data.training) / settings.batch_size)
        self._budget_steps = min(settings.steps or math.inf, steps_an_epoch * (settings.epochs or math.inf))
        self._budget_s = 60 * (settings.minutes or math.inf)
        if (excess_s := time.monotonic() - started - max(LOADING_SHARE * self._budget_s, LOADING_S)) > 0:
            log.warning("Loading was slow, so %.0f seconds of it do not count against --minutes.", excess_s)
            self._origin += excess_s
        self._losses: dict[str, list[Tensor]] = defaultdict(list)
        self._latest: dict[str, Any] = {key: value for record in self.records for key, value in record.items()}
        self._rate, self._began = 0.0, time.monotonic()
        self._board = Board(folder.path, self.position.step) if settings.tensorboard and learner.team.leads else None
        self._save_at_s = self.position.elapsed_s

    def run(self, *, progress: bool) -> None:
        position, settings = self.position, self.settings
        team = self.learner.team
        team.require_same(position.step, "how far the run has come", "Give every machine the same run folder.")
        if not team.leads:
            self._follow()
            return
        if self.task and settings.rollouts and not position.finished:
            warm_up(self.task, self.learner.data.spec)
        with deferred_interrupts() as interrupted, progress_bar("Training", 1.0, enabled=progress) as bar:
            while not position.finished and ((spent := self._spent()) < 1 or position.step == 0):
                self._rate = learning_rate(settings, position.step, min(spent, 0.999999))
                team.leaders(True, self._rate)
                for name, loss in self.learner.update(position.step, self._rate).items():
                    self._losses[name].append(loss)
                position.step += 1
                if position.step % LOG_EVERY == 0:
                    self._log_losses()
                if position.checks_done < (due := int(self._spent() * settings.checks)) < settings.checks:
                    position.checks_done = due
                    self._check(final=False)
                if interrupted.is_set():
                    self._save()
                    log.warning("Stopped at update %d. The policy is usable, and --resume goes on.", position.step)
                    team.leaders(False, 0)
                    raise KeyboardInterrupt
                if self._elapsed_s() >= self._save_at_s:
                    self._save()
                bar(spent, self._note())
            team.leaders(False, 0)
            if not position.finished:
                self._save()  # Rollouts can take a while, and a kill during them should not cost updates.
                self._check(final=True)
                position.finished = True
            self._save()
            bar(1.0, self._note())
        plot_curves(self.records, self.folder.curves_file)
        if self._board:
            self._board.close()

    def _follow(self) -> None:
        """Update whenever the leader does, at its learning rate."""
        with deferred_interrupts():
            while (order := self.learner.team.leaders(False, 0))[0]:
                self.learner.update(self.position.step, order[1])
                self.position.step += 1

    def _restore(self) -> tuple[Position, list[dict[str, Any]]]:
        folder = self.folder
        if not folder.resume_file.exists():
            if (folder.checkpoint / WEIGHTS_FILE).exists():
                raise CheckpointError(
                    f"{folder.resume_file} was deleted, so the run cannot go on. Its policy still loads; "
                    "to train again, choose another --out."
                )
            return Position(), []
        tensors, position = folder.read_state()
        self.learner.restore(tensors, folder.resume_file)
        if position.finished:
            log.info("The run has already spent its budget, in %d updates.", position.step)
        else:
            log.info("Resuming from update %d, %.1f minutes in.", position.step, position.elapsed_s / 60)
        return position, [record for record in folder.read_metrics() if record["step"] <= position.step]

    def _elapsed_s(self) -> float:
        return time.monotonic() - self._origin

    def _check_allowance_s(self) -> float:
        return CHECK_SHARE * self._budget_s / self.settings.checks

    def _spent(self) -> float:
        """The share of the budget that is gone."""
        # Until a check has been timed, keep its whole allowance back. The extra second is for saving and plotting.
        reserve_s = min(1.3 * self.position.check_s or math.inf, self._check_allowance_s()) + 1
        by_time = (
            self._elapsed_s() / max(self._budget_s - reserve_s, self._budget_s / 2) if self.settings.minutes else 0
        )
        return max(self.position.step / self._budget_steps, by_time)

    def _note(self) -> str:
        figures = [f"{key} {self._latest[key]:.3f}" for key in ("loss", "score") if key in self._latest]
        return "  ".join([f"update {self.position.step}", *figures])

    def _record(self, figures: dict[str, Any]) -> None:
        """One line of metrics an update, at most."""
        if not self.records or self.records[-1]["step"] != self.position.step:
            self.records.append({"step": self.position.step})
        self.records[-1] |= {"elapsed_s": round(self._elapsed_s(), 2), **figures}
        self._latest |= figures
        if self._board:
            self._board.add(self.position.step, figures)

    def _log_losses(self) -> None:
        if not self._losses:
            return
        means = {name: torch.stack(losses).mean() for name, losses in self._losses.items()}
        self._losses.clear()
        self._require_finite(means.values(), "loss")
        self._record({**{name: mean.item() for name, mean in means.items()}, "learning_rate": self._rate})
        if self.learner.data.streams:
            self._record({"data_wait_share": self.learner.data.waited_s / (time.monotonic() - self._began)})

    def _require_finite(self, tensors: Iterable[Tensor], what: str) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise NonFiniteError(
                f"The {what} became NaN or infinite by update {self.position.step}. The last save is untouched. "
                "Start a new run with a lower --learning-rate."
            )

    def _check(self, *, final: bool) -> None:
        self._log_losses()
        began = time.monotonic()
        policy = quick_to_sample(TorchPolicy(self.learner.average.network))
        figures: dict[str, Any] = held_out_errors(policy, self.learner.data, self.settings.holdout_windows)
        if self.task and self.settings.rollouts:
            deadline = began + self._check_allowance_s()
            figures |= selection_rollouts(policy, self.task, self.settings.rollouts, deadline)
        if figures:
            self._record(figures)
            log.info("Update %d: %s.", self.position.step, describe(figures))
        if not final:
            plot_curves(self.records, self.folder.curves_file)
        self.position.check_s = time.monotonic() - began

    def _save(self) -> None:
        """Metrics, resume state, policy: in this order, a kill between any two of them loses nothing."""
        self._log_losses()
        self._require_finite(self.learner.network.state_dict().values(), "weights")
        began, position, network = time.monotonic(), self.position, self.learner.average.network
        if not position.finished:
            position.elapsed_s = self._elapsed_s()
        self.folder.write_metrics(self.records)
        self.folder.write_state(self.learner.state(), position)
        done = {"updates": position.step, "minutes": round(position.elapsed_s / 60, 2), "finished": position.finished}
        network.config = replace(network.config, training=network.config.training | done)
        save_checkpoint(self.folder.checkpoint, network, network.config)
        pause_s = self.settings.save_every_s and max(
            self.settings.save_every_s, (time.monotonic() - began) / SAVE_SHARE
        )
        self._save_at_s = self._elapsed_s() + pause_s
