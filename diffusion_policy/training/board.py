"""A copy of the metrics for TensorBoard."""

from collections.abc import Mapping
from pathlib import Path


class Board:
    def __init__(self, run_folder: Path, steps_done: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # What a killed run logged after its last save is about to be done again.
        self._writer = SummaryWriter(run_folder / "tensorboard", purge_step=steps_done + 1)

    def add(self, step: int, figures: Mapping[str, object]) -> None:
        for name, value in figures.items():
            if isinstance(value, float):
                self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
