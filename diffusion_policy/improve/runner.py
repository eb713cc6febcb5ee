"""Playing a batch of practice episodes through the rollout loop, and keeping every decision."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from diffusion_policy.errors import NonFiniteError
from diffusion_policy.evaluation.rollout import Rollout, roll_out
from diffusion_policy.evaluation.seeds import RECORDING_SEEDS
from diffusion_policy.improve.experience import Columns, Experience
from diffusion_policy.improve.exploration import Exploration
from diffusion_policy.improve.settings import Practice
from diffusion_policy.models.chooser import pick
from diffusion_policy.policy.network import PolicyNetwork
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.runtime.noise import Seed, episode_seed
from diffusion_policy.runtime.policy import Policy
from diffusion_policy.tasks.task import Task


class Runner:
    def __init__(self, network: PolicyNetwork, task: Task, settings: Practice) -> None:
        self.policy, self._task, self._settings = TorchPolicy(network), task, settings
        self._simulator = task.simulator(self.policy.spec, None)

    def play(self, explore: Exploration, random: np.random.Generator) -> Experience:
        count = min(self._settings.round_episodes, self._task.most_side_by_side)
        # In rising order, so that sorting the decisions by seed puts them in the order of the rollouts.
        seeds = np.sort(random.choice(len(RECORDING_SEEDS), count, replace=False)) + RECORDING_SEEDS.start
        explorer = _Explorer(self.policy, explore, random)
        rollouts = list(roll_out(explorer, self._simulator, seeds.tolist(), self._task.max_steps, count))
        columns = explorer.by_episode()
        columns["reward"] = np.concatenate([self._rewards(rollout) for rollout in rollouts])
        if not np.isfinite(columns["reward"]).all():
            raise NonFiniteError(f"{self._task.name} gave a reward that is NaN or infinite. Check the environment.")
        lengths = np.array([len(rollout.switches) for rollout in rollouts])
        # An episode of one chunk has no later state to bootstrap from.
        terminated = np.array([rollout.terminated for rollout in rollouts]) | (lengths == 1)
        return Experience(columns, lengths, terminated, [rollout.episode for rollout in rollouts])

    def _rewards(self, rollout: Rollout) -> np.ndarray:
        """One a chunk."""
        by_step = np.zeros((len(rollout.switches), self.policy.spec.action_horizon), np.float32)
        if self._settings.reward == "env":
            by_step.flat[: len(rollout.rewards)] = rollout.rewards
        elif rollout.first_success is not None:
            by_step.flat[rollout.first_success] = 1
        return by_step.sum(1) * np.float32(self._settings.reward_scale or 1)

    def close(self) -> None:
        self._simulator.close()


class _Explorer(Policy):
    """Stands in for the policy in the rollout loop."""

    def __init__(self, policy: TorchPolicy, explore: Exploration, random: np.random.Generator) -> None:
        self.spec, self._policy, self._explore, self._random = policy.spec, policy, explore, random
        self._decisions: list[dict[str, Tensor]] = []
        self._episodes: list[int] = []

    @torch.inference_mode()
    def predict(self, history: Mapping[str, ArrayLike], seed: Seed = None, *, full: bool = False) -> np.ndarray:
        assert isinstance(seed, list)
        self._episodes += map(episode_seed, seed)
        # Noise comes from the actor's own stream, so that a start that comes up again meets new proposals.
        return self._policy.in_blocks(self._policy.tensors(history), int(self._random.integers(2**63)), self._decide)

    def _decide(self, history: dict[str, Tensor], noise: Tensor) -> Tensor:
        network = self._policy.network
        assert network.chooser is not None
        features, samples, frame = network.propose(history, noise, self._policy.sample)
        decision = {"features": features, "chunks": network.executed(samples).contiguous()}
        decision |= self._explore(network.chooser, decision, self._random)
        self._decisions.append(decision)
        sample = pick(samples, decision["choice"])
        if "offset" in decision:
            sample = network.shifted(sample, decision["offset"])
        return network.decode(history, sample, frame)

    def by_episode(self) -> Columns:
        order = np.argsort(self._episodes, kind="stable")
        return {
            name: torch.cat([decision[name] for decision in self._decisions]).cpu().numpy()[order]
            for name in self._decisions[0]
        }
