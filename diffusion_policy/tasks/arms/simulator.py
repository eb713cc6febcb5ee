"""A world as the rollout loop sees it."""

from collections.abc import Sequence

import numpy as np

from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.tasks.arms.remote import RemoteWorld
from diffusion_policy.tasks.arms.world import World
from diffusion_policy.tasks.keys import Mapped, Matches
from diffusion_policy.tasks.simulator import Step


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
