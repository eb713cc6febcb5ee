"""Tasks for any Gymnasium environment with a box of actions, and for any cooperative PettingZoo environment.

An environment id that comes from a file, such as a checkpoint, never causes arbitrary code to be imported.
"""

import importlib
import logging
import math
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from diffusion_policy import kinds
from diffusion_policy.datasets.columns import image_shape, range_data_by_shape
from diffusion_policy.errors import OutputError, SettingsError, require
from diffusion_policy.models.config import Environment
from diffusion_policy.runtime.clouds import thinned
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.keys import MappedSimulator, match_keys
from diffusion_policy.tasks.simulator import SimulatorName, Step
from diffusion_policy.tasks.task import Task

log = logging.getLogger(__name__)


BOX_KEY = "observation"
MAX_STEPS = 100_000
SUCCESS_KEYS = ("is_success", "success")
ZOO_PREFIX = "pettingzoo:"
"""This prefix goes before an id in PettingZoo's registry, or before the name of a module that has `parallel_env`."""


def _is_registry_id(name: str) -> bool:
    return bool(re.search(r"-v\d+$", name))


def _module_of(env_id: str) -> str | None:
    """Return the module that registers `module:Name-v0` or, by convention, `namespace/Name-v0`."""
    if env_id.startswith(ZOO_PREFIX):
        name = env_id.removeprefix(ZOO_PREFIX)
        return (name.rpartition(":")[0] or None) if _is_registry_id(name) else name
    if kinds.lookup("tasks", env_id):
        return None
    if ":" in env_id:
        return env_id.partition(":")[0]
    return env_id.partition("/")[0] if "/" in env_id and env_id not in gymnasium.registry else None


def import_env_module(env_id: str | None) -> None:
    """Import the module behind an id that the user gave directly, and so trusts. It may lie in the current folder."""
    if not isinstance(env_id, str) or (module := _module_of(env_id)) is None:
        return
    sys.path.append(here := str(Path.cwd()))
    try:
        importlib.import_module(module)
    except (ImportError, TypeError, ValueError) as error:
        raise SettingsError(
            f"Cannot import {module!r} for the environment {env_id!r} ({error}). Install it."
        ) from error
    finally:
        # The module may have added entries of its own, and the caller may have this folder earlier in the path.
        sys.path[:] = [entry for entry in sys.path if entry is not here]


def _import_if_trusted(env_id: str, library: str) -> None:
    if (module := _module_of(env_id)) is not None and module not in sys.modules:
        if not _depends_on(module, library):
            raise SettingsError(
                f"The environment {env_id!r} needs the module {module!r}, and a file may not choose what is imported. "
                "If you trust that module, install it and give the same id with --env."
            )
        import_env_module(env_id)


def _make_parallel_env(env_id: str, kwargs: dict[str, Any]) -> Any:
    _import_if_trusted(env_id, "pettingzoo")
    name = env_id.removeprefix(ZOO_PREFIX)
    if _is_registry_id(name):
        factory: Any = partial(require("pettingzoo", "pettingzoo").make, "parallel", name.rpartition(":")[2])
    elif not callable(factory := getattr(sys.modules[name], "parallel_env", None)):
        raise SettingsError(f"The module {name!r} has no parallel_env(). Name one that makes a PettingZoo ParallelEnv.")
    try:
        return factory(**kwargs)
    except Exception as error:  # An environment's constructor may raise anything.
        raise SettingsError(f"Cannot make {env_id!r} ({error!r}). Check its install and --env-kwargs.") from error


def _make_env(env_id: str, kwargs: dict[str, Any]) -> gymnasium.Env:
    _import_if_trusted(env_id, "gymnasium")
    try:
        return gymnasium.make(env_id.rpartition(":")[2], **{"disable_env_checker": True, **kwargs})
    except gymnasium.error.UnregisteredEnv as error:
        raise SettingsError(
            f"There is no environment {env_id!r}: {error} Use a Gymnasium id, a task's name or none."
        ) from error
    except Exception as error:  # An environment's constructor may raise anything.
        raise SettingsError(f"Cannot make {env_id!r} ({error!r}). Check its install and --env-kwargs.") from error


def _depends_on(module: str, library: str) -> bool:
    """Whether `module` is an installed package that needs `library`."""
    if library == "pettingzoo" and re.fullmatch(r"[\w.]+\.[a-z]\w*_v\d+", module):
        module = module.partition(".")[0]  # Its environments are versioned modules inside a package.
    owners = metadata.packages_distributions().get(module, [])
    needs = [need for owner in owners for need in metadata.requires(owner) or []]
    return module == library == "pettingzoo" or any(re.match(rf"{library}\b", need) for need in needs)


class GymTask(Task):
    """A Gymnasium environment with box or dict observations and a flat box of actions."""

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        with closing(self.make()) as env:
            actions, limit = env.action_space, self.step_limit(env)
            self._shapes = {key: space.shape for key, space in _leaves(env.observation_space)}
            self.control_hz = env.metadata.get("render_fps")
        if not isinstance(actions, spaces.Box) or len(actions.shape) != 1:
            raise SettingsError(f"{self.name} takes actions in {actions}. Wrap it so that it takes a flat Box.")
        if not isinstance(limit, int | np.integer) or not 0 < limit <= MAX_STEPS:
            raise SettingsError(
                f"{self.name} needs a whole step limit of at most {MAX_STEPS:,}. Give one with "
                """--env-kwargs '{"max_episode_steps": 300}'."""
            )
        self.max_steps, self._actions = int(limit), actions
        if actions.is_bounded():
            self.action_low, self.action_high = tuple(map(float, actions.low)), tuple(map(float, actions.high))
        self._reports_success, self._clips = False, True

    def make(self, **options: Any) -> gymnasium.Env:
        return _make_env(self.environment.id, {**self.environment.kwargs, **options})

    def step_limit(self, env: gymnasium.Env) -> int | None:
        return env.spec.max_episode_steps if env.spec else None

    def offered(self, spec: Spec) -> dict[str, tuple[int, ...]]:
        """Return the shape in which each of the environment's observations is given to a policy with `spec`.

        Images become channels-last. An (n, 3) array stays a point cloud, unless `spec` names it or wants its flat size.
        """
        wanted = [feature.shape for feature in spec.observations.values()]
        named = " ".join([*spec.observations, *self.environment.keys.values()])
        depth_or_points = [spec.observations[name] for name in spec.of_kind("depth", "points")]
        vectors = " ".join(self.environment.keys.get(name, name) for name in spec.vectors).replace("+", " ").split()

        def offered_shape(key: str, shape: tuple[int, ...] | None) -> tuple[int, ...]:
            if shape is None:  # Text.
                return ()
            found = range_data_by_shape(shape) if key not in vectors else None
            if found and any(feature.takes(found[1]) for feature in depth_or_points):
                return found[1]
            flat = (math.prod(shape),)
            points = shape[1:] == (3,) and flat not in wanted and key not in named
            return image_shape(shape) or (shape if points else flat)

        return {key: offered_shape(key, shape) for key, shape in self._shapes.items()}

    def arrays(self, env: gymnasium.Env, observation: Any, shapes: Mapping[str, tuple[int, ...]]) -> Arrays:
        """Copy an observation into arrays of the shapes that `offered` gave."""
        arrays = {key: np.array(value) for key, value in _leaves(env.observation_space, observation)}
        return {key: _reshaped(array, shapes[key]) for key, array in arrays.items()}

    def snapshot(self, env: gymnasium.Env) -> np.ndarray:
        return np.empty(0)

    def simulator(self, spec: Spec, name: SimulatorName | None) -> MappedSimulator:
        if name not in ("reference", None):
            raise SettingsError(f"{self.name} has no {name} simulator. Leave out --sim.")
        if spec.action.shape != self._actions.shape:
            raise SettingsError(
                f"The policy's action has size {spec.action_size}, and {self.name} takes {self._actions.shape[0]}. "
                "Check --env, or train with another --action."
            )
        # Some boxes are nominal, and the environment needs the actions beyond them.
        self._clips = not spec.leaves(self._actions.low.tolist(), self._actions.high.tolist())
        offered = self.offered(spec)
        matches = match_keys(spec, offered, self.environment.keys)
        return MappedSimulator(_GymSimulator(self, offered), matches, len(self.agents) or 1)

    def act(self, env: gymnasium.Env, action: np.ndarray) -> tuple[Any, float, bool, bool, bool]:
        """Step one environment. Returns the observation, followed by the fields of a `Step`."""
        allowed = action.clip(self._actions.low, self._actions.high) if self._clips else action
        observation, reward, terminated, truncated, info = env.step(allowed.astype(self._actions.dtype))
        self._reports_success |= any(key in info for key in SUCCESS_KEYS)
        succeeded = any(info.get(key) for key in SUCCESS_KEYS)
        return observation, float(reward), succeeded, bool(terminated or truncated), bool(terminated)

    def success(self) -> str | None:
        return "share of episodes with a step whose info has is_success or success" if self._reports_success else None

    def film(
        self, seed: int, snapshots: np.ndarray, actions: np.ndarray, plans: Sequence[np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Replay the episode to render it, so that the many episodes that are not filmed cost no rendering."""
        try:
            with closing(self.make(render_mode="rgb_array")) as env:
                env.reset(seed=seed)
                yield _rendered(env)
                for action in actions:
                    self.act(env, action)
                    yield _rendered(env)
        except Exception as error:  # Renderers fail in their own ways, above all without a display.
            raise OutputError(f"{self.name} cannot render here ({error}). Use --videos 0.") from error


class _GymSimulator:
    def __init__(self, task: GymTask, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._task, self._shapes = task, shapes
        self._envs: list[gymnasium.Env] = []
        self._seen: list[Arrays] = []

    def reset(self, seeds: Sequence[int]) -> None:
        self._envs += [self._task.make() for _ in seeds[len(self._envs) :]]
        self._seen = [
            self._task.arrays(env, env.reset(seed=seed)[0], self._shapes)
            for env, seed in zip(self._envs, seeds, strict=False)
        ]

    def observe(self, rows: np.ndarray) -> Arrays:
        return {key: np.stack([self._seen[row][key] for row in rows]) for key in self._seen[0]}

    def step(self, rows: np.ndarray, actions: np.ndarray) -> Step:
        outcomes = []
        for row, action in zip(rows, actions, strict=True):
            observation, *outcome = self._task.act(self._envs[row], action)
            self._seen[row] = self._task.arrays(self._envs[row], observation, self._shapes)
            outcomes.append(outcome)
        return Step(*map(np.array, zip(*outcomes, strict=True)))

    def snapshot(self, rows: np.ndarray) -> np.ndarray:
        return np.stack([self._task.snapshot(self._envs[row]) for row in rows])

    def world(self, row: int) -> gymnasium.Env:
        return self._envs[row].unwrapped

    def close(self) -> None:
        while self._envs:
            self._envs.pop().close()


def _reshaped(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if array.shape == shape:
        return array
    if shape[1:] in ((3,), (6,)) and array.shape[1:] == shape[1:]:  # A cloud may vary in size.
        return thinned(array, shape[0])
    return np.moveaxis(array, 0, -1) if len(shape) == 3 else array.reshape(shape)


def _leaves(space: spaces.Space, value: Any = None, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each numeric or text leaf of `space`, or of `value` if given, by key. Nested keys are joined by slashes."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for name, part in space.spaces.items() if isinstance(space.spaces, Mapping) else enumerate(space.spaces):
            yield from _leaves(part, None if value is None else value[name], f"{key}/{name}" if key else str(name))
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiBinary | spaces.MultiDiscrete | spaces.Text):
        yield key or BOX_KEY, space if value is None else value


def _rendered(env: gymnasium.Env) -> np.ndarray:
    frame = np.array(env.render(), np.uint8)
    if frame.ndim != 3:
        raise ValueError("it gave no RGB frame")
    return frame[..., :3]


class ZooTask(GymTask):
    """A PettingZoo parallel environment whose agents have the same spaces and share a reward."""

    def __init__(self, environment: Environment) -> None:
        super().__init__(environment)
        with closing(self.make()) as env:
            self.agents = tuple(map(str, env.agents))
        self._warned = False

    def make(self, **options: Any) -> "_TeamEnv":
        kwargs = {**self.environment.kwargs, **options}
        limit = kwargs.pop("max_episode_steps", None)
        return _TeamEnv(_make_parallel_env(self.environment.id, kwargs), self.name, limit)

    def step_limit(self, env: Any) -> int | None:
        return env.limit

    def arrays(self, env: gymnasium.Env, observation: Any, shapes: Mapping[str, tuple[int, ...]]) -> Arrays:
        each = [GymTask.arrays(self, env, own, shapes) for own in observation]
        return {key: np.stack([own[key] for own in each]) for key in each[0]}

    def act(self, env: Any, action: np.ndarray) -> tuple[Any, float, bool, bool, bool]:
        outcome = super().act(env, action.reshape(len(self.agents), -1))
        if env.rewards_differ and not self._warned:
            log.warning("The agents of %s get different rewards. Their mean counts as the team's.", self.name)
            self._warned = True
        return outcome

    def snapshot(self, env: Any) -> np.ndarray:
        return env.snapshot()

    def split(self, snapshots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return snapshots[:, : -len(self.agents)], snapshots[:, -len(self.agents) :] > 0


class _TeamEnv(gymnasium.Env):
    """A team as one Gymnasium environment. Observations and actions have an entry per agent; spaces are one agent's.

    An agent that is absent repeats its last observation, or zeros, and its action goes nowhere.
    """

    def __init__(self, env: Any, name: str, limit: int | None) -> None:
        self._env, self.agents, self.metadata = env, list(env.possible_agents), getattr(env, "metadata", {})
        self.limit, self.rewards_differ = limit or getattr(env.unwrapped, "max_cycles", None), False
        pairs = [(env.observation_space(agent), env.action_space(agent)) for agent in self.agents]
        if len(pairs) < 2 or any(pair != pairs[0] for pair in pairs):
            raise SettingsError(f"{name} needs two or more agents with the same spaces, since they share one policy.")
        self.observation_space, self.action_space = pairs[0]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        blank = gymnasium.vector.utils.create_empty_array(self.observation_space, 1)
        space = gymnasium.vector.utils.batch_space(self.observation_space, 1)
        self._seen = dict.fromkeys(self.agents, next(gymnasium.vector.utils.iterate(space, blank)))
        observations = self._env.reset(seed=seed)[0]
        self._present = list(self._env.agents)
        return self._remember(observations), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = {agent: own for agent, own in zip(self.agents, action, strict=True) if agent in self._env.agents}
        observations, rewards, _, truncations, infos = self._env.step(actions)
        earned = [float(rewards[agent]) for agent in actions]
        self.rewards_differ |= max(earned) != min(earned)
        ended = not self._env.agents
        truncated = ended and any(truncations.values())
        # Agents whose time ran out still count as present, since a learner bootstraps from their last observation.
        self._present = [agent for agent in actions if truncations.get(agent)] if ended else list(self._env.agents)
        reported = [
            info[key] for info in infos.values() if isinstance(info, Mapping) for key in SUCCESS_KEYS if key in info
        ]
        info = {SUCCESS_KEYS[0]: any(reported)} if reported else {}
        return self._remember(observations), float(np.mean(earned)), ended and not truncated, truncated, info

    def snapshot(self) -> np.ndarray:
        """Return the global state, if there is one, followed by a flag for each agent that is 1 if it is present."""
        space = getattr(self._env, "state_space", None)
        state: Any = [] if space is None else spaces.flatten(space, self._env.state())
        return np.concatenate([state, [agent in self._present for agent in self.agents]], dtype=np.float32)

    def render(self) -> Any:
        return self._env.render()

    def close(self) -> None:
        self._env.close()

    def _remember(self, observations: Mapping[Any, Any]) -> list[Any]:
        self._seen |= observations
        return [self._seen[agent] for agent in self.agents]
