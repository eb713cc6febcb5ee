"""Imitation's part of a run."""

import logging
import math
import time
from dataclasses import replace
from typing import Any

from torch import Tensor

from diffusion_policy.policy.checkpoint import save_checkpoint
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.runtime.watch.usual import Usual
from diffusion_policy.tasks.task import Task
from diffusion_policy.training.alarm import usual_observations, usual_plans
from diffusion_policy.training.checks import held_out_errors, quick_to_sample
from diffusion_policy.training.curves import IMITATION_PANELS
from diffusion_policy.training.interrupts import deferred_interrupts
from diffusion_policy.training.learner import Learner
from diffusion_policy.training.optim.optimisation import learning_rate
from diffusion_policy.training.run import Run, RunLoop
from diffusion_policy.training.run_folder import RunFolder

log = logging.getLogger(__name__)


class ImitationLoop(RunLoop):
    label, log_every, shown = "Training", 50, ("loss", "score")

    def __init__(self, learner: Learner, task: Task | None, folder: RunFolder, started: float) -> None:
        self.learner, settings = learner, learner.settings
        steps = math.ceil(len(learner.data.training) / settings.batch_size) * (settings.epochs or math.inf)
        super().__init__(learner, settings, task, folder, started, steps)
        losses = {"loss": "denoising"} | {f"{each.name}_loss": each.name for each in learner.auxiliaries}
        self.panels = {"Training loss": losses, **IMITATION_PANELS}
        self._rate, self._began, self._waits = 0.0, time.monotonic(), False

    def run(self, *, progress: bool) -> Run:
        position, group = self.position, self.learner.group
        group.require_same(position.step, "how far the run has come", "Give every machine the same run folder.")
        if not group.leads:  # It updates whenever the leader does, with as much of the budget spent.
            with deferred_interrupts():
                while (order := group.leaders(False, 0))[0]:
                    self._update_at(order[1])
                    position.step += 1
            return Run(self.policy(), self.folder.path, position.step, self.metrics.records)
        try:
            if not position.finished:
                if self.rollouts:
                    self.rollouts.warm_up(self.learner.data.spec)
                if not self.budget.allows_loading():
                    with self.budget.paused():
                        self._finish_decoding()
                self.spend(progress=progress)
        except KeyboardInterrupt:
            group.leaders(False, 0)
            raise
        group.leaders(False, 0)
        return self.finish()

    def update(self, spent: float) -> dict[str, Tensor]:
        data = self.learner.data
        if data.decoding and data.decoder:
            data.decoder.raise_any_error()
            if not data.decoder.rows_left:
                self._finish_decoding()
            elif not self.budget.allows_loading():  # The rest of the budget is for training alone.
                if not self._waits:
                    log.warning("Training waits for the rest of the videos. That does not count against --minutes.")
                self._waits = True
                with self.budget.paused():
                    if not data.decoder.decode_a_stretch():  # One at a time, so that Ctrl-C is noticed.
                        self._finish_decoding()
                return {}
        self.learner.group.leaders(True, spent)
        return self._update_at(spent)

    def _finish_decoding(self) -> None:
        data, network = self.learner.data, self.learner.ema.network
        if data.decoding:
            data.finish_decoding()
            if not network.config.usual:
                network.config = replace(network.config, usual=usual_observations(data).to_plain())

    def _update_at(self, spent: float) -> dict[str, Tensor]:
        self._rate = learning_rate(self.learner.settings, self.position.step, spent)
        return self.learner.update(self.position.step, self._rate, spent)

    def policy(self) -> TorchPolicy:
        return TorchPolicy(self.learner.ema.network, folder=self.folder.checkpoint)

    def figures(self) -> dict[str, Any]:
        data = self.learner.data
        waiting = {"data_wait_share": data.waited_s / (time.monotonic() - self._began)} if data.streams else {}
        return {"learning_rate": self._rate, **waiting}

    def validate(self) -> tuple[TorchPolicy, dict[str, Any]]:
        self._finish_decoding()
        policy, network = quick_to_sample(self.policy()), self.learner.ema.network
        if stored := network.config.usual:
            usual = replace(Usual.from_plain(stored), plans=usual_plans(policy, self.learner.data))
            network.config = replace(network.config, usual=usual.to_plain())
        if self.learner.settings.keep_checkpoints:
            done = {"updates": self.position.step, "minutes": round(self.budget.elapsed_s() / 60, 2)}
            network.config = replace(network.config, training=network.config.training | done)
            save_checkpoint(self.folder.kept_checkpoints / str(self.position.step), network)
        return policy, held_out_errors(policy, self.learner.data, self.learner.settings.holdout_windows)
