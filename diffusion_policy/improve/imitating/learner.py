"""Self-imitation (after Oh et al., 2018): the whole policy, encoders included, learns from what it got right."""

import copy
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from diffusion_policy.improve.demonstrations import Taught
from diffusion_policy.improve.experience import Experience
from diffusion_policy.improve.imitating.actor import WORTH
from diffusion_policy.improve.settings import Practice
from diffusion_policy.layers import Tensors
from diffusion_policy.policy.network import Denoised, PolicyNetwork
from diffusion_policy.replay import ProportionalBuffer
from diffusion_policy.training.learner import CONTINUATION_EVERY, CONTINUATION_RATE
from diffusion_policy.training.optim.distributed import ProcessGroup
from diffusion_policy.training.optim.ema import Ema
from diffusion_policy.training.optim.optimisation import OptimizerStep
from diffusion_policy.training.recipes.settings import Settings
from diffusion_policy.training.state import gather_state, restore_state
from diffusion_policy.transforms.base import ACTIONS

ROWS_A_STEP = 3.2
"""So many windows are learnt from for each step of the simulator."""
FEWEST_SUCCESSES = 8
DEMONSTRATED_SHARE = 0.2
"""Of a batch, at the least. While successes are few, each counts as one demonstration."""
OWN_BLUR = 0.5
"""With more starts to learn from, the state needs less hiding than in the demonstrations."""
WARMUP_STEPS, DECAY_SHARE = 100, 0.5
REPLAY_BYTES = 10**9


class SelfImitation:
    hoards = True

    def __init__(self, network: PolicyNetwork, settings: Practice, recipe: Settings, taught: Taught | None) -> None:
        """`recipe` is how the policy was trained."""
        self.settings, self._recipe, self._taught = settings, recipe, taught
        self.live, self.device = copy.deepcopy(network).requires_grad_(True).train(), next(network.parameters()).device
        self._ema, apart = Ema(self.live), list[nn.Module](filter(None, [self.live.continuation]))
        step = partial(OptimizerStep, settings=recipe, dtype=torch.float32, group=ProcessGroup(self.device))
        self._steps = {self.live: step(self.live, apart=apart)} | {each: step(each) for each in apart}
        self._optimizers = [optimizer for each in self._steps.values() for optimizer in each.optimizers]
        self._replay: ProportionalBuffer | None = None
        self._successes, self._updates, self._credit = 0, 0, 0.0
        """The credit is the rows that the actors' decisions have earned, and that no update has used yet."""
        self._reuse = settings.reuse or ROWS_A_STEP * network.config.spec.action_horizon

    @property
    def acting(self) -> nn.Module:
        return self._ema.network

    def trained(self, network: PolicyNetwork) -> PolicyNetwork:
        network.load_state_dict(self._ema.network.state_dict())
        return network

    @property
    def hungry(self) -> bool:
        return self._successes < FEWEST_SUCCESSES or self._credit <= 0

    def absorb(self, experience: Experience, progress: float) -> None:
        self._successes += sum(bool(episode.success) for episode in experience.episodes)
        self._credit += self._reuse * experience.decisions
        if not (windows := dict(experience.columns)):
            return
        worth = windows.pop(WORTH)
        if self._replay is None:
            fitting = REPLAY_BYTES // sum(column[0].nbytes for column in windows.values())
            capacity = max(min(self.settings.capacity, fitting), 1)
            self._replay = ProportionalBuffer(capacity, alpha=1, epsilon=0, seed=self.settings.seed)
        self._replay.add(windows, worth)

    def update(self, progress: float) -> dict[str, Tensor]:
        history, actions = self._batch(self.settings.batch_size)
        rows = self._recipe.noise_draws * len(actions)
        noise = torch.randn(rows, actions.shape[1], self.live.config.sample_size, device=self.device)
        denoised = self.live.denoise(history, actions, noise, torch.rand(rows, device=self.device))
        loss = self._steps[self.live](denoised.losses.mean(), rate := self.learning_rate(progress))
        self._update_continuation(denoised, rate)
        self._updates, self._credit = self._updates + 1, self._credit - self.settings.batch_size
        self._ema.update(self.settings.average_rate)
        return {"loss": loss}

    def _update_continuation(self, denoised: Denoised, rate: float) -> None:
        """It reads the encoders' output, whose meaning changes as they learn."""
        if (continuation := self.live.continuation) is None or self._updates % CONTINUATION_EVERY:
            return
        count, steps, size = denoised.clean.shape
        draws = torch.randn(count, steps + 2, size, device=self.device), torch.rand(count, 3, device=self.device)
        loss = continuation.loss(self.live.denoiser, denoised.condition, denoised.clean, *draws)
        self._steps[continuation](loss, rate * min(CONTINUATION_RATE / self._recipe.learning_rate, 1))

    def learning_rate(self, progress: float) -> float:
        return self.settings.learning_rate * min(1, (self._updates + 1) / WARMUP_STEPS, (1 - progress) / DECAY_SHARE)

    def _batch(self, size: int) -> tuple[Tensors, Tensor]:
        assert self._replay is not None
        episodes = len(self._taught.data.trained_on) if self._taught else 0
        shown = int(size * max(DEMONSTRATED_SHARE, episodes / (episodes + self._successes))) if episodes else 0
        own = {
            name: torch.from_numpy(rows).to(self.device)
            for name, rows in self._replay.sample(size - shown).items.items()
        }
        if not (self._taught and shown):
            return own, own.pop(ACTIONS)
        batch = self._taught.batch(shown)
        for name in batch.history.keys() - own.keys():  # What a transform added: the blur of a state.
            own[name] = OWN_BLUR * batch.history[name][torch.arange(size - shown) % shown]
        history = {name: torch.cat([rows, own[name]]) for name, rows in batch.history.items()}
        return history, torch.cat([batch.actions, own[ACTIONS]])

    def state(self) -> Tensors:
        return gather_state(self.live, self._ema.network, self._optimizers)

    def restore(self, tensors: Tensors, source: Path) -> None:
        restore_state(self.live, self._ema.network, self._optimizers, tensors, source)
