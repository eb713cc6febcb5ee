"""What training and evaluation ask of a task. Training also works without one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.features.scene import PlanarScene
from diffusion_policy.policy.config import Environment
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.spec import Feature, Spec

if TYPE_CHECKING:
    from torch import Tensor

SimulatorName = Literal["reference", "fast"]
Symmetry = Callable[["dict[str, Tensor]", "Tensor"], "tuple[dict[str, Tensor], Tensor]"]
"""Maps a batch of raw (history, actions) to another that is just as valid a demonstration."""


@dataclass(frozen=True)
class View:
    """A feature, and the dataset column that it comes from. A vector is the column's entries from `start`."""

    column: str
    feature: Feature
    start: int = 0


@dataclass(frozen=True)
class Layout:
    observations: dict[str, View]
    action: View
    body_pose: View | None = None
    """The pose of the scene's body, where the data holds it. Only training reads it."""


class Simulator(Protocol):
    """Episodes that run side by side. `rows` picks some of them; none is ever reset on its own."""

    def reset(self, seeds: Sequence[int]) -> None: ...

    def observe(self, rows: np.ndarray) -> Arrays:
        """name -> (rows, ...)."""
        ...

    def step(self, rows: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Rewards, and whether each episode has now succeeded."""
        ...

    def snapshot(self, rows: np.ndarray) -> np.ndarray:
        """(rows, ...): what the task needs to draw each episode later."""
        ...


class Task(Protocol):
    name: str
    environment: Environment
    scene: PlanarScene | None
    symmetry: Symmetry | None
    max_steps: int
    control_hz: float
    action_low: tuple[float, ...]
    action_high: tuple[float, ...]

    def layout(self, source: EpisodeSource, *, images: bool) -> Layout:
        """Which column is which observation, for a policy with or without a camera."""
        ...

    def simulator(self, spec: Spec, name: SimulatorName | None) -> Simulator:
        """With None, the fastest one that can serve."""
        ...

    def protocol(self) -> dict[str, Any]:
        """Every setting that a result depends on, defaults included."""
        ...

    def draw(self, snapshot: np.ndarray, action: np.ndarray | None) -> np.ndarray:
        """A video frame, uint8 (height, width, 3)."""
        ...

    def demonstration(self, snapshots: np.ndarray, actions: np.ndarray) -> Arrays:
        """An episode as dataset columns, from its snapshots (steps, ...) and the action taken after each."""
        ...
