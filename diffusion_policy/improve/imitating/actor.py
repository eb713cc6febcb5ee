"""Playing for successes to imitate. Where the policy fails, it tries the same start again, and strays on purpose."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from diffusion_policy.evaluation.rollout import Rollout, roll_out
from diffusion_policy.evaluation.seeds import RECORDING_SEEDS
from diffusion_policy.improve.experience import Columns, Experience, Weights
from diffusion_policy.improve.guard import Guarded
from diffusion_policy.improve.settings import Practice
from diffusion_policy.layers import Tensors
from diffusion_policy.policy.network import PolicyNetwork
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.runtime.noise import Seed, episode_seed
from diffusion_policy.runtime.policy import Policy
from diffusion_policy.tasks.task import Task
from diffusion_policy.training.batches.frames import SHRINKERS
from diffusion_policy.transforms.base import ACTIONS

WORTH = "the worth of a window"
RETRIES = 3
RESCUE_WORTH = 3.0
"""A success at a start that had failed counts as so many others. It is where the policy has most to learn."""
TREMORS, STRAYS = (0.1, 0.4), (0.15, 0.6)
"""The least and the most spread of an episode's shifts, in the denoiser's units: on a first try, and on a later one."""
PERSISTENCE = 0.9
"""Of a later try's shift, from one chunk to the next. The policy would undo a shift that kept changing."""
TIMED_SUCCESSES, PATIENCE = 16, 1.35
"""Once so many have been timed, an episode is given up at this multiple of the length that three in four keep to."""


@dataclass
class _Try:
    spread: float
    persistence: float = 0.0
    first_chunk: float = 0.0
    """Until then it does not stray, so that a late mistake can be mended without making an early one."""
    shift: np.ndarray | None = None


class ImitatingActor:
    def __init__(
        self, network: PolicyNetwork, task: Task, settings: Practice, index: int, life: tuple[int, ...]
    ) -> None:
        self._policy, self._task, self._count, self._index = TorchPolicy(network), task, settings.round_episodes, index
        self._simulator = Guarded(task, self._policy.spec, ends_at_success=True)
        self._random = np.random.default_rng([settings.seed, index, *life])
        self._failures: dict[int, int] = {}
        """The starts to try again, and how often each has failed."""
        self._lengths: list[int] = []

    def play(self, weights: Weights) -> Experience:
        self._policy.network.load_state_dict({name: torch.tensor(array) for name, array in weights.arrays.items()})
        failures, self._failures = self._failures, {}
        fresh = self._random.choice(RECORDING_SEEDS.stop, self._count - len(failures), replace=False).tolist()
        # Of several tasks, the quick ones would set the limit for all.
        timed = len(self._lengths) == TIMED_SUCCESSES and not self._policy.spec.instructions
        usual = np.quantile(self._lengths, 0.75) if timed else self._task.max_steps
        tries = {seed: _Try(self._spread(TREMORS)) for seed in fresh} | {
            seed: self._retry(float(usual)) for seed in failures
        }
        explorer, limit = (
            _Explorer(self._policy, tries, self._random),
            min(math.ceil(PATIENCE * usual), self._task.max_steps),
        )
        rollouts = list(roll_out(explorer, self._simulator, [*tries], limit, self._task.most_side_by_side))
        successes = []
        for rollout in rollouts:
            seed = rollout.episode.seed
            if rollout.episode.success:
                successes.append(self._windows(rollout, explorer.seen[seed], RESCUE_WORTH if seed in failures else 1))
                self._lengths = [*self._lengths, rollout.episode.length][:TIMED_SUCCESSES]
            elif failures.get(seed, 0) < RETRIES:
                self._failures[seed] = failures.get(seed, 0) + 1
        columns = {name: np.concatenate([each[name] for each in successes]) for name in next(iter(successes), ())}
        lengths, ended = np.array([(len(each.switches), each.terminated) for each in rollouts]).T
        episodes = [each.episode for each in rollouts]
        return Experience(columns, lengths, ended.astype(bool), episodes, weights.version, actor=self._index)

    def _spread(self, bounds: tuple[float, float]) -> float:
        return math.exp(self._random.uniform(*np.log(bounds)))

    def _retry(self, usual_steps: float) -> _Try:
        chunks = usual_steps / self._policy.spec.action_horizon
        return _Try(self._spread(STRAYS), PERSISTENCE, chunks * self._random.uniform(-0.2, 0.8))

    def _windows(self, rollout: Rollout, seen: list[Tensors], worth: float) -> Columns:
        """One for each plan, with the actions that were taken. A long episode is worth no more than a short one."""
        spec, count = self._policy.spec, len(seen)
        columns = {name: torch.stack([each[name] for each in seen]).numpy() for name in spec.observations}
        for name, (latest, size) in self._policy.config.frames.items():
            frames = SHRINKERS[spec.observations[name].kind](np.concatenate(columns[name]), size)
            columns[name] = frames.reshape(count, latest, *frames.shape[1:])
        rows = rollout.switches[:, None] + np.arange(spec.pred_horizon) - spec.executed.start
        actions = rollout.actions[rows.clip(0, rollout.episode.length - 1)]
        return columns | {ACTIONS: actions, WORTH: np.full(count, worth / count)}

    def close(self) -> None:
        self._simulator.close()


class _Explorer(Policy):
    """Stands in for the policy in the rollout loop, and keeps what each episode saw."""

    def __init__(self, policy: TorchPolicy, tries: Mapping[int, _Try], random: np.random.Generator) -> None:
        self.spec, self.about, self._policy, self._tries, self._random = (
            policy.spec,
            policy.about,
            policy,
            tries,
            random,
        )
        self.seen: dict[int, list[Tensors]] = defaultdict(list)
        # A grip that is a little off only drops things.
        self._grips = torch.tensor(
            [role == "gripper" for role in self.spec.action.roles or [None]], device=policy.device
        )

    @torch.inference_mode()
    def predict(self, history: Mapping[str, ArrayLike], seed: Seed = None, **options: Any) -> np.ndarray:
        tensors, shifts = self._policy.tensors(history), []
        for row, episode in enumerate(map(episode_seed, cast(list[int], seed))):
            own, fresh = self._tries[episode], self._random.standard_normal(self._policy.config.sample_size)
            kept = own.persistence
            own.shift = fresh if own.shift is None else kept * own.shift + math.sqrt(1 - kept**2) * fresh
            shifts.append(own.spread * own.shift * (len(self.seen[episode]) >= own.first_chunk))
            self.seen[episode].append({name: values[row] for name, values in tensors.items()})
        shifted = tensors | {_SHIFT: torch.tensor(np.array(shifts), dtype=torch.float32)}
        return self._policy.in_blocks(shifted, int(self._random.integers(2**63)), self._decide, **options)

    def _decide(self, history: Tensors, noise: Tensor, memory: Tensor | None) -> tuple[Tensor, None]:
        network = cast(PolicyNetwork, self._policy.network)
        features, seen = network.observe(history)
        sample = self._policy.sample(network.denoiser, network.conditioner(features), noise)
        shifted = network.decode(sample + history[_SHIFT][:, None], seen)
        return torch.where(self._grips, network.decode(sample, seen), shifted), None


_SHIFT = "the shift of a chunk"
