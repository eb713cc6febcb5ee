"""Practice's part of a run: collect experience whenever the learner wants it, update, and keep the best policy."""

import copy
import logging
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from statistics import fmean
from typing import Any, Protocol, TypeVar

import msgspec
from torch import Tensor

from diffusion_policy.errors import CheckpointError, SimulatorError, UserError
from diffusion_policy.evaluation.comparison import LEVEL, mcnemar_p_value
from diffusion_policy.evaluation.rollout import Episode, roll_out
from diffusion_policy.evaluation.seeds import SELECTION_SEEDS
from diffusion_policy.models.network import Network
from diffusion_policy.models.torch_policy import TorchPolicy
from diffusion_policy.rl.experience import Experience, GuardedSimulator, Pool, Weights
from diffusion_policy.rl.settings import PracticeSettings
from diffusion_policy.tasks.task import Task
from diffusion_policy.training.metrics import describe, practice_panels, rollout_figures
from diffusion_policy.training.run import Run, RunLoop
from diffusion_policy.training.run_folder import RunFolder
from diffusion_policy.training.step import Resumable

log = logging.getLogger(__name__)


# MERGED Figures about the experience that reached the learner.


COUNTED = ("practice_episodes", "practice_successes", "simulator_steps", "decisions", "dropped_rounds")


class Tally:
    def __init__(self, latest: dict[str, Any], *, reports_success: bool) -> None:
        """Counts go on from the `latest` metrics of a resumed run."""
        self.counts = {name: latest.get(name, 0) for name in COUNTED}
        self._reports_success = reports_success or bool(latest.get("practice_success"))
        self._rounds: list[tuple[Experience, int]] = []
        self._bytes = self._decisions = 0
        self._since = time.monotonic()
        self.waited_s = 0.0
        """Time in which the learner had nothing to learn from."""

    def add(self, experience: Experience, step: int) -> None:
        self.counts["practice_episodes"] += len(experience.episodes)
        self.counts["practice_successes"] += sum(bool(episode.success) for episode in experience.episodes)
        self.counts["simulator_steps"] += sum(episode.length for episode in experience.episodes)
        self.counts["decisions"] += experience.decisions
        self.counts["dropped_rounds"] += experience.dropped
        self._bytes, self._decisions = self._bytes + experience.size_bytes, self._decisions + experience.decisions
        self._rounds.append((replace(experience, columns={}, first_errors=None), step - experience.version))

    def take(self) -> dict[str, Any]:
        """Totals, and means since the last call that had any rounds."""
        if not self._rounds:
            return {}
        seconds = max(time.monotonic() - self._since, 1e-9)
        episodes = [episode for experience, _ in self._rounds for episode in experience.episodes]
        success = fmean(bool(episode.success) for episode in episodes)
        self._reports_success |= success > 0
        figures = {
            **{name: count for name, count in self.counts.items() if self._reports_success or "success" not in name},
            **({"practice_success": success} if self._reports_success else {}),
            "practice_length": fmean(episode.length for episode in episodes),
            "practice_total_reward": fmean(episode.total_reward for episode in episodes),
            "policy_lag": fmean(lag for _, lag in self._rounds),
            "decisions_per_s": self._decisions / seconds,
            "bytes_per_s": self._bytes / seconds,
            "wait_share": self.waited_s / seconds,
            "actors_heard": len({experience.actor for experience, _ in self._rounds}),
            "nodes_heard": len({experience.node for experience, _ in self._rounds}),
        }
        self._rounds.clear()
        self._bytes = self._decisions = 0
        self._since, self.waited_s = time.monotonic(), 0.0
        return figures


# MERGED Keeping the best policy so far. The start and each later one play the same selection seeds.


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
class SelectionScores:
    start: Standing
    kept: Standing
    last: Standing


def stored_selection(network: Network) -> SelectionScores | None:
    try:
        return msgspec.convert(network.config.training.get(SELECTION), SelectionScores | None)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"The run's {SELECTION} is not valid ({error}). Undo the edit to resume.") from error


class BestCheckpoint:
    def __init__(self, start: Network, task: Task, settings: PracticeSettings) -> None:
        self.network, self.selection = start, stored_selection(start)
        self._task, self._most, self._by_success = task, settings.rollouts, settings.reward == "success"
        self._simulators: dict[tuple[str, ...], GuardedSimulator] = {}
        """By what they observe. A team's chooser sees more than the policy that it began with."""

    def begin(self, allowance_s: float) -> dict[str, Any]:
        """Score the start, on as many seeds as there is time for. All later checks play that many."""
        episodes = self._episodes(TorchPolicy(self.network), self._most, time.monotonic() + allowance_s)
        self.selection = SelectionScores(*[Standing.of(0, episodes)] * 3)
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
        guarded = GuardedSimulator(task, policy.spec, ends_at_success=self._by_success)
        simulator, batch = (
            self._simulators.setdefault(tuple(policy.spec.observations), guarded),
            min(128, task.most_side_by_side),
        )
        while len(episodes) < most and (len(episodes) < FEWEST_EPISODES or time.monotonic() < deadline):
            seeds = SELECTION_SEEDS[:most][len(episodes) :][:batch]
            episodes += [rollout.episode for rollout in roll_out(policy, simulator, seeds, task.max_steps, batch)]
        return episodes


T = TypeVar("T")
MOST_FAULTS = 3
"""In a row."""
HOPELESS_EPISODES = 300
START_SHARE = 0.8
"""Of a check's time, for the starting policy. A later one may be slower."""


class Learning(Resumable, Protocol):
    settings: PracticeSettings
    hoards: bool
    """Whether it takes all that actors play. Otherwise it takes a round only when it has used up the last."""

    def weights(self, version: int, progress: float) -> Weights:
        """Those that actors play with."""

    @property
    def hungry(self) -> bool:
        """Whether the next update has to wait for more experience."""

    def trained(self, network: Any) -> Network:
        """`network`, with the average of what has been learnt."""

    def refit(self, network: Any) -> None:
        """Fit the alarm and the guards of a trained `network` to what it has practised."""

    def facts(self) -> dict[str, Any]:
        """For the checkpoint's account of its training."""

    def absorb(self, experience: Experience, progress: float) -> None: ...

    def update(self, progress: float) -> dict[str, Tensor]: ...

    def learning_rate(self, progress: float) -> float: ...


class TooFewSuccessesError(UserError):
    """There is nothing to learn from."""


class PracticeLoop(RunLoop):
    label, log_every = "Practising", 100
    pool: Pool

    def __init__(
        self, learner: Learning, start: Network, network: Network, task: Task, folder: RunFolder, started: float
    ) -> None:
        """`start` is the policy to beat, and `network` the one that learns."""
        super().__init__(learner, settings := learner.settings, None, folder, started)
        self.learner, self.network, self._task = learner, network, task
        self.keeper = BestCheckpoint(start, task, settings) if settings.rollouts else None
        self.shown = ("practice_success" if task.success() else "practice_total_reward",)
        self.panels = practice_panels(by_success=settings.reward == "success", critic=not settings.imitates)
        self._tally, self._spent = Tally(self.metrics.latest, reports_success=bool(task.success())), 0.0

    def begin(self) -> None:
        """From here on, the run folder holds a policy that is no worse than the start."""
        if self.keeper and not self.keeper.selection:
            keeper, allowance_s, began = self.keeper, START_SHARE * self.budget.check_allowance_s, time.monotonic()
            figures = self._patiently(lambda: keeper.begin(allowance_s))
            self.position.check_s = time.monotonic() - began
            self.metrics.record(self.position.step, self.budget.elapsed_s(), figures)
            log.info("At the start: %s.", describe(figures))
            self._save()

    def update(self, spent: float) -> dict[str, Tensor]:
        self._spent, learner = spent, self.learner
        if (waits := learner.hungry) or learner.hoards:
            began = time.monotonic()
            rounds = self._patiently(lambda: self.pool.collect(self._weights, wait=waits))
            self._tally.waited_s += waits * (time.monotonic() - began)
            spent = self._spent = min(self.budget.spent(), 0.999999) if rounds else spent  # A round takes a while.
            for experience in rounds:
                self._tally.add(experience, self.position.step)
                learner.absorb(experience, spent)
        if not learner.hungry:
            return learner.update(spent)
        if learner.settings.imitates and not self.position.step:
            self._require_hope()
        return {}

    def _require_hope(self) -> None:
        played, successes = self._tally.counts["practice_episodes"], self._tally.counts["practice_successes"]
        if played >= HOPELESS_EPISODES or (played and self.budget.spent() >= 1):
            raise TooFewSuccessesError(
                f"Only {successes} of {played} episodes in {self._task.name} succeeded, which is too few to learn "
                "from. Check that it reports success, and watch eval's videos. Then record more demonstrations or "
                "corrections, or start again with more --minutes."
            )

    def _patiently(self, play: Callable[[], T]) -> T:
        for _ in range(MOST_FAULTS - 1):
            try:
                return play()
            except SimulatorError as error:
                log.warning("%s It is made anew.", error)
        try:
            return play()
        except SimulatorError as error:
            remedy = "Mend the environment, and go on with --resume."
            raise SimulatorError(f"{error} That is {MOST_FAULTS} faults in a row. {remedy}") from error.__cause__

    def give_up(self, error: UserError) -> UserError:
        """Save what there is, and add that to the error."""
        self._save()
        kept = self.keeper.verdict() if self.keeper else "The latest policy is kept."
        return type(error)(f"{error} {kept} It is in {self.folder.path}.")

    def _weights(self) -> Weights:
        return self.learner.weights(self.position.step, self._spent)

    def figures(self) -> dict[str, Any]:
        rate = self.learner.learning_rate(self._spent)
        return {"learning_rate": rate, **self._tally.take(), "actors_replaced": self.pool.replaced}

    def validate(self) -> tuple[TorchPolicy, dict[str, Any]]:
        self.learner.refit(network := self.learner.trained(self.network))
        policy, keeper = TorchPolicy(network), self.keeper
        return policy, self._patiently(lambda: keeper.challenge(policy, self.position.step)) if keeper else {}

    def policy(self) -> TorchPolicy:
        network = self.keeper.network if self.keeper else self.learner.trained(self.network)
        counts = {name: self._tally.counts[name] for name in ("practice_episodes", "simulator_steps")}
        found = self.learner.facts() | (self.keeper.record() if self.keeper else {})
        network.config = replace(network.config, training=network.config.training | counts | found)
        return TorchPolicy(network)

    def finish(self) -> Run:
        run = super().finish()
        if self.learner.settings.reward == "success" and not self._tally.counts["practice_successes"]:
            log.warning("No episode in %s succeeded, so there was nothing to learn from.", self._task.name)
        if teacher := self.learner.facts().get("teacher"):
            log.info("The teacher succeeded in %d of its last %d episodes.", teacher["successes"], teacher["episodes"])
        log.info(self.keeper.verdict() if self.keeper else "With --rollouts 0, the last policy is kept unseen.")
        return run

    def close(self) -> None:
        super().close()
        if self.keeper:
            self.keeper.close()
