"""What training and evaluation ask of a task. Training also works without one."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.features.scene import PlanarScene
from diffusion_policy.policy.config import Environment
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.spec import Feature, Spec

if TYPE_CHECKING:
    from matplotlib.figure import Figure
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

    def read(self, source: EpisodeSource) -> np.ndarray:
        return np.ascontiguousarray(source.read_all(self.column)[:, self.start : self.start + self.feature.shape[0]])


@dataclass(frozen=True)
class Layout:
    observations: dict[str, View]
    action: View
    body_pose: View | None = None
    """The pose of the scene's body, where the data holds it. Only training reads it."""


@dataclass(frozen=True)
class Published:
    system: str
    score: float
    success_rate: float | None
    episodes: int
    cost: str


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

    def published(self, spec: Spec) -> list[Published]:
        """Other people's results for this environment as it is set up, and for this kind of observation."""
        ...

    def draw(self, snapshot: np.ndarray, plan: np.ndarray) -> np.ndarray:
        """A video frame, uint8 (height, width, 3), that shows the actions (steps, size) to come."""
        ...

    def plot_starts(self, figure: "Figure", starts: np.ndarray, successes: np.ndarray) -> None:
        """Show which of the first snapshots (episodes, ...) led to success."""
        ...

    def demonstrate(self, seeds: Sequence[int], saved: int) -> Generator[Arrays, None, None]:
        """Let a person play these seeds, and yield each episode that they keep as dataset columns."""
        ...

    def demonstration(self, snapshots: np.ndarray, actions: np.ndarray) -> Arrays:
        """An episode as dataset columns, from its snapshots (steps, ...) and the action taken after each."""
        ...
