"""A simulator whose crashes and hangs become one kind of error, after which it starts afresh."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from diffusion_policy.errors import SimulatorError, UserError
from diffusion_policy.evaluation.seeds import RECORDING_SEEDS
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.keys import Mapped
from diffusion_policy.tasks.scene import SCENE, SceneLayout
from diffusion_policy.tasks.simulator import Step
from diffusion_policy.tasks.task import Task

STEP_S, RESET_S = 30.0, 120.0
"""After so long, a call counts as hung. A reset may have to load or compile."""


class _Hung(BaseException):
    """Not an `Exception`, which an environment's own retries might swallow."""


class Guarded:
    def __init__(self, task: Task, spec: Spec, *, ends_at_success: bool = False) -> None:
        """If `spec` observes `SCENE`, as a teacher does, that is added to what the task offers."""
        offered = {name: feature for name, feature in spec.observations.items() if name != SCENE}
        self._task, self._ends_at_success, self._with_scene = task, ends_at_success, SCENE in spec.observations
        self._spec = replace(spec, observations=offered)
        self._simulator: Mapped | None = None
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
            with suppress(Exception, _Hung), _within(STEP_S):
                simulator.close()

    def _call(self, method: str, seconds: float, *arguments: object) -> Any:
        try:
            with _within(seconds):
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
    """None if the task's simulator does not give its state."""
    with closing(Guarded(task, spec)) as simulator:
        simulator.reset(RECORDING_SEEDS[:1])
        return simulator.scene_layout()


@contextmanager
def _within(seconds: float) -> Iterator[None]:
    """Only a signal can end a call that waits, and only the main thread gets one. Windows has no such timer."""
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
