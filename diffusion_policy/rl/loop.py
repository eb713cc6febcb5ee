"""The loop of practice: collect experience whenever the learner needs it, update, and keep the best checkpoint."""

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
from diffusion_policy.rl.actors import Pool
from diffusion_policy.rl.experience import Experience, GuardedSimulator, Weights
from diffusion_policy.rl.settings import PracticeSettings
from diffusion_policy.tasks.task import Task
from diffusion_policy.training.metrics import describe, practice_panels, rollout_figures
from diffusion_policy.training.run import Run, RunLoop
from diffusion_policy.training.run_folder import RunFolder
from diffusion_policy.training.step import Resumable

log = logging.getLogger(__name__)

T = TypeVar("T")
MAX_FAULTS = 3
"""The run ends after this many simulator faults in a row."""
MAX_EPISODES_WITHOUT_UPDATE = 300
START_FRACTION = 0.8
"""The fraction of a check's time allowance for scoring the starting policy, since later policies may be slower."""


class Learner(Resumable, Protocol):
    """A learner's interface to the practice loop. `progress` is always the fraction of the budget that is spent."""

    settings: PracticeSettings
    has_replay: bool
    """Whether the learner accepts rounds as they arrive. If not, it gets one only when it has used up the last."""

    def weights(self, version: int, progress: float) -> Weights:
        """The weights that actors play with."""

    @property
    def needs_experience(self) -> bool:
        """Whether the next update has to wait for more experience."""

    def trained(self, network: Any) -> Network:
        """Load the moving average of the learned weights into `network`, and return it."""

    def refit(self, network: Any) -> None:
        """Fit the alarm and the guards of a trained `network` to what it has practised."""

    def provenance(self) -> dict[str, Any]:
        """Entries to add to the checkpoint's `training`."""

    def absorb(self, experience: Experience, progress: float) -> None: ...

    def update(self, progress: float) -> dict[str, Tensor]: ...

    def learning_rate(self, progress: float) -> float: ...


class TooFewSuccessesError(UserError):
    """Too few episodes succeeded for imitation to begin."""


class PracticeLoop(RunLoop):
    label, log_every = "Practising", 100
    pool: Pool

    def __init__(
        self, learner: Learner, start: Network, network: Network, task: Task, folder: RunFolder, started: float
    ) -> None:
        """`start` is the policy to beat, and `network` the one that learns."""
        super().__init__(learner, settings := learner.settings, None, folder, started)
        self.learner, self.network, self._task = learner, network, task
        self.best = BestCheckpoint(start, task, settings) if settings.rollouts else None
        self.shown = ("practice_success" if task.success() else "practice_total_reward",)
        self.panels = practice_panels(by_success=settings.reward == "success", critic=not settings.imitates)
        self._experience = _ExperienceMetrics(self.metrics.latest, reports_success=bool(task.success()))
        self._spent = 0.0

    def begin(self) -> None:
        """Score and save the starting policy, so that the run folder always holds a policy at least as good."""
        if self.best and not self.best.selection:
            best, allowance_s, began = self.best, START_FRACTION * self.budget.check_allowance_s, time.monotonic()
            figures = self._with_retries(lambda: best.begin(allowance_s))
            self.position.check_s = time.monotonic() - began
            self.metrics.record(self.position.step, self.budget.elapsed_s(), figures)
            log.info("At the start: %s.", describe(figures))
            self._save()

    def update(self, spent: float) -> dict[str, Tensor]:
        self._spent, learner = spent, self.learner
        if (waits := learner.needs_experience) or learner.has_replay:
            began = time.monotonic()
            rounds = self._with_retries(lambda: self.pool.collect(self._weights, wait=waits))
            self._experience.waited_s += waits * (time.monotonic() - began)
            spent = self._spent = min(self.budget.spent(), 0.999999) if rounds else spent  # A round takes a while.
            for experience in rounds:
                self._experience.add(experience, self.position.step)
                learner.absorb(experience, spent)
        if not learner.needs_experience:
            return learner.update(spent)
        if learner.settings.imitates and not self.position.step:
            self._require_successes()
        return {}

    def _require_successes(self) -> None:
        played, successes = self._experience.counts["practice_episodes"], self._experience.counts["practice_successes"]
        if played >= MAX_EPISODES_WITHOUT_UPDATE or (played and self.budget.spent() >= 1):
            raise TooFewSuccessesError(
                f"Only {successes} of {played} episodes in {self._task.name} succeeded, which is too few to learn "
                "from. Check that it reports success, and watch eval's videos. Then record more demonstrations or "
                "corrections, or start again with more --minutes."
            )

    def _with_retries(self, play: Callable[[], T]) -> T:
        """Call `play`, and try again after a simulator fault, up to `MAX_FAULTS` times in all."""
        for _ in range(MAX_FAULTS - 1):
            try:
                return play()
            except SimulatorError as error:
                log.warning("%s The environment is restarted.", error)
        try:
            return play()
        except SimulatorError as error:
            remedy = "Fix the environment, and continue with --resume."
            raise SimulatorError(f"{error} That is {MAX_FAULTS} faults in a row. {remedy}") from error.__cause__

    def give_up(self, error: UserError) -> UserError:
        """Save the run, and return `error` with a note on which policy is kept, and where."""
        self._save()
        kept = self.best.summary() if self.best else "The latest policy is kept."
        return type(error)(f"{error} {kept} It is in {self.folder.path}.")

    def _weights(self) -> Weights:
        return self.learner.weights(self.position.step, self._spent)

    def figures(self) -> dict[str, Any]:
        rate = self.learner.learning_rate(self._spent)
        return {"learning_rate": rate, **self._experience.take(), "actors_replaced": self.pool.replaced}

    def validate(self) -> tuple[TorchPolicy, dict[str, Any]]:
        self.learner.refit(network := self.learner.trained(self.network))
        policy, best = TorchPolicy(network), self.best
        return policy, self._with_retries(lambda: best.check(policy, self.position.step)) if best else {}

    def policy(self) -> TorchPolicy:
        network = self.best.network if self.best else self.learner.trained(self.network)
        counts = {name: self._experience.counts[name] for name in ("practice_episodes", "simulator_steps")}
        found = self.learner.provenance() | (self.best.record() if self.best else {})
        network.config = replace(network.config, training=network.config.training | counts | found)
        return TorchPolicy(network)

    def finish(self) -> Run:
        run = super().finish()
        if self.learner.settings.reward == "success" and not self._experience.counts["practice_successes"]:
            log.warning("No episode in %s succeeded, so there was nothing to learn from.", self._task.name)
        if teacher := self.learner.provenance().get("teacher"):
            log.info("The teacher succeeded in %d of its last %d episodes.", teacher["successes"], teacher["episodes"])
        log.info(self.best.summary() if self.best else "With --rollouts 0, the last policy is kept unevaluated.")
        return run

    def close(self) -> None:
        super().close()
        if self.best:
            self.best.close()


SELECTION = "selection"
"""The key of the `SelectionScores` in a checkpoint's `training`."""
MIN_SELECTION_EPISODES = 20


@dataclass(frozen=True)
class CheckResult:
    """The results on the selection seeds of the policy after `update` updates. Update 0 is the starting policy."""

    update: int
    successes: str
    """One character for each seed: "1" for a success and "0" for a failure."""
    mean_length: float
    mean_total_reward: float


@dataclass
class SelectionScores:
    start: CheckResult
    kept: CheckResult
    last: CheckResult


def stored_selection(network: Network) -> SelectionScores | None:
    try:
        return msgspec.convert(network.config.training.get(SELECTION), SelectionScores | None)
    except msgspec.ValidationError as error:
        raise CheckpointError(f"The run's {SELECTION} is not valid ({error}). Undo the edit to resume.") from error


class BestCheckpoint:
    """Keeps the best policy so far. The starting policy and each later one play the same selection seeds.

    Unlike imitation's `SelectionRollouts`, which report only means and may be skipped for lack of time, this needs each
    seed's outcome from every check, and has to survive a simulator's faults.
    """

    def __init__(self, start: Network, task: Task, settings: PracticeSettings) -> None:
        self.network, self.selection = start, stored_selection(start)
        self._task, self._most, self._by_success = task, settings.rollouts, settings.reward == "success"
        self._simulators: dict[tuple[str, ...], GuardedSimulator] = {}
        """One simulator for each set of observations, since a team's chooser sees more than its starting policy."""

    def begin(self, allowance_s: float) -> dict[str, Any]:
        """Score the starting policy on as many seeds as there is time for. All later checks play that many."""
        result, figures = self._play(TorchPolicy(self.network), 0, self._most, time.monotonic() + allowance_s)
        self.selection = SelectionScores(start=result, kept=result, last=result)
        return figures

    def check(self, policy: TorchPolicy, update: int) -> dict[str, Any]:
        """Score `policy`, keep a copy of it if it is the best so far, and return the check's metrics."""
        assert self.selection is not None
        self.selection.last, figures = self._play(policy, update, len(self.selection.start.successes), math.inf)
        if self._rank(self.selection.last) > self._rank(self.selection.kept):
            self.network, self.selection.kept = copy.deepcopy(policy.network), self.selection.last
        return figures

    def record(self) -> dict[str, Any]:
        return {SELECTION: self.selection and asdict(self.selection)}

    def summary(self) -> str:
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

    def _rank(self, result: CheckResult) -> tuple[float, ...]:
        """Return a sort key, higher being better: (successes, -mean length) for success rewards, else the reward."""
        if self._by_success:
            return result.successes.count("1"), -result.mean_length * ("1" in result.successes)
        return (result.mean_total_reward,)

    def _phrase(self, result: CheckResult) -> str:
        if self._by_success:
            return f"succeeds in {result.successes.count('1')}, with a mean length of {result.mean_length:.0f}"
        return f"earns {result.mean_total_reward:.4g}"

    def _play(self, policy: TorchPolicy, update: int, most: int, deadline: float) -> tuple[CheckResult, dict[str, Any]]:
        task, episodes = self._task, list[Episode]()
        guarded = GuardedSimulator(task, policy.spec, ends_at_success=self._by_success)
        simulator = self._simulators.setdefault(tuple(policy.spec.observations), guarded)
        batch = min(128, task.most_side_by_side)
        while len(episodes) < most and (len(episodes) < MIN_SELECTION_EPISODES or time.monotonic() < deadline):
            seeds = SELECTION_SEEDS[:most][len(episodes) :][:batch]
            episodes += [rollout.episode for rollout in roll_out(policy, simulator, seeds, task.max_steps, batch)]
        figures, successes = rollout_figures(episodes, task), "".join("1" if each.success else "0" for each in episodes)
        return CheckResult(update, successes, figures["mean_length"], figures["mean_total_reward"]), figures


COUNTED = ("practice_episodes", "practice_successes", "simulator_steps", "decisions", "dropped_rounds")


class _ExperienceMetrics:
    """Metrics of the experience that has reached the learner."""

    def __init__(self, latest: dict[str, Any], *, reports_success: bool) -> None:
        """A resumed run's totals (`COUNTED`) go on from its `latest` metrics. Some tasks report no success rate."""
        self.counts = {name: latest.get(name, 0) for name in COUNTED}
        self._reports_success = reports_success or bool(latest.get("practice_success"))
        self._rounds: list[tuple[Experience, int]] = []
        self._bytes = self._decisions = 0
        self._since = time.monotonic()
        self.waited_s = 0.0
        """The seconds that the learner has waited for experience since the last `take`."""

    def add(self, experience: Experience, step: int) -> None:
        self.counts["practice_episodes"] += len(experience.episodes)
        self.counts["practice_successes"] += sum(bool(episode.success) for episode in experience.episodes)
        self.counts["simulator_steps"] += sum(episode.length for episode in experience.episodes)
        self.counts["decisions"] += experience.decisions
        self.counts["dropped_rounds"] += experience.dropped
        self._bytes, self._decisions = self._bytes + experience.size_bytes, self._decisions + experience.decisions
        self._rounds.append((replace(experience, columns={}, first_errors=None), step - experience.version))

    def take(self) -> dict[str, Any]:
        """Return the totals, and the means since the last call. Without new rounds, return nothing."""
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
