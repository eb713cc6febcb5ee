"""What every simulated arm does as a task. Making one imports no simulator, so training needs none."""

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
from diffusion_policy.tasks.arms.demonstrations import made_once, scripted_episodes
from diffusion_policy.tasks.arms.room import Room, parse_changes
from diffusion_policy.tasks.arms.world import ScriptedWorld, World
from diffusion_policy.tasks.keys import Mapped, Matches, match_keys
from diffusion_policy.tasks.simulator import SimulatorName, Step
from diffusion_policy.tasks.task import Task

# MERGED A world in a process of its own. The policy stays where it is, so it may be of any kind.


def thread_limits(threads: int) -> dict[str, str]:
    """The environment of a process that shares the machine's cores."""
    return {f"{library}_NUM_THREADS": str(threads) for library in ("OMP", "OPENBLAS", "MKL")}


class RemoteWorld:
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
                "A simulator's process has ended, perhaps for want of memory. Set OMP_NUM_THREADS lower, for fewer."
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


# MERGED A world as the rollout loop sees it.


class ArmSimulator(Mapped):
    def __init__(self, world: World | RemoteWorld, matches: Matches) -> None:
        shapes = {part.key: selection.shape for selection in matches[0].values() for part in selection.parts}
        self._episode = _OneEpisode(world, [*shapes], [key for key, shape in shapes.items() if len(shape) <= 1])
        super().__init__(self._episode, matches)

    def observe_without_drawing(self, rows: np.ndarray) -> Arrays:
        self._episode.skips_frames = True
        return self.observe(rows)

    def full_state(self, rows: np.ndarray) -> np.ndarray:
        return self.snapshot(rows).astype(np.float32)


class _OneEpisode:
    """A model takes a second to load and a frame far longer than a policy's answer, so batches would gain little."""

    def __init__(self, world: World | RemoteWorld, keys: list[str], vectors: list[str]) -> None:
        self._world, self._keys, self._vectors = world, keys, vectors
        self._seen: Arrays = {}
        self.skips_frames = False
        """In the next observation alone."""

    def reset(self, seeds: Sequence[int]) -> None:
        (seed,) = seeds
        self._world.reset(seed)

    def observe(self, rows: np.ndarray) -> Arrays:
        self._seen |= self._world.observe(self._vectors if self.skips_frames else self._keys)
        self.skips_frames = False
        return {key: value[None] for key, value in self._seen.items()}

    def step(self, rows: np.ndarray, actions: np.ndarray) -> Step:
        """Success at any step counts, so nothing is lost by ending there."""
        reward, succeeded = self._world.step(actions[0])
        return Step(np.array([reward]), *(np.array([succeeded]) for _ in range(3)))

    def snapshot(self, rows: np.ndarray) -> np.ndarray:
        return self._world.snapshot()[None]

    def world(self, row: int) -> World | RemoteWorld:
        return self._world

    def close(self) -> None:
        if isinstance(self._world, RemoteWorld):  # The task keeps its own, for the next check and for videos.
            self._world.close()


FILM_HZ = 20
"""A video draws about this many of a second's steps, and repeats them."""


class ArmTask(Task):
    most_side_by_side = 1
    quick_to_simulate = False
    practice_reward = "success"
    """The suites' own rewards are paid at every step, and an episode ends at success."""
    packages: ClassVar[tuple[str, ...]]
    """The distributions that simulate it."""
    looks = ("nudged", "changed")
    options: ClassVar[tuple[str, ...]] = looks

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        if unknown := sorted(environment.kwargs.keys() - set(self.options)):
            raise SettingsError(
                f"{self.name} has no option {unknown[0]!r}. --env-kwargs takes {', '.join(self.options)}."
            )
        self.room = Room(parse_changes(environment.kwargs.get("changed", [])), self._switch("nudged", default=False))
        self._world: World | None = None

    @abstractmethod
    def blueprint(self, spec: Spec | None) -> Callable[[], World]:
        """Makes a world with the cameras that `spec` needs. It can be sent to another process."""

    def world(self, spec: Spec | None = None) -> World:
        """This process's own, made on first use."""
        if self._world is None:
            self._world = self.blueprint(spec)()
        return self._world

    def simulator(self, spec: Spec, name: SimulatorName | None) -> Mapped:
        if name not in ("reference", None):
            raise SettingsError(f"{self.name} has no {name} simulator. Leave out --sim.")
        return ArmSimulator(self.world(spec), self._matches(spec))

    def simulator_in_a_process(self, spec: Spec) -> Mapped:
        matches = self._matches(spec)
        return ArmSimulator(RemoteWorld(self.blueprint(spec)), matches)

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

    def _switch(self, name: str, *, default: bool) -> bool:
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
    """Its name is also that of a dataset."""

    demonstrations: ClassVar[int]

    @abstractmethod
    def blueprint(self, spec: Spec | None) -> Callable[[], ScriptedWorld]: ...

    def recorded(self) -> tuple[Sequence[str] | None, dict[str, Any]]:
        """What the demonstrations hold, if not everything, and any further attributes."""
        return None, {}

    def demonstrated(self, *, moved: bool = False) -> Path:
        keys, attributes = self.recorded()

        def episodes() -> Iterator[Arrays]:
            with closing(self.blueprint(None)()) as world:
                observed = keys or [*world.shapes()]
                yield from scripted_episodes(world, self.demonstrations, self.max_steps, observed, moved=moved)

        attributes |= {"source": "scripted", "env": self.name, "fps": self.control_hz}
        return made_once(self.name, episodes(), self.demonstrations, attributes, moved=moved)

    @classmethod
    def data(cls, name: str, *, moved: bool = False) -> Path | list[Path]:
        return cls(Environment(name)).demonstrated(moved=moved)

    @classmethod
    def recognise(cls, source: EpisodeSource) -> str | None:
        envs = [part.attributes.get("env") for part in source.parts]
        ours = [env for env in envs if isinstance(env, str) and kinds.lookup("tasks", env) is cls]
        return None if ours != envs else ours[0] if len(set(ours)) == 1 else cls.joined(ours)

    @classmethod
    def joined(cls, envs: Sequence[str]) -> str | None:
        """The name of an environment that plays all of these."""
        return None
