"""A run's metrics log: a line an update at most, with copies for TensorBoard and a callback if they are wanted."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

OnMetrics = Callable[[dict[str, Any]], object]
"""Gets `step`, `elapsed_s` and what was just measured. A check is a second call for its step."""


class MetricsLog:
    def __init__(self, records: list[dict[str, Any]]) -> None:
        self.records = records
        self.latest = {key: value for record in records for key, value in record.items()}
        self._losses: dict[str, list[Tensor]] = defaultdict(list)
        self._tensorboard: Any = None
        self.on_metrics: OnMetrics | None = None

    def open_tensorboard(self, run_folder: Path, steps_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # What a killed run logged after its last save is about to be done again.
        self._tensorboard = SummaryWriter(run_folder / "tensorboard", purge_step=steps_done + 1)

    def record(self, step: int, elapsed_s: float, figures: Mapping[str, Any]) -> None:
        if not self.records or self.records[-1]["step"] != step:
            self.records.append({"step": step})
        self.records[-1] |= (news := {"step": step, "elapsed_s": round(elapsed_s, 2), **figures})
        self.latest |= figures
        for name, value in figures.items():
            if self._tensorboard and isinstance(value, float):
                self._tensorboard.add_scalar(name, value, step)
                self._tensorboard.flush()
        if self.on_metrics:
            self.on_metrics(deepcopy(news))

    def add_losses(self, losses: Mapping[str, Tensor]) -> None:
        """They stay on their device until they are taken."""
        for name, loss in losses.items():
            self._losses[name].append(loss)

    def take_losses(self) -> dict[str, Tensor]:
        """Their means since the last time."""
        return {name: torch.stack(self._losses.pop(name)).mean() for name in list(self._losses)}

    def close(self) -> None:
        if self._tensorboard:
            self._tensorboard.close()
