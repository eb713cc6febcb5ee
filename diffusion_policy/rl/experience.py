"""The weights and experience that actors and learners exchange, and a simulator wrapper that catches faults."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NoReturn, Protocol

import numpy as np
import torch
from torch import nn

from diffusion_policy.errors import SimulatorError, UserError
from diffusion_policy.evaluation.rollout import Episode
from diffusion_policy.evaluation.seeds import RECORDING_SEEDS
from diffusion_policy.models.config import PolicyConfig
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.keys import MappedSimulator
from diffusion_policy.tasks.simulator import SCENE, SceneLayout, Step
from diffusion_policy.tasks.task import Task

Columns = dict[str, np.ndarray]
Stage = Literal["watching", "imitating", "choosing", "teaching"]
"""The stage of a run with a teacher. In "watching" the policy plays, to give the teacher its first episodes. The
teacher practises by self-imitation in "imitating", and with a chooser in "choosing". In "teaching" the policy learns.
"""


def arrays_of(network: nn.Module) -> Columns:
    return {name: value.cpu().numpy().copy() for name, value in network.state_dict().items()}


def load_arrays(network: nn.Module, arrays: Columns) -> None:
    network.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})


@dataclass(frozen=True)
class TeacherWeights:
    config: PolicyConfig
    arrays: Columns


@dataclass(frozen=True)
class Weights:
    """The message from the learner to the actors: the state dict of a chooser, or of a whole network."""

    arrays: dict[str, np.ndarray]
    version: int
    progress: float = 0.0
    """The fraction of the budget that is spent."""
    stage: Stage | None = None
    teacher: TeacherWeights | None = None


@dataclass
class Experience:
    """A round of whole episodes, which an actor sends to the learner. A decision is one choice of a chunk.

    The columns hold each episode's decisions in turn. The last decision of an episode that timed out is only a state to
    bootstrap from.
    """

    columns: Columns
    """`features`, `chunks` (decisions, proposals, steps, size), `reward`, and what the exploration adds.

    A team's columns have an agent axis after the first, apart from `reward` and the global `state`. Where the policy
    itself learns, the rows are training windows, and an episode with nothing to learn from has none.
    """
    lengths: np.ndarray
    """The number of decisions in each episode, (episodes,)."""
    terminated: np.ndarray
    episodes: list[Episode] = field(default_factory=list)
    version: int = 0
    """The learner's update count when it sent the weights with which this round was played."""
    first_errors: np.ndarray | None = None
    """The TD error of each transition as the actor computed it, which Ape-X uses as the initial priority."""
    actor: int = 0
    node: str = ""
    dropped: int = 0
    """Rounds that the actor has thrown away since it last delivered one, because its queue was full."""
    stage: Stage | None = None

    @property
    def decisions(self) -> int:
        return int(self.lengths.sum())

    @property
    def size_bytes(self) -> int:
        extra = 0 if self.first_errors is None else self.first_errors.nbytes
        return extra + sum(column.nbytes for column in self.columns.values())


def step_mask(lengths: np.ndarray, longest: int | None = None) -> np.ndarray:
    """bool (episodes, time): true where a padded episode has a decision."""
    return np.arange(longest or lengths.max()) < lengths[:, None]


def padded(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Reshape (decisions, ...) to (episodes, time, ...), with zeros after each episode's end."""
    table = np.zeros((*mask.shape, *values.shape[1:]), values.dtype)
    table[mask] = values
    return table


def learnable(lengths: np.ndarray, terminated: np.ndarray, longest: int | None = None) -> np.ndarray:
    """Return a bool mask (episodes, time) of the decisions with a TD target: all but the last one before a time-out."""
    return step_mask(lengths - ~terminated, longest or int(lengths.max()))


class Actor(Protocol):
    """An actor, on Ray or in this process: it plays a round of episodes with the weights that it is given."""

    def play(self, weights: Weights) -> Experience: ...

    def close(self) -> None: ...


STEP_S, RESET_S = 30.0, 120.0
"""The time limits in seconds of a simulator's calls. A reset gets longer, since it may have to load or compile."""


class _Hung(BaseException):
    """Interrupts a call that hangs. It is not an `Exception`, so that an environment's retries cannot swallow it."""


class GuardedSimulator:
    """Turns a simulator's crashes and hangs into `SimulatorError`. The next call then makes a new simulator."""

    def __init__(self, task: Task, spec: Spec, *, ends_at_success: bool = False) -> None:
        """Wrap `task`'s simulator. If `spec` has the observation `SCENE`, its 3D points are added to the task's own."""
        offered = {name: feature for name, feature in spec.observations.items() if name != SCENE}
        self._task, self._ends_at_success, self._with_scene = task, ends_at_success, SCENE in spec.observations
        self._spec = replace(spec, observations=offered)
        self._simulator: MappedSimulator | None = None
        self.agents = len(task.agents) or 1

    def reset(self, seeds: Sequence[int]) -> None:
        self._call("reset", RESET_S, seeds)

    def observe(self, rows: np.ndarray) -> Arrays:
        return self._call("observe", STEP_S, rows) | self._scene(rows)

    def observe_without_drawing(self, rows: np.ndarray) -> Arrays:
        return self._call("observe_without_drawing", STEP_S, rows) | self._scene(rows)

    def _scene(self, rows: np.ndarray) -> Arrays:
        return {SCENE: self._call("scene", STEP_S, rows)} if self._with_scene else {}

    def scene_layout(self) -> SceneLayout | None:
        return self._call("scene_layout", STEP_S)

    def scenes_of_states(self, states: np.ndarray) -> np.ndarray | None:
        return self._call("scenes_of_states", STEP_S, states)

    def step(self, rows: np.ndarray, actions: np.ndarray) -> Step:
        return self._call("step", STEP_S, rows, actions)

    def snapshot(self, rows: np.ndarray) -> np.ndarray:
        return self._call("snapshot", STEP_S, rows)

    def full_state(self, rows: np.ndarray) -> np.ndarray:
        return self._call("full_state", STEP_S, rows)

    def close(self) -> None:
        simulator, self._simulator = self._simulator, None
        if simulator:
            with suppress(Exception, _Hung), _time_limit(STEP_S):
                simulator.close()

    def _call(self, method: str, seconds: float, *arguments: object) -> Any:
        try:
            with _time_limit(seconds):
                if self._simulator is None:
                    self._simulator = self._task.simulator(self._spec, None)
                    self._simulator.ends_at_success = self._ends_at_success
                return getattr(self._simulator, method)(*arguments)
        except UserError:
            raise
        except (Exception, _Hung) as error:  # The user's code may raise anything.
            self.close()
            fault = f"hung for {seconds:g} s" if isinstance(error, _Hung) else f"raised {error!r:.300}"
            raise SimulatorError(f"{self._task.name} {fault}, in {method.partition('_')[0]}.") from error


def scene_layout(task: Task, spec: Spec) -> SceneLayout | None:
    """Return the layout of the simulator's 3D points (robot parts and objects), or None if it does not expose them."""
    with closing(GuardedSimulator(task, spec)) as simulator:
        simulator.reset(RECORDING_SEEDS[:1])
        return simulator.scene_layout()


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raise `_Hung` after `seconds`. This needs SIGALRM, so it does nothing on Windows or outside the main thread."""
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        yield
        return

    def give_up(*_: object) -> NoReturn:
        raise _Hung

    handler = signal.signal(signal.SIGALRM, give_up)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)
