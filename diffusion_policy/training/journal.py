"""A run's clock, budget and metrics, for imitation and for practice."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from diffusion_policy.errors import CheckpointError, NonFiniteError
from diffusion_policy.policy.checkpoint import WEIGHTS_FILE
from diffusion_policy.training.board import Board
from diffusion_policy.training.run_folder import Position, RunFolder

log = logging.getLogger(__name__)

CHECK_SHARE = 0.15
"""Under a budget in minutes, checks take at most about this share of it."""
LOADING_SHARE, LOADING_S = 0.25, 10.0
"""Loading counts up to the larger of these, so that a first download cannot leave no time to train."""
SAVE_SHARE = 0.05
"""Saves take at most about this share of the time."""


class Journal:
    def __init__(
        self,
        folder: RunFolder,
        restore: Callable[[dict[str, Tensor], Path], None],
        started: float,
        *,
        steps: float | None,
        minutes: float | None,
        checks: int,
    ) -> None:
        """`started` is the `time.monotonic()` from which this process's time counts against the budget.

        If the folder holds a run, `restore` gets its state.
        """
        self.folder, self.checks = folder, checks
        self.position, self.records = self._restore(restore)
        self.latest: dict[str, Any] = {key: value for record in self.records for key, value in record.items()}
        self.board: Board | None = None
        self._origin = started - self.position.elapsed_s
        self._budget_steps, self._budget_s = steps or math.inf, 60 * (minutes or math.inf)
        if (excess_s := time.monotonic() - started - max(LOADING_SHARE * self._budget_s, LOADING_S)) > 0:
            log.warning("Loading was slow, so %.0f seconds of it do not count against --minutes.", excess_s)
            self._origin += excess_s
        self._losses: dict[str, list[Tensor]] = defaultdict(list)
        self._save_at_s = self.position.elapsed_s

    def _restore(self, restore: Callable[[dict[str, Tensor], Path], None]) -> tuple[Position, list[dict[str, Any]]]:
        folder = self.folder
        if not folder.resume_file.exists():
            if (folder.checkpoint / WEIGHTS_FILE).exists():
                raise CheckpointError(
                    f"{folder.resume_file} was deleted, so the run cannot go on. Its policy still loads; "
                    "to train again, choose another --out."
                )
            return Position(), []
        tensors, position = folder.read_state()
        restore(tensors, folder.resume_file)
        if position.finished:
            log.info("The run has already spent its budget, in %d updates.", position.step)
        else:
            log.info("Resuming from update %d, %.1f minutes in.", position.step, position.elapsed_s / 60)
        return position, [record for record in folder.read_metrics() if record["step"] <= position.step]

    def elapsed_s(self) -> float:
        return time.monotonic() - self._origin

    def check_allowance_s(self) -> float:
        return CHECK_SHARE * self._budget_s / self.checks

    def spent(self) -> float:
        """The share of the budget that is gone."""
        by_time = 0.0
        if self._budget_s < math.inf:
            # Until a check has been timed, keep its whole allowance back. The extra second is for saving and plotting.
            reserve_s = min(1.3 * self.position.check_s or math.inf, self.check_allowance_s()) + 1
            by_time = self.elapsed_s() / max(self._budget_s - reserve_s, self._budget_s / 2)
        return max(self.position.step / self._budget_steps, by_time)

    def take_due_check(self) -> bool:
        """Whether a check before the last one has come due since the previous call."""
        if self.position.checks_done < (due := int(self.spent() * self.checks)) < self.checks:
            self.position.checks_done = due
            return True
        return False

    def note(self, *keys: str) -> str:
        figures = [f"{key} {self.latest[key]:.3f}" for key in keys if key in self.latest]
        return "  ".join([f"update {self.position.step}", *figures])

    def record(self, figures: dict[str, Any]) -> None:
        """One line of metrics an update, at most."""
        if not self.records or self.records[-1]["step"] != self.position.step:
            self.records.append({"step": self.position.step})
        self.records[-1] |= {"elapsed_s": round(self.elapsed_s(), 2), **figures}
        self.latest |= figures
        if self.board:
            self.board.add(self.position.step, figures)

    def count_update(self, losses: Mapping[str, Tensor]) -> None:
        self.position.step += 1
        for name, loss in losses.items():
            self._losses[name].append(loss)

    def record_losses(self, **figures: float) -> bool:
        """Their means since the last time, beside `figures`. Returns whether there were any."""
        if not self._losses:
            return False
        means = {name: torch.stack(losses).mean() for name, losses in self._losses.items()}
        self._losses.clear()
        self.require_finite(means.values(), "loss")
        self.record({name: mean.item() for name, mean in means.items()} | figures)
        return True

    def require_finite(self, tensors: Iterable[Tensor], what: str) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise NonFiniteError(
                f"The {what} became NaN or infinite by update {self.position.step}. The last save is untouched. "
                "Start a new run with a lower --learning-rate."
            )

    def save_is_due(self) -> bool:
        return self.elapsed_s() >= self._save_at_s

    def save(self, state: dict[str, Tensor], save_policy: Callable[[dict[str, Any]], None], every_s: float) -> None:
        """Metrics, resume state, policy: in this order, a kill between any two of them loses nothing.

        `save_policy` is told how far the run has come.
        """
        began, position = time.monotonic(), self.position
        if not position.finished:
            position.elapsed_s = self.elapsed_s()
        self.folder.write_metrics(self.records)
        self.folder.write_state(state, position)
        minutes = round(position.elapsed_s / 60, 2)
        save_policy({"updates": position.step, "minutes": minutes, "finished": position.finished})
        self._save_at_s = self.elapsed_s() + (every_s and max(every_s, (time.monotonic() - began) / SAVE_SHARE))
