"""Practice's part of a run: collect experience whenever the learner wants it, update, and keep the best policy."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from torch import Tensor

from diffusion_policy.errors import SimulatorError, UserError
from diffusion_policy.improve.experience import Experience, Weights
from diffusion_policy.improve.keeper import Keeper
from diffusion_policy.improve.pool import Pool
from diffusion_policy.improve.settings import Practice
from diffusion_policy.improve.tally import Tally
from diffusion_policy.policy.choosing import Network
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.tasks.task import Task
from diffusion_policy.training.checks import describe
from diffusion_policy.training.curves import practice_panels
from diffusion_policy.training.run import Run, RunLoop
from diffusion_policy.training.run_folder import RunFolder
from diffusion_policy.training.state import Resumable

log = logging.getLogger(__name__)

T = TypeVar("T")
MOST_FAULTS = 3
"""In a row."""
HOPELESS_EPISODES = 300
START_SHARE = 0.8
"""Of a check's time, for the starting policy. A later one may be slower."""


class Learning(Resumable, Protocol):
    settings: Practice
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
        self.keeper = Keeper(start, task, settings) if settings.rollouts else None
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
