"""The one rollout loop: episodes side by side in one process, a batch at a time."""

import time
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from diffusion_policy.errors import OutputError, SettingsError
from diffusion_policy.evaluation.slowed import Played, SlowedSimulator
from diffusion_policy.evaluation.together import Together
from diffusion_policy.runtime.feedback import Course, Feedback
from diffusion_policy.runtime.limits import Limits
from diffusion_policy.runtime.noise import plan_seed
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.pace import Pace, checked_horizon
from diffusion_policy.runtime.policy import Policy, about
from diffusion_policy.runtime.splicing import Splicing, replan_interval
from diffusion_policy.runtime.standing import standing
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.simulator import Simulator
from diffusion_policy.tasks.task import Filmed, Task


@dataclass(frozen=True)
class Episode:
    seed: int
    score: float
    """The best reward of any step."""
    success: bool | None
    """In a result, None if the environment does not report it."""
    length: int
    total_reward: float = 0.0
    task: str | None = None
    """The instruction that the environment gave at its start."""


@dataclass(frozen=True)
class Rollout:
    episode: Episode
    snapshots: np.ndarray
    """(length + 1, ...): the start, and the scene after each step."""
    planned: np.ndarray
    """(steps, action size): the actions, and after them what the episode's end cut from the last chunk."""
    rewards: np.ndarray
    """(length,)."""
    switches: np.ndarray
    """The steps at which a new chunk took over, from 0 on."""
    terminated: bool
    """Whether it ended by itself, and not for want of time."""

    @property
    def actions(self) -> np.ndarray:
        return self.planned[: self.episode.length]

    def film(self, task: Task) -> Iterator[np.ndarray]:
        """The start and the scene after each step, with the actions of its chunk that are still to come."""
        if not isinstance(task, Filmed):
            raise OutputError(f"{task.name} cannot be filmed. Use --videos 0.")
        spans = zip(self.switches, [*self.switches[1:], len(self.planned)], strict=True)
        plans = [self.planned[step:end] for start, end in spans for step in range(start, end)]
        return task.film(self.episode.seed, self.snapshots, self.actions, [*plans[: self.episode.length], plans[0][:0]])


@dataclass(frozen=True)
class Timing:
    """When plans are made and arrive. With latency, it is as under a controller that plans in the background."""

    latency: int = 0
    """Steps from an observation to its plan. An episode starts when its first plan is there."""
    splicing: Splicing = field(default_factory=Splicing)
    last_look: bool = False
    """Also ask for a plan, never executed, when time has run out. Learners bootstrap from it."""
    pace: Pace | None = None
    """If the robot is to move more slowly than was demonstrated."""
    action_horizon: int | None = None
    """If it is to plan again sooner than it was trained to."""

    def interval(self, spec: Spec) -> int:
        """Steps between plans, unless a plan takes longer than that."""
        if not 0 <= self.latency <= (most := spec.full_horizon // 2):
            raise SettingsError(
                f"--latency is {self.latency}, and this policy's chunks cover 0 to {most} steps of it. For more, train "
                "with a longer --pred-horizon."
            )
        horizon = checked_horizon(spec, self.action_horizon)
        return min(replan_interval(spec), horizon) if self.latency else horizon


def roll_out(
    policy: Policy,
    simulator: Simulator,
    seeds: Sequence[int],
    max_steps: int,
    batch_size: int = 128,
    deadline: float = float("inf"),
    timing: Timing | None = None,
) -> Generator[Rollout, None, None]:
    """Play each seed once, in order. The seed fixes the start and the noise, whatever the batch.

    Raises `TimeoutError` once `time.monotonic()` has passed `deadline`.
    """
    timing = timing or Timing()
    if (agents := getattr(simulator, "agents", 1)) > 1:
        policy = Together(policy, agents)
    slowed = SlowedSimulator(simulator, policy.spec, timing.pace) if timing.pace else None
    for start in range(0, len(seeds), batch_size):
        rollouts = _play(policy, slowed or simulator, seeds[start : start + batch_size], max_steps, deadline, timing)
        for row, rollout in enumerate(rollouts):
            yield _as_played(rollout, slowed.played[row]) if slowed else rollout


def _as_played(rollout: Rollout, played: Played) -> Rollout:
    """A slowed rollout in the simulator's own steps, so that its length is true and it can be filmed."""
    rewards, switches = np.array(played.rewards), np.array(played.firsts)[rollout.switches]
    episode = replace(rollout.episode, length=len(rewards), total_reward=float(rewards.sum()))
    return Rollout(
        episode, np.stack(played.snapshots), np.stack(played.commands), rewards, switches, rollout.terminated
    )


def _play(
    policy: Policy, simulator: Simulator, seeds: Sequence[int], max_steps: int, deadline: float, timing: Timing
) -> Iterator[Rollout]:
    spec, count, interval = policy.spec, len(seeds), timing.interval(policy.spec)
    simulator.reset(seeds)
    rows = np.arange(count)  # The episodes that are still running.
    first = simulator.snapshot(rows)
    snapshots = np.repeat(first[:, None], max_steps + 1, axis=1)
    actions = np.zeros((count, max_steps + spec.full_horizon, spec.action_size), np.float32)
    rewards = np.zeros((count, max_steps))
    lengths, successes, terminated = np.full(count, max_steps), np.zeros(count, bool), np.zeros(count, bool)
    seen: deque[tuple[np.ndarray, Arrays]] = deque(maxlen=spec.obs_horizon)
    switches: list[int] = []
    memory = np.zeros((count, spec.memory_size), np.float32)
    planned_to = asks_at = 0
    limit = Limits(spec)  # As a controller has it by default.
    frames_read = about(policy).get("frames_read", spec.obs_horizon)
    glance = getattr(simulator, "observe_without_drawing", simulator.observe)
    # When a plan arrives, its rows, their chunks, and what they observed when it was asked for.
    pending: tuple[int, np.ndarray, np.ndarray, Arrays] | None = None
    feedback = Feedback.of(about(policy))
    course: tuple[np.ndarray, Course] | None = None  # The rows of the plan that is carried out, and its path.

    def take_over(step: int, asked: np.ndarray, chunks: np.ndarray, origin: Arrays, delay: int) -> int:
        nonlocal course
        if feedback:
            course = asked, Course(feedback, chunks, origin if timing.splicing.skip_stale else None, delay)
        expected = actions[asked, min(step, planned_to - 1)] if step else None
        joined = timing.splicing.join(spec.action, chunks, expected, delay)
        actions[asked, step : step + joined.shape[1]] = joined
        switches.append(step)
        return step + joined.shape[1]

    for step in range(max_steps + timing.last_look):
        # Observe only the steps that the next plan will read. The first observation also pads the history.
        if observed := asks_at - step < spec.obs_horizon:
            observe = glance if step and asks_at - step >= frames_read else simulator.observe
            seen.extend([(rows, observe(rows))] * (1 if step else spec.obs_horizon))
        if step == 0:
            tasks = next((seen[0][1][name].tolist() for name in spec.of_kind("text")), [None] * count)
        if pending and pending[0] == step:
            planned_to = take_over(*pending, timing.latency)
        if step == asks_at:
            if time.monotonic() > deadline:
                raise TimeoutError
            history = {
                name: np.stack([arrays[name][np.searchsorted(then, rows)] for then, arrays in seen], axis=1)
                for name in spec.observations
            }
            plan_seeds = [plan_seed(seeds[row], len(switches)) for row in rows.tolist()]
            old = actions[rows, step:planned_to]
            if timing.latency:  # As it will really be sent.
                corrected = old + course[1].correction[np.searchsorted(course[0], rows), None] if course else old
                old = limit.along(corrected, actions[rows, step - 1])
            known = (history, plan_seeds, old, memory[rows])
            seen_delay = timing.latency if len(switches) > 1 else None  # As a controller knows it.
            chunks, memory[rows] = timing.splicing.plan(policy, *known, delayed=timing.latency > 0, delay=seen_delay)
            if step == max_steps:
                break
            delay = timing.latency if step else 0
            pending, asks_at = (step + delay, rows, chunks, seen[-1][1]), min(step + max(interval, delay), max_steps)
            if not delay:
                planned_to = take_over(*pending, 0)
        if course:
            now = seen[-1][1] if observed else glance(rows)
            actions[rows, step] += course[1].next_correction(now, np.searchsorted(course[0], rows))
        last = actions[rows, step - 1] if step else standing(spec, seen[0][1], limit(actions[rows, 0], None))
        actions[rows, step] = limit(actions[rows, step], last)
        rewards[rows, step], succeeded, ended, terminated[rows] = simulator.step(rows, actions[rows, step])
        snapshots[rows, step + 1] = simulator.snapshot(rows)
        lengths[rows[ended]], successes[rows[succeeded]] = step + 1, True
        rows = rows[~(terminated[rows] if step + 1 == max_steps else ended)]
        if not len(rows):
            break

    for row, (seed, length) in enumerate(zip(seeds, lengths.tolist(), strict=True)):
        # Copies, so that a rollout that is kept does not keep its whole batch alive.
        earned, scenes = rewards[row, :length].copy(), snapshots[row, : length + 1].copy()
        episode = Episode(seed, float(earned.max()), bool(successes[row]), length, float(earned.sum()), tasks[row])
        own = np.array([switch for switch in switches if switch < length])
        planned = actions[row, : max(own[-1] + interval, length)].copy()
        yield Rollout(episode, scenes, planned, earned, own, bool(terminated[row]))
