"""Rollouts at a share of the demonstrated speed, with the commands that a controller would send."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from diffusion_policy.runtime.limits import Limits
from diffusion_policy.runtime.observations import Arrays
from diffusion_policy.runtime.pace import Interpolation, Pace
from diffusion_policy.runtime.standing import standing
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.simulator import Simulator, Step


@dataclass
class Played:
    """One episode in the simulator's own steps."""

    snapshots: list[np.ndarray]
    commands: list[np.ndarray] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    firsts: list[int] = field(default_factory=list)
    """Where each of the policy's steps begins."""


class SlowedSimulator:
    """Each of its steps is one of the policy's, and several of `simulator`'s. So the step limit grows to match."""

    def __init__(self, simulator: Simulator, spec: Spec, pace: Pace) -> None:
        self._simulator, self._spec, self._limit = simulator, spec, Limits(spec)
        self._interpolation = Interpolation(spec.action, pace)
        self.snapshot, self.close = simulator.snapshot, simulator.close
        self.observe_without_drawing = getattr(simulator, "observe_without_drawing", simulator.observe)

    def reset(self, seeds: Sequence[int]) -> None:
        self._simulator.reset(seeds)
        self._interpolation.restart()
        self.played = [Played([each]) for each in self._simulator.snapshot(np.arange(len(seeds)))]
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
            self.played[row].firsts.append(len(self.played[row].commands))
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
