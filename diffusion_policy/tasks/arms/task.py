"""The base tasks of the simulated arms, and the adapters through which rollouts drive a `World`.

Making a task imports no simulator, so training needs none.
"""

import math
import signal
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, suppress
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from diffusion_policy import kinds
from diffusion_policy.datasets.source import EpisodeSource
from diffusion_policy.errors import SettingsError, UserError, require
from diffusion_policy.models.config import Environment
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.arms import EXTRA
from diffusion_policy.tasks.arms.demonstrations import cached_dataset, scripted_episodes
from diffusion_policy.tasks.arms.room import Room, parse_changes
from diffusion_policy.tasks.arms.world import ScriptedWorld, World
from diffusion_policy.tasks.keys import MappedSimulator, Matches, match_keys
from diffusion_policy.tasks.simulator import SimulatorName, Step
from diffusion_policy.tasks.task import Task

FILM_HZ = 20
"""A video renders about this many steps a second, and repeats those frames for the steps between."""


def thread_limits(threads: int) -> dict[str, str]:
    """Return the environment variables that limit a child process to `threads` threads."""
    return {f"{library}_NUM_THREADS": str(threads) for library in ("OMP", "OPENBLAS", "MKL")}


class _RemoteWorld:
    """A world in a process of its own. The policy stays in the parent process, so it may be of any kind."""

    def __init__(self, make: Callable[[], World]) -> None:
        # Unlike multiprocessing's, loky's processes do not run the caller's script again.
        context = require("loky.backend", EXTRA).get_context("loky")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(make, theirs), daemon=True, env=thread_limits(1))
        self._process.start()
        theirs.close()

    def reset(self, seed: int) -> None:
        self._call("reset", seed)

    def step(self, action: np.ndarray) -> tuple[float, bool]:
        return self._call("step", action)

    def observe(self, keys: Collection[str]) -> Arrays:
        return self._call("observe", keys)

    def snapshot(self) -> np.ndarray:
        return self._call("snapshot")

    def close(self) -> None:
        self._process.terminate()
        self._process.join()

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            self._pipe.send((method, arguments))
            answer = self._pipe.recv()
        except (EOFError, OSError) as error:
            raise UserError(
                "A simulator's process has ended, perhaps out of memory. Lower OMP_NUM_THREADS to run fewer of them."
            ) from error
        if isinstance(answer, Exception):
            raise answer
        return answer


def _serve(make: Callable[[], World], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C, and its death closes the pipe.
    world = make()
    with suppress(EOFError, ConnectionError):
        while True:
            method, arguments = pipe.recv()
            try:
                answer = getattr(world, method)(*arguments)
            except Exception as error:
                answer = error
            pipe.send(answer)


class _ArmSimulator(MappedSimulator):
    def __init__(self, world: World | _RemoteWorld, matches: Matches) -> None:
        shapes = {part.key: selection.shape for selection in matches[0].values() for part in selection.parts}
        self._episode = _OneEpisode(world, [*shapes], [key for key, shape in shapes.items() if len(shape) <= 1])
        super().__init__(self._episode, matches)

    def observe_without_drawing(self, rows: np.ndarray) -> Arrays:
        self._episode.skips_frames = True
        return self.observe(rows)

    def full_state(self, rows: np.ndarray) -> np.ndarray:
        return self.snapshot(rows).astype(np.float32)


class _OneEpisode:
    """A `Simulator` for a single episode. Batching would gain little: a model loads slowly and rendering dominates."""

    def __init__(self, world: World | _RemoteWorld, keys: list[str], vectors: list[str]) -> None:
        self._world, self._keys, self._vectors = world, keys, vectors
        self._seen: Arrays = {}
        self.skips_frames = False
        """Whether the next observation, and only that one, reuses the last frames."""

    def reset(self, seeds: Sequence[int]) -> None:
        (seed,) = seeds
        self._world.reset(seed)

    def observe(self, rows: np.ndarray) -> Arrays:
        self._seen |= self._world.observe(self._vectors if self.skips_frames else self._keys)
        self.skips_frames = False
        return {key: value[None] for key, value in self._seen.items()}

    def step(self, rows: np.ndarray, actions: np.ndarray) -> Step:
        """Step the episode, and end it at success. Success at any step counts, so nothing is lost by ending there."""
        reward, succeeded = self._world.step(actions[0])
        return Step(np.array([reward]), *(np.array([succeeded]) for _ in range(3)))

    def snapshot(self, rows: np.ndarray) -> np.ndarray:
        return self._world.snapshot()[None]

    def world(self, row: int) -> World | _RemoteWorld:
        return self._world

    def close(self) -> None:
        if isinstance(self._world, _RemoteWorld):  # The task reuses a local world, for rollouts and videos.
            self._world.close()


class ArmTask(Task):
    most_side_by_side = 1
    quick_to_simulate = False
    practice_reward = "success"
    """Practice uses success, since the suites' own rewards are paid at every step and an episode ends at success."""
    packages: ClassVar[tuple[str, ...]]
    """The Python distributions that simulate the task. Their versions are stored with each result."""
    looks = ("nudged", "changed")
    options: ClassVar[tuple[str, ...]] = looks

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        if unknown := sorted(environment.kwargs.keys() - set(self.options)):
            raise SettingsError(
                f"{self.name} has no option {unknown[0]!r}. --env-kwargs takes {', '.join(self.options)}."
            )
        changes = parse_changes(environment.kwargs.get("changed", []))
        self.room = Room(changes, self._bool_option("nudged", default=False))
        self._world: World | None = None

    @abstractmethod
    def blueprint(self, spec: Spec | None) -> Callable[[], World]:
        """Return a factory of worlds with the cameras that `spec` needs. It can be sent to another process."""

    def world(self, spec: Spec | None = None) -> World:
        """Return this process's own world, which is made on first use."""
        if self._world is None:
            self._world = self.blueprint(spec)()
        return self._world

    def simulator(self, spec: Spec, name: SimulatorName | None) -> MappedSimulator:
        if name not in ("reference", None):
            raise SettingsError(f"{self.name} has no {name} simulator. Leave out --sim.")
        return _ArmSimulator(self.world(spec), self._matches(spec))

    def simulator_in_a_process(self, spec: Spec) -> MappedSimulator:
        matches = self._matches(spec)
        return _ArmSimulator(_RemoteWorld(self.blueprint(spec)), matches)

    def success(self) -> str:
        return f"share of episodes in which any of {self.max_steps} steps meets the task's own test"

    def protocol(self) -> dict[str, Any]:
        versions = {name: version(name) for name in ("mujoco", *self.packages)}
        options = {name: value for name, value in self.environment.kwargs.items() if name != "changed"}
        options |= {"changed": sorted(self.room.changes)} if self.room.changes else {}
        return options | {"nudged": self.room.nudged, "simulator_versions": versions}

    def film(
        self, seed: int, snapshots: np.ndarray, actions: np.ndarray, plans: Sequence[np.ndarray]
    ) -> Iterator[np.ndarray]:
        world, stride = self.world(), math.ceil((self.control_hz or FILM_HZ) / FILM_HZ)
        world.reset(seed)  # It places the goals, and whatever else has no joint.
        for step, snapshot in enumerate(snapshots):
            if step % stride == 0 or step == len(actions):
                world.pose(snapshot)
                picture = world.picture()
            yield picture

    def _bool_option(self, name: str, *, default: bool) -> bool:
        if not isinstance(value := self.environment.kwargs.get(name, default), bool):
            raise SettingsError(f"In --env-kwargs, {name} is {value!r}. Use true or false.")
        return value

    def _matches(self, spec: Spec) -> Matches:
        world = self.world(spec)
        if spec.action_size != world.action_size:
            raise SettingsError(
                f"The policy's action has size {spec.action_size}, and {self.name} takes {world.action_size}. "
                "Check --env, or train with another --action."
            )
        return match_keys(spec, world.shapes(), self.environment.keys)


class ScriptedTask(ArmTask):
    """A task with a scripted demonstrator. The task's name is also the name of its dataset."""

    demonstrations: ClassVar[int]

    @abstractmethod
    def blueprint(self, spec: Spec | None) -> Callable[[], ScriptedWorld]: ...

    def dataset_contents(self) -> tuple[Sequence[str] | None, dict[str, Any]]:
        """Return the observations that the demonstrations hold, or None for all, and any further dataset attributes."""
        return None, {}

    def dataset_path(self, *, moved: bool = False) -> Path:
        keys, attributes = self.dataset_contents()

        def episodes() -> Iterator[Arrays]:
            with closing(self.blueprint(None)()) as world:
                observed = keys or [*world.shapes()]
                yield from scripted_episodes(world, self.demonstrations, self.max_steps, observed, moved=moved)

        attributes |= {"source": "scripted", "env": self.name, "fps": self.control_hz}
        return cached_dataset(self.name, episodes(), self.demonstrations, attributes, moved=moved)

    @classmethod
    def data(cls, name: str, *, moved: bool = False) -> Path | list[Path]:
        return cls(Environment(name)).dataset_path(moved=moved)

    @classmethod
    def recognise(cls, source: EpisodeSource) -> str | None:
        envs = [part.attributes.get("env") for part in source.parts]
        ours = [env for env in envs if isinstance(env, str) and kinds.lookup("tasks", env) is cls]
        return None if ours != envs else ours[0] if len(set(ours)) == 1 else cls.multi_task_env(ours)

    @classmethod
    def multi_task_env(cls, envs: Sequence[str]) -> str | None:
        """Return the name of one environment that plays all of `envs`, or None if there is none."""
        return None
