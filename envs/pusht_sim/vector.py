"""The compiled simulator as a Gymnasium vector environment."""

import reprlib
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import ArrayLike, NDArray

from pusht_sim import batch_checks
from pusht_sim.batch import FRAME_SHAPE, Batch
from pusht_sim.compiled.starts import SEEDS
from pusht_sim.geometry import CONTROL_HZ, GOAL_POSE, MAX_STEPS, STATE_HIGH, STATE_LOW, SUCCESS_COVERAGE, WORLD_SIZE

Flags = NDArray[np.bool_]

# Knuth's 64-bit linear congruential generator leads from an episode's seed to those of the next ones in its row. A
# NumPy generator for each row would take longer to build than the whole episode takes to simulate.
_MULTIPLIER, _INCREMENT = np.uint64(6364136223846793005), np.uint64(1442695040888963407)


class PushTVectorEnv(VectorEnv):
    """`num_envs` episodes of Push-T, with the starts, physics, rewards and pictures of `PushTEnv`.

    Args:
        num_envs: The number of episodes that run side by side.
        obs: "state" for float64 (n, 5), or "image" for `image`, uint8 (n, 96, 96, 3), and `agent_pos`, float32 (n, 2).
        legacy: Place seeded starts as the benchmark and the demonstrations do. Restored states are not affected.
        goal_pose: Where the block belongs: (x, y, angle).
        max_episode_steps: The step at which an episode is truncated; None for no limit.
        autoreset_mode: `AutoresetMode.NEXT_STEP` or `AutoresetMode.DISABLED`.
        render_mode: "rgb_array" or None; `render` returns pictures with either.
    """

    metadata = {  # noqa: RUF012
        "render_modes": ["rgb_array"],
        "render_fps": CONTROL_HZ,
        "autoreset_mode": AutoresetMode.NEXT_STEP,
    }

    def __init__(
        self,
        num_envs: int,
        obs: str = "state",
        legacy: bool = True,
        *,
        goal_pose: ArrayLike = GOAL_POSE,
        max_episode_steps: int | None = MAX_STEPS,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        render_mode: str | None = None,
    ) -> None:
        if obs not in ("state", "image"):
            raise ValueError(f"obs must be 'state' or 'image'; got {obs!r}")
        if autoreset_mode not in (AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED, "NextStep", "Disabled"):
            raise ValueError(f"autoreset_mode must be AutoresetMode.NEXT_STEP or DISABLED; got {autoreset_mode!r}")
        if render_mode not in (None, "rgb_array"):
            raise ValueError(f"The only render mode is 'rgb_array'; got {render_mode!r}")
        if max_episode_steps is not None:
            max_episode_steps = batch_checks.as_count(max_episode_steps, "max_episode_steps")
        self.num_envs = count = batch_checks.as_count(num_envs, "num_envs")
        self.obs = obs
        self.max_episode_steps = max_episode_steps
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.metadata = {**self.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = render_mode

        self.single_action_space = spaces.Box(0.0, WORLD_SIZE, (2,), np.float64)
        self.action_space = batch_space(self.single_action_space, count)
        if obs == "state":
            self.single_observation_space = spaces.Box(np.array(STATE_LOW), np.array(STATE_HIGH), dtype=np.float64)
            self.observation_space = batch_space(self.single_observation_space, count)
        else:
            self.single_observation_space, self.observation_space = _image_space(), _image_space(count)

        self._batch = Batch(count, goal_pose, legacy)
        self._streams = np.random.default_rng().integers(2**64, size=count, dtype=np.uint64)
        self._steps = np.zeros(count, np.int64)
        self._ended = np.zeros(count, np.bool_)
        self._started = False

    @property
    def goal_pose(self) -> NDArray[np.float64]:
        """The goal's (x, y, angle)."""
        return self._batch.goal_pose

    @property
    def state(self) -> NDArray[np.float64]:
        """The (n, 5) states, which `reset(options={"state": state})` restores."""
        return self._batch.states()

    def reset(
        self, *, seed: int | Sequence[int | None] | NDArray[Any] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start the rows in `options["reset_mask"]`, or all, from `options["state"]` or else where the seeds say.

        A single seed s stands for s, s + 1, and so on. Seeds and states have an entry for every row, masked or not.
        """
        options = options or {}
        if unknown := options.keys() - {"state", "reset_mask"}:
            raise ValueError(f"The options are 'state' and 'reset_mask'; got {sorted(unknown, key=str)}")
        mask = self._mask(options.get("reset_mask"))
        seeds, seeded = self._seeds(seed)
        states = None if options.get("state") is None else batch_checks.as_states(options["state"], self.num_envs)
        if isinstance(seed, int | np.integer):
            super().reset(seed=int(seed))

        self._streams[mask & seeded] = seeds[mask & seeded]
        rows, coverage = np.flatnonzero(mask), np.zeros(self.num_envs)
        if states is None:
            seeds[mask & ~seeded] = self._next_seeds(np.flatnonzero(mask & ~seeded))
            coverage[rows] = self._batch.reset(seeds[rows], rows)
        else:
            coverage[rows] = self._batch.restore(states[rows], rows)
        self._steps[rows], self._ended[rows], self._started = 0, False, True
        return self._observe(), _info(coverage, mask)

    def step(self, actions: ArrayLike) -> tuple[Any, NDArray[np.float64], Flags, Flags, dict[str, Any]]:
        coverage = self._batch.step(None, actions)
        self._steps += 1
        rewards = np.minimum(coverage / SUCCESS_COVERAGE, 1.0)
        terminated = coverage > SUCCESS_COVERAGE
        if self.autoreset_mode is AutoresetMode.NEXT_STEP and (rows := self._ended.nonzero()[0]).size:
            coverage[rows] = self._batch.reset(self._next_seeds(rows), rows)
            self._steps[rows], rewards[rows], terminated[rows] = 0, 0.0, False
        truncated = self._steps >= (self.max_episode_steps or np.inf)
        self._ended = terminated | truncated
        return self._observe(), rewards, terminated, truncated, _info(coverage, np.ones(self.num_envs, np.bool_))

    def render(self) -> tuple[Any, ...]:
        """A uint8 (96, 96, 3) picture of each episode."""
        return tuple(self._batch.draw())

    def _observe(self) -> Any:
        states = self._batch.states()
        if self.obs == "state":
            return states
        return {"image": self._batch.draw(), "agent_pos": states[:, :2].astype(np.float32)}

    def _mask(self, value: ArrayLike | None) -> Flags:
        mask = np.ones(self.num_envs, np.bool_) if value is None else np.array(value)
        if mask.shape != (self.num_envs,) or mask.dtype != np.bool_:
            raise ValueError(f"reset_mask must be {self.num_envs} booleans; got {mask.dtype} of shape {mask.shape}")
        if not (self._started or mask.all()):
            raise gymnasium.error.ResetNeeded("The first reset() must start every episode: leave out reset_mask")
        return mask

    def _seeds(self, seed: Any) -> tuple[NDArray[np.int64], Flags]:
        """A seed for each row, and whether it was given."""
        count = self.num_envs
        if seed is None:
            return np.zeros(count, np.int64), np.zeros(count, np.bool_)
        if isinstance(seed, int | np.integer):
            return (batch_checks.as_seeds([seed], 1) + np.arange(count)) % SEEDS, np.ones(count, np.bool_)
        if np.ndim(seed) != 1:
            raise ValueError(f"seed must be a whole number or a list of {count}; got {reprlib.repr(seed)}")
        seeds = batch_checks.as_seeds([0 if entry is None else entry for entry in seed], count)
        return seeds, np.array([entry is not None for entry in seed])

    def _next_seeds(self, rows: NDArray[np.intp]) -> NDArray[np.uint64]:
        self._streams[rows] = streams = self._streams[rows] * _MULTIPLIER + _INCREMENT
        return streams >> np.uint64(32)


def image_vector_env(num_envs: int, **arguments: Any) -> PushTVectorEnv:
    """The vector entry point of the image id, whose arguments are shared with `PushTImageEnv` and so lack `obs`."""
    return PushTVectorEnv(num_envs, "image", **arguments)


def _info(coverage: NDArray[np.float64], mask: Flags) -> dict[str, Any]:
    success = coverage > SUCCESS_COVERAGE
    return {"coverage": coverage, "_coverage": mask, "is_success": success, "_is_success": mask.copy()}


def _image_space(*batch: int) -> spaces.Dict:
    # A Box stores four arrays of its own shape, which for a large batch would be hundreds of megabytes.
    image, shape = spaces.Box(0, 255, (1,), np.uint8), (*batch, *FRAME_SHAPE)
    image._shape = shape
    image.low, image.high = np.broadcast_to(np.uint8(0), shape), np.broadcast_to(np.uint8(255), shape)
    image.bounded_below = image.bounded_above = np.broadcast_to(True, shape)
    return spaces.Dict(image=image, agent_pos=spaces.Box(0.0, WORLD_SIZE, (*batch, 2), np.float32))
