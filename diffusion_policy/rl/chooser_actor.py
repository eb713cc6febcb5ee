"""The actor of a chooser: it plays episodes, explores among the policy's proposals, and records every decision."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from diffusion_policy.errors import NonFiniteError
from diffusion_policy.evaluation.rollout import Rollout, Timing, roll_out
from diffusion_policy.evaluation.seeds import RECORDING_SEEDS
from diffusion_policy.models.chooser import Chooser, best, pick
from diffusion_policy.models.network import ChoosingNetwork
from diffusion_policy.models.torch_policy import TorchPolicy
from diffusion_policy.rl.chooser_learners import first_errors
from diffusion_policy.rl.experience import Columns, Experience, GuardedSimulator, Weights, load_arrays
from diffusion_policy.rl.settings import PracticeSettings
from diffusion_policy.runtime.policy import Policy
from diffusion_policy.runtime.predictor import Seed, episode_seed
from diffusion_policy.tasks.task import Task, TeamTask


class Exploration(Protocol):
    def __call__(self, chooser: Chooser, seen: dict[str, Tensor], random: np.random.Generator) -> dict[str, Tensor]:
        """Choose one of the proposed action chunks for each row of a batch.

        `seen` holds `features` (batch, size), `chunks` (batch, proposals, steps, size) and, for a team, the mask
        `available`. Returns the index `choice` (batch,), an optional `offset` to add to the chosen chunk, and the
        columns that the learner needs.
        """
        ...


def exploration_rate(actor: int, actors: int) -> float:
    """Ape-X's epsilon for actor i of N: 0.4 ** (1 + 7 i / (N - 1)). A lone actor uses 0.1."""
    return 0.4 ** (1 + 7 * actor / (actors - 1)) if actors > 1 else 0.1


def team_exploration_rate(first: float, progress: float) -> float:
    """A team's epsilon: `first`, falling to 0.1 by 15% of the budget and to 0.03 by its end.

    It starts high because a barely trained chooser may nearly always hold still.
    """
    return float(np.interp(progress, [0, 0.15, 1], [first, min(first, 0.1), min(first, 0.03)]))


class EpsilonGreedy:
    def __init__(self, epsilon: float) -> None:
        self.epsilon = epsilon

    def __call__(self, chooser: Chooser, seen: dict[str, Tensor], random: np.random.Generator) -> dict[str, Tensor]:
        values = chooser(seen["features"], seen["chunks"])
        choice = self.choose(values, random, seen.get("available"))
        return {"choice": choice, "value": pick(values, choice), "best_value": values.amax(-1)}

    def choose(self, values: Tensor, random: np.random.Generator, available: Tensor | None = None) -> Tensor:
        explores = torch.from_numpy(random.random((*values.shape[:-1], 1)) < self.epsilon).to(values.device)
        random_scores = torch.from_numpy(random.random(values.shape, np.float32)).to(values.device)
        return best(torch.where(explores, random_scores, values), available)


class NoisyOffsets(EpsilonGreedy):
    """DDPG's exploration: the learned offset plus Gaussian noise, which grows with the actor's epsilon."""

    def __call__(self, chooser: Chooser, seen: dict[str, Tensor], random: np.random.Generator) -> dict[str, Tensor]:
        features, chunks = seen["features"], seen["chunks"]
        offsets = chooser.offsets(features, chunks)
        values = chooser(features, chunks + offsets)
        choice = self.choose(values, random)
        count, _, steps, size = chunks.shape
        # Noise shared by all steps changes the outcome. Per-step noise shows the critic the remaining directions.
        noise = random.standard_normal((count, 1, size)) + 0.5 * random.standard_normal((count, steps, size))
        spread = 0.5 * chooser.offset * self.epsilon**0.2
        offset = pick(offsets, choice) + spread * torch.from_numpy(noise).float().to(chunks.device)
        offset = offset.clamp(-chooser.offset, chooser.offset)
        value = chooser(features, (pick(chunks, choice) + offset)[:, None])[:, 0]
        return {"choice": choice, "offset": offset, "value": value, "best_value": values.amax(-1)}


def softmax_draw(chooser: Chooser, seen: dict[str, Tensor], random: np.random.Generator) -> dict[str, Tensor]:
    """IMPALA's exploration: sample from the softmax of the chooser's logits, by the Gumbel-max trick."""
    log_probabilities = chooser(seen["features"], seen["chunks"]).log_softmax(-1)
    gumbel = torch.from_numpy(random.gumbel(size=log_probabilities.shape)).float().to(log_probabilities.device)
    choice = (log_probabilities + gumbel).argmax(-1)
    return {"choice": choice, "log_probability": pick(log_probabilities, choice)}


SEQUENTIAL_EPISODES = 8
"""The cap on a round's episodes if the simulator runs fewer than this many in parallel."""
_PRESENT = "practice/agent_present"


class ChooserRunner:
    """Plays rounds of episodes in one simulator, which several actors of a process can share."""

    def __init__(self, network: ChoosingNetwork, task: Task, settings: PracticeSettings) -> None:
        self.network, self.policy, self._task, self._settings = network, TorchPolicy(network), task, settings
        self._simulator = GuardedSimulator(task, self.policy.spec, ends_at_success=settings.reward == "success")

    def play(self, explore: Exploration, random: np.random.Generator) -> Experience:
        count = min(self._settings.round_episodes, max(self._task.most_side_by_side, SEQUENTIAL_EPISODES))
        batch = min(count, self._task.most_side_by_side)
        # In rising order, so that sorting the decisions by seed puts them in the order of the rollouts.
        seeds = np.sort(random.choice(len(RECORDING_SEEDS), count, replace=False)) + RECORDING_SEEDS.start
        explorer = _ExploringChooser(self.policy, explore, random, partial(self._privileged, seeds, batch))
        limit, last_look = self._task.max_steps, Timing(last_look=True)
        rollouts = list(roll_out(explorer, self._simulator, seeds.tolist(), limit, batch, timing=last_look))
        rewards = [self._rewards(rollout) for rollout in rollouts]
        columns = explorer.by_episode() | {"reward": np.concatenate(rewards)}
        if not np.isfinite(columns["reward"]).all():
            raise NonFiniteError(f"{self._task.name} gave a reward that is NaN or infinite. Check the environment.")
        lengths = np.array([len(each) for each in rewards])
        # An episode that was cut off within its first chunk has no later state to bootstrap from.
        terminated = np.array([rollout.terminated for rollout in rollouts]) | (lengths == 1)
        return Experience(columns, lengths, terminated, [rollout.episode for rollout in rollouts])

    def _privileged(self, all_seeds: np.ndarray, batch: int, seeds: list[int]) -> Columns:
        """Return the training-only columns of episodes `seeds`: the simulator's state and a team's presence mask."""
        rows = np.searchsorted(all_seeds, seeds) % batch
        if not self._task.agents:
            return {"state": self._simulator.full_state(rows)} if self._settings.privileged else {}
        state, present = cast(TeamTask, self._task).split(self._simulator.snapshot(rows))
        return {"state": state.astype(np.float32), "present": present}

    def _rewards(self, rollout: Rollout) -> np.ndarray:
        """The reward of each decision (decisions,). An episode that timed out ends with a zero for its last state."""
        episode = rollout.episode
        decisions = len(rollout.switches) + (episode.length == self._task.max_steps and not rollout.terminated)
        by_step = np.zeros((decisions, self.policy.spec.action_horizon), np.float32)
        if self._settings.reward == "env":
            by_step.flat[: episode.length] = rollout.rewards
        else:
            by_step.flat[episode.length - 1] = episode.success
        return by_step.sum(1) * np.float32(self._settings.reward_scale or 1)

    def close(self) -> None:
        self._simulator.close()


class _ExploringChooser(Policy):
    """Replaces the policy in the rollout loop, to explore and record. A team's agents come as consecutive rows."""

    def __init__(
        self,
        policy: TorchPolicy,
        explore: Exploration,
        random: np.random.Generator,
        privileged: Callable[[list[int]], Columns],
    ) -> None:
        self.spec, self.about, self._policy = policy.spec, policy.about, policy
        self._explore, self._random, self._privileged = explore, random, privileged
        self._agents = len(self.spec.agents) or 1
        self._decisions: list[dict[str, Tensor]] = []
        self._states: list[Columns] = []
        self._episodes: list[int] = []

    @torch.inference_mode()
    def predict(self, history: Mapping[str, ArrayLike], seed: Seed = None, **options: Any) -> np.ndarray:
        assert isinstance(seed, list)
        episodes, tensors = list(map(episode_seed, seed[:: self._agents])), self._policy.tensors(history)
        self._episodes += episodes
        self._states.append(known := self._privileged(episodes))
        if "present" in known:
            tensors[_PRESENT] = torch.from_numpy(known["present"].reshape(-1, 1))
        # The noise is seeded by the actor, not the episode, so that a repeated episode seed gets new proposals.
        return self._policy.in_blocks(tensors, int(self._random.integers(2**63)), self._decide, **options)

    def _decide(self, history: dict[str, Tensor], noise: Tensor, memory: Tensor | None) -> tuple[Tensor, Tensor | None]:
        network = cast(ChoosingNetwork, self._policy.network)
        chooser = network.chooser
        features, samples, seen, available = network.propose(history, noise, self._policy.sample)
        decision = {"features": features, "chunks": network.executed(samples).contiguous()}
        if _PRESENT in history:  # An absent agent may choose only proposal 0, and its action is ignored.
            own = history[_PRESENT] | (torch.arange(samples.shape[1], device=samples.device) == 0)
            decision["available"] = own if available is None else own & available
        recalled = chooser.recall(features, memory)
        decision |= self._explore(chooser, decision | {"features": recalled}, self._random)
        self._decisions.append(decision)
        sample = pick(samples, decision["choice"])
        if "offset" in decision:
            sample = network.shifted(sample, decision["offset"])
        memory = chooser.remember(recalled, network.executed(sample)) if chooser.cell else None
        return network.proposer.decode(sample, seen), memory

    def by_episode(self) -> Columns:
        """The recorded columns, sorted by episode and then by time."""
        columns = {name: np.concatenate([known[name] for known in self._states]) for name in self._states[0]}
        for name in self._decisions[0]:
            values = torch.cat([decision[name] for decision in self._decisions])
            columns[name] = (values.unflatten(0, (-1, self._agents)) if self.spec.agents else values).cpu().numpy()
        order = np.argsort(self._episodes, kind="stable")
        return {name: values[order] for name, values in columns.items()}


class ChooserActor:
    def __init__(
        self, runner: ChooserRunner, settings: PracticeSettings, index: int, count: int, seed_key: tuple[int, ...]
    ) -> None:
        self._runner, self._settings, self._index = runner, settings, index
        self._epsilon = exploration_rate(index, count)
        self._random = np.random.default_rng([settings.seed, index, *seed_key])

    def play(self, weights: Weights) -> Experience:
        chooser, algo = self._runner.network.chooser, self._settings.algo
        load_arrays(chooser, weights.arrays)
        if algo == "impala":
            experience = self._runner.play(softmax_draw, self._random)
        elif self._settings.for_teams:
            epsilon = team_exploration_rate(self._settings.first_epsilon or 0, weights.progress)
            experience = self._runner.play(EpsilonGreedy(epsilon), self._random)
        else:
            explore = (NoisyOffsets if algo == "apex-ddpg" else EpsilonGreedy)(self._epsilon)
            experience = self._runner.play(explore, self._random)
            experience.first_errors = first_errors(experience, self._settings)
        return replace(experience, version=weights.version, actor=self._index)

    def close(self) -> None:
        self._runner.close()
