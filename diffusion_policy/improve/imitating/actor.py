"""Playing for successes to imitate. Where the policy fails, it tries the same start again, and strays on purpose."""

import math
from collections import defaultdict
from collections.abc import Mapping
from statistics import median
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from diffusion_policy.evaluation.rollout import Episode, Rollout, roll_out
from diffusion_policy.evaluation.seeds import RECORDING_SEEDS
from diffusion_policy.improve.experience import Columns, Experience, Weights
from diffusion_policy.improve.guard import Guarded
from diffusion_policy.improve.imitating.straying import Detour, Straying, overdue, worth
from diffusion_policy.improve.settings import Practice
from diffusion_policy.layers import Tensors
from diffusion_policy.policy.network import PolicyNetwork
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.runtime.noise import Seed, episode_seed
from diffusion_policy.runtime.policy import Policy
from diffusion_policy.tasks.task import Task
from diffusion_policy.training.batches.frames import SHRINKERS
from diffusion_policy.transforms.base import ACTIONS, path_of

WORTH = "the worth of a window"
RETRIES = 2
TIMED_EPISODES = 16
"""An actor's first ones are played as the policy would, to see how long it takes."""
PATIENCE = 1.8
"""An episode is given up at this multiple of a usual success's length."""


class ImitatingActor:
    def __init__(
        self, network: PolicyNetwork, task: Task, settings: Practice, index: int, life: tuple[int, ...]
    ) -> None:
        self._policy, self._task, self._count, self._index = TorchPolicy(network), task, settings.round_episodes, index
        self._simulator = Guarded(task, self._policy.spec, ends_at_success=True)
        self._random = np.random.default_rng([settings.seed, index, *life])
        self._straying = Straying(network.config.sample_size, self._random)
        self._failures: dict[int, tuple[int, Detour | None]] = {}
        """The starts to try again: how often each has failed, and on which detour."""
        self._timed: list[Episode] = []

    def play(self, weights: Weights) -> Experience:
        self._policy.network.load_state_dict({name: torch.tensor(array) for name, array in weights.arrays.items()})
        task, failures, self._failures = self._task, self._failures, {}
        fresh = self._random.choice(RECORDING_SEEDS.stop, self._count - len(failures), replace=False).tolist()
        detours: dict[int, Detour | None] = dict.fromkeys(fresh)
        detours |= {seed: self._straying.detour(failed) for seed, (_, failed) in failures.items()}
        usual = self._usual_steps()
        times, limit = np.arange(task.max_steps) / usual, min(math.ceil(PATIENCE * usual), task.max_steps)
        planned = times[:: self._policy.spec.action_horizon]
        shifts = {seed: self._straying.shifts(planned, detour) for seed, detour in detours.items()}
        explorer, successes = _Explorer(self._policy, shifts, self._random), []
        rollouts = list(roll_out(explorer, self._simulator, [*detours], limit, task.most_side_by_side))
        for rollout in rollouts:
            seed, own = rollout.episode.seed, times[rollout.switches]
            detour, (tries, _) = detours[seed], failures.get(seed, (0, None))
            if rollout.episode.success:
                successes.append(self._windows(rollout, explorer.seen[seed]) | {WORTH: worth(own, detour)})
                if detour and not overdue(own).any():
                    self._straying.helped.append(detour)
            elif tries < RETRIES and len(self._timed) >= TIMED_EPISODES:
                self._failures[seed] = (tries + 1, detour)
        columns = {name: np.concatenate([each[name] for each in successes]) for name in next(iter(successes), ())}
        lengths, ended = np.array([(len(each.switches), each.terminated) for each in rollouts]).T
        episodes = [each.episode for each in rollouts]
        self._timed = [*self._timed, *episodes][:TIMED_EPISODES]
        return Experience(columns, lengths, ended.astype(bool), episodes, weights.version, actor=self._index)

    def _usual_steps(self) -> float:
        """What three in four demonstrations keep to, or the policy's median if that is longer."""
        lengths = [each.length for each in self._timed if each.success]
        shown, most = [*self._policy.config.trained_on.values()], self._task.max_steps
        # Of several tasks, the quick ones would set the limit for all.
        if len(self._timed) < TIMED_EPISODES or self._policy.spec.instructions or not (lengths or shown):
            return most
        return min(max(float(np.quantile(shown or [0], 0.75)), median(lengths or [0])), most)

    def _windows(self, rollout: Rollout, seen: list[Tensors]) -> Columns:
        """One for each plan, with the actions that were taken."""
        spec, count = self._policy.spec, len(seen)
        columns = {name: torch.stack([each[name] for each in seen]).numpy() for name in spec.observations}
        for name, (latest, size) in self._policy.config.frames.items():
            frames = SHRINKERS[spec.observations[name].kind](np.concatenate(columns[name]), size)
            columns[name] = frames.reshape(count, latest, *frames.shape[1:])
        rows = rollout.switches[:, None] + np.arange(spec.pred_horizon) - spec.executed.start
        rows = rows.clip(0, rollout.episode.length - 1)
        columns |= {path_of(name): path[rows] for name, path in rollout.paths.items()}
        return columns | {ACTIONS: rollout.actions[rows]}

    def close(self) -> None:
        self._simulator.close()


class _Explorer(Policy):
    """Stands in for the policy in the rollout loop, and keeps what each episode saw."""

    def __init__(self, policy: TorchPolicy, shifts: Mapping[int, np.ndarray], random: np.random.Generator) -> None:
        self.spec, self.about = policy.spec, policy.about
        self._policy, self._shifts, self._random = policy, shifts, random
        self.seen: dict[int, list[Tensors]] = defaultdict(list)
        # A grip that is a little off only drops things.
        self._grips = torch.tensor(
            [role == "gripper" for role in self.spec.action.roles or [None]], device=policy.device
        )

    @torch.inference_mode()
    def predict(self, history: Mapping[str, ArrayLike], seed: Seed = None, **options: Any) -> np.ndarray:
        tensors, shifts = self._policy.tensors(history), []
        for row, episode in enumerate(map(episode_seed, cast(list[int], seed))):
            shifts.append(self._shifts[episode][len(self.seen[episode])])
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
