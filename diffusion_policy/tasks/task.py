"""A task makes a simulator and says what success is. What only some tasks can do is a small protocol each."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, runtime_checkable

import numpy as np

from diffusion_policy.datasets.layout import Layout, chosen_layout
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.encoders.base import EncoderConfig
from diffusion_policy.models.augmentation import Transform
from diffusion_policy.models.config import Choosing, Environment, PolicyConfig
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.policy import Policy
from diffusion_policy.spec import Role, Spec
from diffusion_policy.tasks.keys import MappedSimulator
from diffusion_policy.tasks.simulator import SimulatorName

if TYPE_CHECKING:
    from matplotlib.figure import Figure

INTERVENTION = "intervention"
"""The column that marks the steps at which someone had taken over, as in LeRobot."""


class Task(ABC):
    family: ClassVar[str | None] = None
    """Environments of one family share their arguments."""
    name: str
    max_steps: int
    control_hz: float | None = None
    action_low: tuple[float, ...] | None = None
    action_high: tuple[float, ...] | None = None
    action_roles: ClassVar[tuple[Role, ...]] = ()
    """What each entry of its action commands. A few scripted episodes may never use an entry, and so not show it."""
    most_side_by_side = 32
    """The most episodes to play at once. Each may hold a renderer and a large model."""
    quick_to_simulate = True
    """If False, training plays no episodes unless it is asked to."""
    millions_of_steps = False
    """Whether practice can play millions of steps. A critic then has all the experience that it needs."""
    practice_reward: Literal["success", "env"] = "env"
    """The reward to practise on: `env` if the environment's own means anything to a policy."""
    looks: ClassVar[tuple[str, ...]] = ()
    """The options that change only what its cameras see."""
    agents: tuple[str, ...] = ()
    """The agents' names if the task is a `TeamTask`, and otherwise empty."""
    team_env: str | None = None
    """The name of the same task for a team."""
    adviser: "Adviser | None" = None

    def __init__(self, environment: Environment) -> None:
        self.environment, self.name = environment, environment.id

    @abstractmethod
    def simulator(self, spec: Spec, name: SimulatorName | None) -> MappedSimulator:
        """Make the simulator called `name` or, with None, the fastest one that can serve."""

    @abstractmethod
    def success(self) -> str | None:
        """What counts as success, or None if the episodes so far had no way of telling."""

    @classmethod
    def recognise(cls, source: EpisodeSource) -> str | None:
        """The name of the environment of this class that `source` was recorded in, if it can tell."""
        return None

    @classmethod
    def recorded_kwargs(cls, source: EpisodeSource) -> dict[str, Any]:
        """The arguments that `source` was recorded with."""
        return {}

    def layout(self, source: EpisodeSource, *, images: bool) -> Layout:
        """Which column is which observation, for a policy with or without a camera."""
        return chosen_layout(source, (), (), images=images)

    def in_playing_order(self, seeds: Sequence[int]) -> Sequence[int]:
        """The same seeds, in the order that is quickest to simulate."""
        return seeds

    def protocol(self) -> dict[str, Any]:
        """Every setting that a result depends on, defaults included."""
        return dict(self.environment.kwargs)


class Adviser(Protocol):
    """Adapts the recipe to a task that has parts of its own. Its keywords are settings of `train`."""

    preset: str
    """The preset to use unless the user names one."""

    def obstacle(
        self, layout: Layout, *, encoder: str, augmented: bool, own_features: bool, relative_actions: bool
    ) -> str | None:
        """The reason why a policy cannot plan in the frame of the task's body, or None if it can.

        `augmented` says that images are cropped or jittered, and `own_features` that the user has redefined no feature.
        """

    def parts(
        self, config: PolicyConfig, *, body_frame: bool, relative_actions: bool, relative_points: bool
    ) -> PolicyConfig:
        """Replace the general parts in `config` by the task's own, for data in the task's own layout."""

    def fine_tuned(self, encoder: EncoderConfig) -> EncoderConfig:
        """Adapt a trained encoder's config to this environment. The encoder keeps its weights."""

    def transforms(self) -> list[Transform]:
        """The batch transforms for data in the task's own layout."""

    def choosing(self, config: PolicyConfig, choosing: Choosing) -> Choosing:
        """Replace the general chooser by the task's own."""


class TeamTask(Protocol):
    """A task for several agents. It observes name -> (rows, agents, ...), and takes their actions side by side."""

    def offered(self, spec: Spec) -> dict[str, tuple[int, ...]]:
        """The shape of each feature that one agent can observe."""

    def split(self, snapshots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The global states (rows, size), and which agents are present (rows, agents)."""


@dataclass(frozen=True)
class Published:
    system: str
    score: float
    success_rate: float | None
    episodes: int
    cost: str


@runtime_checkable
class Benchmark(Protocol):
    def published(self, spec: Spec) -> list[Published]:
        """Other people's results for this environment as it is set up, and for this kind of observation."""


@runtime_checkable
class Filmed(Protocol):
    def film(
        self, seed: int, snapshots: np.ndarray, actions: np.ndarray, plans: Sequence[np.ndarray]
    ) -> Iterator[np.ndarray]:
        """A frame, uint8 (height, width, 3), for each snapshot. Its plan holds the actions (steps, size) to come."""


@runtime_checkable
class ActsInPixels(Protocol):
    def places(self, actions: np.ndarray) -> np.ndarray:
        """Where actions (..., size) point in a frame: (..., targets, 2), as fractions of its width and height."""


@runtime_checkable
class Parallel(Protocol):
    def simulator_in_a_process(self, spec: Spec) -> MappedSimulator:
        """A simulator for one episode at a time. An evaluation starts one for each core."""


@runtime_checkable
class StartsPlotted(Protocol):
    def plot_starts(self, figure: "Figure", starts: np.ndarray, successes: np.ndarray) -> None:
        """Show which of the first snapshots (episodes, ...) led to success."""


@runtime_checkable
class Recorded(Protocol):
    def demonstrate(self, seeds: Sequence[int], saved: int) -> Generator[Arrays, None, None]:
        """Let a person play these seeds, and yield each episode that they keep as dataset columns."""

    def demonstration(self, snapshots: np.ndarray, actions: np.ndarray) -> Arrays:
        """An episode as dataset columns, from its snapshots and the action taken after each."""


@runtime_checkable
class Corrected(Protocol):
    corrector: str
    """Who takes over, for the dataset's label."""

    def correct(
        self, policy: Policy, seeds: Sequence[int], saved: int, failure: Callable[[int], np.ndarray | None]
    ) -> Generator[Arrays, None, None]:
        """Yield, as dataset columns, each episode of `policy` that needed a correction.

        `failure(seed)` gives the actions that it takes when left alone, unless it succeeds.
        """
