"""Playing new starts for windows to train on."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from diffusion_policy.evaluation.rollout import Episode, roll_out
from diffusion_policy.evaluation.seeds import RECORDING_SEEDS
from diffusion_policy.improve.experience import Columns, Experience, Weights, load_arrays
from diffusion_policy.improve.guard import Guarded
from diffusion_policy.improve.imitating.windows import Recorder, joined, window_stride
from diffusion_policy.improve.settings import Practice
from diffusion_policy.layers import Tensors
from diffusion_policy.policy.network import PolicyNetwork
from diffusion_policy.policy.torch_policy import TorchPolicy
from diffusion_policy.runtime.noise import Seed, episode_seed
from diffusion_policy.runtime.policy import Policy
from diffusion_policy.spec import Spec
from diffusion_policy.tasks.task import Task
from diffusion_policy.training.batches.frames import SHRINKERS
from diffusion_policy.transforms.base import ACTIONS

LARGEST_SHIFT = 0.6
"""How far a policy that imitates itself explores, in the denoiser's units."""
TIMED_SUCCESSES, PATIENCE = 8, 1.5
"""After so many successes, an episode is given up at this multiple of the steps that three in four of them take."""


class ImitatingActor:
    def __init__(
        self,
        network: PolicyNetwork,
        task: Task,
        settings: Practice,
        index: int,
        life: tuple[int, ...],
        observed: Spec | None = None,
    ) -> None:
        """`observed` is the policy's spec with any further vectors to keep."""
        self.policy = TorchPolicy(network).untraced()
        self._task, self._count, self._index = task, settings.round_episodes, index
        observed = observed or self.policy.spec
        self._recorder = Recorder(Guarded(task, observed, ends_at_success=True), observed)
        self.random = np.random.default_rng([settings.seed, index, *life])
        self._success_steps: dict[bool, deque[int]] = defaultdict(lambda: deque(maxlen=64))
        """The lengths of recent successes, by whether the policy itself played."""

    def play(self, weights: Weights) -> Experience:
        load_arrays(self.policy.network, weights.arrays)
        played = self.episodes(self.policy, self._count, frames=True, largest_shift=LARGEST_SHIFT)
        return self.experience([(episode, cut if episode.success else None) for episode, cut in played], weights)

    def episodes(
        self, player: TorchPolicy, count: int, *, frames: bool, largest_shift: float = 0
    ) -> Iterator[tuple[Episode, Columns]]:
        """Let `player` play `count` new starts. Each comes with its windows, which may have the policy's `frames`.

        Each episode draws the spread of its chunks' random shifts from 0 to `largest_shift`.
        """
        task, recorder, config = self._task, self._recorder, self.policy.config
        lengths = self._success_steps[player is self.policy]
        # Of several tasks, the quick ones would set the limit for all.
        timed = len(lengths) >= TIMED_SUCCESSES and not config.spec.instructions
        limit = min(math.ceil(PATIENCE * np.quantile(lengths, 0.75)), task.max_steps) if timed else task.max_steps
        usual = float(np.median(lengths or [*config.trained_on.values()] or [task.max_steps]))
        recorder.frames_kept = frames * max((each.latest for each in config.frames.values()), default=0)
        recorder.stride = window_stride(config.spec, usual, frames=bool(recorder.frames_kept))
        recorder.player_sees = bool(player.spec.sensors)
        seeds = self.random.choice(RECORDING_SEEDS.stop, count, replace=False).tolist()
        acting = _Explorer(player, seeds, largest_shift, self.random) if largest_shift else player
        paths = [name for codec in config.codecs for name in codec.paths()]
        for number, rollout in enumerate(roll_out(acting, recorder, seeds, limit, task.most_side_by_side)):
            windows = recorder.windows(number % task.most_side_by_side, rollout, paths)
            lengths += [rollout.episode.length] * bool(rollout.episode.success)
            yield rollout.episode, windows | self._as_read(windows) if frames else windows

    def _as_read(self, windows: Columns) -> Columns:
        """The observations as the policy's encoders take them."""
        spec = self.policy.spec
        tensors = self.policy.tensors({name: windows[name] for name in spec.observations})
        columns = {name: values.numpy() for name, values in tensors.items()}
        for name, (latest, size) in self.policy.config.frames.items():
            shrunk = SHRINKERS[spec.observations[name].kind](np.concatenate(columns[name]), size)
            columns[name] = shrunk.reshape(-1, latest, *shrunk.shape[1:])
        return columns

    def experience(self, played: list[tuple[Episode, Columns | None]], weights: Weights) -> Experience:
        """Each episode comes with its windows, or with None if nothing is to be learnt from it."""
        columns, _ = joined([windows for _, windows in played if windows])
        lengths = np.array([len(windows[ACTIONS]) if windows else 0 for _, windows in played])
        episodes = [episode for episode, _ in played]
        succeeded = np.array([bool(episode.success) for episode in episodes])
        return Experience(columns, lengths, succeeded, episodes, weights.version, actor=self._index)

    def close(self) -> None:
        self._recorder.close()


class _Explorer(Policy):
    """Stands in for the policy in the rollout loop, and shifts each chunk at random, the more the later the step."""

    def __init__(
        self, policy: TorchPolicy, seeds: list[int], largest_shift: float, random: np.random.Generator
    ) -> None:
        self.spec, self.about, self._policy, self._random = policy.spec, policy.about, policy, random
        self._spreads = dict(zip(seeds, random.uniform(0, largest_shift, len(seeds)), strict=True))
        steps = torch.arange(self.spec.pred_horizon, device=policy.device) - self.spec.executed.start + 1
        self._ramp = (steps / self.spec.action_horizon).clamp(0, 1)[:, None]
        roles = self.spec.action.roles or [None]
        self._grips = torch.tensor([role == "gripper" for role in roles], device=policy.device)
        """A grip that is a little off only drops things."""

    @torch.inference_mode()
    def predict(self, history: Mapping[str, ArrayLike], seed: Seed = None, **options: Any) -> np.ndarray:
        spreads = np.array([[self._spreads[episode_seed(each)]] for each in cast(list[int], seed)])
        shifts = spreads * self._random.standard_normal((len(spreads), self._policy.config.sample_size))
        shifted = self._policy.tensors(history) | {_SHIFT: torch.from_numpy(shifts).float()}
        return self._policy.in_blocks(shifted, int(self._random.integers(2**63)), self._decide, **options)

    def _decide(self, history: Tensors, noise: Tensor, memory: Tensor | None) -> tuple[Tensor, None]:
        network = cast(PolicyNetwork, self._policy.network)
        features, seen = network.observe(history)
        sample = self._policy.sample(network.denoiser, network.conditioner(features), noise)
        shifted = network.decode(sample + self._ramp * history[_SHIFT][:, None], seen)
        return torch.where(self._grips, network.decode(sample, seen), shifted), None


_SHIFT = "the shift of a chunk"
