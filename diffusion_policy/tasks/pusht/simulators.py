"""Push-T's simulators for rollouts, its pictures for videos and reports, and its window for play with the mouse."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np

from diffusion_policy.errors import SettingsError
from diffusion_policy.runtime.controller import Controller
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.policy import Policy
from diffusion_policy.tasks.keys import Matches
from diffusion_policy.tasks.simulator import Step
from pusht_sim import PushTEnv, drawing, geometry
from pusht_sim.env import JointPushTEnv
from pusht_sim.geometry import BLOCK_COG, WORLD_SIZE, Pose, to_world

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PLAN_COLOUR = (230, 97, 1)
PAIR_COLOURS = (drawing.PUSHER_RIM, drawing.PARTNER_RIM)
SUCCESS_COLOUR, FAILURE_COLOUR = "#7fb0d6", "#d95f02"
OUTLINE = [(-60, 0), (60, 0), (60, 30), (15, 30), (15, 120), (-15, 120), (-15, 30), (-60, 30)]
GLYPH_SCALE = 0.13
MOST_GLYPHS = 1000


class ReferenceSimulator:
    """Simulates each episode in its own pymunk environment. Frames are rendered only when they are observed."""

    def __init__(self, options: dict[str, Any], image_size: int | None, pushers: int = 1) -> None:
        self._kind = PushTEnv if pushers == 1 else JointPushTEnv
        self._options = {**options, "render_action": False, "render_size": image_size or 1}
        self._draws = image_size is not None
        self._envs: list[PushTEnv] = []

    def reset(self, seeds: Sequence[int]) -> None:
        self._envs = [self._kind(**self._options) for _ in seeds]
        for env, seed in zip(self._envs, seeds, strict=True):
            env.reset(seed=seed)

    def observe(self, rows: np.ndarray) -> Arrays:
        state = self.snapshot(rows)
        observation = {"state": state, "agent_pos": state[:, :2]}
        if self._draws:
            observation["image"] = np.stack([self._envs[row].render() for row in rows])
        return observation

    def step(self, rows: np.ndarray, actions: np.ndarray) -> Step:
        steps = [self._envs[row].step(action) for row, action in zip(rows, actions, strict=True)]
        succeeded = np.array([step[2] for step in steps])
        return Step(np.array([step[1] for step in steps]), succeeded, succeeded, succeeded)

    def snapshot(self, rows: np.ndarray) -> np.ndarray:
        return np.stack([self._envs[row].state for row in rows])

    def close(self) -> None:
        self._envs = []


class FastSimulator:
    """Simulates a whole batch of episodes at once in the numba-compiled Push-T simulator."""

    def __init__(self, goal_pose: Sequence[float], legacy: bool, *, draws: bool, pushers: int = 1) -> None:
        self._goal_pose, self._legacy, self._draws, self._pushers = goal_pose, legacy, draws, pushers

    def reset(self, seeds: Sequence[int]) -> None:
        from pusht_sim.batch import Batch  # numba takes a moment to import

        self._batch = Batch(len(seeds), self._goal_pose, self._legacy, pushers=self._pushers)
        self._batch.reset(seeds)

    def observe(self, rows: np.ndarray) -> Arrays:
        state = self._batch.states(rows)
        observation = {"state": state, "agent_pos": state[:, :2]}
        return {**observation, "image": self._batch.draw(rows)} if self._draws else observation

    def step(self, rows: np.ndarray, actions: np.ndarray) -> Step:
        coverage = self._batch.step(rows, actions)
        succeeded = coverage > geometry.SUCCESS_COVERAGE
        return Step(np.minimum(coverage / geometry.SUCCESS_COVERAGE, 1), succeeded, succeeded, succeeded)

    def snapshot(self, rows: np.ndarray) -> np.ndarray:
        return self._batch.states(rows)

    def close(self) -> None:
        """There is nothing to release: the simulator holds only arrays."""


def draw_plan(state: np.ndarray, goal: Pose, plan: np.ndarray) -> np.ndarray:
    """Draw the scene at full size, with each pusher's targets in `plan` as joined dots. The next target is largest."""
    picture = drawing.draw(state, goal, WORLD_SIZE)
    for pusher, colour in enumerate(PAIR_COLOURS if plan.shape[1] > 2 else [PLAN_COLOUR]):
        points = plan[:, 2 * pusher : 2 * pusher + 2].clip(0, WORLD_SIZE).round().astype(np.int32)
        if len(points):
            cv2.polylines(picture, [points], False, colour, 1, cv2.LINE_AA)
        for index, point in enumerate(points.tolist()):
            cv2.circle(picture, point, 3 if index else 5, colour, cv2.FILLED, cv2.LINE_AA)
    return picture


def plot_starts(figure: "Figure", goal: Pose, starts: np.ndarray, successes: np.ndarray) -> None:
    from matplotlib.collections import PolyCollection

    scene, turns = figure.subplots(1, 2)
    scene.fill(*zip(*to_world(OUTLINE, goal), strict=True), color="#c9f2c9")
    small = GLYPH_SCALE * (np.array(OUTLINE) - BLOCK_COG)
    degrees = np.degrees((starts[:, -1] - goal[2] + math.pi) % math.tau - math.pi)
    for outcome, colour in [(True, SUCCESS_COLOUR), (False, FAILURE_COLOUR)]:
        poses = starts[:MOST_GLYPHS][successes[:MOST_GLYPHS] == outcome, -3:]
        glyphs = [to_world(small, (*to_world([BLOCK_COG], pose)[0], pose[2])) for pose in poses]
        scene.add_collection(PolyCollection(glyphs, facecolors=colour))
    shown = f", first {MOST_GLYPHS:,}" if len(starts) > MOST_GLYPHS else ""
    scene.set(xlim=(0, WORLD_SIZE), ylim=(WORLD_SIZE, 0), aspect="equal", xticks=[], yticks=[])
    scene.set_title(f"The block's start, shrunk{shown}")
    groups, colours = [degrees[~successes], degrees[successes]], [FAILURE_COLOUR, SUCCESS_COLOUR]
    turns.hist(groups, range(-180, 181, 45), stacked=True, rwidth=0.9, color=colours, label=["failed", "succeeded"])
    turns.set(title="Its angle from the goal's", xlabel="degrees", ylabel="episodes", xticks=range(-180, 181, 90))
    turns.margins(y=0.2)
    turns.locator_params(axis="y", integer=True)
    turns.legend(ncols=2, loc="upper center")


class Pilot:
    """Runs a policy while a person corrects it. `afresh` resets it: at an episode's start, and after a correction."""

    def __init__(self, policy: Policy, matches: Matches, goal: Sequence[float]) -> None:
        self._controller, self._selections, self._goal = Controller(policy, check_observations=False), matches[0], goal
        self._sizes = [policy.spec.observations[name].shape[0] for name in policy.spec.images]

    def __call__(self, state: np.ndarray, afresh: bool) -> np.ndarray:
        if afresh:
            self._controller.reset()
        offered = {"state": state[None], "agent_pos": state[None, :2]}
        if self._sizes:
            offered["image"] = drawing.draw(state, self._goal, self._sizes[0])[None]
        return self._controller.act(
            {name: each.take(offered.__getitem__)[0] for name, each in self._selections.items()}
        )


def with_the_mouse(
    env: PushTEnv, seeds: Sequence[int], saved: int, pilot: Pilot | None = None
) -> Iterator[tuple[np.ndarray, ...]]:
    from pusht_sim import mouse

    try:
        yield from mouse.demonstrations(env, seeds, saved, pilot)
    except mouse.NoDisplayError as error:
        raise SettingsError(
            f"There is no display to open a window on ({error}). Run this on a desktop, or record a policy's "
            "rollouts with --policy alone."
        ) from error
