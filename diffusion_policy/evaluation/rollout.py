"""The rollout loop that evaluation, training and practice share. It plays a batch of episodes side by side."""

import time
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from diffusion_policy.errors import OutputError, SettingsError
from diffusion_policy.runtime.chunks import Feedback, PathTracker, Splicing, replan_interval
from diffusion_policy.runtime.guards import Limits
from diffusion_policy.runtime.holding import standing
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.pace import Interpolation, Pace, checked_horizon
from diffusion_policy.runtime.policy import Policy, about
from diffusion_policy.runtime.predictor import Seed, agent_seed, plan_seed
from diffusion_policy.spec import Feature, Spec
from diffusion_policy.tasks.simulator import Simulator, Step
from diffusion_policy.tasks.task import Filmed, Task


@dataclass(frozen=True)
class Episode:
    seed: int
    score: float
    """The best reward of any step."""
    success: bool | None
    """Whether the episode succeeded. In a `Result`, None if the environment does not report success."""
    length: int
    total_reward: float = 0.0
    task: str | None = None
    """The instruction that the environment gave at its start."""


@dataclass(frozen=True)
class Rollout:
    """An episode's outcome together with its snapshots, actions and rewards."""

    episode: Episode
    snapshots: np.ndarray
    """The simulator's state at the start and after each step, (length + 1, ...)."""
    planned: np.ndarray
    """The executed actions, followed by the rest of the last chunk, (steps, action size)."""
    rewards: np.ndarray
    """The reward of each step, (length,)."""
    switches: np.ndarray
    """The timesteps at which a new action chunk began to be executed. The first is 0."""
    terminated: bool
    """Whether the episode ended by itself, and did not time out."""

    @property
    def actions(self) -> np.ndarray:
        return self.planned[: self.episode.length]

    def film(self, task: Task) -> Iterator[np.ndarray]:
        """Render a frame for each snapshot. A task may also draw the current chunk's remaining actions on it."""
        if not isinstance(task, Filmed):
            raise OutputError(f"{task.name} cannot be filmed. Use --videos 0.")
        spans = zip(self.switches, [*self.switches[1:], len(self.planned)], strict=True)
        plans = [self.planned[step:end] for start, end in spans for step in range(start, end)]
        return task.film(self.episode.seed, self.snapshots, self.actions, [*plans[: self.episode.length], plans[0][:0]])


@dataclass(frozen=True)
class Timing:
    """The timing of plans (predicted action chunks). Latency simulates a controller that predicts asynchronously."""

    latency: int = 0
    """The number of steps from an observation to the arrival of its chunk. An episode's first chunk has no delay."""
    splicing: Splicing = field(default_factory=Splicing)
    last_look: bool = False
    """Whether to ask for one more plan, never executed, when an episode times out. Learners bootstrap from it."""
    pace: Pace | None = None
    """The slowdown to apply, or None to move at the demonstrated speed."""
    action_horizon: int | None = None
    """The steps executed from each chunk, if the policy is to plan again sooner than it was trained to."""

    def interval(self, spec: Spec) -> int:
        """Return the number of steps between two predictions. A rollout waits longer if `latency` is greater."""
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
    """Yield one rollout for each seed, in order. A seed fixes the start state and the sampling noise in any batch.

    Raises `TimeoutError` once `time.monotonic()` has passed `deadline`.
    """
    timing = timing or Timing()
    if (agents := getattr(simulator, "agents", 1)) > 1:
        policy = _JointPolicy(policy, agents)
    slowed = _SlowedSimulator(simulator, policy.spec, timing.pace) if timing.pace else None
    for start in range(0, len(seeds), batch_size):
        batch = seeds[start : start + batch_size]
        for row, rollout in enumerate(_play_batch(policy, slowed or simulator, batch, max_steps, deadline, timing)):
            yield _in_simulator_steps(rollout, slowed.played[row]) if slowed else rollout


def _play_batch(
    policy: Policy, simulator: Simulator, seeds: Sequence[int], max_steps: int, deadline: float, timing: Timing
) -> Iterator[Rollout]:
    """Play `seeds` side by side. Each step observes, plans if due, corrects and limits the action, and acts."""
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
    planned_to = plans_at = 0
    limit = Limits(spec)  # The guards that a controller has by default.
    frames_read = about(policy).get("frames_read", spec.obs_horizon)
    observe_without_drawing = getattr(simulator, "observe_without_drawing", simulator.observe)
    # The plan in flight: its arrival step, its episodes' rows, their chunks, and the observation it was made from.
    pending: tuple[int, np.ndarray, np.ndarray, Arrays] | None = None
    feedback = Feedback.of(about(policy))
    course: tuple[np.ndarray, PathTracker] | None = None  # The rows of the plan that is carried out, and its path.

    def take_over(step: int, asked: np.ndarray, chunks: np.ndarray, origin: Arrays, delay: int) -> int:
        nonlocal course
        if feedback:
            course = asked, PathTracker(feedback, chunks, origin if timing.splicing.skip_stale else None, delay)
        expected = actions[asked, min(step, planned_to - 1)] if step else None
        joined = timing.splicing.join(spec.action, chunks, expected, delay)
        actions[asked, step : step + joined.shape[1]] = joined
        switches.append(step)
        return step + joined.shape[1]

    for step in range(max_steps + timing.last_look):
        # Observe only the steps that the next plan will read. The first observation also pads the history.
        if observed := plans_at - step < spec.obs_horizon:
            observe = observe_without_drawing if step and plans_at - step >= frames_read else simulator.observe
            seen.extend([(rows, observe(rows))] * (1 if step else spec.obs_horizon))
        if step == 0:
            tasks = next((seen[0][1][name].tolist() for name in spec.of_kind("text")), [None] * count)
        if pending and pending[0] == step:
            planned_to = take_over(*pending, timing.latency)
        if step == plans_at:
            if time.monotonic() > deadline:
                raise TimeoutError
            history = {
                name: np.stack([arrays[name][np.searchsorted(then, rows)] for then, arrays in seen], axis=1)
                for name in spec.observations
            }
            plan_seeds = [plan_seed(seeds[row], len(switches)) for row in rows.tolist()]
            old = actions[rows, step:planned_to]
            if timing.latency:  # The new plan continues the old one as it will really be sent.
                corrected = old + course[1].correction[np.searchsorted(course[0], rows), None] if course else old
                old = limit.along(corrected, actions[rows, step - 1])
            known = (history, plan_seeds, old, memory[rows])
            seen_delay = timing.latency if len(switches) > 1 else None  # Unknown to a controller at first.
            chunks, memory[rows] = timing.splicing.plan(policy, *known, delayed=timing.latency > 0, delay=seen_delay)
            if step == max_steps:
                break
            delay = timing.latency if step else 0
            pending = step + delay, rows, chunks, seen[-1][1]
            plans_at = min(step + max(interval, delay), max_steps)
            if not delay:
                planned_to = take_over(*pending, 0)
        if course:
            now = seen[-1][1] if observed else observe_without_drawing(rows)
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


@dataclass
class _SimulatorSteps:
    """A log of one slowed episode, with an entry for each simulator step rather than each policy step."""

    snapshots: list[np.ndarray]
    commands: list[np.ndarray] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    policy_steps: list[int] = field(default_factory=list)
    """The simulator step at which each of the policy's steps begins."""


class _SlowedSimulator:
    """Runs at a fraction of the demonstrated speed, with the interpolated commands that a controller would send.

    One step of the policy takes several steps of `simulator`, so the step limit grows to match.
    """

    def __init__(self, simulator: Simulator, spec: Spec, pace: Pace) -> None:
        self._simulator, self._spec, self._limit = simulator, spec, Limits(spec)
        self._interpolation = Interpolation(spec.action, pace)
        self.snapshot, self.close = simulator.snapshot, simulator.close
        self.observe_without_drawing = getattr(simulator, "observe_without_drawing", simulator.observe)

    def reset(self, seeds: Sequence[int]) -> None:
        self._simulator.reset(seeds)
        self._interpolation.restart()
        self.played = [_SimulatorSteps([each]) for each in self._simulator.snapshot(np.arange(len(seeds)))]
        self._first_seen: Arrays = {}
        self._last: np.ndarray | None = None

    def observe(self, rows: np.ndarray) -> Arrays:
        seen = self._simulator.observe(rows)
        self._first_seen = self._first_seen or seen
        return seen

    def step(self, rows: np.ndarray, actions: np.ndarray) -> Step:
        start = standing(self._spec, self._first_seen, actions) if self._last is None else self._last
        self._last = start.copy()
        self._last[rows] = actions
        self._interpolation.head_for(self._last, start)
        for row in rows:
            self.played[row].policy_steps.append(len(self.played[row].commands))
        rewards, (succeeded, terminated) = np.full(len(rows), -np.inf), np.zeros((2, len(rows)), bool)
        while (live := np.flatnonzero(~terminated)).size:
            commands = self._limit.scaled(self._interpolation.next_command())[rows[live]]
            outcome = self._simulator.step(rows[live], commands)
            rewards[live] = np.maximum(rewards[live], outcome.rewards)
            succeeded[live] |= outcome.succeeded
            terminated[live] = outcome.terminated
            for at, snapshot in enumerate(self._simulator.snapshot(rows[live])):
                played = self.played[rows[live[at]]]
                played.snapshots.append(snapshot)
                played.commands.append(commands[at])
                played.rewards.append(float(outcome.rewards[at]))
            if self._interpolation.due:
                break
        return Step(rewards, succeeded, terminated, terminated)  # The simulator's own time-out comes too soon.


def _in_simulator_steps(rollout: Rollout, played: _SimulatorSteps) -> Rollout:
    """Restate a slowed rollout in the simulator's own steps, so that its length is true and it can be filmed."""
    rewards, switches = np.array(played.rewards), np.array(played.policy_steps)[rollout.switches]
    episode = replace(rollout.episode, length=len(rewards), total_reward=float(rewards.sum()))
    snapshots, commands = np.stack(played.snapshots), np.stack(played.commands)
    return Rollout(episode, snapshots, commands, rewards, switches, rollout.terminated)


class _JointPolicy(Policy):
    """Presents a multi-agent team to the rollout loop as one policy, whose action concatenates those of all agents.

    Each agent is a batch row of its own for `policy`, so that it acts on its own observation and memory alone.
    """

    def __init__(self, policy: Policy, agents: int) -> None:
        self._policy, self._agents, own = policy, agents, policy.spec
        size, turns = own.action_size, own.action.rotations
        rotations = [replace(each, start=each.start + agent * size) for agent in range(agents) for each in turns]

        def tiled(source: object, *names: str) -> dict[str, Any]:
            return {name: getattr(source, name) * agents for name in names if getattr(source, name)}

        described = tiled(own.action, "low", "high", "change", "roles", "rest", "levels")
        action = Feature("vector", (agents * size,), rotations=tuple(rotations), **described)
        self.spec = replace(own, action=action, **tiled(own, "action_low", "action_high", "memory_size"))

    def predict(self, history: Mapping[str, Any], seed: Seed = None, **options: Any) -> np.ndarray:
        """`history` is name -> (batch, obs_horizon, agents, ...)."""
        assert isinstance(seed, list)
        rows = len(seed) * self._agents
        own = {name: values.swapaxes(1, 2).reshape(rows, -1, *values.shape[3:]) for name, values in history.items()}
        if "memory" in options:
            options["memory"] = options["memory"].reshape(rows, -1)
        seeds = [agent_seed(each, agent) for each in seed for agent in range(self._agents)]
        chunks = self._policy.predict(own, seed=seeds, **options)
        steps = chunks.shape[1]
        return chunks.reshape(len(seed), self._agents, steps, -1).swapaxes(1, 2).reshape(len(seed), steps, -1)
