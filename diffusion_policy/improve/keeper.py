"""Keeping the best policy so far. The start and each later one play the same selection seeds."""

import copy
import math
import time
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

import msgspec

from diffusion_policy.errors import CheckpointError
from diffusion_policy.evaluation.comparison import LEVEL, mcnemar_p_value
from diffusion_policy.evaluation.rollout import Episode, roll_out
from diffusion_policy.evaluation.seeds import SELECTION_SEEDS
from diffusion_policy.improve.guard import Guarded
from diffusion_policy.improve.settings import Practice
from diffusion_policy.policy.choosing import Network
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.tasks.task import Task
from diffusion_policy.training.checks import rollout_figures

SELECTION = "selection"
"""The key, in a checkpoint's `training`, of what was found."""
FEWEST_EPISODES = 20


@dataclass(frozen=True)
class Standing:
    update: int
    """0 is the starting policy."""
    successes: str
    """A 0 or a 1 for each seed."""
    mean_length: float
    mean_total_reward: float

    @classmethod
    def of(cls, update: int, episodes: list[Episode]) -> "Standing":
        lengths, rewards = zip(*((each.length, each.total_reward) for each in episodes), strict=True)
        return cls(update, "".join(str(int(bool(each.success))) for each in episodes), fmean(lengths), fmean(rewards))


@dataclass
class Selection:
    start: Standing
    kept: Standing
    last: Standing


def stored_selection(network: Network) -> Selection | None:
    try:
        return msgspec.convert(network.config.training.get(SELECTION), Selection | None)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"The run's {SELECTION} is not valid ({error}). Undo the edit to resume.") from error


class Keeper:
    def __init__(self, start: Network, task: Task, settings: Practice) -> None:
        self.network, self.selection = start, stored_selection(start)
        self._task, self._most, self._by_success = task, settings.rollouts, settings.reward == "success"
        self._simulators: dict[tuple[str, ...], Guarded] = {}
        """By what they observe. A team's chooser sees more than the policy that it began with."""

    def begin(self, allowance_s: float) -> dict[str, Any]:
        """Score the start, on as many seeds as there is time for. All later checks play that many."""
        episodes = self._episodes(TorchPolicy(self.network), self._most, time.monotonic() + allowance_s)
        self.selection = Selection(*[Standing.of(0, episodes)] * 3)
        return rollout_figures(episodes, self._task)

    def challenge(self, policy: TorchPolicy, update: int) -> dict[str, Any]:
        assert self.selection is not None
        episodes = self._episodes(policy, len(self.selection.start.successes), math.inf)
        self.selection.last = Standing.of(update, episodes)
        if self._merit(self.selection.last) > self._merit(self.selection.kept):
            self.network, self.selection.kept = copy.deepcopy(policy.network), self.selection.last
        return rollout_figures(episodes, self._task)

    def record(self) -> dict[str, Any]:
        return {SELECTION: self.selection and asdict(self.selection)}

    def verdict(self) -> str:
        if self.selection is None:
            return "The starting policy is kept."
        start, kept, last = self.selection.start, self.selection.kept, self.selection.last
        before = f"On {len(start.successes)} selection seeds, the starting policy {self._phrase(start)}"
        if not kept.update:
            after = f", and the last one {self._phrase(last)}. Practice found nothing better" if last.update else ""
            return f"{before}{after}. The starting policy is kept."
        found = f"{before}. The one that is kept, of update {kept.update:,}, {self._phrase(kept)}."
        pairs = list(zip(start.successes, kept.successes, strict=True))
        lucky = self._by_success and mcnemar_p_value(pairs.count(("1", "0")), pairs.count(("0", "1"))) >= LEVEL
        return found + " So few episodes cannot tell those successes from luck: compare more, with eval." * lucky

    def close(self) -> None:
        for simulator in self._simulators.values():
            simulator.close()

    def _merit(self, standing: Standing) -> tuple[float, ...]:
        if self._by_success:
            return standing.successes.count("1"), -standing.mean_length * ("1" in standing.successes)
        return (standing.mean_total_reward,)

    def _phrase(self, standing: Standing) -> str:
        if self._by_success:
            return f"succeeds in {standing.successes.count('1')}, with a mean length of {standing.mean_length:.0f}"
        return f"earns {standing.mean_total_reward:.4g}"

    def _episodes(self, policy: TorchPolicy, most: int, deadline: float) -> list[Episode]:
        task, episodes = self._task, list[Episode]()
        guarded = Guarded(task, policy.spec, ends_at_success=self._by_success)
        simulator, batch = (
            self._simulators.setdefault(tuple(policy.spec.observations), guarded),
            min(128, task.most_side_by_side),
        )
        while len(episodes) < most and (len(episodes) < FEWEST_EPISODES or time.monotonic() < deadline):
            seeds = SELECTION_SEEDS[:most][len(episodes) :][:batch]
            episodes += [rollout.episode for rollout in roll_out(policy, simulator, seeds, task.max_steps, batch)]
        return episodes
