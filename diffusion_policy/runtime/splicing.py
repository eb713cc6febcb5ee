"""Joining a new chunk to the one being executed. The controller and the rollout loop both do it through here."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from diffusion_policy.errors import SettingsError
from diffusion_policy.runtime.noise import derived_seed
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.predictor import Predictor
from diffusion_policy.runtime.rotations import difference, shifted
from diffusion_policy.spec import MAX_HORIZON, Feature, Spec

MOST_CANDIDATES = 64


def replan_interval(spec: Spec) -> int:
    """Steps between plans that take time. A chunk has to last until its successor has arrived.

    Where chunks continue one another, a change of chunk costs nothing, and a newer one has less to make up for.
    """
    longest = min(spec.action_horizon, (spec.full_horizon + 1) // 2)
    return (longest + 1) // 2 if spec.prefix_steps else longest


@dataclass(frozen=True, kw_only=True)
class Splicing:
    skip_stale: bool = True
    """Drop the actions whose time passed while they were being planned."""
    blend: int = 0
    """Close the gap between the old chunk and the new one over this many steps."""
    candidates: int = 1
    """Draw this many chunks, and keep the one nearest to what is left of the old one."""

    def __post_init__(self) -> None:
        for name, low, high in [("blend", 0, MAX_HORIZON), ("candidates", 1, MOST_CANDIDATES)]:
            if not isinstance(value := getattr(self, name), int | np.integer) or not low <= value <= high:
                raise SettingsError(f"{name} is {value!r}. Use a whole number from {low} to {high}.")

    def overlaps(self, *, delayed: bool) -> bool:
        """Whether chunks run past the action horizon."""
        return delayed or self.blend > 0 or self.candidates > 1

    def plan(
        self,
        policy: Predictor,
        history: Arrays,
        seeds: list[int] | None,
        old: np.ndarray,
        memory: np.ndarray,
        *,
        delayed: bool,
        delay: int | None = None,
        full: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Chunks (batch, steps, size) that start now, and the memory after them. `old` was planned from now on.

        A policy that can continues from the actions that will pass while a `delayed` plan is made: `delay` of them or,
        until that is known, as many as it takes. Where chunks overlap, they run past the action horizon. Otherwise a
        policy gets no argument that it may lack.
        """
        count = self.candidates if old.shape[1] else 1
        options: dict[str, Any] = {"full": True} if full or self.overlaps(delayed=delayed) else {}
        memory = memory.repeat(count, 0)
        if memory.size:
            options["memory"] = memory
        committed = old[:, : policy.spec.prefix_steps][:, :delay]
        if delayed and self.skip_stale and committed.size:
            options["committed"] = committed.repeat(count, 0)
        if count > 1:
            history = {name: values.repeat(count, 0) for name, values in history.items()}
            seeds = seeds and [derived_seed(seed, index) for seed in seeds for index in range(count)]
        chunks = np.asarray(policy.predict(history, seed=seeds, **options), np.float32)
        if count == 1:
            return chunks, memory
        kept = count * np.arange(len(old)) + nearest(chunks.reshape(len(old), count, *chunks.shape[1:]), old)
        return chunks[kept], memory[kept]

    def join(self, action: Feature, chunks: np.ndarray, expected: np.ndarray | None, moved: int) -> np.ndarray:
        """What to do from now on. The robot has made `moved` steps since `chunks` were asked for, and without them its
        next action would be `expected` (batch, size).
        """
        chunks = chunks[:, moved if self.skip_stale else 0 :].copy()
        if self.blend and expected is not None:
            # The gap fades, not the old chunk itself, whose last predictions are its worst.
            fade = (1 + np.cos(np.linspace(0, np.pi, self.blend + 2, dtype=np.float32)[1:-1, None])) / 2
            gap = fade[: chunks.shape[1]] * difference(action, expected[:, None], chunks[:, :1])
            chunks[:, : self.blend] = shifted(action, chunks[:, : self.blend], gap)
        return chunks


def nearest(candidates: np.ndarray, old: np.ndarray) -> np.ndarray:
    """Of (batch, count, steps, size), which chunk differs least from `old` where they overlap."""
    steps = min(old.shape[1], candidates.shape[2])
    # Each number of the action counts by its own spread, since they may be in different units.
    spread = candidates.std((1, 2), keepdims=True) + 1e-9
    distances = np.square((candidates[:, :, :steps] - old[:, None, :steps]) / spread).sum((2, 3))
    return distances.argmin(1)
