"""Push-T as Gymnasium environments, one observing the state and one an image."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike, NDArray

from pusht_sim import checks, drawing, geometry
from pusht_sim.coverage import coverage
from pusht_sim.geometry import GOAL_POSE, SUCCESS_COVERAGE, WORLD_SIZE, Pose
from pusht_sim.physics import World

_LEGACY_SEEDS = 2**32


class PushTEnv(gymnasium.Env[Any, Any]):
    """Push-T observed as a (5,) state: pusher x, y; block x, y; block angle modulo 2 pi.

    The action is the pusher's target, clipped to the world. The class sets no step limit; `gymnasium.make` adds one.

    Args:
        legacy: Place seeded starts as the benchmark and the demonstrations do. Restored states are not affected.
        block_cog: The block's centre of gravity in its own frame; (0, 45) by default.
        damping: The fraction of the block's velocity left after a second; 0 by default.
        render_action: Whether `render` marks the last action with a cross.
        render_size: The side of a picture in pixels.
        reset_to_state: A state that every `reset` restores in place of a random start.
        goal_pose: Where the block belongs: (x, y, angle).
        render_mode: "rgb_array" or None; `render` returns a picture with either.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": geometry.CONTROL_HZ}  # noqa: RUF012
    _pushers = 1

    def __init__(
        self,
        legacy: bool = False,
        block_cog: ArrayLike | None = None,
        damping: float | None = None,
        render_action: bool = True,
        render_size: int = 96,
        reset_to_state: ArrayLike | None = None,
        *,
        goal_pose: ArrayLike = GOAL_POSE,
        render_mode: str | None = None,
    ) -> None:
        self._check_render_mode(render_mode)
        if damping is not None and not 0 <= damping <= 1:
            raise ValueError(f"damping is the share of velocity left after a second, in [0, 1]; got {damping}")
        self.legacy = legacy
        self.block_cog = geometry.BLOCK_COG if block_cog is None else checks.as_point(block_cog, "block_cog")
        self.damping = 0.0 if damping is None else float(damping)
        self.render_action = render_action
        self.render_size = checks.as_size(render_size, "render_size")
        self.reset_to_state: ArrayLike | None = (
            None if reset_to_state is None else checks.as_state(reset_to_state, self._pushers)
        )
        self.render_mode = render_mode
        self._low, self._high = geometry.state_bounds(self._pushers)
        self.action_space = spaces.Box(0.0, WORLD_SIZE, (2 * self._pushers,), np.float64)
        self.observation_space = spaces.Box(np.array(self._low), np.array(self._high), dtype=np.float64)

        self._goal_pose = checks.as_goal_pose(goal_pose)
        self._next_seed: int | None = None
        self._world: World | None = None
        self._last_action: list[float] | None = None
        self._measured_pose: Pose | None = None
        self._coverage = 0.0

    @property
    def goal_pose(self) -> NDArray[np.float64]:
        """The goal's (x, y, angle)."""
        return np.array(self._goal_pose)

    @property
    def state(self) -> NDArray[np.float64]:
        """The (5,) state, which `reset(options={"state": state})` restores."""
        return np.array(self._state())

    def seed(self, seed: int | None = None) -> None:
        """Make the next `reset()` act as `reset(seed=seed)`."""
        self._next_seed = seed

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Start from `options["state"]`, or else from `reset_to_state`, or else where the seed says."""
        recorded = (options or {}).get("state")
        if recorded is None:
            recorded = self.reset_to_state
        state = None if recorded is None else checks.as_state(recorded, self._pushers)

        if seed is None:
            seed = self._next_seed
        self._next_seed = None
        super().reset(seed=int(seed) if isinstance(seed, np.integer) else seed)

        self._world = World(state or self._random_start(seed), self.block_cog, self.damping)
        self._last_action = None
        return self._observe(), self._info(n_contacts=0)

    def step(self, action: ArrayLike) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        world = self._started_world()
        numbers = checks.finite_numbers(action, "action", ("x", "y") * self._pushers)
        # The pusher never overshoots, so targets in the world keep it in the world.
        self._last_action = target = [min(max(number, 0.0), WORLD_SIZE) for number in numbers]
        info = self._info(n_contacts=world.step(*zip(target[::2], target[1::2], strict=True)))
        reward = min(info["coverage"] / SUCCESS_COVERAGE, 1.0)
        return self._observe(), reward, info["is_success"], False, info

    def render(self, mode: str | None = None) -> Any:
        """A uint8 (render_size, render_size, 3) picture of the scene."""
        self._check_render_mode(mode)
        action = self._last_action if self.render_action else None
        return drawing.draw(self._state(), self._goal_pose, self.render_size, action)

    def _observe(self) -> Any:
        return self.state

    def _random_start(self, seed: int | None) -> list[float]:
        if seed is None:
            seed = int(self.np_random.integers(_LEGACY_SEEDS))
        start = geometry.sample_start(np.random.RandomState(int(seed) % _LEGACY_SEEDS), self._pushers)
        return (geometry.legacy_placement(start, self.block_cog) if self.legacy else start).tolist()

    def _state(self) -> list[float]:
        world = self._started_world()
        x, y, angle = world.block_pose
        state = (*(number for pusher in world.pushers for number in pusher.position), x, y, angle % math.tau)
        # The bounds act on rounding errors, and on a block that coasts away because `damping` is above 0.
        return [min(max(number, low), high) for number, low, high in zip(state, self._low, self._high, strict=True)]

    def _info(self, n_contacts: int) -> dict[str, Any]:
        world = self._started_world()
        pose = world.block_pose
        if pose != self._measured_pose:  # The block rests whenever nothing touches it.
            self._measured_pose, self._coverage = pose, coverage(pose, self._goal_pose)
        return {
            # NumPy reads a plain tuple several times faster than one of pymunk's vectors.
            "pos_agent": np.array(tuple(world.pushers[0].position)),
            "vel_agent": np.array(tuple(world.pushers[0].velocity)),
            "block_pose": np.array(pose),
            "goal_pose": self.goal_pose,
            "n_contacts": n_contacts,
            "coverage": self._coverage,
            "is_success": self._coverage > SUCCESS_COVERAGE,
        }

    def _started_world(self) -> World:
        if self._world is None:
            raise gymnasium.error.ResetNeeded("The episode has not started: call reset() first")
        return self._world

    @staticmethod
    def _check_render_mode(mode: str | None) -> None:
        if mode not in (None, "rgb_array"):
            raise ValueError(f"The only render mode is 'rgb_array'; got {mode!r}")


class PushTImageEnv(PushTEnv):
    """Push-T observed as `image`, float32 (3, size, size) in [0, 1], and `agent_pos`, float32 (2,).

    The arguments are those of `PushTEnv`. `render` marks the last action; observations never do.
    """

    def __init__(
        self,
        legacy: bool = False,
        block_cog: ArrayLike | None = None,
        damping: float | None = None,
        render_size: int = 96,
        *,
        goal_pose: ArrayLike = GOAL_POSE,
        render_mode: str | None = None,
    ) -> None:
        super().__init__(
            legacy, block_cog, damping, render_size=render_size, goal_pose=goal_pose, render_mode=render_mode
        )
        self.observation_space = spaces.Dict(
            image=_image_space(self.render_size), agent_pos=spaces.Box(0.0, WORLD_SIZE, (2,), np.float32)
        )

    def _observe(self) -> dict[str, NDArray[np.float32]]:
        state = self._state()
        picture = drawing.canvas_for(self._goal_pose).picture(state, self.render_size)
        image = picture.transpose(2, 0, 1).astype(np.float32, order="C")
        image /= 255
        return {"image": image, "agent_pos": np.array(state[:2], np.float32)}


class JointPushTEnv(PushTEnv):
    """Two pushers under one command: the state is (7,) and the action (4,), the first pusher's numbers first."""

    _pushers = 2


def _image_space(size: int) -> spaces.Box:
    space = spaces.Box(0.0, 1.0, (3, size, size), np.float32)
    # A Box stores four arrays of its own shape, which would outweigh the rest of the environment many times over.
    space.low = np.broadcast_to(np.float32(0), space.shape)
    space.high = np.broadcast_to(np.float32(1), space.shape)
    space.bounded_below = space.bounded_above = np.broadcast_to(True, space.shape)
    return space
