"""Any Gymnasium environment with box or dict observations and a box of actions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from diffusion_policy.datasets.columns.pixels import image_shape
from diffusion_policy.datasets.columns.ranging import by_shape
from diffusion_policy.errors import OutputError, SettingsError
from diffusion_policy.policy.config import Environment
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.senses.clouds import thinned
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.gym_registry import make_env
from diffusion_policy.tasks.keys import Mapped, match_keys
from diffusion_policy.tasks.simulator import SimulatorName, Step
from diffusion_policy.tasks.task import Task

BOX_KEY = "observation"
MAX_STEPS = 100_000
SUCCESS_KEYS = ("is_success", "success")


class GymTask(Task):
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
        return make_env(self.environment.id, {**self.environment.kwargs, **options})

    def step_limit(self, env: gymnasium.Env) -> int | None:
        return env.spec.max_episode_steps if env.spec else None

    def offered(self, spec: Spec) -> dict[str, tuple[int, ...]]:
        """Images have their channels last. Points, (n, 3), are flat only for a policy that wants them so."""
        wanted = [feature.shape for feature in spec.observations.values()]
        named = " ".join([*spec.observations, *self.environment.keys.values()])

        ranged = [spec.observations[name] for name in spec.of_kind("depth", "points")]
        vectors = " ".join(self.environment.keys.get(name, name) for name in spec.vectors).replace("+", " ").split()

        def form(key: str, shape: tuple[int, ...] | None) -> tuple[int, ...]:
            if shape is None:  # Text.
                return ()
            found = by_shape(shape) if key not in vectors else None
            if found and any(feature.takes(found[1]) for feature in ranged):
                return found[1]
            flat = (math.prod(shape),)
            points = shape[1:] == (3,) and flat not in wanted and key not in named
            return image_shape(shape) or (shape if points else flat)

        return {key: form(key, shape) for key, shape in self._shapes.items()}

    def arrays(self, env: gymnasium.Env, observation: Any, shapes: Mapping[str, tuple[int, ...]]) -> Arrays:
        """Copies, in the offered shapes."""
        arrays = {key: np.array(value) for key, value in _leaves(env.observation_space, observation)}
        return {key: _formed(array, shapes[key]) for key, array in arrays.items()}

    def snapshot(self, env: gymnasium.Env) -> np.ndarray:
        return np.empty(0)

    def simulator(self, spec: Spec, name: SimulatorName | None) -> Mapped:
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
        return Mapped(_Episodes(self, offered), match_keys(spec, offered, self.environment.keys), len(self.agents) or 1)

    def act(self, env: gymnasium.Env, action: np.ndarray) -> tuple[Any, float, bool, bool, bool]:
        """The observation, and then the fields of a `Step`."""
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
        """Plays the episode again, so that the many which are not filmed cost no rendering."""
        try:
            with closing(self.make(render_mode="rgb_array")) as env:
                env.reset(seed=seed)
                yield _rendered(env)
                for action in actions:
                    self.act(env, action)
                    yield _rendered(env)
        except Exception as error:  # Renderers fail in their own ways, above all without a display.
            raise OutputError(f"{self.name} cannot render here ({error}). Use --videos 0.") from error


class _Episodes:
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


def _formed(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if array.shape == shape:
        return array
    if shape[1:] in ((3,), (6,)) and array.shape[1:] == shape[1:]:  # A cloud may vary in size.
        return thinned(array, shape[0])
    return np.moveaxis(array, 0, -1) if len(shape) == 3 else array.reshape(shape)


def _leaves(space: spaces.Space, value: Any = None, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each numeric or text part of a space or, given one, of its value. Nested keys are joined by slashes."""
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
