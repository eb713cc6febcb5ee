"""The one rollout loop: episodes side by side in one process, a batch at a time."""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from diffusion_policy.runtime.noise import plan_seed
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.policy import Policy
from diffusion_policy.tasks.task import Simulator, Task


@dataclass(frozen=True)
class Episode:
    seed: int
    score: float
    """The best reward of any step."""
    success: bool
    length: int
    total_reward: float = 0.0


@dataclass(frozen=True)
class Rollout:
    episode: Episode
    snapshots: np.ndarray
    """(length + 1, ...): the start, and the scene after each step."""
    actions: np.ndarray
    """(length, action size)."""
    rewards: np.ndarray
    """(length,)."""
    chunks: np.ndarray
    """(plans, action_horizon, action size). The last may have been cut short by the episode's end."""
    terminated: bool = False
    """Whether it ended by itself, and not for want of time."""
    first_success: int | None = None
    """The step at which it first succeeded."""

    def film(self, task: Task) -> Iterator[np.ndarray]:
        """The start and the scene after each step, with the actions of its chunk that are still to come."""
        moments = (divmod(step, self.chunks.shape[1]) for step in range(self.episode.length))
        plans = [self.chunks[plan, done:] for plan, done in moments] + [self.actions[:0]]
        return task.film(self.episode.seed, self.snapshots, self.actions, plans)


def roll_out(
    policy: Policy,
    simulator: Simulator,
    seeds: Sequence[int],
    max_steps: int,
    batch_size: int = 128,
    deadline: float = float("inf"),
) -> Iterator[Rollout]:
    """Play each seed once, in order. The seed fixes the start and the noise, whatever the batch.

    Raises `TimeoutError` once `time.monotonic()` has passed `deadline`.
    """
    for start in range(0, len(seeds), batch_size):
        yield from _play(policy, simulator, seeds[start : start + batch_size], max_steps, deadline)


def _play(
    policy: Policy, simulator: Simulator, seeds: Sequence[int], max_steps: int, deadline: float
) -> Iterator[Rollout]:
    spec, count = policy.spec, len(seeds)
    simulator.reset(seeds)
    rows = np.arange(count)  # The episodes that are still running.
    first = simulator.snapshot(rows)
    snapshots = np.repeat(first[:, None], max_steps + 1, axis=1)
    actions = np.zeros((count, max_steps + spec.action_horizon, spec.action_size), np.float32)
    rewards = np.zeros((count, max_steps))
    lengths, first_successes, terminated = np.full(count, max_steps), np.full(count, max_steps), np.zeros(count, bool)
    seen: deque[tuple[np.ndarray, Arrays]] = deque(maxlen=spec.obs_horizon)

    for step in range(max_steps):
        plan, offset = divmod(step, spec.action_horizon)
        # Observe only the steps that the next plan will read. The first observation also pads the history.
        if -step % spec.action_horizon < spec.obs_horizon:
            seen.extend([(rows, simulator.observe(rows))] * (1 if step else spec.obs_horizon))
        if offset == 0:
            if time.monotonic() > deadline:
                raise TimeoutError
            history = {
                name: np.stack([arrays[name][np.searchsorted(then, rows)] for then, arrays in seen], axis=1)
                for name in spec.observations
            }
            chunks = policy.predict(history, seed=[plan_seed(seeds[row], plan) for row in rows.tolist()])
            actions[rows, step : step + spec.action_horizon] = chunks
        rewards[rows, step], succeeded, ended, terminated[rows] = simulator.step(rows, actions[rows, step])
        snapshots[rows, step + 1] = simulator.snapshot(rows)
        lengths[rows[ended]] = step + 1
        first_successes[rows[succeeded]] = first_successes[rows[succeeded]].clip(max=step)
        rows = rows[~ended]
        if not len(rows):
            break

    for row, (seed, length) in enumerate(zip(seeds, lengths.tolist(), strict=True)):
        earned = rewards[row, :length].copy()
        success = int(first_successes[row]) if first_successes[row] < max_steps else None
        episode = Episode(seed, float(earned.max()), success is not None, length, float(earned.sum()))
        # Copies, so that a rollout that is kept does not keep its whole batch alive.
        planned = actions[row, : length + -length % spec.action_horizon].copy()
        chunks = planned.reshape(-1, spec.action_horizon, spec.action_size)
        scenes = snapshots[row, : length + 1].copy()
        yield Rollout(episode, scenes, planned[:length], earned, chunks, bool(terminated[row]), success)
