"""The `Task` base class, which makes simulators and defines success, and protocols for optional capabilities."""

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
"""The dataset column that marks the timesteps at which a person or a script overrode the policy, as in LeRobot."""


class Task(ABC):
    family: ClassVar[str | None] = None
    """A name shared by environments that accept the same keyword arguments, or None."""
    name: str
    max_steps: int
    control_hz: float | None = None
    action_low: tuple[float, ...] | None = None
    action_high: tuple[float, ...] | None = None
    action_roles: ClassVar[tuple[Role, ...]] = ()
    """The role of each action entry, such as "gripper". It is declared because a few demonstrations may never use an
    entry, so that its role cannot be inferred from them."""
    most_side_by_side = 32
    """The most episodes to play at once. Each may hold a renderer and a large model."""
    quick_to_simulate = True
    """Whether rollouts are cheap. If False, training runs no evaluation rollouts unless the user asks for them."""
    millions_of_steps = False
    """Whether the simulator is fast enough for millions of steps of reinforcement learning, as a critic needs."""
    practice_reward: Literal["success", "env"] = "env"
    """The reward for reinforcement learning: "env" for the environment's own, or "success" if that would mislead."""
    looks: ClassVar[tuple[str, ...]] = ()
    """The names of the environment's keyword arguments that change only the camera images, not the physics."""
    agents: tuple[str, ...] = ()
    """The agents' names if the task is a `TeamTask`, and otherwise empty."""
    team_env: str | None = None
    """The environment name of this task's multi-agent version, if it has one."""
    adviser: "Adviser | None" = None

    def __init__(self, environment: Environment) -> None:
        self.environment, self.name = environment, environment.id

    @abstractmethod
    def simulator(self, spec: Spec, name: SimulatorName | None) -> MappedSimulator:
        """Make the simulator called `name` or, if `name` is None, the fastest one that supports `spec`."""

    @abstractmethod
    def success(self) -> str | None:
        """Describe the success criterion for reports. None if the environment has not reported success so far."""

    @classmethod
    def recognise(cls, source: EpisodeSource) -> str | None:
        """Return the name of the environment that recorded `source`, or None unless it is one of this class's."""
        return None

    @classmethod
    def recorded_kwargs(cls, source: EpisodeSource) -> dict[str, Any]:
        """Return the environment's keyword arguments with which the dataset `source` was recorded."""
        return {}

    def layout(self, source: EpisodeSource, *, images: bool) -> Layout:
        """Map the dataset's columns to a policy's observations and action. Cameras are included only with `images`."""
        return chosen_layout(source, (), (), images=images)

    def in_playing_order(self, seeds: Sequence[int]) -> Sequence[int]:
        """The same seeds, in the order that is quickest to simulate."""
        return seeds

    def protocol(self) -> dict[str, Any]:
        """Every setting that a result depends on, defaults included."""
        return dict(self.environment.kwargs)


class Adviser(Protocol):
    """Adapts the training recipe to a task that has its own encoders or codecs. Keywords are settings of `train`."""

    preset: str
    """The preset to use unless the user names one."""

    def obstacle(
        self, layout: Layout, *, encoder: str, augmented: bool, own_features: bool, relative_actions: bool
    ) -> str | None:
        """Return why a policy cannot predict actions in the manipulated object's frame, or None if it can.

        `augmented` says that images are cropped or jittered, and `own_features` that the user has redefined no feature.
        """

    def parts(
        self, config: PolicyConfig, *, body_frame: bool, relative_actions: bool, relative_points: bool
    ) -> PolicyConfig:
        """Return `config` with the task's own encoders and codecs. The data must be in the layout of `Task.layout`."""

    def fine_tuned(self, encoder: EncoderConfig) -> EncoderConfig:
        """Adapt a trained encoder's config to this environment. The encoder keeps its weights."""

    def transforms(self) -> list[Transform]:
        """Return the task's augmentations for training batches. The data must be in the layout of `Task.layout`."""

    def choosing(self, config: PolicyConfig, choosing: Choosing) -> Choosing:
        """Return `choosing`, the config of the network that ranks sampled chunks, with the task's own inputs added."""


class TeamTask(Protocol):
    """A multi-agent task. Each observation is (rows, agents, ...), and the agents' actions are concatenated."""

    def offered(self, spec: Spec) -> dict[str, tuple[int, ...]]:
        """The shape of each feature that one agent can observe."""

    def split(self, snapshots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Split `snapshots` into the global states (rows, size) and a mask of the agents present (rows, agents)."""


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
        """Return published results that are comparable: for these environment settings and this kind of observation."""


@runtime_checkable
class Filmed(Protocol):
    def film(
        self, seed: int, snapshots: np.ndarray, actions: np.ndarray, plans: Sequence[np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Yield a uint8 (height, width, 3) frame per snapshot. `plans` has the actions (steps, size) to follow each."""


@runtime_checkable
class ActsInPixels(Protocol):
    def places(self, actions: np.ndarray) -> np.ndarray:
        """Convert actions (..., size) to image positions (..., targets, 2), as fractions of the width and height."""


@runtime_checkable
class Parallel(Protocol):
    def simulator_in_a_process(self, spec: Spec) -> MappedSimulator:
        """Make a simulator that runs one episode at a time in a child process. An evaluation starts one per core."""


@runtime_checkable
class StartsPlotted(Protocol):
    def plot_starts(self, figure: "Figure", starts: np.ndarray, successes: np.ndarray) -> None:
        """Plot the episodes' start states, `starts` (episodes, ...), on `figure`, marked by `successes` (episodes,)."""


@runtime_checkable
class Recorded(Protocol):
    def demonstrate(self, seeds: Sequence[int], saved: int) -> Generator[Arrays, None, None]:
        """Let a person play one episode per seed, and yield each episode that they keep as dataset columns.

        `saved` is the number of episodes already in the dataset, for display.
        """

    def demonstration(self, snapshots: np.ndarray, actions: np.ndarray) -> Arrays:
        """Convert an episode's snapshots, and the action taken after each, to dataset columns."""


@runtime_checkable
class Corrected(Protocol):
    corrector: str
    """A phrase for what takes over from the policy, such as "the mouse". It goes into the dataset's `source`."""

    def correct(
        self, policy: Policy, seeds: Sequence[int], saved: int, failure: Callable[[int], np.ndarray | None]
    ) -> Generator[Arrays, None, None]:
        """Yield, as dataset columns, each episode of `policy` that needed a correction.

        `failure(seed)` returns the actions of the policy's uncorrected rollout, or None if that rollout succeeds.
        """
